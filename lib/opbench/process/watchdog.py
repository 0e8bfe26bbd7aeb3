"""Clean-up that happens even when this process is killed by SIGKILL."""

import contextlib
import shlex
import subprocess
from collections.abc import Iterator


@contextlib.contextmanager
def on_death(*commands: list[str]) -> Iterator[None]:
    """Run `commands` if this process dies inside the block: a shell waits for its input to close."""
    script = "; ".join(["trap '' TERM INT HUP", "read _", *map(shlex.join, commands)])
    with subprocess.Popen(
        ["/bin/sh", "-c", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def kill_group(leader: int) -> list[str]:
    return ["kill", "-s", "KILL", "--", f"-{leader}"]
