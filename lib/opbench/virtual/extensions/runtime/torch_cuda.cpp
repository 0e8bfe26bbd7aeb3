// Stand-ins for the parts of libc10_cuda and libtorch_cuda that extensions commonly use.
#include <c10/core/Allocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

#include <array>
#include <atomic>

#include "runtime.h"

using namespace opbench;

namespace c10::cuda {

void c10_cuda_check_implementation(int32_t error, const char*, const char*, uint32_t, bool) {
  if (!error) return;
  cudaGetLastError();
  TORCH_CHECK(false, "CUDA error: ", cudaGetErrorString(cudaError_t(error)));
}

// The type of the line number in older releases of torch.
void c10_cuda_check_implementation(int error, const char* file, const char* function, int line, bool assertions) {
  c10_cuda_check_implementation(error, file, function, uint32_t(line), assertions);
}

DeviceIndex device_count() noexcept { return 1; }
DeviceIndex device_count_ensure_non_zero() { return 1; }
DeviceIndex current_device() { return 0; }
bool hasPrimaryContext(DeviceIndex) { return true; }
void set_device(DeviceIndex device, bool) { C10_CUDA_CHECK(cudaSetDevice(device)); }
void device_synchronize() { cudaDeviceSynchronize(); }
cudaError_t GetDeviceCount(int* count) { return cudaGetDeviceCount(count); }
cudaError_t GetDevice(DeviceIndex* device) { return *device = 0, cudaSuccess; }
cudaError_t SetDevice(DeviceIndex device, bool) { return cudaSetDevice(device); }
cudaError_t MaybeSetDevice(DeviceIndex device) { return cudaSetDevice(device); }
DeviceIndex ExchangeDevice(DeviceIndex device) { return set_device(device), 0; }
DeviceIndex MaybeExchangeDevice(DeviceIndex device) { return ExchangeDevice(device); }
void SetTargetDevice() {}

cudaStream_t CUDAStream::stream() const { return handle_of(unwrap()); }
CUDAStream getCurrentCUDAStream(DeviceIndex) { return CUDAStream(backend().getStream(gpu())); }
CUDAStream getDefaultCUDAStream(DeviceIndex) { return CUDAStream(stream_of(nullptr)); }
CUDAStream getStreamFromPool(int, DeviceIndex) { return CUDAStream(backend().getNewStream(gpu(), 0)); }
CUDAStream getStreamFromPool(bool, DeviceIndex device) { return getStreamFromPool(0, device); }
CUDAStream getStreamFromExternal(cudaStream_t handle, DeviceIndex) { return CUDAStream(stream_of(handle)); }
void setCurrentCUDAStream(CUDAStream stream) { backend().exchangeStream(stream); }

// CUDAStream::query and ::synchronize, by their symbols, since older releases define them in the header.
bool query(const CUDAStream*) asm("_ZNK3c104cuda10CUDAStream5queryEv");
bool query(const CUDAStream* stream) { return backend().queryStream(*stream); }
void synchronize(const CUDAStream*) asm("_ZNK3c104cuda10CUDAStream11synchronizeEv");
void synchronize(const CUDAStream* stream) { backend().synchronizeStream(*stream); }

namespace CUDACachingAllocator {

// Inline functions call this object's virtual methods, which differ in each release. All of them are refused.
static cudaError_t refuse() { return opbench_unimplemented("c10::cuda::CUDACachingAllocator"); }
static constexpr auto methods = [] {
  std::array<cudaError_t (*)(), 256> table{};
  table.fill(&refuse);
  return table;
}();
static const void* object = methods.data();
std::atomic<void*> allocator = &object;

}  // namespace CUDACachingAllocator
}  // namespace c10::cuda

namespace at::cuda {

cudaDeviceProp* getDeviceProperties(c10::DeviceIndex) {
  static thread_local cudaDeviceProp* properties = nullptr;  // a static's guard and the GIL could deadlock
  if (!properties) cudaGetDeviceProperties(properties = new cudaDeviceProp, 0);
  return properties;
}

cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(0); }
int warp_size() { return getDeviceProperties(0)->warpSize; }
c10::Allocator* getCUDADeviceAllocator() { return c10::GetAllocator(c10::kCUDA); }

}  // namespace at::cuda

// Of torch's stable interface.
extern "C" int32_t aoti_torch_get_current_cuda_stream(int32_t, void** stream) {
  return *stream = handle_of(backend().getStream(gpu())), 0;
}
