"""A papermill engine that starts its kernel as a child of this process, and limits the outputs it keeps."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from jupyter_client.manager import AsyncKernelManager
from papermill.clientwrap import PapermillNotebookClient
from papermill.engines import Engine, papermill_engines

from opbench.process import child
from opbench.sources import hooks

ENGINE = "opbench"
CELL_TEXT_LIMIT = 20_000  # characters that a cell may print
NOTEBOOK_OUTPUT_LIMIT = 50_000_000  # characters of all outputs, images included
_PATIENCE_SECONDS = 300  # for a kernel's start, and for output that lags behind its cell
_SOCKET_FOLDER_LIMIT = 60  # a Unix socket's whole path must fit in 107 bytes
_WATCH = f"__import__('importlib').import_module('{hooks.__name__}').watch(counts_main={{}})"
# Made absolute now: a notebook runs in another folder.
_PYTHON_PATH = [
    str(Path(entry).absolute()) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry
]


class _StartedKernel(AsyncKernelManager):
    """Manages a kernel that we started. The `python3` that a notebook names may be another environment."""

    process: child.Child
    has_kernel = True

    async def _async_is_alive(self) -> bool:
        return not self.process.has_ended()

    is_alive = _async_is_alive


class _LimitedClient(PapermillNotebookClient):
    """A notebook client that replaces outputs past the limits with a note."""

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
        with _private_folder() as folder:
            # Sockets in a private folder: no port to race for, and no other user can connect.
            manager = _StartedKernel(
                transport="ipc", ip=f"{folder}/socket", connection_file=f"{folder}/kernel.json"
            )
            manager.write_connection_file()
            manager.process = _start(
                manager.connection_file,
                folder,
                kwargs["sources_journal"],
                fork=kwargs["fork_kernel"],
                is_users=kwargs["is_users"],
            )
            kwargs["on_start"](manager.process)
            client = _LimitedClient(
                nb_man,
                km=manager,
                timeout=kwargs["cell_timeout"],
                startup_timeout=_PATIENCE_SECONDS,
                iopub_timeout=_PATIENCE_SECONDS,
                raise_on_iopub_timeout=False,  # so that CellTimeoutError means only that a cell ran too long
            )
            try:
                return client.execute()
            finally:
                manager.process.end()
                if client.kc is not None:
                    client.kc.stop_channels()


def _start(
    connection_file: str, folder: str, sources_journal: Path, *, fork: bool, is_users: bool
) -> child.Child:
    """Start a kernel. A fork has this process's imports, and is safe only before threads and CUDA start."""
    arguments = ["-f", connection_file, f"--IPKernelApp.exec_lines={_WATCH.format(is_users)}"]
    environment = {"IPYTHONDIR": folder, "MPLBACKEND": "inline", "JPY_PARENT_PID": str(os.getpid())}
    environment |= {"PYTHONPATH": os.pathsep.join(_PYTHON_PATH)} if _PYTHON_PATH else {}
    environment[hooks.VARIABLE] = str(sources_journal.absolute())
    if fork:
        return child.fork(lambda: _become_kernel(arguments, environment), scratch=folder)
    command = [sys.executable, "-m", "ipykernel_launcher", *arguments]
    return child.spawn(command, scratch=folder, env=os.environ | environment)


def _become_kernel(arguments: list[str], environment: dict[str, str]) -> None:
    import matplotlib
    from ipykernel.kernelapp import IPKernelApp

    os.environ.update(environment)
    matplotlib.rcParams["backend"] = "inline"  # it read the environment when it was imported
    IPKernelApp.launch_instance(arguments, parent_handle=os.getppid())


def _private_folder() -> "tempfile.TemporaryDirectory[str]":
    too_long = len(os.fsencode(tempfile.gettempdir())) > _SOCKET_FOLDER_LIMIT
    return tempfile.TemporaryDirectory(
        prefix="opbench-", dir="/tmp" if too_long else None, ignore_cleanup_errors=True
    )


papermill_engines.register(ENGINE, _Engine)
