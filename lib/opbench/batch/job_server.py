"""A process that imports once what every job needs, and then forks a job for each request.

Otherwise each job would spend seconds importing papermill, and its kernel more on torch and matplotlib.
A request is a line of JSON, [run folder, job]. The answer is a line with the job's exit code.
"""

import importlib
import json
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import NoReturn

# None of these may start CUDA or OpenMP's threads, which do not survive a fork.
PRELOADED = (
    "ipykernel.kernelapp",
    "matplotlib.backends.backend_agg",
    "opbench.ops",
    "opbench.plots.checks",
    "opbench.plots.timings",
    "opbench.batch.job",
    "opbench.workbench.notebook",
    "pyarrow.parquet",
)


def preload() -> None:
    for name in PRELOADED:
        importlib.import_module(name)


def serve() -> None:
    answers = os.dup(1)
    os.dup2(2, 1)
    preload()
    for request in sys.stdin:
        if not (pid := os.fork()):
            os.close(answers)
            _run(*json.loads(request))
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the job gets it too, and must be waited for
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.write(answers, f"{code}\n".encode())


def _run(folder: str, name: str) -> NoReturn:
    from opbench.batch.job import execute

    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        execute(Path(folder), name, fork_kernel=True)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    serve()
