"""Liger-Kernel as the backend `liger`: its registration, and what it takes."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opbench.dispatch import OpsProxy
from opbench.dispatch.runners import NotInstalled

MAX_COLS = 65536  # it holds a whole row in one block


def register_liger(*proxies: OpsProxy) -> None:
    for proxy in proxies:
        proxy.register_lazy(
            "liger",
            functools.partial(_load, proxy.name),
            checker=functools.partial(_accepts, proxy.name, proxy._table()["triton"].checker),
            static_checker=True,
            devices="cuda",
            sources=[Path(__file__).parent],
        )


def _load(name: str) -> Callable[..., Any]:
    if importlib.util.find_spec("liger_kernel") is None:
        raise NotInstalled("Liger-Kernel is not installed: pip install liger-kernel")
    kernel = getattr(importlib.import_module("opbench.ops.peers.liger_calls"), name)

    @functools.wraps(kernel)
    def on_its_device(*args: Any, **kwargs: Any) -> Any:
        """Most of Liger's kernels launch on the current device."""
        first = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        with torch.cuda.device(first.get_device()):
            return kernel(*args, **kwargs)

    return on_its_device


def _accepts(name: str, ours_accepts: Any, /, *args: Any, **kwargs: Any) -> bool | str:
    """What our Triton kernel takes, less what Liger does not."""
    if (answer := ours_accepts(*args, **kwargs)) is not True:
        return answer
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if not all(tensor.numel() for tensor in tensors):
        return "Liger takes no empty tensors"
    if name in _LIMITS:
        return _LIMITS[name](*args, **kwargs)
    return (
        name == "cross_entropy"
        or tensors[0].shape[-1] <= MAX_COLS
        or f"Liger takes at most {MAX_COLS} columns"
    )


def _rope_limits(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleave: bool = False) -> bool | str:
    if interleave:
        return "Liger's RoPE does not interleave"
    if q.ndim != 4:
        return "Liger takes (batch, seq, heads, head_dim)"
    per_token = max(q.shape[2], k.shape[2]) * q.shape[3]
    return (
        per_token <= MAX_COLS
        or f"Liger holds a token's heads in one block, and these have {per_token} features"
    )


def _m_rope_limits(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: Sequence[int]
) -> bool | str:
    return (
        _rope_limits(q, k, cos, sin)
        if 2 * cos.shape[-1] == q.shape[-1]
        else "Liger's M-RoPE rotates whole heads"
    )


_LIMITS: Mapping[str, Callable[..., bool | str]] = {"rope": _rope_limits, "m_rope": _m_rope_limits}
