"""Recognise a candidate that has no kernel for a dtype which opbench tried only by default."""

import torch

from opbench.dispatch import OpsProxy
from opbench.errors import describe_error
from opbench.jit.errors import WrongDtype


def why_not_built_for(dtype: str, error: BaseException | None, proxy: OpsProxy, asked: object) -> str | None:
    """The reason to skip `dtype`, if `error` shows that the kernel is not built for it.

    None for any other error, and where the op or the caller (`asked`) named the dtypes: that is a failure.
    """
    if error is None or asked is not None or proxy.spec.states_dtypes:
        return None
    if not _rejects(error, getattr(torch, dtype)):
        return None
    return f"not built for {dtype}; set `dtypes` to say which it must take: {describe_error(error)}"


def _rejects(error: BaseException, dtype: torch.dtype) -> bool:
    if isinstance(error, WrongDtype):
        return error.dtype == dtype
    # An extension's data_ptr<T>() and AT_DISPATCH raise no type of their own.
    name = torch.empty(0, dtype=dtype, device="cpu").type().removeprefix("torch.").removesuffix("Tensor")
    return str(error).partition("\n")[0].endswith((f" but found {name}", f" not implemented for '{name}'"))
