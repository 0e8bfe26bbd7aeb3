"""Start a worker: by fork where that is safe, else as a fresh Python.

A fork takes milliseconds and inherits everything a notebook has defined. It is unsafe once CUDA has
been touched, so a machine with a GPU always starts fresh processes and pickles the job. So does a process
that has used the virtual GPU.
"""

import contextlib
import ctypes
import gc
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from opbench.dispatch.devices import has_card, virtual_device
from opbench.errors import UsageError
from opbench.process import pickling, worker_child
from opbench.virtual import activation, startup

_OMP_PAUSE_SOFT = 1


def start(
    job: Callable[..., Iterable[Any]],
    args: tuple[Any, ...],
    virtual: bool,
    messages: int,
    log: int,
    mark: int,
) -> int:
    """The process id of a worker that leads its own process group. The last three are file descriptors."""
    if _ready_to_fork():
        return _fork(job, args, virtual, messages, log, mark)
    return _spawn(job, args, virtual, messages, log, mark)


def _ready_to_fork() -> bool:
    if sys.platform != "linux" or os.environ.get("OPBENCH_WORKERS") == "spawn":
        return False
    if has_card() or torch.cuda.is_initialized():
        return False
    # After a fork, GNU OpenMP waits for ever on threads that are gone. Pausing it ends them first.
    maps = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    for library in {line.split(maxsplit=5)[-1] for line in maps if "/libgomp" in line}:
        try:
            if ctypes.CDLL(library).omp_pause_resource_all(_OMP_PAUSE_SOFT) != 0:
                return False
        except (OSError, AttributeError):
            return False
    return True


def _fork(
    job: Callable[..., Iterable[Any]],
    args: tuple[Any, ...],
    virtual: bool,
    messages: int,
    log: int,
    mark: int,
) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which the child never touches
        pid = os.fork()
    with contextlib.suppress(OSError):  # both sides do it, so that neither can act before the group exists
        os.setpgid(pid, 0)
    if pid:
        return pid

    def run() -> Iterable[Any]:
        gc.freeze()  # finalisers of the parent's garbage must not run here
        if inductor := sys.modules.get("torch._inductor.async_compile"):
            inductor.AsyncCompile.pool.cache_clear()  # a compile would wait for its lost threads
        if virtual:
            activation.activate()
        return job(*args)

    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    worker_child.serve(run, messages, mark)


def _spawn(
    job: Callable[..., Iterable[Any]],
    args: tuple[Any, ...],
    virtual: bool,
    messages: int,
    log: int,
    mark: int,
) -> int:
    try:
        payload = pickling.dumps((job, args))
    except Exception as error:
        raise UsageError(worker_child.cannot_send(error)) from error
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)}
    if virtual or virtual_device():  # from its start, since the job may hold CUDA tensors
        environment = startup.environment(environment, activation.library())
    with tempfile.TemporaryFile() as file:
        file.write(payload)
        file.seek(0)
        descriptors = (file.fileno(), messages, mark)
        process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-c",
                f"import {worker_child.__name__} as w; w.main()",
                *map(str, descriptors),
            ],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=descriptors,
            process_group=0,
            env=environment,
        )
    process.returncode = 0  # the caller waits for it by id; Popen must not
    return process.pid
