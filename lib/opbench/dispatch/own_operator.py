"""An operator that an executor brings itself: a kernel and a description of its results, but no reference."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from opbench._compat.dispatcher import maybe_get_fake_mode
from opbench.dispatch.backend import REFERENCE, Backend
from opbench.dispatch.decorator import FunctionOp
from opbench.dispatch.executors.executor import Executor
from opbench.dispatch.proxy import OpsProxy
from opbench.dispatch.replacing import replacements
from opbench.dispatch.runners import Kernel
from opbench.dispatch.signatures import conform, signature_of
from opbench.dispatch.spec import OpSpec
from opbench.tensors import tensors_in


class OwnOperator(FunctionOp):
    """An op whose reference only gives the shapes of its results, and raises on real tensors."""

    def __init__(
        self,
        executor: str,
        kernel: Kernel,
        name: str | None,
        meta: Callable[..., Any] | None,
        like: OpsProxy | None,
        replaces: Any,
    ) -> None:
        name = name or getattr(kernel, "__name__", type(kernel).__name__)
        if like is not None:
            described = like._pytorch_fallback
            shapes, spec = described, OpSpec(mutates=like.spec.mutates)
        else:
            assert meta is not None
            described = kernel
            shapes, spec = conform(meta, signature_of(kernel), f"the meta function of {name}"), OpSpec()

        @functools.wraps(described)  # its annotations give the op's schema
        def reference(*args: Any, **kwargs: Any) -> Any:
            if not any(t.is_meta or maybe_get_fake_mode(t) for t in tensors_in((args, kwargs))):
                answers = self.explain(*args, **kwargs)
                raise RuntimeError(
                    f"{name} has no reference, and its executor {executor!r} does not serve this call: "
                    f"{answers.get(executor, 'it is not registered')}"
                )
            return shapes(*args, **kwargs)

        for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(reference, attribute, getattr(kernel, attribute, name))
        vars(reference)["shapes_only"] = True
        super().__init__(reference, replace(spec, replaces=replacements(replaces)), name)

    def _in_turn(self) -> list[Backend]:
        """Ignore the executor lists, since nothing else can run the op."""
        table = self.backends
        return [*(b for b in table.values() if b.automatic and b.name != REFERENCE), table[REFERENCE]]


Executor._operator_class = OwnOperator
