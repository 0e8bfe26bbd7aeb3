"""Memory limits of this process's control groups, in cgroup v1 and v2.

A group is bound by every group above it. Slurm limits the job and its step, and runs the task below both.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")
_HARD_LIMITS = ("memory.max", "memory.limit_in_bytes")
_LIMITS = (*_HARD_LIMITS, "memory.high")  # above memory.high, a process all but stops
# What cannot be dropped to make room, unlike cached files: in v1 with the groups below, and in v2.
_HELD = (("total_rss", "total_shmem"), ("anon", "shmem"))


def memory_left() -> list[int]:
    """The bytes that may still be taken under each limit."""
    groups = [group for line in _lineages() for group in line]
    return [max(0, limit - _held(group)) for group in groups for limit in _limits(group, _LIMITS)]


def container_limits() -> list[int]:
    """The limits of the outermost group that can be seen, which in a container are the container's."""
    return [limit for line in _lineages() for limit in _limits(line[0], _HARD_LIMITS)]


def _lineages() -> Iterator[list[Path]]:
    """For each mount that may limit memory, the folders from it down to this process's group."""
    own = {}
    for line in _lines(_PROCESS / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(_PROCESS / "mountinfo"):
        fields = line.split(" ")
        root, mount, kind, options = fields[3], Path(fields[4]), fields[-3], fields[-1].split(",")
        if kind in own and (kind == "cgroup2" or "memory" in options):
            parts = own[kind].relative_to(root).parts if own[kind].is_relative_to(root) else ()
            parts = () if ".." in parts else parts  # the group lies outside this namespace
            yield [mount.joinpath(*parts[:depth]) for depth in range(len(parts) + 1)]


def _limits(group: Path, names: tuple[str, ...]) -> list[int]:
    return [int(line) for name in names for line in _lines(group / name) if line.isdecimal()]  # or "max"


def _held(group: Path) -> int:
    counts = dict(line.split() for line in _lines(group / "memory.stat"))
    return max(sum(int(counts.get(name, 0)) for name in names) for names in _HELD)


def _lines(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return path.read_text(errors="surrogateescape").split("\n")[:-1]
    return []
