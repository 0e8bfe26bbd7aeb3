"""Turn what a user has (a file, an import path, two functions, a foreign proxy) into proxies."""

import dataclasses
import functools
import hashlib
import importlib
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from opbench.dispatch import REFERENCE, OpsProxy, op
from opbench.dispatch.decorator import FunctionOp
from opbench.dispatch.registration import make_backends
from opbench.dispatch.runners import Ready
from opbench.harness.errors import UsageError, describe_error, find_name

CANDIDATE = "candidate"
_CANDIDATE_OPTIONS = ("checker", "backward", "deviations")
_OP_OPTIONS = ("variants", "dtypes", "pinned", "constants", "mutates", "rule", "flops", "bytes_moved")


def builtin_ops() -> dict[str, OpsProxy]:
    from opbench import ops

    return {name: getattr(ops, name) for name in ops.__all__}


def pair_op(reference: Callable[..., Any], candidate: Callable[..., Any], **options: Any) -> OpsProxy:
    for_candidate: Any = {name: options.pop(name) for name in _CANDIDATE_OPTIONS if name in options}
    proxy = op(**options)(reference)
    # It only ever gets what the factory makes, so it need not take the reference's other arguments.
    proxy._replace_backends(
        CANDIDATE, make_backends(proxy, CANDIDATE, Ready(candidate), for_candidate, checked=False)
    )
    vars(proxy)["explain"] = _no_dispatch
    return proxy


def _no_dispatch(*args: Any, **kwargs: Any) -> dict[str, str]:
    """For a proxy made only to hold someone's functions: its order says nothing of what their calls get."""
    return {}


def as_proxy(thing: Any, inputs: Callable[..., Any] | None = None) -> OpsProxy:
    """`thing` as one of our proxies, with `inputs` as its factory if given. `thing` is left as it is."""
    if isinstance(thing, OpsProxy):
        return thing if inputs is None else _with_inputs(thing, inputs)
    if not (hasattr(thing, "available_backends") and hasattr(thing, "call_with_backend")):
        raise UsageError(
            f"{thing!r} is not an op: give an op, a proxy with available_backends and call_with_backend, "
            "or a reference and a candidate"
        )
    listed = thing.available_backends
    names = list(listed() if callable(listed) else listed)
    if REFERENCE not in names:
        raise UsageError(f"{thing!r} has no {REFERENCE!r} backend to serve as the reference; it has {names}")
    name = getattr(thing, "__name__", None) or type(thing).__name__
    proxy = op(inputs=inputs, name=name)(functools.partial(thing.call_with_backend, REFERENCE))
    for backend in names:
        if backend != REFERENCE:
            proxy.register(backend)(functools.partial(thing.call_with_backend, backend))
    vars(proxy)["explain"] = getattr(thing, "explain", _no_dispatch)
    return proxy


def _with_inputs(proxy: OpsProxy, inputs: Callable[..., Any]) -> OpsProxy:
    # The variants belong to the factory that is being replaced.
    variants = proxy.spec.variants if inputs is proxy.spec.inputs else {}
    spec = dataclasses.replace(proxy.spec, inputs=inputs, variants=variants)
    copy = FunctionOp(proxy._pytorch_fallback, spec, proxy.name)
    copy._backends = dict(proxy.backends)
    vars(copy)["explain"] = proxy.explain
    return copy


def split_file_source(source: str) -> tuple[Path, str] | None:
    """(path, op name or "") for "file.py" and "file.py:op"; None for any other source."""
    if source.lower().endswith(".py"):
        return Path(source), ""
    path, _, name = source.rpartition(":")
    return (Path(path), name) if path.lower().endswith(".py") else None


def load_source(source: str) -> list[OpsProxy]:
    """The ops behind "file.py", "file.py:op" or "module:attribute". Runs the user's code."""
    try:
        if not (parts := split_file_source(source)):
            return [_load_attribute(source)]
        path, name = parts
        ops = _load_file(path, path.read_bytes())
        return [ops[find_name(f"op in {path.name}", name, ops)]] if name else list(ops.values())
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot load {source}{_line_in(source, error)}: {describe_error(error)}") from error


def _line_in(source: str, error: BaseException) -> str:
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if source.startswith(f.filename)]
    return f", line {lines[-1]}" if lines else ""


def _load_attribute(source: str) -> OpsProxy:
    module_name, _, attribute = source.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    module = importlib.import_module(module_name)
    thing = getattr(module, find_name(f"attribute of {module_name}", attribute, dir(module)))
    has_inputs = isinstance(thing, OpsProxy) and thing.spec.inputs is not None
    return as_proxy(thing, None if has_inputs else getattr(module, "inputs", None))


@functools.cache
def _load_file(path: Path, text: bytes) -> dict[str, OpsProxy]:
    builtins = {proxy: proxy.backends for proxy in builtin_ops().values()}
    namespace = vars(_execute(path, text))
    found = [v for v in namespace.values() if isinstance(v, OpsProxy) and v not in builtins and v.spec.inputs]
    found += [proxy for proxy, backends in builtins.items() if proxy.backends is not backends]
    if CANDIDATE in namespace or not found:
        found.append(_three_functions(path, namespace))
    ops = {proxy.name: proxy for proxy in found}
    if len(ops) < len(set(found)):
        raise UsageError(f"{path} defines two ops of one name; give one another with opbench.op(name=...)")
    return ops


def _execute(path: Path, text: bytes) -> ModuleType:
    module = ModuleType(f"opbench_target_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.parent))  # as for a script: the file may import its neighbours
    exec(compile(text, str(path), "exec"), vars(module))
    return module


def _three_functions(path: Path, namespace: Mapping[str, Any]) -> OpsProxy:
    missing = [name for name in ("inputs", "reference", CANDIDATE) if not callable(namespace.get(name))]
    if missing:
        raise UsageError(
            f"{path} must define ops with opbench.op(inputs=...), or the functions inputs, reference "
            f"and candidate; it lacks {', '.join(missing)}"
        )
    options = {name: namespace[name] for name in _OP_OPTIONS + _CANDIDATE_OPTIONS if name in namespace}
    return pair_op(
        namespace["reference"], namespace[CANDIDATE], inputs=namespace["inputs"], name=path.stem, **options
    )
