"""Who runs beside whom, and what is recorded of notebooks that fail in ways that papermill hides."""

import contextlib
import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import nbformat
import pytest

import opbench
from opbench.batch import local
from opbench.batch.progress import Progress
from opbench.store import writing
from opbench.store.journal import Journal

WITNESS = """
import json, os, pathlib, time
began = time.time()
time.sleep(1.5)
seen = [os.environ.get("CUDA_VISIBLE_DEVICES"), began, time.time()]
pathlib.Path(run_folder, job + ".json").write_text(json.dumps(seen))
"""


@pytest.fixture(autouse=True)
def private_locks(project, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", project.env["TMPDIR"])


def machine(gpus=0, device=None, workers=None):
    hardware = {"cores": 64, "gpus": ["a card"] * gpus}
    return {
        "device": device or ("cuda" if gpus else "cpu"),
        "hardware": hardware,
        "params": {"workers": workers},
    }


def run_jobs(project, meta, notebooks, table=None, **more):
    jobs = [
        {
            "name": f"job{i}",
            "table": table,
            "notebook": str(project.folder / name),
            "parameters": {},
            "planned": 0,
        }
        | more
        for i, name in enumerate(notebooks)
    ]
    folder = writing.new_folder(project.results)
    writing.begin(folder, meta | {"jobs": jobs, "tables": {}, "cwd": str(project.folder)}, {})
    with contextlib.closing(local.LocalEngine()) as engine:
        engine.run(folder, meta, jobs, Progress(folder, jobs))
    return folder


def witnessed(project, meta, count):
    folder = run_jobs(project, meta, ["witness.ipynb"] * count, "timings")
    return [json.loads((folder / f"job{i}.json").read_text()) for i in range(count)]


def overlap(one, other):
    return one[1] < other[2] and other[1] < one[2]


@pytest.mark.parametrize(
    ("visible", "meta", "expected"),
    [
        (None, machine(3), ["0", "1", "2"]),
        ("5, GPU-ab12", machine(2), ["5", "GPU-ab12"]),
        ("5,7,-1,2", machine(2), ["5", "7"]),
        ("5,7", machine(2, "cuda:1"), ["7"]),
        (None, machine(3, workers=2), ["0", "1"]),
        ("5,7", machine(2, "cpu"), [None]),
    ],
)
def test_slots_for_timings(monkeypatch, visible, meta, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert local.slots(meta, alone=True) == expected


@pytest.mark.slow
def test_each_gpu_times_one_job_at_a_time(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    project.notebook("witness.ipynb", WITNESS, parameters="run_folder = job = None")
    seen = witnessed(project, machine(2), 3)
    assert [gpu for gpu, *_ in seen[:2]] == ["5", "7"]
    assert seen[2][0] in ("5", "7")
    assert not any(a[0] == b[0] and overlap(a, b) for a, b in itertools.combinations(seen, 2))


@pytest.mark.slow
def test_the_cpu_times_one_job_at_a_time_even_across_runs(project):
    project.notebook("witness.ipynb", WITNESS, parameters="run_folder = job = None")
    with ThreadPoolExecutor() as pool:
        seen = list(itertools.chain(*pool.map(lambda count: witnessed(project, machine(), count), [2, 1])))
    assert not any(overlap(a, b) for a, b in itertools.combinations(seen, 2))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import sys; sys.exit(0)", "called sys.exit"),
        pytest.param(
            "import ctypes; ctypes.string_at(0)", "kernel died (killed by SIGSEGV)", marks=pytest.mark.slow
        ),
        pytest.param("import ctypes; ctypes.PyDLL(None).sleep(600)", "more than 2 s", marks=pytest.mark.slow),
        pytest.param("1 / 0", "ZeroDivisionError", marks=pytest.mark.slow),
    ],
)
def test_a_notebook_that_ends_early_says_so(project, source, words):
    name = project.notebook("early.ipynb", source, "print('never')")
    folder = run_jobs(project, machine(), [name], timeout=2 if "sleep" in source else None)
    assert words in Journal(folder, "job0").outcome()["problem"]
    assert opbench.load_run(folder).unfinished
    cells = nbformat.read(folder / "notebooks/job0.ipynb", 4).cells
    assert [cell.metadata.papermill.status for cell in cells if cell.cell_type == "code"] == [
        "failed",
        "pending",
    ]


@pytest.mark.slow
def test_a_notebook_that_prints_100_mb_stays_small(project):
    name = project.notebook(
        "loud.ipynb", "for _ in range(100): print('x' * 1_000_000)", "print('still here')"
    )
    folder = run_jobs(project, machine(), [name])
    assert Journal(folder, "job0").outcome()["problem"] == ""
    assert sum(path.stat().st_size for path in folder.rglob("*")) < 100_000
    assert (
        nbformat.read(folder / "notebooks/job0.ipynb", 4).cells[-1].outputs[-1].text.endswith("still here\n")
    )


@pytest.mark.slow
def test_two_runs_share_a_results_folder_and_run_the_users_notebook(project):
    project.op("double.register('mine')(lambda x: x + x)")
    source = "import opbench\nprint(label, len(opbench.load_run(run_folder).timings), 'timings')"
    name = project.notebook("Mine.ipynb", source, parameters="run_folder = label = None")
    file = project.params(notebooks={"path": name, "parameters": {"label": 'a "{b}"'}})
    processes = [project.start("run", file) for _ in range(2)]
    latest = project.results / "latest"

    def ended_with_latest_always_whole():
        if latest.is_symlink():
            assert opbench.load_run(latest).meta["state"] == "complete"
            assert "Passed" in (latest / "report.html").read_text()
        return all(process.poll() is not None for process in processes)

    project.wait_for(ended_with_latest_always_whole)
    assert [process.returncode for process in processes] == [0, 0], [p.communicate() for p in processes]
    assert len(project.runs()) == 2
    assert latest.resolve() == project.runs()[-1]
    for folder in project.runs():
        (executed,) = folder.glob("notebooks/extra1-mine*.ipynb")
        assert nbformat.read(executed, 4).cells[-1].outputs[0].text == 'a "{b}" 2 timings\n'


@pytest.mark.slow
def test_what_a_job_server_preloads_leaves_cuda_alone():
    """A process that has asked the driver anything cannot fork a child that uses a GPU."""
    script = """
import torch
torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = None
from opbench.batch import job_server
job_server.preload()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_a_job_that_kills_its_server_costs_no_other(project):
    source = "import os, psutil, time; psutil.Process(os.getppid()).parent().kill(); time.sleep(600)"
    names = [project.notebook("killer.ipynb", source), project.notebook("calm.ipynb", "pass")]
    folder = run_jobs(project, machine(), names)
    assert "killed by SIGKILL" in Journal(folder, "job0").outcome()["problem"]
    assert Journal(folder, "job1").outcome()["problem"] == ""
