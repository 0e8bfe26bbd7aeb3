"""A model's calls, as the params key `calls` holds them: cases whose arguments differ from the factory's."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opbench.dispatch import OpsProxy
from opbench.dispatch.signatures import bind, signature_of
from opbench.dispatch.spec import argument_names
from opbench.targets.cases import Case

Call = Mapping[str, Any]  # count, dtype, shape, variant, direction and arguments
WITH = " with "  # in a row's variant, between the op's own and what the call changes


class DoesNotFit(Exception):
    """A call's `arguments` cannot be made from the factory's."""


@dataclass(frozen=True)
class CallCase(Case):
    call: Call
    changes: str  # in a few words, which tell it from the op's other calls of this shape

    def key(self, backend: str) -> dict[str, str]:
        key = super().key(backend)
        return key | {"variant": key["variant"] + WITH + self.changes} if self.changes else key

    def make_inputs(self, proxy: OpsProxy, seed: int, *more: Any, **options: Any) -> tuple[Any, ...]:
        args = super().make_inputs(proxy, seed, *more, **options)
        # Shrinking a failure tries other shapes, at which the call's sizes and strides mean nothing.
        is_resized = any(self.shape.get(name, size) != size for name, size in self.call["shape"].items())
        return args if is_resized else rearranged(proxy, args, self.call["arguments"])


def cases_of(op: str, calls: Sequence[Call], device: str) -> list[CallCase]:
    """A case for each call. Calls share a row's key only where all their arguments agree."""
    cases, words_of, taken = [], {}, Counter[str]()
    for call in calls:
        words = ", ".join(_in_words(name, change) for name, change in call["arguments"].items())
        alike = repr([call["dtype"], call["shape"], call["variant"], words])
        if (exact := alike + repr(call["arguments"])) not in words_of:
            taken[alike] += 1
            words_of[exact] = words if taken[alike] == 1 else f"{words} ({taken[alike]})"
        cases.append(
            CallCase.on(device, op, call["dtype"], call["shape"], call["variant"], call, words_of[exact])
        )
    return cases


def _in_words(name: str, change: Any) -> str:
    if not isinstance(change, Mapping):
        return f"{name}={change}"
    words = {
        "dtype": change.get("dtype"),
        "size": f"{len(change.get('size', ()))}-d",
        "stride": "strided",
        "offset": "offset",
        "shares": f"in {change.get('shares')}",
    }
    return f"{name} {' '.join(str(word) for key, word in words.items() if key in change) or 'dense'}"


def leaves_of(proxy: OpsProxy, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Each tensor and plain value of a call by name, such as `x` or `sizes[0]`, defaults included."""
    leaves: dict[str, Any] = {}
    positional, keywords = _by_name(proxy, args, kwargs)
    for name, value in {**positional, **keywords}.items():
        _walk(name, value, leaves.setdefault)
    return leaves


def _by_name(
    proxy: OpsProxy, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[dict[str, Any], Mapping[str, Any]]:
    if signature := signature_of(proxy._pytorch_fallback):
        args, kwargs = bind(signature, tuple(args), kwargs)
    names = [name for name in argument_names(proxy._pytorch_fallback) if name not in kwargs]
    names += [f"argument {index}" for index in range(len(names), len(args))]
    return dict(zip(names, args, strict=False)), kwargs


def _walk(name: str, value: Any, change: Callable[[str, Any], Any]) -> Any:
    if type(value) in (list, tuple, torch.Size):
        return type(value)(_walk(f"{name}[{index}]", item, change) for index, item in enumerate(value))
    if type(value) is dict:
        return {key: _walk(f"{name}[{key}]", item, change) for key, item in value.items()}
    return change(name, value)


def rearranged(proxy: OpsProxy, args: tuple[Any, ...], changes: Mapping[str, Any]) -> tuple[Any, ...]:
    """The factory's `args`, with a call's own plain values, and its tensors' dtypes and layouts."""
    if not changes:
        return args
    positional = _by_name(proxy, args, {})[0]
    made: dict[str, Any] = {}
    for name, value in positional.items():
        _walk(name, value, made.setdefault)
    layouts = {name: change for name, change in changes.items() if isinstance(change, Mapping)}
    for name in changes:
        is_known = (
            isinstance(made.get(name), Tensor) if name in layouts else name in made or name in positional
        )
        if not is_known:
            raise DoesNotFit(
                f"the input factory gives no {'tensor' if name in layouts else 'value'} as {name}"
            )
    made |= dict(changes) | _laid_out({name: made[name] for name in layouts}, layouts)
    return tuple(
        made[name] if name in made else _walk(name, value, lambda leaf, _: made[leaf])
        for name, value in positional.items()
    )


def _laid_out(tensors: Mapping[str, Tensor], layouts: Mapping[str, Mapping[str, Any]]) -> dict[str, Tensor]:
    values = {name: _resized(name, tensors[name], layout) for name, layout in layouts.items()}
    strides = {name: layouts[name].get("stride", dense_strides(values[name].shape)) for name in layouts}
    owners = {name: layout.get("shares", name) for name, layout in layouts.items()}
    lengths = Counter[str]()
    for name, value in values.items():
        if len(strides[name]) != value.ndim:
            raise DoesNotFit(f"{name} has {value.ndim} dimensions and {len(strides[name])} strides")
        end = layouts[name].get("offset", 0) + extent(value.shape, strides[name])
        lengths[owners[name]] = max(lengths[owners[name]], end)
    memories = {
        owner: values.get(owner, values[name]).new_zeros(lengths[owner]) for name, owner in owners.items()
    }
    views = {}
    for name, value in values.items():
        views[name] = memories[owners[name]].as_strided(
            value.shape, strides[name], layouts[name].get("offset", 0)
        )
        once = tuple(slice(None if stride else 1) for stride in strides[name])  # of an expanded dimension
        views[name][once].copy_(value[once])
    return {name: view.detach() for name, view in views.items()}


def _resized(name: str, tensor: Tensor, layout: Mapping[str, Any]) -> Tensor:
    size = layout.get("size", tensor.shape)
    if not fits(size, tensor.shape):
        raise DoesNotFit(
            f"{name} cannot have the size {list(size)}: the input factory gives {list(tensor.shape)}"
        )
    part = tensor.detach()[tuple(map(slice, folded(size, tensor.ndim)))].reshape(size)
    return part.to(getattr(torch, layout["dtype"])) if "dtype" in layout else part


def folded(size: Sequence[int], rank: int) -> tuple[int, ...]:
    """`size` in `rank` dimensions: the leading ones become one, or ones are put in front."""
    if len(size) <= rank:
        return (*[1] * (rank - len(size)), *size)
    kept = len(size) - rank + 1
    return (torch.Size(size[:kept]).numel(), *size[kept:]) if rank else ()


def fits(size: Sequence[int], made: Sequence[int]) -> bool:
    """Whether a tensor of `size` is one of size `made`, folded or cut down to be broadcast."""
    if not made:
        return torch.Size(size).numel() == 1
    return all(
        own == other or own == 1 < other for own, other in zip(folded(size, len(made)), made, strict=True)
    )


def dense_strides(size: Sequence[int]) -> tuple[int, ...]:
    return tuple(torch.Size(max(each, 1) for each in size[axis + 1 :]).numel() for axis in range(len(size)))


def extent(size: Sequence[int], stride: Sequence[int]) -> int:
    """Elements from a tensor's first to just past its last."""
    return 0 if 0 in size else 1 + sum((each - 1) * step for each, step in zip(size, stride, strict=True))
