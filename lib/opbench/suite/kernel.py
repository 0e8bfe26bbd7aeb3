"""A papermill engine whose kernel is this Python, says little, and never outlives this process."""

import contextlib
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from papermill.clientwrap import PapermillNotebookClient
from papermill.engines import Engine, papermill_engines

from opbench.suite import tether

ENGINE = "opbench"
CELL_TEXT_LIMIT = 20_000  # characters that a cell may print
NOTEBOOK_OUTPUT_LIMIT = 50_000_000  # characters of all outputs, images included
LOG_LIMIT = 4000
_START_SECONDS = 300  # a cold network file system is slow
_SOCKET_FOLDER_LIMIT = 60  # a Unix socket's whole path must fit in 107 bytes
# Made absolute now: a notebook runs in another folder.
_PYTHON_PATH = [
    str(Path(entry).absolute()) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry
]


class _ThisPython(KernelSpecManager):
    """Whatever kernel the notebook names: a `python3` on JUPYTER_PATH may be another environment."""

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=argv, language="python", display_name="Python 3")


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
        with _private_folder() as folder, _tail_into(kwargs["log_tail"]) as log:
            # Sockets in a private folder: no port to race for, and no other user can connect.
            manager = AsyncKernelManager(
                kernel_spec_manager=_ThisPython(),
                transport="ipc",
                ip=f"{folder}/socket",
                connection_file=f"{folder}/kernel.json",
            )
            client = _QuietClient(
                nb_man, km=manager, timeout=kwargs["cell_timeout"], startup_timeout=_START_SECONDS
            )
            environment = os.environ | {"IPYTHONDIR": folder, "MPLBACKEND": "inline"}
            environment |= {"PYTHONPATH": os.pathsep.join(_PYTHON_PATH)} if _PYTHON_PATH else {}
            client.start_new_kernel(env=environment, stdout=log, stderr=log)
            process = manager.provisioner.process  # type: ignore[union-attr]
            with tether.on_death(tether.kill_group(process.pid), ["rm", "-rf", folder]):
                try:
                    return client.execute()
                finally:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    kwargs["exit_codes"].append(process.wait())
                    if client.kc is not None:
                        client.kc.stop_channels()


def _private_folder() -> "tempfile.TemporaryDirectory[str]":
    too_long = len(os.fsencode(tempfile.gettempdir())) > _SOCKET_FOLDER_LIMIT
    return tempfile.TemporaryDirectory(
        prefix="opbench-", dir="/tmp" if too_long else None, ignore_cleanup_errors=True
    )


@contextlib.contextmanager
def _tail_into(tail: bytearray) -> Iterator[int]:
    """A file descriptor, of whose input only the end is kept."""
    read_end, write_end = os.pipe()

    def drain() -> None:
        while data := os.read(read_end, 1 << 16):
            tail.extend(data)
            del tail[:-LOG_LIMIT]
        os.close(read_end)

    thread = threading.Thread(target=drain, daemon=True)
    thread.start()
    try:
        yield write_end
    finally:
        os.close(write_end)
        thread.join(timeout=1)


papermill_engines.register(ENGINE, _Engine)
