"""Registration of the convolution algorithms, as descriptors of an op."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from opbench.dispatch import OpsProxy
from opbench.ops.common.products import unlike
from opbench.ops.convolution.algorithms import LAYOUTS, Algorithm, Im2col, Vendor
from opbench.ops.convolution.geometry import Geometry, tensors_among

MAX_COLUMN_BYTES = 1 << 31


def register_algorithms(
    proxy: OpsProxy,
    run: Callable[..., Tensor],
    measure: Callable[..., Geometry],
    gradient: Callable[..., Any] | None = None,
    backward: bool = True,
    vendor_deviations: dict[str, str] | None = None,
) -> None:
    """Register `vendor`, its descriptors and `im2col`.

    `measure(*args)` checks a call and gives its geometry, and the op is `run(algorithm, geometry, *args)`.
    """
    for name, kind in (("vendor", Vendor), ("im2col", Im2col)):
        proxy.register_lazy(
            name,
            functools.partial(_load, run, measure, kind),
            checker=functools.partial(_accepts, measure, kind),
            static_checker=True,
            automatic=kind is Vendor,
            gradient=gradient,
            backward=backward,
            deviations=(vendor_deviations or {}) if kind is Vendor else {},
            configs=[{"layout": layout} for layout in LAYOUTS] if kind is Vendor else [],
            sources=[Path(__file__).parents[1] / "common"],
        )


def vendor_checker(measure: Callable[..., Geometry]) -> Callable[..., bool | str]:
    """Make the checker of a backend that takes what the vendor's library takes."""
    return functools.partial(_accepts, measure, Vendor)


def _load(run: Any, measure: Any, kind: type[Algorithm], /, **config: str) -> Callable[..., Tensor]:
    algorithm = kind(**config)
    return lambda *args: run(algorithm, measure(*args), *args)


def _accepts(measure: Callable[..., Geometry], kind: type[Algorithm], /, *args: Any) -> bool | str:
    try:
        if reason := unlike(*args[:2], *tensors_among(args[2:])):
            return reason
        sizes = measure(*args)
    except (TypeError, ValueError) as error:
        return str(error)
    columns = 4 * math.prod((*sizes.x[:2], *sizes.weight[2:], *sizes.result[2:]))
    if kind is Im2col and columns > MAX_COLUMN_BYTES:
        return f"its columns would take {columns / 2**30:.1f} GiB; the limit is {MAX_COLUMN_BYTES >> 30}"
    return True
