"""Check backends on the arguments that a model really gave an op."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd
import torch

from opbench import validation
from opbench.dispatch import OpsProxy
from opbench.dispatch.signatures import bind, signature_of
from opbench.errors import UsageError, find_name
from opbench.models.signatures import Recorded
from opbench.targets.arguments import Arguments
from opbench.targets.cases import as_list, value_label
from opbench.tensors import map_tensors, tensors_in

_SET_BY_THE_CALLS = ("inputs", "dtypes", "device", "shapes", "variants", "only")


def copy_of(proxy: OpsProxy, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...] | None:
    """A copy of a call's arguments, by position and with their strides. None if one is keyword-only."""
    if signature := signature_of(proxy._pytorch_fallback):
        args, keywords = bind(signature, args, kwargs)
        kwargs = {
            name: value
            for name, value in keywords.items()
            if name not in signature.parameters or value is not signature.parameters[name].default
        }
    with torch.inference_mode(False):  # or no gradient could be checked on the copies
        return None if kwargs else Arguments.of(proxy, args).copy().args


def _factory_of(examples: Sequence[tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """An input factory whose one dimension numbers the calls."""
    on_cpu = [_moved(example, "cpu") for example in examples]  # from where a worker can be given them

    # With the last as its default, no call is taken for a larger shape than the default.
    def inputs(dtype: torch.dtype, device: str, call: int = len(examples) - 1) -> tuple[Any, ...]:
        return _moved(on_cpu[call], device)

    return inputs


def _moved(args: tuple[Any, ...], device: str) -> tuple[Any, ...]:
    def move(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type == torch.device(device).type or tensor.layout is not torch.strided:
            return tensor.to(device)
        memory = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)
        return memory.to(device).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return Arguments(map_tensors(move, args), ()).copy().args


def check(counts: Recorded, options: Mapping[str, Any]) -> validation.CheckReport:
    if fixed := [name for name in _SET_BY_THE_CALLS if name in options]:
        raise UsageError(f"{fixed[0]}= does not apply: each call is checked as the model made it")
    groups: dict[tuple[OpsProxy, str, str], list[tuple[Any, ...]]] = {}
    for key, counted in counts.items():
        if not counted.examples:
            raise UsageError(f"{key.proxy.name} was given a keyword-only argument, which a check cannot pass")
        dtypes = [tensor.dtype for tensor in tensors_in(counted.examples[0])]
        main = next((each for each in dtypes if each in key.proxy.spec.dtypes), (*dtypes, torch.float32)[0])
        groups.setdefault((key.proxy, value_label(main), key.device), []).extend(counted.examples)
    known = list(dict.fromkeys(name for proxy, _, _ in groups for name in proxy.backends))
    given = options.get("backends")
    wanted = known if given is None else [find_name("backend", name, known) for name in as_list(given)]
    frames = []
    for (proxy, dtype, device), examples in groups.items():
        if backends := [name for name in proxy.backends if name in wanted]:
            own = {"dtypes": dtype, "device": device, "shapes": {"call": range(len(examples))}}
            inputs = _factory_of(examples)
            chosen = {**options, **own, "backends": backends, "inputs": inputs, "only": "base"}
            frames.append(validation.check(proxy, **chosen).frame)
    if not frames:
        raise UsageError("nothing to check: the list of backends is empty")
    frame = pd.concat(frames, ignore_index=True)
    again = [f"captured.check(backends={name!r})" for name in frame["backend"]]
    return validation.CheckReport(
        frame.assign(reproduce=frame["reproduce"].where(frame["reproduce"] == "", again))
    )
