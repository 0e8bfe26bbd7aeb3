"""Turn what a user has (a file, a module, two functions) into proxies."""

import dataclasses
import functools
import importlib
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from opbench.dispatch import OpsProxy, op
from opbench.errors import LoadError, UsageError, describe_error, find_name
from opbench.process.workers import in_phase
from opbench.targets import foreign, kernelbench
from opbench.targets.factories import builtin_ops, is_factory, with_inputs, with_signature
from opbench.targets.foreign import as_proxy
from opbench.targets.op_failures import IN_LOADING
from opbench.targets.scripts import run_file
from opbench.targets.sources import CANDIDATE, Source, is_file

_CANDIDATE_OPTIONS = ("checker", "backward", "reuses_buffers", "deviations")
_OP_OPTIONS = ("variants", "dtypes", "pinned", "constants", "mutates", "rule", "flops", "bytes_moved")


def pair_op(
    reference: Callable[..., Any], candidate: Callable[..., Any], inputs: Any = None, **options: Any
) -> OpsProxy:
    if isinstance(reference, nn.Module):
        options["name"] = options.get("name") or type(reference).__name__
        reference = with_signature(reference, reference.forward)
    for_candidate: Any = {name: options.pop(name) for name in _CANDIDATE_OPTIONS if name in options}
    proxy = op(inputs=inputs if is_factory(inputs) else None, **options)(reference)
    foreign.add_unchecked(proxy, CANDIDATE, candidate, for_candidate)
    vars(proxy)["explain"] = foreign.no_dispatch
    if inputs is None or is_factory(inputs):
        proxy.spec = dataclasses.replace(proxy.spec, states_dtypes="dtypes" in options)
        return proxy
    stated = {name: getattr(proxy.spec, name) for name in _OP_OPTIONS if name in options}
    proxy = with_inputs(proxy, inputs)
    proxy.spec = dataclasses.replace(proxy.spec, **stated)
    return proxy


def split_file_source(source: str) -> tuple[Path, str] | None:
    """(path, all that follows it) for a source that starts with a file; None for any other."""
    place = Source.parse(source).place
    return (Path(place), source[len(place) + 1 :]) if is_file(place) else None


def names_a_module(name: str, ops: Iterable[str]) -> bool:
    """Whether a bare name that is none of `ops` can be imported. Runs no code."""
    package = name.partition(".")[0]
    if (
        name.lower() in map(str.lower, ops)
        or not package.isidentifier()
        or package in sys.stdlib_module_names
    ):
        return False
    return bool(
        package in sys.modules or find_spec(package) or PathFinder.find_spec(package, [str(Path.cwd())])
    )


@in_phase(IN_LOADING)
def load_source(text: str) -> list[OpsProxy]:
    """The ops behind a `Source`. Runs the user's code, and raises LoadError if that fails."""
    source = Source.parse(text)
    try:
        if is_file(source.place) and (problem := kernelbench.load(source)):
            return [problem]
        if "problem" in source.options:
            raise UsageError(f"{text}: problem= goes with the .py file of a solution")
        inputs = _given_inputs(source)
        if is_file(source.place):
            return _ops_of_file(Path(source.place), source.op, inputs)
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        return ops_of_module(importlib.import_module(source.place), source.op, inputs)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        imported = [Path(frame.filename) for frame in frames if frame.name == "<module>"]
        if isinstance(error, UsageError) and not imported:
            raise
        own = [frame for frame in frames if Path(frame.filename) in (*source.files, *imported[:1])]
        place, line, detail = "", "", describe_error(error)
        if own:
            name, number = Path(own[-1].filename).name, own[-1].lineno
            place = f", line {number}" + ("" if own[-1].filename == source.place else f" of {name}")
            line = f"{name}:{number}"
        elif isinstance(error, SyntaxError) and error.filename:  # its message has the place
            line = f"{Path(error.filename).name}:{error.lineno}"
        message = f"cannot load {text}{place}: {detail}"
        if isinstance(error, ModuleNotFoundError) and not imported:  # like a path that does not exist
            raise UsageError(message) from error
        raise LoadError(message, detail, line) from error


def _given_inputs(source: Source) -> Any:
    given = source.options.get("inputs")
    if given is None or not is_file(given):
        return given
    namespace, _ = _execute(Path(given), Path(given).read_bytes())
    if "inputs" not in namespace:
        raise UsageError(f"{given} does not define `inputs`")
    return namespace["inputs"]


