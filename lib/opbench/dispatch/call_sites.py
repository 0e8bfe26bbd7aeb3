"""Where in the user's code a call was made."""

import contextlib
import os
import sys
import traceback
from pathlib import Path

import torch

_LIBRARIES = (
    f"{Path(__file__).parents[1]}{os.sep}",
    f"{Path(torch.__file__).parent}{os.sep}",
    contextlib.__file__,
    "<eval_with_key>",  # an FX graph's generated code
)


def is_users(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES)


def stack_level() -> int:
    """Return the `stacklevel` that points the caller's warning at the user's code."""
    stack = traceback.walk_stack(sys._getframe(1))
    return next((n for n, (frame, _) in enumerate(stack, 1) if is_users(frame.f_code.co_filename)), 1)


def call_site() -> str:
    """Describe the user's current line as "file.py:12", followed by the running submodule's name."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    frame = next((frame for frame in frames if is_users(frame.f_code.co_filename)), frames[-1])
    selves = (f.f_locals.get("self") for f in frames if f.f_code.co_name == "_call_impl")
    modules = [module for module in selves if isinstance(module, torch.nn.Module)]
    names = {id(module): name for name, module in modules[-1].named_modules()} if modules else {}
    module = next((names[id(module)] for module in modules if names.get(id(module))), "")
    return in_words(frame.f_code.co_filename, frame.f_lineno, module)


def in_words(filename: str, line: int | str, module: str) -> str:
    return f"{filename}:{line}" + (f", in {module.replace('_orig_mod.', '')}" if module else "")
