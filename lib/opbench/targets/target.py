"""A target: an op described in plain data, so that planning never runs the user's code in this process."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType, NoneType
from typing import Any

import torch

from opbench.dispatch import OpsProxy
from opbench.dispatch.devices import has_card
from opbench.errors import UsageError, find_name
from opbench.process.workers import WorkerDied, run_in_worker
from opbench.targets import foreign, kernelbench, loading
from opbench.targets.cases import as_list, dtype_name, resolve_device, value_label
from opbench.targets.examples import Examples
from opbench.targets.gpu_code import Sign, backend_signs, gpu_queries
from opbench.targets.sources import Source, is_file
from opbench.virtual import activation

LOAD_TIMEOUT = 600.0  # a file may build an extension as it loads
NEEDS_GPU_TO_LOAD = "its file defines it only where there is a GPU"
_TEXT = (str, os.PathLike)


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
    placements: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)  # a cache

    @property
    def probed_shape(self) -> Mapping[str, int]:
        """The shape at which most probes run, and from which the others derive theirs."""
        return self.small_shape or self.dimensions

    def select_device(self, device: Any) -> str:
        return resolve_device(self.home if _is_auto(device) else device)

    def is_split(self, device: Any) -> bool:
        """Whether each backend goes to the CPU or to the virtual GPU, by the code that it holds."""
        return _is_auto(device) and not has_card()

    def load(self) -> OpsProxy:
        """The op itself. Call this in a worker: it may run the user's file."""
        if self.proxy is not None:
            return self.proxy
        assert self.source is not None
        return loading.load_source(self.source)[0]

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


def resolve_targets(
    given: Any, candidate: Any = None, *, inputs: Any = None, base: Path | None = None
) -> list[Target]:
    """Targets from ops, foreign proxies, modules, names, the text of a `Source`, or a list of these.

    With `candidate`, `given` is its reference. Relative paths start at `base` (default: the current folder).
    """
    if isinstance(given, _TEXT) and isinstance(candidate, _TEXT):
        given, candidate = f"{os.fspath(candidate)}:problem={os.fspath(given)}", None
    if candidate is not None:
        return [describe(_pair(given, candidate, inputs))]
    base = base or Path.cwd()
    items = kernelbench.paired(list(given), base) if isinstance(given, (list, tuple)) else [given]
    return _without_repeats(target for item in items for target in _resolve(item, inputs, base))


def _pair(given: Any, candidate: Any, inputs: Any) -> OpsProxy:
    if not (callable(given) and callable(candidate)):
        raise UsageError("the reference and the candidate must both be functions, or both KernelBench files")
    if not isinstance(given, OpsProxy):
        return loading.pair_op(given, candidate, inputs, name=getattr(given, "name", None))
    proxy = loading.as_proxy(given, inputs)
    pair = loading.pair_op(proxy._pytorch_fallback, candidate, name=proxy.name)
    pair.spec = proxy.spec
    return pair


def _resolve(item: Any, inputs: Any, base: Path) -> list[Target]:
    if isinstance(item, Target):
        return [item]
    if isinstance(item, ModuleType) and not foreign.is_proxy(item):
        return [describe(proxy) for proxy in loading.ops_of_module(item, inputs=inputs)]
    builtins = loading.builtin_ops()
    if isinstance(item, _TEXT):
        text = os.fspath(item).strip()
        if ":" in text or is_file(text) or loading.names_a_module(text, builtins):
            return describe_in_worker(_describe_source, _located(text, inputs, base))
        item = builtins[find_name("op", text, builtins)]
    proxy = loading.as_proxy(item, inputs)
    return [describe(proxy, proxy.name if builtins.get(proxy.name) is proxy else None)]


def _located(text: str, inputs: Any, base: Path) -> str:
    if inputs is not None and not isinstance(inputs, _TEXT):
        raise UsageError(
            f"{text} is loaded in another process, so inputs= must be a built-in op's name or a .py file. "
            "With any other inputs, pass the module or the proxy itself"
        )
    source = Source.parse(text if inputs is None else f"{text}:inputs={os.fspath(inputs)}")
    source = source.moved(lambda path: (base / path).resolve())
    for path in source.files:
        if not path.is_file():
            raise UsageError(f"no such file: {path}")
    return str(source)


