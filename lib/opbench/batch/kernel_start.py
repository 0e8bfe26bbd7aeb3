"""Start a Jupyter kernel of this Python, as the leader of a new session: afresh, or as a fork."""

import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path
from typing import NoReturn

# Made absolute now: a notebook runs in another folder.
_PYTHON_PATH = [
    str(Path(entry).absolute()) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry
]


def start(connection_file: str, private_folder: str, log: int, *, fork: bool) -> int:
    """Its process id. A fork has this process's imports, and is safe only before threads and CUDA start."""
    arguments = ["-f", connection_file]
    environment = {"IPYTHONDIR": private_folder, "MPLBACKEND": "inline", "JPY_PARENT_PID": str(os.getpid())}
    environment |= {"PYTHONPATH": os.pathsep.join(_PYTHON_PATH)} if _PYTHON_PATH else {}
    if fork:
        return os.fork() or _become_kernel(arguments, environment, log)
    process = subprocess.Popen(
        [sys.executable, "-m", "ipykernel_launcher", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        env=os.environ | environment,
        start_new_session=True,
    )
    process.returncode = 0  # the caller waits for it by id; Popen must not
    return process.pid


def _become_kernel(arguments: list[str], environment: dict[str, str], log: int) -> NoReturn:
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.setsid()
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.environ.update(environment)

        import matplotlib
        from ipykernel.kernelapp import IPKernelApp

        matplotlib.rcParams["backend"] = "inline"  # it read the environment when it was imported
        IPKernelApp.launch_instance(arguments, parent_handle=os.getppid())
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
