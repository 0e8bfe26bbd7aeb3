"""Run one job's notebook through papermill, and record how it ended.

Every engine calls `execute` in a process of its own.
"""

import os
import signal
import tempfile
import time
from pathlib import Path
from typing import Any

import nbformat
import papermill
from nbclient.exceptions import CellTimeoutError, DeadKernelError

from opbench.batch import failed_ops, kernel
from opbench.errors import describe_error, shorten
from opbench.params import bundled
from opbench.params.user_notebooks import as_run, declared_parameters
from opbench.process.child import Child
from opbench.process.signals import Interrupted, signals_raise
from opbench.store import load_run
from opbench.store.files import write_atomically
from opbench.store.journal import Journal

REPORT: dict[str, Any] = {"name": "report", "table": None, "notebook": "report", "parameters": {}}
_LOG_CHARACTERS = 4000


def execute(run: Path, name: str, *, fork_kernel: bool = False) -> None:
    """Run the job `name`, and write its executed notebook and its outcome into the folder `run`.

    `fork_kernel` applies to bundled notebooks only: a user's may need to be the first to import torch.
    """
    began = time.monotonic()
    meta = load_run(run).meta
    job = next(job for job in (*meta["jobs"], REPORT) if job["name"] == name)
    if failed_ops.record_rows(run, meta, job):
        Journal(run, name).write_outcome("", time.monotonic() - began)
        return
    with signals_raise(), tempfile.TemporaryDirectory(prefix="opbench-") as scratch:
        # Papermill rewrites its output in place after every cell, so the run folder gets only the last state.
        output = Path(scratch) / "executed.ipynb"
        problem = _run_notebook(job, run, Path(meta["cwd"]), output, fork_kernel)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # what is left is short, and records the ending
        if output.exists():
            problem = _publish(output, run / "notebooks" / f"{name}.ipynb", problem)
        if failed_ops.record_rows(run, meta, job):  # its rows say why the notebook may have ended early
            problem = ""
        Journal(run, name).write_outcome(problem, time.monotonic() - began)


def _run_notebook(job: dict[str, Any], run: Path, cwd: Path, output: Path, fork_kernel: bool) -> str:
    """Execute the job's notebook. Returns what went wrong, or an empty string."""
    is_users = Path(job["notebook"]).is_absolute()
    source = Path(job["notebook"]) if is_users else bundled.notebook(job["notebook"])
    kernels: list[Child] = []
    try:
        offered = {"run_folder": str(run), "job": job["name"]}
        declared = declared_parameters(source)
        prepared = output.with_name("prepared.ipynb")
        nbformat.write(as_run(source), prepared)
        papermill.execute_notebook(
            _literal(prepared),
            _literal(output),
            parameters={key: value for key, value in offered.items() if key in declared} | job["parameters"],
            engine_name=kernel.ENGINE,
            kernel_name="python3",
            language="python",
            cwd=source.parent if is_users else cwd if cwd.is_dir() else None,
            progress_bar=False,
            cell_timeout=job.get("timeout") and max(1, round(job["timeout"])),
            on_start=kernels.append,
            fork_kernel=fork_kernel and not is_users,
            is_users=is_users,
            sources_journal=Journal(run, job["name"]).sources,
        )
    except Interrupted:
        return "it was stopped"
    except papermill.PapermillExecutionError as error:
        return shorten(f"cell {error.exec_count} raised {error.ename}: {error.evalue}")
    except CellTimeoutError:
        return f"a cell ran for more than {job['timeout']:g} s"
    except Exception as error:
        has_died = isinstance(error, DeadKernelError)
        cause = f"its kernel died: {kernels[0].describe_exit()}" if has_died else describe_error(error)
        tail = kernels[0].log[-_LOG_CHARACTERS:] if kernels else ""
        return shorten(cause + (f". The log ends:\n{tail}" if tail else ""))
    return ""


def _literal(path: Path) -> str:
    """Escape a path, which papermill would format with the parameters."""
    return os.fspath(path).replace("{", "{{").replace("}", "}}")


def _publish(executed: Path, destination: Path, problem: str) -> str:
    """Copy the notebook into the run folder, with its cells' true states. Returns the job's problem.

    Papermill marks every cell completed after a kill, and takes sys.exit(0) for success.
    """
    try:
        notebook = nbformat.read(executed, as_version=4)
    except ValueError:  # stopped in the middle of a save
        return problem or "its notebook could not be saved"
    started = [cell for cell in notebook.cells if cell.metadata.get("papermill", {}).get("start_time")]
    if not problem and any(
        out.output_type == "error" for cell in started[-1:] for out in cell.get("outputs", [])
    ):
        problem = f"cell {started[-1].execution_count} called sys.exit"
    if problem:
        for cell in notebook.cells:
            state = cell.metadata.setdefault("papermill", {})
            if started and cell is started[-1]:
                state.update(status="failed", exception=True)
            elif not state.get("start_time"):
                state.update(status="pending")
        notebook.metadata.papermill["exception"] = True
        notebook = nbformat.v4.upgrade(notebook)
        notebook.cells.insert(0, nbformat.v4.new_raw_cell(f"This notebook did not run to its end: {problem}"))
    notebook.metadata.papermill.update(input_path=None, output_path=destination.name)  # both were temporary
    write_atomically(destination, nbformat.writes(notebook))
    return problem