def describe_in_worker(job: Callable[..., Iterable[Target]], source: str, *args: Any) -> list[Target]:
    """The targets that `job(source, *args)` loads. Code that asks for a GPU gets the virtual one."""
    targets, problem, wants_gpu = _loaded(job, source, args, virtual=False)
    if wants_gpu and not torch.cuda.is_available():
        if not (why := activation.why_unavailable()):
            with_gpu, later_problem, _ = _loaded(job, source, args, virtual=True)
            targets, problem = _merged(targets, with_gpu), problem and later_problem
        elif problem:
            problem += f"\nIt was not tried on the virtual GPU, which is unavailable: {why}"
    if problem:
        raise UsageError(problem)
    return targets


def _loaded(job: Any, source: str, args: Any, virtual: bool) -> tuple[list[Target], str, bool]:
    try:
        (answer,) = run_in_worker(_load_watching, job, source, args, timeout=LOAD_TIMEOUT, virtual=virtual)
    except WorkerDied as death:
        return [], f"cannot load {source}: {death.reason}", False
    return answer


def _load_watching(job: Any, source: str, args: Any) -> Iterator[tuple[list[Target], str, bool]]:
    """The targets, or what went wrong, and whether the user's code may want a GPU."""
    with gpu_queries() as queries:
        try:
            yield list(job(source, *args)), "", bool(queries)
        except UsageError as error:
            needs_no_gpu = isinstance(
                error.__cause__, (SyntaxError, NameError, ModuleNotFoundError, NoneType)
            )
            yield [], str(error), bool(queries) or not needs_no_gpu


def _merged(without_gpu: list[Target], with_gpu: list[Target]) -> list[Target]:
    merged = {target.name: target for target in without_gpu}
    for target in with_gpu:
        known = merged[target.name].backends if target.name in merged else {}
        backends = {
            name: replace(known[name], gpu_code=max(backend.gpu_code, Sign.POSSIBLE))
            if name in known
            else replace(backend, devices=("cuda",), needs_gpu_to_load=True)
            for name, backend in target.backends.items()
        }
        others = {name: backend for name, backend in known.items() if name not in backends}
        only_on_cpu = {name: replace(backend, devices=("cpu",)) for name, backend in others.items()}
        merged[target.name] = replace(merged.get(target.name, target), backends=only_on_cpu | backends)
    return list(merged.values())


def _describe_source(text: str) -> Iterator[Target]:
    proxies, source = loading.load_source(text), Source.parse(text)
    for proxy in proxies:
        if len(proxies) > 1 or not (source.op or is_file(source.place)):
            source = replace(source, op=proxy.name)
            if not is_file(source.place) and loading.load_source(str(source))[0].name != proxy.name:
                source = replace(source, op=f":{proxy.name}")
        yield replace(describe(proxy, str(source)), proxy=None)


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
    dtypes, has_batch_rule = tuple(map(dtype_name, spec.dtypes)), spec.batch_rule is not None
    target = Target(proxy.name, source, spec.dimensions, variants, dtypes, backends, has_batch_rule, proxy)
    if isinstance(spec.inputs, kernelbench.Problem):
        fixed = tuple(name for name in spec.dimensions if name not in spec.inputs.input_sizes)
        return replace(target, small_shape=spec.inputs.small_sizes(), fixed=fixed)
    if isinstance(spec.inputs, Examples) and source is None:
        return replace(target, home=spec.inputs.device)
    return target


def _without_repeats(targets: Iterable[Target]) -> list[Target]:
    by_name: dict[str, Target] = {}
    for target in targets:
        other = by_name.setdefault(target.name, target)
        if other.source == target.source and other.proxy is target.proxy:
            continue
        # A file that adds backends to a built-in op stands in for it.
        plain, extended = sorted((other, target), key=lambda t: t.source != t.name)
        if plain.source != plain.name or not set(plain.backends) <= set(extended.backends):
            raise UsageError(
                f"two targets define an op named {target.name!r}: {other.source} and {target.source}"
            )
        by_name[target.name] = extended
    return list(by_name.values())
