"""Private names that the record of loaded code uses. This module imports no torch."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from opbench._compat import private, wrap
from opbench.import_hooks import after_import

IMPORT_BY_NAME = "importlib._bootstrap._gcd_import"  # all copies of the name `import_module` lead to it
EXTENSIONS = "torch.utils.cpp_extension"
BUILD_EXTENSION = f"{EXTENSIONS}._jit_compile"


def around_extension_builds(context: Callable[[Sequence[str], str], AbstractContextManager[None]]) -> None:
    """Make `cpp_extension` build and load inside `context(sources, build_directory)`."""

    def decorator(build: Any) -> Any:
        @functools.wraps(build)
        def call(*args: Any, **kwargs: Any) -> Any:
            options = inspect.signature(build).bind(*args, **kwargs).arguments
            with context(options["sources"], options["build_directory"]):
                return build(*args, **kwargs)

        return call

    after_import(EXTENSIONS, lambda: wrap(BUILD_EXTENSION, decorator))


def hide_from_dynamo(*functions: Any) -> None:
    """Keep Dynamo from compiling these, which Python may call in the middle of a compiled function."""

    def hide() -> None:
        if skip := private("torch._dynamo.eval_frame.skip_code", "hiding a hook"):
            for function in functions:
                skip(function.__code__)

    after_import("torch._dynamo", hide)
