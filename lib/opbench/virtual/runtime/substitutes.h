// Stand-ins for operators that have a CUDA kernel and no CPU kernel.
#pragma once
#include "operators.h"

namespace virtual_gpu {

inline size_t first_argument(const c10::OperatorHandle& op, const Stack& stack) {
  return stack.size() - op.schema().arguments().size();
}

inline void do_nothing(const c10::OperatorHandle& op, Stack* stack) { stack->resize(first_argument(op, *stack)); }

inline void answer_no(const c10::OperatorHandle& op, Stack* stack) {
  do_nothing(op, stack);
  stack->emplace_back(false);
}

inline void decompose(const c10::OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

// A matmul with `out_dtype=`: the plain one in float32, rounded once.
inline void multiply_in_float32(const c10::OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard opaque(c10::autocast_dispatch_keyset | c10::python_ks);
  const size_t first = first_argument(op, *stack);
  const at::Tensor out = op.schema().is_mutable() ? torch::jit::pop(*stack).toTensor() : at::Tensor();
  const auto place = stack->begin() + first + *op.schema().argumentIndexWithName("out_dtype");
  const auto dtype = place->toScalarType();
  stack->erase(place);
  for (size_t i = first; i < stack->size(); ++i)
    (*stack)[i] = map_tensors((*stack)[i], [](const at::Tensor& tensor) { return tensor.to(at::kFloat); });
  c10::Dispatcher::singleton().findSchemaOrThrow(op.schema().name().c_str(), "").callBoxed(stack);
  const at::Tensor result = stack->back().toTensor();
  stack->back() = out.defined() ? out.resize_(result.sizes()).copy_(result) : result.to(dtype);
}

// A recurrent layer, on copies of its tensors. Autograd sees the copies, and so has a backward for it.
inline void run_on_copies(const c10::OperatorHandle& op, Stack* stack) {
  const size_t first = first_argument(op, *stack);
  const auto move_to = [&](c10::Device place) {
    for (size_t i = first; i < stack->size(); ++i)
      (*stack)[i] = map_tensors((*stack)[i], [&](const at::Tensor& tensor) { return tensor.to(place); });
  };
  move_to(c10::kCPU);
  op.callBoxed(stack);
  move_to(kGpu);
}

}  // namespace virtual_gpu
