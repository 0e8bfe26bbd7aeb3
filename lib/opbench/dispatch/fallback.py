"""What happens when a call lands on the reference because a faster backend is unavailable."""

import os

_strict: bool | None = None


class FallbackWarning(RuntimeWarning):
    """A call ran plain PyTorch because a backend for its device is unavailable."""


def set_strict_mode(strict: bool | None = True) -> None:
    """Make such calls raise instead of warn. None hands the choice back to OPBENCH_STRICT."""
    global _strict
    _strict = None if strict is None else bool(strict)


def is_strict_mode() -> bool:
    if _strict is not None:
        return _strict
    return os.environ.get("OPBENCH_STRICT", "").strip().lower() not in ("", "0", "false", "no", "off")
