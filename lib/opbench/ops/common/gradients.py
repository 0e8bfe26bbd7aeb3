"""Autograd for kernels, and the backward passes that they cannot serve."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opbench.dispatch import REFERENCE, OpsProxy
from opbench.ops.common.arguments import unreadable


class KernelFunction(torch.autograd.Function):
    """For calls that a checker has accepted. No transform is active then, so `apply` need not look."""

    apply: Any = vars(torch._C._FunctionBase)["apply"]


def needs_reference(upstream: Tensor) -> bool:
    """Whether the gradient must itself be differentiable (`create_graph=True`), or is batched."""
    return torch.is_grad_enabled() or unreadable(upstream) is not None


def reference_gradients(
    proxy: OpsProxy, args: Sequence[Any], needed: Sequence[bool], upstream: Tensor
) -> list[Tensor | None]:
    """The gradient of the op's reference for each argument that is `needed`, by PyTorch's autograd."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view for each argument, so that one tensor passed twice gets two separate gradients.
        args = [arg.view_as(arg) if need else arg for arg, need in zip(args, needed, strict=True)]
        inputs = [arg for arg, need in zip(args, needed, strict=True) if need]
        result = proxy.call_with_backend(REFERENCE, *args)
        found = iter(torch.autograd.grad(result, inputs, upstream, create_graph=create_graph))
    return [next(found) if need else None for need in needed]
