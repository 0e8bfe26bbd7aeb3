"""Errors that are the user's to fix, and how exceptions are put into a row."""

import contextlib
import difflib
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

REASON_LIMIT = 2000


class UsageError(ValueError):
    """Bad input. The command line prints the message, without a traceback, and exits 2."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of a traceback. The cell still fails."""
        return [f"\x1b[31mUsageError\x1b[0m: {self}"]


class LoadError(UsageError):
    """The user's code failed while it was imported. The other arguments are for a row that says so."""

    def __init__(self, message: str, problem: str = "", line: str = "", status: str = "error") -> None:
        super().__init__(message)
        self.problem, self.line, self.status = problem, line, status


class LoadStopped(UsageError):
    """A SIGTERM or a full disk ended an import, which says nothing of the user's code."""


def picklable(error: UsageError) -> UsageError:
    """`error` as another process can rebuild it, which it could not with every subclass."""
    return error if type(error) is LoadError else UsageError(str(error))


class BrokenSource(Exception):
    """Source code that would fail to compile on any machine."""


@contextlib.contextmanager
def os_error_means(problem: str) -> Iterator[None]:
    """Turn an OSError in the block into a UsageError: `problem`, and then the system's reason."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"{problem}: {error.strerror}") from None


def unknown(kind: str, name: object, known: Iterable[str]) -> UsageError:
    by_lower = {item.lower(): item for item in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower, n=1, cutoff=0.5)
    hint = f"; did you mean {by_lower[nearest[0]]!r}?" if nearest else "."
    return UsageError(f"unknown {kind} {name!r}{hint} Known: {', '.join(by_lower.values()) or 'none'}")


def find_name(kind: str, name: object, known: Iterable[str]) -> str:
    """The known name that `name` spells, in any letter case."""
    names = list(known)
    matches = [n for n in names if n == name] or [n for n in names if n.lower() == str(name).strip().lower()]
    if len(matches) != 1:
        raise unknown(kind, name, names)
    return matches[0]


def describe_error(error: BaseException) -> str:
    return shorten(f"{type(error).__name__}: {error}".strip())


def file_at_fault(error: BaseException) -> str:
    """The name of the file that raised `error` or lacks a name, or "" if the machine lacks something."""
    if isinstance(error, ModuleNotFoundError) or "cannot open shared object file" in str(error):
        return ""
    if isinstance(error, ImportError) and error.path:
        return Path(error.path).name
    if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
        return Path(vars(error.obj).get("__file__") or "").name
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return Path(frames[-1].f_code.co_filename).name if frames else ""


def shorten(text: str, limit: int = REASON_LIMIT) -> str:
    """Valid UTF-8 of bounded length, with both ends kept."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
    return text.encode(errors="replace").decode()
