"""A target: an op described in plain data, so that planning never runs the user's code in this process."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from opbench.dispatch import OpsProxy
from opbench.harness import loading
from opbench.harness.cases import as_list, dtype_name, value_label
from opbench.harness.errors import UsageError, find_name
from opbench.harness.workers import WorkerDied, run_in_worker

LOAD_TIMEOUT = 600.0  # a file may build an extension as it loads


@dataclass(frozen=True)
class BackendInfo:
    name: str
    devices: tuple[str, ...] | None
    automatic: bool
    compiles_per_shape: bool
    deviations: Mapping[str, str]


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


def resolve_targets(
    given: Any,
    candidate: Callable[..., Any] | None = None,
    *,
    inputs: Callable[..., Any] | None = None,
    base: Path | None = None,
) -> list[Target]:
    """Targets from ops, foreign proxies, names, "module:attribute", .py files, or a list of these.

    With `candidate`, `given` is its reference. Relative paths start at `base` (default: the current folder).
    """
    if candidate is not None:
        if not (callable(given) and callable(candidate)):
            raise UsageError("the reference and the candidate must both be functions")
        reference = given._pytorch_fallback if isinstance(given, OpsProxy) else given
        pair = loading.pair_op(reference, candidate, inputs=inputs, name=getattr(given, "name", None))
        if isinstance(given, OpsProxy):
            pair.spec = loading.as_proxy(given, inputs).spec
        return [describe(pair)]
    items = given if isinstance(given, (list, tuple)) else [given]
    return _without_repeats(target for item in items for target in _resolve(item, inputs, base))


def _resolve(item: Any, inputs: Callable[..., Any] | None, base: Path | None) -> list[Target]:
    if isinstance(item, Target):
        return [item]
    builtins = loading.builtin_ops()
    if isinstance(item, (str, os.PathLike)):
        source = os.fspath(item).strip()
        if ":" in source or loading.split_file_source(source):
            if inputs is not None:
                raise UsageError(
                    f"{source} brings its own input factory; inputs= goes with functions and proxies"
                )
            return _describe_elsewhere(_absolute(source, base))
        item = builtins[find_name("op", source, builtins)]
    proxy = loading.as_proxy(item, inputs)
    return [describe(proxy, proxy.name if builtins.get(proxy.name) is proxy else None)]


def _absolute(source: str, base: Path | None) -> str:
    if not (parts := loading.split_file_source(source)):
        return source
    path = ((base or Path.cwd()) / parts[0].expanduser()).resolve()
    if not path.is_file():
        raise UsageError(f"no such file: {path}")
    return f"{path}:{parts[1]}" if parts[1] else str(path)


def _describe_elsewhere(source: str) -> list[Target]:
    try:
        return list(run_in_worker(_describe_source, source, timeout=LOAD_TIMEOUT))
    except WorkerDied as death:
        raise UsageError(f"cannot load {source}: {death.reason}") from None


def _describe_source(source: str) -> Iterator[Target]:
    proxies = loading.load_source(source)
    for proxy in proxies:
        target = describe(proxy, source if len(proxies) == 1 else f"{source}:{proxy.name}")
        yield replace(target, proxy=None)


def describe(proxy: OpsProxy, source: str | None = None) -> Target:
    spec = proxy.spec
    if spec.inputs is None:
        raise UsageError(
            f"{proxy.name} has no input factory: pass inputs=, a function (dtype, device, **sizes)"
        )
    variants = {name: tuple(map(value_label, values)) for name, values in spec.variants.items()}
    for name, labels in variants.items():
        if len(set(labels)) < len(labels):
            raise UsageError(f"variant {name!r} of {proxy.name} has values that print alike: {labels}")
    backends = {
        name: BackendInfo(name, b.devices, b.automatic, b.compiles_per_shape, b.deviations)
        for name, b in proxy.backends.items()
    }
    dtypes, has_batch_rule = tuple(map(dtype_name, spec.dtypes)), spec.batch_rule is not None
    return Target(proxy.name, source, spec.dimensions, variants, dtypes, backends, has_batch_rule, proxy)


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
