// CPU tensors over the memory of CUDA tensors, for the length of one operator, and the way back.
#pragma once
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>

#include "streams.h"

namespace virtual_gpu {

// opbench reads this prefix to tell a limit of the virtual GPU from a fault of the caller.
constexpr const char* kUnsupported = "not supported on the virtual GPU: ";

// A new tensor on `storage`, with the layout of `like` and no autograd history.
inline at::Tensor tensor_on(c10::Storage storage, const at::Tensor& like) {
  using c10::DispatchKey;
  const c10::DispatchKeySet backend(storage.device().is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), backend, like.dtype());
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  impl->_set_conj(like.is_conj());
  impl->_set_neg(like.is_neg());
  if (like._is_zerotensor()) impl->key_set_ = impl->key_set_.add(DispatchKey::ZeroTensor);
  return tensor;
}

// The CUDA tensors are never relabelled, since another thread may be using them.
class HostViews {
 public:
  Storages allocated;  // by `to_gpu`

  c10::Storage to_host(const c10::Storage& gpu) {
    for (const auto& pair : storages_)
      if (pair.gpu.is_alias_of(gpu)) return pair.host;
    c10::Storage host(c10::Storage::use_byte_size_t(), gpu.nbytes(), c10::DataPtr(gpu.mutable_data(), c10::kCPU),
                      c10::GetCPUAllocator(), gpu.resizable());
    return storages_.emplace_back(Pair<c10::Storage>{gpu, host}).host;
  }

  at::Tensor to_host(const at::Tensor& gpu) {
    for (const auto& pair : tensors_)
      if (pair.gpu.is_same(gpu)) return pair.host;
    return tensors_.emplace_back(Pair<at::Tensor>{gpu, tensor_on(to_host(gpu.storage()), gpu)}).host;
  }

  Storages gpu_storages() const {
    Storages all;
    for (const auto& pair : storages_) all.push_back(pair.gpu);
    return all;
  }

  // `has_values`: false leaves new memory untouched, so that a huge `torch.empty` costs nothing.
  at::Tensor to_gpu(const at::Tensor& host, bool has_values) {
    for (const auto& pair : tensors_)
      if (pair.host.is_same(host)) return pair.gpu;
    TORCH_CHECK_NOT_IMPLEMENTED(host.layout() == c10::kStrided && !host.is_quantized() && !host.is_nested(),
                                kUnsupported, "sparse, nested and quantized tensors");
    return tensor_on(to_gpu(host.storage(), has_values), host);
  }

  // Gives `gpu` what an in-place operator did to its view: another size, or other memory.
  void write_back(const at::Tensor& gpu) {
    const at::Tensor host = to_host(gpu);
    const c10::Storage storage = to_gpu(host.storage(), true);
    if (storage.data() != host.storage().data() && storage.nbytes() < host.storage().nbytes()) {
      storage.set_data_ptr_noswap(copy_of(host.storage(), true));
      storage.set_nbytes(host.storage().nbytes());
      DeviceMemory::blocks.set_owner(storage);
    }
    auto* impl = gpu.unsafeGetTensorImpl();
    if (!storage.is_alias_of(gpu.storage())) impl->set_storage_keep_dtype(storage);
    if (gpu.sizes() != host.sizes() || gpu.strides() != host.strides() || gpu.storage_offset() != host.storage_offset())
      impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    impl->_set_conj(host.is_conj());
    impl->_set_neg(host.is_neg());
  }

 private:
  template <class T>
  struct Pair {
    T gpu, host;
  };

  c10::Storage to_gpu(const c10::Storage& host, bool has_values) {
    for (const auto& pair : storages_)
      if (pair.host.is_alias_of(host)) return pair.gpu;
    allocated.emplace_back(c10::Storage::use_byte_size_t(), host.nbytes(), copy_of(host, has_values), device_memory, true);
    DeviceMemory::blocks.set_owner(allocated.back());
    return storages_.emplace_back(Pair<c10::Storage>{allocated.back(), host}).gpu;
  }

  // The CPU's allocator aligns less strictly than a card's, and counts nothing.
  static c10::DataPtr copy_of(const c10::Storage& host, bool has_values) {
    c10::DataPtr data = device_memory->allocate(host.data() ? host.nbytes() : 0);
    if (has_values && data) std::memcpy(data.get(), host.data(), host.nbytes());
    return data;
  }

  std::vector<Pair<c10::Storage>> storages_;
  std::vector<Pair<at::Tensor>> tensors_;
};

}  // namespace virtual_gpu