def ops_of_module(module: ModuleType, name: str = "", inputs: Any = None) -> list[OpsProxy]:
    """Its ops and proxies, or the one of this attribute or name.

    By its attribute, a lone proxy goes by its class's name. After a second colon, it goes by the attribute's.
    """
    place, namespace = module.__name__, vars(module)
    own = _own_ops(namespace)
    if name.startswith(":"):
        name = name[1:]
    elif name and (hasattr(module, name) or name not in [proxy.name for proxy in own]):
        return [_attribute(module, find_name(f"attribute of {place}", name, dir(module)), inputs)]
    if found := _chosen(place, namespace, own, name, inputs):
        return found
    raise UsageError(f"{place} holds no op, and no proxy with available_backends and call_with_backend")


def _attribute(module: ModuleType, attribute: str, given: Any) -> OpsProxy:
    thing = getattr(module, attribute)
    if not foreign.is_proxy(thing) or (isinstance(thing, OpsProxy) and thing.spec.inputs and given is None):
        return as_proxy(thing)
    inputs = getattr(module, "inputs", None) if given is None else given
    if given is None and is_factory(inputs):
        return as_proxy(thing, inputs)  # under its own name or its class's, which params files use
    return _one(module.__name__, attribute, thing, inputs)


def _one(place: str, name: str, thing: Any, inputs: Any) -> OpsProxy:
    if isinstance(inputs, Mapping):
        inputs = next((own for key, own in inputs.items() if str(key).lower() == name.lower()), None)
    return foreign.with_factories(place, {name: thing}, inputs)[0]


def _own_ops(namespace: Mapping[str, Any]) -> list[OpsProxy]:
    builtins = builtin_ops().values()
    return [v for v in namespace.values() if isinstance(v, OpsProxy) and v not in builtins and v.spec.inputs]


def _chosen(
    place: str, namespace: Mapping[str, Any], own: list[OpsProxy], name: str, given: Any
) -> list[OpsProxy]:
    """The ops to use. Beside `own` ops, a proxy without a factory is left out unless it is named."""
    ops = {proxy.name: proxy for proxy in own}
    if len(ops) < len(set(own)):
        raise UsageError(f"{place} defines two ops of one name; give one another with opbench.op(name=...)")
    others = {key: value for key, value in foreign.proxies_in(namespace).items() if key not in ops}
    inputs = namespace.get("inputs") if given is None else given
    if name and (ops or others):
        name = find_name(f"op in {Path(place).name}", name, [*ops, *others])
        return [
            ops[name] if name in ops and given is None else _one(place, name, (others | ops)[name], inputs)
        ]
    if given is not None:
        return foreign.with_factories(place, others | ops, given) if others or ops else []
    if others and (not ops or isinstance(inputs, Mapping)):
        return [*ops.values(), *foreign.with_factories(place, others, inputs)]
    return list(ops.values())


def _ops_of_file(path: Path, name: str, inputs: Any) -> list[OpsProxy]:
    namespace, extended = _execute(path, path.read_bytes())
    own = list(dict.fromkeys([*_own_ops(namespace), *extended]))
    if CANDIDATE in namespace or not (own or foreign.proxies_in(namespace)):
        if inputs is not None and not isinstance(inputs, Mapping):
            namespace = namespace | {"inputs": inputs}
        own.append(_three_functions(path, namespace))
    return _chosen(str(path), namespace, own, name, inputs)


@functools.cache
def _execute(path: Path, text: bytes) -> tuple[dict[str, Any], list[OpsProxy]]:
    """The file's names, and the built-in ops to which it adds backends."""
    before = {proxy: proxy.backends for proxy in builtin_ops().values()}
    module = run_file(path, text)
    return vars(module), [
        proxy
        for proxy, backends in before.items()
        if proxy.backends is not backends or _was_extended_on_import(proxy, module)
    ]


def _was_extended_on_import(proxy: OpsProxy, module: ModuleType) -> bool:
    """Whether a package's module, which may have been imported earlier, added a backend to a built-in op."""
    package = (module.__package__ or "").partition(".")[0]
    if package in ("", "opbench") or not any(value is proxy for value in vars(module).values()):
        return False
    kernels = (backend.origins[0] for backend in proxy.backends.values() if backend.origins)
    return any(str(getattr(kernel, "__module__", "")).partition(".")[0] == package for kernel in kernels)


def _three_functions(path: Path, namespace: Mapping[str, Any]) -> OpsProxy:
    missing = ["inputs"] * (namespace.get("inputs") is None)
    missing += [name for name in ("reference", CANDIDATE) if not callable(namespace.get(name))]
    if missing:
        raise UsageError(
            f"{path} must define ops with opbench.op(inputs=...), proxies, a KernelBench problem, "
            f"or the functions inputs, reference and candidate; it lacks {', '.join(missing)}"
        )
    options = {name: namespace[name] for name in _OP_OPTIONS + _CANDIDATE_OPTIONS if name in namespace}
    return pair_op(
        namespace["reference"], namespace[CANDIDATE], inputs=namespace["inputs"], name=path.stem, **options
    )
