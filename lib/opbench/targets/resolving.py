"""Turn whatever a user passes to `check` or `bench` into targets, loading files in a worker."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from numbers import Real
from pathlib import Path
from types import ModuleType, NoneType
from typing import Any

import torch

from opbench.dispatch import OpsProxy
from opbench.errors import UsageError, find_name, picklable
from opbench.process.workers import WorkerDied, run_in_worker
from opbench.targets import borrowing, deaths, foreign, kernelbench, loading
from opbench.targets.gpu_code import Sign, gpu_queries
from opbench.targets.op_failures import OpState
from opbench.targets.sources import CANDIDATE, Source, is_file
from opbench.targets.target import Target, describe
from opbench.text import printable
from opbench.virtual import activation

LOAD_TIMEOUT = 600.0  # for builds as a file loads, and for all of its loading where no `timeout` applies
_TEXT = (str, os.PathLike)
_Loaded = tuple[list[Target], UsageError | None, bool]


def resolve_targets(
    given: Any,
    candidate: Any = None,
    *,
    inputs: Any = None,
    base: Path | None = None,
    timeout: float | None = None,
) -> list[Target]:
    """Targets from ops, foreign proxies, modules, names, the text of a `Source`, or a list of these.

    With `candidate`, `given` is its reference. Relative paths start at `base` (default: the current folder).
    `timeout` is the user's own limit for loading a file, if there is one.
    """
    if timeout is not None and not (isinstance(timeout, Real) and timeout > 0):
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if isinstance(given, _TEXT) and isinstance(candidate, _TEXT):
        given, candidate = f"{os.fspath(candidate)}:problem={os.fspath(given)}", None
    if candidate is not None:
        return [describe(_pair(given, candidate, inputs))]
    base = base or Path.cwd()
    items = kernelbench.paired(list(given), base) if isinstance(given, (list, tuple)) else [given]
    return _without_repeats(target for item in items for target in _resolve(item, inputs, base, timeout))


def _pair(given: Any, candidate: Any, inputs: Any) -> OpsProxy:
    if not (callable(given) and callable(candidate)):
        raise UsageError("the reference and the candidate must both be functions, or both KernelBench files")
    if not isinstance(given, OpsProxy):
        return loading.pair_op(given, candidate, inputs, name=getattr(given, "name", None))
    proxy = loading.as_proxy(given, inputs)
    pair = loading.pair_op(proxy._pytorch_fallback, candidate, name=proxy.name)
    pair.spec = proxy.spec
    pair._add(borrowing.in_order_of(proxy._pytorch_fallback, pair.backends[CANDIDATE]))
    return pair


def _resolve(item: Any, inputs: Any, base: Path, timeout: float | None) -> list[Target]:
    if isinstance(item, Target):
        return [replace(item, state=OpState())]  # it may get more time than at its last use
    if isinstance(item, ModuleType) and not foreign.is_proxy(item):
        return [describe(proxy) for proxy in loading.ops_of_module(item, inputs=inputs)]
    builtins = loading.builtin_ops()
    if isinstance(item, _TEXT):
        text = os.fspath(item).strip()
        if ":" in text or is_file(text) or loading.names_a_module(text, builtins):
            return describe_in_worker(_describe_source, _located(text, inputs, base), timeout=timeout)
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


def describe_in_worker(
    job: Callable[..., Iterable[Target]], source: str, *args: Any, timeout: float | None = None
) -> list[Target]:
    """The targets that `job(source, *args)` loads. Code that asks for a GPU gets the virtual one."""
    targets, problem, wants_gpu = _loaded(job, source, args, timeout or LOAD_TIMEOUT, virtual=False)
    if wants_gpu and not torch.cuda.is_available():
        if not (why := activation.why_unavailable()):
            with_gpu, later_problem, _ = _loaded(job, source, args, timeout or LOAD_TIMEOUT, virtual=True)
            targets, problem = _merged(targets, with_gpu), problem and later_problem
        elif problem:
            problem.args = (f"{problem}\nIt was not tried on the virtual GPU, which is unavailable: {why}",)
    if problem:
        raise problem
    return targets


def _loaded(job: Any, source: str, args: Any, timeout: float, virtual: bool) -> _Loaded:
    notice = printable(f"Still loading {source}, which may take up to {timeout:g} s, not counting builds.")
    try:
        (answer,) = run_in_worker(
            _load_watching,
            job,
            source,
            args,
            timeout=timeout,
            virtual=virtual,
            notice=notice,
            build_seconds=LOAD_TIMEOUT,
        )
    except WorkerDied as death:
        return [], deaths.load_error(source, death), False
    return answer


def _load_watching(job: Any, source: str, args: Any) -> Iterator[_Loaded]:
    """The targets, or what went wrong, and whether the user's code may want a GPU."""
    with gpu_queries() as queries:
        try:
            yield list(job(source, *args)), None, bool(queries)
        except UsageError as error:
            needs_no_gpu = isinstance(
                error.__cause__, (SyntaxError, NameError, ModuleNotFoundError, UsageError, NoneType)
            )
            yield [], picklable(error), bool(queries) or not needs_no_gpu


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
