// ATen's operators on CUDA tensors: each runs its CPU kernel, under the rules of a card.
#pragma once
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include <set>
#include <string>

#include "hooks.h"
#include "host_views.h"

namespace virtual_gpu {

using c10::IValue;
using torch::jit::Stack;

inline bool is_among(const std::string& name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

// `value`, with each of its tensors passed through `change`.
template <class F>
IValue map_tensors(const IValue& value, const F& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), change));
  return list;
}

template <class F>
void each_tensor(const IValue& value, const F& visit) {
  map_tensors(value, [&](const at::Tensor& tensor) { return visit(tensor), tensor; });
}

inline bool is_view(const c10::OperatorHandle& op) {
  const auto& returns = op.schema().returns();
  return op.hasTag(at::Tag::inplace_view) || (!returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite());
}

// One call of an operator.
class Call {
 public:
  Call(const c10::OperatorHandle& op, Stack* stack)
      : op_(op), schema_(op.schema()), name_(schema_.name().substr(std::strlen("aten::"))), stack_(*stack),
        first_(stack->size() - schema_.arguments().size()) {}

  void run() {
    TORCH_CHECK_NOT_IMPLEMENTED(op_.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU), kUnsupported,
                                schema_.operator_name(), " has no CPU kernel");
    check_devices();
    const bool fills_empty = at::globalContext().deterministicAlgorithms() && at::globalContext().deterministicFillUninitializedMemory();
    const bool is_empty = name_.starts_with("empty") || name_.starts_with("new_empty");
    const bool is_kernel = !(is_view(op_) || (is_empty && !fills_empty) ||
                             is_among(name_, {"_unsafe_view", "is_set_to", "is_pinned", "_has_same_storage_numel"}));
    if (is_kernel) device.require_usable();
    if (waits_for_device()) wait();
    const bool is_captured = is_kernel && device.is_captured(current_stream);
    const Stack inputs = is_captured ? frozen_stack() : Stack();

    const std::vector<at::Tensor> mutated = arguments_to_host();
    {
      StreamView view(is_kernel ? views_.gpu_storages() : Storages());
      for (const auto& tensor : mutated)
        if (is_kernel) device.note_write(tensor.storage(), false);
      const auto narrow = widen_sums();
      if (is_among(name_, {"empty", "empty_strided"}) && !is_kernel && !schema_.is_mutable()) make_layout();
      else run_cpu_kernel();
      // Layer norm's statistics, which follow its output, stay in float32.
      if (narrow) convert(at::kFloat, *narrow, name_ == "native_layer_norm" ? first_ + 1 : stack_.size());
    }
    for (const auto& tensor : mutated) views_.write_back(tensor);
    results_to_gpu(!is_empty || fills_empty);

