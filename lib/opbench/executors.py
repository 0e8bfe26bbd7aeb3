"""Executors: backends across ops, the order in which they are tried, and their lazy runners."""

from collections.abc import Callable
from typing import Any, Unpack

from opbench.dispatch import OpsProxy, op
from opbench.dispatch.executors.executor import Executor
from opbench.dispatch.executors.order import always, defaults, merge, use
from opbench.dispatch.executors.registry import deregister, get, register, registered
from opbench.dispatch.registration import Options
from opbench.dispatch.runners import Descriptor, LazyRunner, NotInstalled, Unavailable
from opbench.dispatch.signatures import with_signature
from opbench.dispatch.torch_library.gradients import Differentiable

__all__ = [
    "Descriptor",
    "Differentiable",
    "Executor",
    "LazyRunner",
    "NotInstalled",
    "Unavailable",
    "always",
    "defaults",
    "deregister",
    "get",
    "merge",
    "register",
    "registered",
    "single_op",
    "use",
]


def single_op(
    name: str,
    target: OpsProxy | Callable[..., Any],
    kernel: Callable[..., Any],
    *,
    version: str = "",
    **options: Unpack[Options],
) -> Executor:
    """Make and register an executor with one kernel, and put it first in the default list.

    `target` is an op, or a torch function: the executor's one op then replaces that function.
    """
    executor = Executor(name, version=version)
    if not isinstance(target, OpsProxy):
        target = op(replaces=target)(with_signature(target, kernel))
        executor.operators[target.name] = target
    executor.implement(target, **options)(kernel)
    defaults.add(register(executor))
    return executor
