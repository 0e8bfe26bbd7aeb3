"""A papermill engine whose kernel is this Python, says little, and never outlives this process."""

import contextlib
import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

from jupyter_client.manager import AsyncKernelManager
from papermill.clientwrap import PapermillNotebookClient
from papermill.engines import Engine, papermill_engines

from opbench.batch import kernel_start
from opbench.process import watchdog

ENGINE = "opbench"
CELL_TEXT_LIMIT = 20_000  # characters that a cell may print
NOTEBOOK_OUTPUT_LIMIT = 50_000_000  # characters of all outputs, images included
LOG_LIMIT = 4000
_START_SECONDS = 300  # a cold network file system is slow
_SOCKET_FOLDER_LIMIT = 60  # a Unix socket's whole path must fit in 107 bytes


class _StartedKernel(AsyncKernelManager):
    """For a kernel that we start, whatever the notebook names: a `python3` may be another environment."""

    pid = 0
    has_kernel = True

    async def _async_is_alive(self) -> bool:
        # WNOWAIT leaves the id taken, so that killing the group later cannot hit a stranger.
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None

    is_alive = _async_is_alive

    def kill(self) -> int:
        """Its exit code."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        os.kill(self.pid, signal.SIGKILL)  # a new fork may have no group yet
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


class _QuietClient(PapermillNotebookClient):
    """Drops outputs past the limits, and says so."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.printed: dict[int, int] = {}
        self.shown = 0

    def output(self, outs: Any, msg: dict[str, Any], display_id: Any, cell_index: int) -> Any:
        content = msg["content"]
        if msg["msg_type"] == "stream":
            room = CELL_TEXT_LIMIT - self.printed.get(cell_index, 0)
            self.printed[cell_index] = self.printed.get(cell_index, 0) + len(content["text"])
            if room < 0:
                return None
            if len(content["text"]) > room:
                content["text"] = content["text"][:room] + "\n[further output of this cell was dropped]\n"
        elif "data" in content:
            size = sum(len(str(value)) for value in content["data"].values())
            if self.shown + size > NOTEBOOK_OUTPUT_LIMIT:
                content["data"], size = {"text/plain": "[dropped: the notebook's outputs are too large]"}, 0
            self.shown += size
        return super().output(outs, msg, display_id, cell_index)


class _Engine(Engine):
    @classmethod
    def execute_managed_notebook(cls, nb_man: Any, kernel_name: str, **kwargs: Any) -> Any:
        with _private_folder() as folder, contextlib.ExitStack() as cleanup:
            # Sockets in a private folder: no port to race for, and no other user can connect.
            manager = _StartedKernel(
                transport="ipc", ip=f"{folder}/socket", connection_file=f"{folder}/kernel.json"
            )
            manager.write_connection_file()
            log_output, log = os.pipe()
            manager.pid = kernel_start.start(manager.connection_file, folder, log, fork=kwargs["fork_kernel"])
            os.close(log)
            cleanup.enter_context(_tail_into(kwargs["log_tail"], log_output))
            cleanup.enter_context(watchdog.on_death(watchdog.kill_group(manager.pid), ["rm", "-rf", folder]))
            client = _QuietClient(
                nb_man, km=manager, timeout=kwargs["cell_timeout"], startup_timeout=_START_SECONDS
            )
            try:
                return client.execute()
            finally:
                kwargs["exit_codes"].append(manager.kill())
                if client.kc is not None:
                    client.kc.stop_channels()


def _private_folder() -> "tempfile.TemporaryDirectory[str]":
    too_long = len(os.fsencode(tempfile.gettempdir())) > _SOCKET_FOLDER_LIMIT
    return tempfile.TemporaryDirectory(
        prefix="opbench-", dir="/tmp" if too_long else None, ignore_cleanup_errors=True
    )


@contextlib.contextmanager
def _tail_into(tail: bytearray, read_end: int) -> Iterator[None]:
    """Keeps the end of what comes out of a pipe."""

    def drain() -> None:
        while data := os.read(read_end, 1 << 16):
            tail.extend(data)
            del tail[:-LOG_LIMIT]
        os.close(read_end)

    thread = threading.Thread(target=drain, daemon=True)
    thread.start()
    try:
        yield
    finally:
        thread.join(timeout=1)


papermill_engines.register(ENGINE, _Engine)
