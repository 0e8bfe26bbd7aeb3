"""Registration of the convolution algorithms, as descriptors of an op."""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from opbench.dispatch import OpsProxy
from opbench.dispatch.signatures import bind
from opbench.ops.common.products import unlike
from opbench.ops.convolution.algorithms import LAYOUTS, Algorithm, Im2col, Vendor
from opbench.ops.convolution.geometry import Geometry, tensors_among

MAX_COLUMN_BYTES = 1 << 31


@dataclass(frozen=True)
class _Op:
    signature: inspect.Signature
    run: Callable[..., Tensor]
    measure: Callable[..., Geometry]
    gradients: Callable[..., Any] | None

    def bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Every argument, by position."""
        whole = len(args) == len(self.signature.parameters) and not kwargs
        return args if whole else bind(self.signature, args, kwargs)[0]


def register_algorithms(
    proxy: OpsProxy,
    run: Callable[..., Tensor],
    measure: Callable[..., Geometry],
    gradients: Callable[..., Any] | None = None,
    backward: bool = True,
) -> None:
    """Register `vendor`, its descriptors and `im2col`.

    `measure(*args)` checks a call and gives its geometry, and the op is `run(algorithm, geometry, *args)`.
    `gradients(upstream, *args)` spares a compiled backward pass from repeating the forward one.
    """
    op = _Op(inspect.signature(proxy._pytorch_fallback), run, measure, gradients)
    for name, kind in (("vendor", Vendor), ("im2col", Im2col)):
        proxy.register_lazy(
            name,
            functools.partial(_load, op, kind),
            checker=functools.partial(_accepts, op, kind),
            static_checker=True,
            automatic=kind is Vendor,
            backward=backward,
            configs=[{"layout": layout} for layout in LAYOUTS] if kind is Vendor else [],
            sources=[Path(__file__).parents[1] / "common"],
        )


def _load(op: _Op, kind: type[Algorithm], /, **config: str) -> Callable[..., Tensor]:
    kernel: Any = functools.partial(_call, op, kind(**config))
    kernel.gradient_rule = op.gradients
    return kernel


def _call(op: _Op, algorithm: Algorithm, /, *args: Any, **kwargs: Any) -> Tensor:
    args = op.bound(args, kwargs)
    return op.run(algorithm, op.measure(*args), *args)


def _accepts(op: _Op, kind: type[Algorithm], /, *args: Any, **kwargs: Any) -> bool | str:
    try:
        args = op.bound(args, kwargs)
        if reason := unlike(*args[:2], *tensors_among(args[2:])):
            return reason
        sizes = op.measure(*args)
    except (TypeError, ValueError) as error:
        return str(error)
    columns = 4 * math.prod((*sizes.x[:2], *sizes.weight[2:], *sizes.result[2:]))
    if kind is Im2col and columns > MAX_COLUMN_BYTES:
        return f"its columns would take {columns / 2**30:.1f} GiB; the limit is {MAX_COLUMN_BYTES >> 30}"
    return True
