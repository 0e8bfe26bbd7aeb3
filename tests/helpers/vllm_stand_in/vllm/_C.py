"""Defines the operators by their recorded schemas, as loading the real extension does."""

import functools

import torch

from vllm import _kernels
from vllm._release import facts


def _run(name, *args):
    """The arithmetic gets each argument under the name that the schema has for its position."""
    names = [argument.name for argument in getattr(torch.ops._C, name).default._schema.arguments]
    return getattr(_kernels, name)(**dict(zip(names, args, strict=True)))


library = torch.library.Library("_C", "FRAGMENT")
for name, schema in facts("torch.ops._C.").items():
    library.define(name + schema)
    for device in ("CPU", "CUDA"):
        library.impl(name, functools.partial(_run, name), device)
