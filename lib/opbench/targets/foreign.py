"""Someone's own proxies: objects with `available_backends` and `call_with_backend`."""

import functools
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch

from opbench.dispatch import REFERENCE, OpsProxy, op
from opbench.dispatch.backend import Kernel
from opbench.dispatch.registration import Options, make_backends
from opbench.dispatch.runners import Ready
from opbench.errors import UsageError, find_name
from opbench.targets.factories import builtin_ops, with_inputs, with_signature


def is_proxy(thing: Any) -> bool:
    try:
        return hasattr(thing, "available_backends") and hasattr(thing, "call_with_backend")
    except Exception:  # a lazy module or a configuration may raise anything for a name that it lacks
        return False


def as_proxy(thing: Any, inputs: Any = None, name: str | None = None) -> OpsProxy:
    """`thing` as one of our proxies, with these `inputs` if given. `thing` is left as it is."""
    if not is_proxy(thing):
        raise UsageError(
            f"{thing!r} is not an op: give an op, a proxy with available_backends and call_with_backend, "
            "or a reference and a candidate"
        )
    proxy = thing if isinstance(thing, OpsProxy) else _adopt(thing)
    return proxy if inputs is None else with_inputs(proxy, inputs, name)


def _adopt(thing: Any) -> OpsProxy:
    listed = thing.available_backends
    names = list(listed() if callable(listed) else listed)
    if REFERENCE not in names:
        raise UsageError(f"{thing!r} has no {REFERENCE!r} backend to serve as the reference; it has {names}")
    reference: Kernel = functools.partial(thing.call_with_backend, REFERENCE)
    if callable(fallback := getattr(thing, "_pytorch_fallback", None)):
        reference = with_signature(reference, fallback)
    proxy = op(name=getattr(thing, "__name__", None) or type(thing).__name__)(reference)
    # Without a GPU, whatever it calls available may run on the CPU, even under the name `triton`.
    options: Options = {} if torch.cuda.is_available() else {"devices": ("cpu", "cuda")}
    for name in names:
        if name != REFERENCE:
            add_unchecked(proxy, name, functools.partial(thing.call_with_backend, name), options)
    vars(proxy)["explain"] = getattr(thing, "explain", no_dispatch)
    return proxy


def add_unchecked(proxy: OpsProxy, name: str, kernel: Kernel, options: Options) -> None:
    """Add a backend without checking its signature, since it only gets what the factory makes."""
    proxy._replace_backends(name, make_backends(proxy, name, Ready(kernel), options, checked=False))


def no_dispatch(*args: Any, **kwargs: Any) -> dict[str, str]:
    """An `explain` that says nothing, for a proxy that only holds someone's functions."""
    return {}


def proxies_in(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """The proxies that lack an input factory, each under the first name that it has."""
    found: dict[int, tuple[str, Any]] = {}
    for name, value in sorted(namespace.items(), key=lambda item: item[0].startswith("_")):
        has_inputs = isinstance(value, OpsProxy) and value.spec.inputs is not None
        if not (isinstance(value, (type, ModuleType)) or has_inputs) and is_proxy(value):
            found.setdefault(id(value), (name, value))
    return dict(found.values())


def with_factories(place: str, proxies: Mapping[str, Any], inputs: Any) -> list[OpsProxy]:
    """The proxies with `inputs`: one for all, a mapping by name, or None for the like-named built-in's."""
    if isinstance(inputs, Mapping):
        chosen = {find_name(f"proxy in {place}", name, proxies): own for name, own in inputs.items()}
    elif inputs is not None:
        chosen = dict.fromkeys(proxies, inputs)
    elif lacking := [name for name in proxies if name.lower() not in builtin_ops()]:
        raise UsageError(
            f"{place} has no input factory for {', '.join(lacking)}. Borrow a built-in op's, as in "
            f"{place}:{lacking[0]}:inputs=rmsnorm, or give inputs=FILE.py, where `inputs` is a "
            "function (dtype, device, **sizes) or a dict with one for each proxy"
        )
    else:
        chosen = {name: name for name in proxies}
    if missing := [name for name, own in chosen.items() if own is None]:
        raise UsageError(f"the input factory for {missing[0]} in {place} is None")
    return [as_proxy(proxies[name], own, name) for name, own in chosen.items()]
