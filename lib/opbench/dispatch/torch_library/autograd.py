"""An operator's gradient where a tracer or `torch.func` cannot see into the backend's own autograd.

The backward pass is a second operator, which picks a backend when it runs. Derivatives that no backend
offers (batched, forward-mode and second ones) come from the reference.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opbench._compat import dispatcher
from opbench.dispatch import torch_state
from opbench.dispatch.torch_library.base_operator import BaseOperator
from opbench.dispatch.torch_library.calls import SLOT, Call, tensors_of
from opbench.dispatch.torch_library.gradient_node import autograd_gradients
from opbench.dispatch.torch_library.gradients import Differentiable
from opbench.dispatch.torch_library.schema import unpack

Upstream = Sequence[Tensor | None]


def record(operator: BaseOperator, call: Call, redispatch: Callable[[], Any]) -> tuple[Tensor, ...]:
    """Call `redispatch`, and attach its results to autograd's graph."""
    with dispatcher.allowing_single_level():
        return Operation.apply(operator, call, redispatch, *call.tensors)


class Operation(dispatcher.SingleLevelFunction):
    """Records one level of autograd, as the kernel of an aten operator does.

    The dispatcher comes back here for each further level of `torch.func.grad`. What
    `torch.library.register_autograd` generates works under none of them.
    """

    @staticmethod
    def forward(
        ctx: Any, operator: BaseOperator, call: Call, redispatch: Callable[[], Any], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.operator, ctx.call = operator, call.with_tensors(itertools.repeat(SLOT))
        ctx.save_for_backward(*tensors)
        with torch.enable_grad():  # for the levels below
            results = tuple(unpack(redispatch()))
        ctx.set_materialize_grads(False)  # autograd's zeros would be real among fake tensors
        ctx.layouts = [(r.shape, r.dtype, r.device) if _is_continuous(r) else None for r in results]
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        # A pullback may outlive the `torch.func.vjp` that wrapped its tensors.
        tensors, needed = dispatcher.unwrap_dead_wrappers(ctx.saved_tensors), list(ctx.needs_input_grad[3:])
        upstream = tuple(
            layout
            and (tensors[0].new_zeros(layout[0], dtype=layout[1], device=layout[2]) if g is None else g)
            for g, layout in zip(upstream, ctx.layouts, strict=True)
        )
        if _is_batched_or_dual(upstream):
            found = by_reference(ctx.operator, ctx.call.with_tensors(tensors), upstream, needed)
        else:
            found = Gradient.apply(ctx.operator, ctx.call, needed, *tensors, *upstream)
        return None, None, None, *_scatter(found, needed)


class Gradient(torch.autograd.Function):
    """The backward operator, made differentiable in its turn."""

    @staticmethod
    def forward(operator: BaseOperator, call: Call, needed: list[bool], *tensors: Any) -> tuple[Tensor, ...]:
        call, upstream = call.with_tensors(tensors), list(tensors[len(needed) :])
        return tuple(operator.backward(upstream, needed, *call.args, **call.operator_keywords()))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.operator, ctx.call, ctx.needed, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        def first_gradients(tensors: list[Any]) -> Sequence[Tensor]:
            call = ctx.call.with_tensors(tensors)
            return by_reference(ctx.operator, call, tensors[len(ctx.needed) :], ctx.needed)

        needed = ctx.needs_input_grad[3:]
        found = _pull_back(first_gradients, ctx.saved_tensors, needed, upstream)
        return None, None, None, *_scatter(found, needed)


def _is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _is_batched_or_dual(upstream: Upstream) -> bool:
    return (
        dispatcher.in_forward_mode()
        or "Vmap" in torch_state.func_transforms()
        or any(map(dispatcher.is_legacy_vmap_wrapper, tensors_of(upstream)))  # is_grads_batched
    )


def _scatter(found: Sequence[Tensor], needed: Sequence[bool], rest: Any = None) -> list[Any]:
    """Put `found` at the places that are `needed`, and `rest` or None at the others."""
    remaining = iter(found)
    return [next(remaining) if need else rest and rest[index] for index, need in enumerate(needed)]


def by_reference(
    operator: BaseOperator, call: Call, upstream: Upstream, needed: Sequence[bool]
) -> Sequence[Tensor]:
    return _pull_back(
        lambda now: operator.by_reference(call.with_tensors(now)), call.tensors, needed, upstream
    )


def _pull_back(
    function: Callable[[list[Any]], Sequence[Tensor]],
    tensors: Sequence[Any],
    needed: Sequence[bool],
    upstream: Upstream,
) -> Sequence[Tensor]:
    def differentiated(*inputs: Tensor) -> list[Tensor]:
        results = function(_scatter(inputs, needed, tensors))
        return [result for result, gradient in zip(results, upstream, strict=True) if gradient is not None]

    _, pull = torch.func.vjp(differentiated, *itertools.compress(tensors, needed))[:2]
    return pull(tensors_of(upstream))


def by_backend(
    operator: BaseOperator, call: Call, upstream: Upstream, needed: Sequence[bool]
) -> list[Tensor]:
    """The backward operator's kernel: the gradient of each tensor that is `needed`."""
    with torch.inference_mode(False), torch_state.dispatch_afresh():
        tensors = [t.detach().requires_grad_(need) for t, need in zip(call.tensors, needed, strict=True)]
        call = call.with_tensors(tensors)
        if kernel := _kernel_with_rule(operator, call):
            with torch.no_grad():
                found = kernel.gradients(operator.schema.results.pack(upstream), call)  # type: ignore[arg-type]
        else:
            found = list(_by_running_again(operator, call, upstream, needed))
    with torch.no_grad():
        return [
            torch.zeros_like(tensor) if gradient is None else gradient.to_dense().to(tensor.dtype)
            for tensor, gradient in itertools.compress(zip(tensors, found, strict=True), needed)
        ]


def _kernel_with_rule(operator: BaseOperator, call: Call) -> Differentiable | None:
    """Return the kernel that serves the call, if its gradient rule needs nothing but the arguments."""
    proxy = operator.proxy
    if operator.schema.results.nesting is not None:
        return None
    if call.backend is None:
        backend = call.run(lambda *args, **kwargs: proxy._choose(args, kwargs))
    elif (backend := proxy.backends[call.backend]).declines(call.args, call.kwargs):
        return None  # running it raises the proxy's own error
    kernel = backend.kernel
    return kernel if isinstance(kernel, Differentiable) and not kernel.wants_result else None


def _by_running_again(
    operator: BaseOperator, call: Call, upstream: Upstream, needed: Sequence[bool]
) -> Sequence[Tensor | None]:
    """Repeat the backend's forward pass and differentiate it. What it saved cannot pass through a graph."""
    found = autograd_gradients(operator.by_backend(call), upstream, call.tensors, needed)
    if not found and any(result.requires_grad for result in operator.by_reference(call)):
        raise RuntimeError(
            f"the backend that serves {operator.proxy.name} gives no gradient. "
            "If it is meant for inference only, register it with backward=False"
        )
    return found or [None] * len(needed)
