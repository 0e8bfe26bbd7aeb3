"""Probes of what training code does to an op: second derivatives, autocast, and dropping its results."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opbench._compat.dispatcher import DispatchMode
from opbench.dispatch import Declined
from opbench.errors import describe_error
from opbench.targets.arguments import Arguments
from opbench.tensors import graph_nodes, tensors_in
from opbench.validation import state
from opbench.validation.memory import raise_if_out_of_memory
from opbench.validation.passes import GRADIENT, Pass, named_leaves
from opbench.validation.probes.gradients import with_gradients
from opbench.validation.rule import Fault, OutsideDomain
from opbench.validation.trial import Trial

Function = Callable[..., Any]

_UPSTREAM = "upstream"
_REFUSE = "@torch.autograd.function.once_differentiable on its backward"
_STEPS = ("without gradients", "with gradients", "and its backward")
_LOOSER = 10  # the floors do not model the rounding in a first backward, and a missing term is gross


def second_derivatives(trial: Trial) -> None:
    """Differentiate the gradients. A backend may refuse, by raising or by giving them no graph."""
    first = with_gradients(trial, trial.expect()).oracle
    if first.advances_random_state or first.mutated:
        raise OutsideDomain("second derivatives of a random or in-place op are not checked")
    wanted, plain = first.wanted, first.arguments
    reference, kernel = (
        _gradients_of(function, plain, wanted) for function in (trial.proxy._pytorch_fallback, trial.kernel)
    )
    trial.rule = replace(trial.rule, limit=trial.rule.limit * _LOOSER)
    given = plain.appended(_UPSTREAM, dict(first.upstream))
    wanted = [*wanted, *given.within([_UPSTREAM])]
    judge = trial.expect(lambda _: given, wanted=wanted, reference=reference)
    if judge.oracle.no_gradients:
        return  # the reference has no second derivatives
    _require_twice_differentiable(kernel, judge.oracle.arguments, wanted, list(judge.oracle.upstream))
    trial.kernel, trial.reuses_buffers = kernel, False
    try:
        with trial.attempt("with create_graph, differentiating the gradients"):
            trial.train(judge, judge.oracle.arguments.copy())
    except Fault as fault:
        fault.reason = fault.reason.replace(f": {GRADIENT}", ": the second derivative by ", 1)
        fault.remedy = _REFUSE
        raise


def _gradients_of(function: Function, plain: Arguments, wanted: Sequence[str]) -> Function:
    """The function from the arguments and the upstream gradients to the gradients, with their graph."""

    def gradients(*args: Any) -> dict[str, Tensor]:
        *args_given, upstream = args
        given = Arguments(args_given, plain.parameters)
        given = given.map(lambda t: t if t.requires_grad else t.detach().requires_grad_(), wanted)
        with torch.enable_grad():
            outputs = named_leaves(function(*given.args))
            found = torch.autograd.grad(
                [outputs[name] for name in upstream],
                [given.tensors[name] for name in wanted],
                [gradient.clone() for gradient in upstream.values()],
                create_graph=True,
                allow_unused=True,
            )
        pairs = zip(wanted, found, strict=True)
        return {
            name: torch.zeros_like(given.tensors[name]) if g is None else g.to_dense().clone()
            for name, g in pairs
        }

    return gradients


def _require_twice_differentiable(
    gradients: Function, arguments: Arguments, wanted: Sequence[str], needed: Sequence[str]
) -> None:
    try:
        with state.Guard():
            run = Pass(gradients, arguments.copy(), wanted)
            lost = [name for name in needed if not run.outputs[name].requires_grad]
            total = torch.stack([run.outputs[name].sum().float() for name in needed]).sum()
            torch.autograd.grad(total, list(run.leaves.values()), allow_unused=True)
            if _is_once_differentiable(total):
                raise Declined("it refuses second derivatives: its backward is once_differentiable")
    except Declined:
        raise
    except Exception as error:
        raise_if_out_of_memory(error, "a second backward")
        raise Declined(f"it refuses second derivatives: {describe_error(error)}") from None
    if lost:
        name = lost[0].removeprefix("output['").removesuffix("']")
        reason = (
            f"with create_graph, the gradient of {name} has no graph, and would silently count as constant"
        )
        raise Fault("no gradient", reason, subject=name, remedy=_REFUSE)


def _is_once_differentiable(result: Tensor) -> bool:
    """Whether its graph holds the node that raises in `backward()`. `torch.autograd.grad` passes it by."""
    return any(node.name().endswith("::Error") for node in graph_nodes([result]))


def under_autocast(trial: Trial) -> None:
    """The forward runs under autocast and the backward outside it, as in mixed-precision training."""
    device = torch.device(trial.case.device).type
    has_bfloat16 = device == "cpu" or torch.cuda.is_bf16_supported()

    def autocast(function: Function) -> Function:
        def call(*args: Any) -> Any:
            with torch.autocast(device, torch.bfloat16 if has_bfloat16 else torch.float16):
                return function(*args)

        return call

    reference, kernel = autocast(trial.proxy._pytorch_fallback), autocast(trial.kernel)
    judge = trial.expect(reference=reference)

    def faults_of(function: Function) -> list[Fault]:
        trial.kernel, trial.faults = function, []
        with trial.attempt("under autocast", go_on=True):
            trial.run(judge)
        return trial.faults

    # Some modules take a path for inference that autocast does not reach, and another for training.
    if (faults := faults_of(kernel)) and faults_of(reference):
        trial.faults = []
        raise OutsideDomain("under autocast, the reference's results depend on whether it is training")
    trial.faults = faults


def kept_memory(trial: Trial) -> None:
    """Drop all that a call took and gave, and see what is still allocated. A first call may fill caches."""
    oracle, device = trial.expect().oracle, trial.case.device

    def call(function: Function, step: str) -> None:
        run = Pass(
            function,
            oracle.arguments.copy(),
            () if step == _STEPS[0] else oracle.wanted,
            trial.in_place(oracle),
        )
        if step == _STEPS[2] and (outputs := run.differentiable()):
            run.backward({name: torch.ones_like(output) for name, output in outputs.items()})

    for step in _STEPS[: 1 if oracle.no_gradients else None]:
        try:
            kept, uncollected = _bytes_kept(partial(call, trial.kernel, step), device)
        except Exception as error:  # other probes report it
            raise_if_out_of_memory(error, "the backend")
            continue
        if kept and not _bytes_kept(partial(call, oracle.reference, step), device)[0]:
            how = (
                "something still refers to them"
                if uncollected
                else "a reference cycle, such as an output stored on ctx, holds them until gc runs"
            )
            raise Fault("kept memory", f"after a call {step}, {kept:,} bytes stay allocated: {how}")
        trial.margin = 0.0


def _bytes_kept(call: Callable[[], None], device: str) -> tuple[int, int]:
    """The bytes that a second call leaves allocated, before and after a garbage collection."""
    with state.Guard():
        call()
        with _without_gc():
            with _Allocations() as made:
                call()
            _wait_until_idle(device)
            if not (kept := made.bytes_alive()):
                return 0, 0
            gc.collect(0)  # all that the call made is in the youngest generation
            return kept, made.bytes_alive()


def _wait_until_idle(device: str) -> None:
    """Autograd's thread for a GPU lets go of a graph only after its caller has returned. Give it another."""
    if device != "cpu":
        with torch.enable_grad():
            torch.ones((), device=device, requires_grad=True).neg().backward()
        torch.cuda.synchronize(device)


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Allocations(DispatchMode):
    """Keeps a weak reference to the memory of each result that is not a view of an operand."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: list[weakref.ref[torch.UntypedStorage]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operands = _storages_in((args, kwargs))
        self._storages += [
            weakref.ref(made) for made in _storages_in(result) if not any(made is old for old in operands)
        ]
        return result

    def bytes_alive(self) -> int:
        alive = {id(storage): storage for ref in self._storages if (storage := ref()) is not None}
        return sum(storage.nbytes() for storage in alive.values())


def _storages_in(tree: Any) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in tensors_in(tree) if tensor.layout == torch.strided]