    for (const auto& storage : views_.allocated) device.note_write(storage, true);
    if (is_kernel) device.enqueue(modelled_seconds(bytes_));
    if (is_captured) device.capture({op_, inputs, frozen_stack()});
  }

 private:
  IValue* argument(const char* name) {
    const auto index = schema_.argumentIndexWithName(name);
    return index ? &stack_[first_ + *index] : nullptr;
  }

  bool is_written(size_t index) const {
    const auto* alias = schema_.arguments()[index].alias_info();
    return alias && alias->isWrite();
  }

  bool is_indexing() const {
    return is_among(name_, {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index", "_unsafe_index_put"});
  }

  // A CPU tensor may stand beside CUDA tensors as a scalar, as an index, in a copy, or as a list of sizes.
  void check_devices() {
    const IValue* destination = argument("device");
    is_copy_ = is_among(name_, {"copy_", "_to_copy", "_foreach_copy_"});
    if (destination && destination->isDevice()) {
      results_on_gpu_ = destination->toDevice().is_cuda();
      if (results_on_gpu_) require_gpu(destination->toDevice());
      crosses_ = is_copy_ && destination->toDevice().is_cpu();
    }
    for (size_t i = 0; i < schema_.arguments().size(); ++i) {
      const std::string& parameter = schema_.arguments()[i].name();
      const bool is_index = is_indexing() && parameter == "indices";
      each_tensor(stack_[first_ + i], [&](const at::Tensor& tensor) {
        has_mask_ |= is_index && (tensor.scalar_type() == at::kBool || tensor.scalar_type() == at::kByte);
        if (tensor.is_cuda()) return;
        crosses_ |= is_copy_ || (is_index && tensor.dim());
        is_pageable_ |= is_copy_ && !PinnedMemory::holds(tensor.storage().data());
        const bool is_scalar = !tensor.dim() && !is_written(i) && !(is_indexing() && i == 0);
        TORCH_CHECK(is_scalar || is_index || is_copy_ || destination || is_among(name_, {"is_same_size", "is_set_to"}) ||
                        is_among(parameter, {"scalars", "lengths", "input_lengths", "target_lengths"}),
                    "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and ",
                    tensor.device(), "! (argument ", parameter, " of ", name_, ")");
      });
    }
  }

  bool waits_for_device() {
    if (is_copy_) {
      const IValue* non_blocking = argument("non_blocking");
      return crosses_ && (!non_blocking->toBool() || (is_pageable_ && device.is_captured(current_stream)));
    }
    if (is_indexing()) {
      const IValue* values = argument("values");  // one value under a mask is a masked fill
      return crosses_ || (has_mask_ && !(values && values->toTensor().numel() == 1));
    }
    if (const IValue* size = argument("output_size"); size && name_ == "repeat_interleave") return size->isNone();
    return op_.hasTag(at::Tag::dynamic_output_shape) || op_.hasTag(at::Tag::data_dependent_output);
  }

  static void wait() {
    TORCH_CHECK(device.sync_debug_mode < 2, "called a synchronizing CUDA operation");
    if (device.sync_debug_mode) TORCH_WARN("called a synchronizing CUDA operation");
    device.synchronize(current_stream);
  }

  // A graph holds addresses and layouts, and the values of scalars, as they were at its capture.
  Stack frozen_stack() const {
    Stack frozen;
    for (size_t i = first_; i < stack_.size(); ++i)
      frozen.push_back(map_tensors(stack_[i], [&](const at::Tensor& tensor) {
        if (tensor.is_cuda()) return tensor_on(tensor.storage(), tensor);
        return is_copy_ || tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
      }));
    return frozen;
  }

  // Returns the CUDA tensors that the operator may change.
  std::vector<at::Tensor> arguments_to_host() {
    std::vector<at::Tensor> mutated;
    for (size_t i = 0; i < schema_.arguments().size(); ++i) {
      IValue& value = stack_[first_ + i];
      value = map_tensors(value, [&](const at::Tensor& tensor) {
        if (!tensor.is_cuda()) return on_cpu_.emplace_back(tensor);
        bytes_ += tensor.nbytes();
        // Batch norm updates its statistics without saying so in its schema.
        if (is_written(i) || schema_.arguments()[i].name().starts_with("running_")) mutated.push_back(tensor);
        return views_.to_host(tensor);
      });
      if (value.isDevice() && value.toDevice().is_cuda()) value = c10::Device(c10::kCPU);
      if (value.isStorage()) {
        TORCH_CHECK(value.toStorage().device().is_cuda(), "Attempted to set the storage of a tensor on device \"cuda:0\" "
                    "to a storage on different device \"", value.toStorage().device(), "\".");
        value = views_.to_host(value.toStorage());
      }
    }
    if (IValue* generator = argument("generator"))
      *generator = host_generator(generator->isNone() ? default_generator : generator->toGenerator());
    widen_softmax();
    return mutated;
  }

  // Only the CUDA kernels read half and write float32. Autograd narrows the gradient again.
  void widen_softmax() {
    if (IValue* widens = argument("half_to_float"); widens && widens->toBool()) {
      *argument("self") = argument("self")->toTensor().to(at::kFloat);
      *widens = false;
    }
    if (name_.ends_with("softmax_backward_data")) *argument("input_dtype") = argument("output")->toTensor().scalar_type();
  }

  // These CPU kernels sum in the dtype of their inputs, and a card's in float32. Returns the dtype to go back to.
  std::optional<at::ScalarType> widen_sums() {
    if (schema_.is_mutable() || !is_among(name_, {"native_layer_norm", "native_layer_norm_backward",
                                                  "embedding_dense_backward", "convolution_backward", "nll_loss_forward"}))
      return {};
    const auto dtype = stack_[first_].toTensor().scalar_type();
    const IValue* weight = argument("weight");
    const bool is_mixed = weight && weight->isTensor() && weight->toTensor().defined() && weight->toTensor().dtype() != dtype;
    if (is_mixed || (dtype != at::kHalf && dtype != at::kBFloat16)) return {};
    convert(dtype, at::kFloat, stack_.size());
    return dtype;
  }

  void convert(at::ScalarType from, at::ScalarType to, size_t end) {
    for (size_t i = first_; i < end; ++i)
      stack_[i] = map_tensors(stack_[i], [&](const at::Tensor& t) { return t.scalar_type() == from ? t.to(to) : t; });
  }

  // The result of `empty` with no memory behind it, since the CPU's allocator refuses more than the machine has.
  void make_layout() {
    const auto sizes = argument("size")->toIntVector();
    const auto dtype = c10::dtype_or_default(argument("dtype")->toOptional<at::ScalarType>());
    const c10::DispatchKeySet cpu(c10::DispatchKey::CPU);
    at::Tensor layout =
        name_ == "empty"
            ? at::detail::empty_generic(sizes, no_memory, cpu, dtype, argument("memory_format")->toOptional<at::MemoryFormat>())
            : at::detail::empty_strided_generic(sizes, argument("stride")->toIntVector(), no_memory, cpu, dtype);
    stack_.resize(first_);
    stack_.emplace_back(std::move(layout));
  }

  void run_cpu_kernel() {
    // Where there is no generator to pass, the CPU's default one stands in for the card's.
    const bool borrows = op_.hasTag(at::Tag::nondeterministic_seeded) && !argument("generator");
    if (borrows) swap_generators();
    const auto give_back = c10::make_scope_exit([&] { if (borrows) swap_generators(); });
    try {
      op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack_);
    } catch (const c10::NotImplementedError& error) {
      TORCH_CHECK_NOT_IMPLEMENTED(false, kUnsupported, error.what_without_backtrace());
    } catch (const c10::Error& error) {
      const std::string what = error.what_without_backtrace();
      TORCH_CHECK_WITH(OutOfMemoryError, what.find("can't allocate memory") == what.npos, "CUDA out of memory. ", what);
      if (!is_bad_index(what)) throw;
      device.has_asserted = true;
      TORCH_CHECK(false, "CUDA error: device-side assert triggered: ", what);
    }
  }

  // A card finds these only inside the kernel, and its context is then beyond use.
  bool is_bad_index(const std::string& what) const {
    const auto has = [](const std::string& text, const char* part) { return text.find(part) != text.npos; };
    const bool reads_indices = has(name_, "index") || has(name_, "scatter") || has(name_, "nll_loss") ||
                               is_among(name_, {"gather", "embedding", "take", "put_"});
    return reads_indices && !has(what, "with size 0") && (has(what, "out of bounds") || has(what, "index out of range"));
  }

  static void swap_generators() {
    at::Generator cpu = at::detail::getDefaultCPUGenerator(), gpu = host_generator(default_generator);
    const at::Tensor state = cpu.get_state();
    cpu.set_state(gpu.get_state());
    gpu.set_state(state);
  }

  void results_to_gpu(bool has_values) {
    const size_t end = name_ == "_pack_padded_sequence" ? first_ + 1 : stack_.size();  // its sizes stay on the CPU
    for (size_t i = first_; i < end && results_on_gpu_; ++i)
      stack_[i] = map_tensors(stack_[i], [&](const at::Tensor& tensor) {
        for (const auto& given : on_cpu_)
          if (given.is_same(tensor)) return tensor;
        return views_.to_gpu(tensor, has_values);
      });
    for (const auto& storage : views_.allocated) bytes_ += storage.nbytes();
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  const std::string name_;
  Stack& stack_;
  const size_t first_;
  HostViews views_;
  std::vector<at::Tensor> on_cpu_;
  double bytes_ = 0;
  bool results_on_gpu_ = true, is_copy_ = false, crosses_ = false, is_pageable_ = false, has_mask_ = false;
};

inline void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  // A CUDA kernel is opaque: no mode of the caller sees the operators that its CPU twin calls.
  c10::impl::ExcludeDispatchKeyGuard opaque(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                            c10::autocast_dispatch_keyset | c10::python_ks);
  Call(op, stack).run();
}

inline void replay(const Node& node) {
  Stack stack = node.inputs;
  run_on_host(node.op, &stack);
  for (size_t i = 0; i < stack.size(); ++i) {
    std::vector<at::Tensor> results;
    each_tensor(stack[i], [&](const at::Tensor& tensor) { results.push_back(tensor); });
    auto result = results.begin();
    each_tensor(node.outputs[i], [&](const at::Tensor& output) {
      const c10::Storage &from = (result++)->storage(), &to = output.storage();
      if (from.data() == to.data()) return;
      device.note_write(to, false);
      std::memcpy(to.mutable_data(), from.data(), std::min(from.nbytes(), to.nbytes()));
    });
  }
}

}  // namespace virtual_gpu
