"""A process that imports once what every job needs, and then forks a job for each request.

Otherwise each job would spend seconds importing papermill, and its kernel more on torch and matplotlib.
Standard input is a socket. A request is a line of JSON, [run folder, job]. The answer says how it ended.
"""

import importlib
import json
import os
import signal
import sys
from pathlib import Path

from opbench.batch.job import execute
from opbench.errors import shorten
from opbench.process import child

# None of these may start CUDA or OpenMP's threads, which do not survive a fork.
_PRELOADED = (
    "ipykernel.kernelapp",
    "matplotlib.backends.backend_agg",
    "opbench.ops",
    "opbench.plots.checks",
    "opbench.plots.timings",
    "opbench.workbench.notebook",
    "pyarrow.parquet",
)
for module in _PRELOADED:
    importlib.import_module(module)


def _run(folder: str, name: str) -> str:
    """Run one job, passing SIGTERM on to it, and say how it ended."""
    job = child.fork(lambda: execute(Path(folder), name, fork_kernel=True))
    signal.signal(signal.SIGTERM, lambda number, frame: job.send(number))
    job.wait()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return shorten(job.describe_exit(with_last_line=True))


if __name__ == "__main__":
    for request in sys.stdin:
        os.write(0, _run(*json.loads(request)).encode())
