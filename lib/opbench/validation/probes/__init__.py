"""The table of probes. A probe raises a Fault if the backend goes wrong."""

from collections.abc import Callable
from functools import partial

from opbench.validation.probes import (
    arguments,
    batch,
    contracts,
    fakes,
    gpu,
    gradients,
    random_ops,
    scale,
    training,
    vmap,
)
from opbench.validation.probes.inputs import layout_probe, plain, value_probe
from opbench.validation.probes.layouts import LAYOUTS
from opbench.validation.probes.values import VALUES
from opbench.validation.trial import Trial

Probe = Callable[[Trial], None]

SHAPE_KINDS = ("empty", "one", "odd", "block", "long", "mixed", "given")

PROBES: dict[str, Probe] = {
    "base": plain,
    **{f"shape.{kind}": plain for kind in SHAPE_KINDS},
    **{f"layout.{kind}": partial(layout_probe, kind) for kind in LAYOUTS},
    **{f"values.{kind}": partial(value_probe, kind) for kind in VALUES},
    **{f"argument.{kind}": partial(arguments.argument_probe, kind) for kind in arguments.ARGUMENTS},
    "gradient.all": gradients.all_gradients,
    "gradient.partial": gradients.partial_gradients,
    "gradient.two_forwards": gradients.two_forwards,
    "gradient.twice": gradients.backward_twice,
    "gradient.second": training.second_derivatives,
    **{f"upstream.{kind}": partial(gradients.upstream_probe, kind) for kind in LAYOUTS},
    "contract.repeat": contracts.repeat,
    "contract.stale": contracts.stale,
    "contract.state": contracts.other_settings,
    "contract.random": random_ops.many_draws,
    "contract.fake": fakes.fakes,
    "contract.autocast": training.under_autocast,
    "contract.memory": training.kept_memory,
    "contract.batch": batch.batch_invariance,
    "vmap.in_dims": vmap.each_in_dims,
    "vmap.nested": vmap.nested,
    "gpu.stream": gpu.side_stream,
    "gpu.huge": gpu.huge,
    "gpu.stride": scale.far_rows,
    "gpu.grid": scale.long_grid,
    "gpu.overflow": scale.huge_tensors,
    "gpu.masked_load": gpu.masked_loads,
    "gpu.emulated": plain,
}
