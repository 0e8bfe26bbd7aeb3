"""A target: an op described in plain data, so that planning never runs the user's code in this process."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from opbench.dispatch import OpsProxy
from opbench.dispatch.devices import has_card
from opbench.errors import UsageError, find_name
from opbench.targets import kernelbench, loading
from opbench.targets.cases import as_list, dtype_name, resolve_device, value_label
from opbench.targets.examples import examples_behind
from opbench.targets.gpu_code import Sign, backend_signs
from opbench.targets.keywords import taking_flat_tuples
from opbench.targets.modules.given import module_behind, with_weights
from opbench.targets.op_failures import OpState
from opbench.targets.sources import CANDIDATE, Source

NEEDS_GPU_TO_LOAD = "its file defines it only where there is a GPU"


@dataclass(frozen=True)
class BackendInfo:
    name: str
    devices: tuple[str, ...] | None
    automatic: bool
    compiles_per_shape: bool
    deviations: Mapping[str, str]
    gpu_code: Sign = Sign.NONE  # in its own code, the reference or the input factory
    needs_gpu_to_load: bool = False  # its file defines it only where torch has a CUDA device


@dataclass(frozen=True)
class Target:
    name: str
    source: str | None  # how a command line names it; None for an op that lives only in this process
    dimensions: Mapping[str, int]
    variants: Mapping[str, tuple[str, ...]]  # labels of the values
    dtypes: tuple[str, ...]
    backends: Mapping[str, BackendInfo]
    has_batch_rule: bool = False
    proxy: OpsProxy | None = field(default=None, compare=False, repr=False)
    small_shape: Mapping[str, int] | None = None  # for probes, where `dimensions` are too large for them
    fixed: tuple[str, ...] = ()  # dimensions that no probe changes
    home: str | None = None  # the device that `auto` means, where example arguments have one
    note: str = ""  # for the candidate's rows
    own_reference: str = ""  # the candidate's name, if it is the reference function itself
    placements: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)  # a cache
    grown: dict[str, int] = field(default_factory=dict, compare=False)  # `small_shape`, once tried
    state: OpState = field(default_factory=OpState, compare=False, repr=False)

    @property
    def probed_shape(self) -> Mapping[str, int]:
        """The shape at which most probes run, and from which the others derive theirs."""
        return self.grown or self.small_shape or self.dimensions

    def select_device(self, device: Any) -> str:
        return resolve_device(self.home if _is_auto(device) else device)

    def is_split(self, device: Any) -> bool:
        """Whether each backend goes to the CPU or to the virtual GPU, by the code that it holds."""
        return _is_auto(device) and not has_card()

    def is_loadable(self, backend: str) -> bool:
        """Whether another process finds this backend by `source`. Not if a notebook or script defined it."""
        origins = self.proxy.backends[backend].origins if self.proxy else ()
        in_main = any(getattr(origin, "__module__", "") == "__main__" for origin in origins)
        return self.source is not None and not in_main

    def load(self) -> OpsProxy:
        """The op itself. Call this in a worker: it may run the user's file."""
        proxy = self.proxy
        if proxy is None:
            assert self.source is not None
            proxy = loading.load_source(self.source)[0]
        return taking_flat_tuples(with_weights(proxy))

    def select_backends(self, names: Any = None) -> list[str]:
        """The named backends, or all of them, in dispatch order."""
        if names is None:
            return list(self.backends)
        wanted = {find_name(f"backend of {self.name}", name, self.backends) for name in as_list(names)}
        return [name for name in self.backends if name in wanted]

    def select_dtypes(self, dtypes: Any = None) -> list[str]:
        return list(dict.fromkeys(map(dtype_name, as_list(self.dtypes if dtypes is None else dtypes))))


def _is_auto(device: Any) -> bool:
    return device is None or str(device).strip().lower() == "auto"


def describe(proxy: OpsProxy, source: str | None = None) -> Target:
    spec = proxy.spec
    if spec.inputs is None:
        raise UsageError(
            f"{proxy.name} has no input factory: pass inputs=, a function (dtype, device, **sizes), "
            "a tuple of example arguments, or the name of a built-in op to borrow from"
        )
    variants = {name: tuple(map(value_label, values)) for name, values in spec.variants.items()}
    for name, labels in variants.items():
        if len(set(labels)) < len(labels):
            raise UsageError(f"variant {name!r} of {proxy.name} has values that print alike: {labels}")
    signs = {} if has_card() else backend_signs(proxy, Source.parse(source).files if source else [])
    backends = {
        name: BackendInfo(
            name, b.devices, b.automatic, b.compiles_per_shape, b.deviations, signs.get(name, Sign.NONE)
        )
        for name, b in proxy.backends.items()
    }
    dtypes = tuple(map(dtype_name, with_weights(proxy).spec.dtypes))
    has_batch_rule = spec.batch_rule is not None
    target = Target(proxy.name, source, spec.dimensions, variants, dtypes, backends, has_batch_rule, proxy)
    target = replace(target, note=proxy.spec.note)  # `with_weights` sets it
    candidate = proxy.backends.get(CANDIDATE)
    references = proxy._pytorch_fallback, module_behind(proxy._pytorch_fallback)
    if candidate and any(origin is each for origin in candidate.origins[:1] for each in references):
        target = replace(target, own_reference=candidate.name)
    if isinstance(spec.inputs, kernelbench.Problem):
        fixed = tuple(name for name in spec.dimensions if name not in spec.inputs.input_sizes)
        return replace(target, small_shape=spec.inputs.small_sizes(), fixed=fixed)
    if (examples := examples_behind(spec.inputs)) and source is None:
        return replace(target, home=examples.device)
    return target
