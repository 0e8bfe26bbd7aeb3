"""The Slurm engine against a real single-node Slurm: `make test-slurm`."""

import json
import os
import signal
import subprocess

import pytest
from pandas.testing import assert_frame_equal

import opbench

pytestmark = [
    pytest.mark.slow,
    pytest.mark.special("a running Slurm"),
    pytest.mark.skipif(not os.environ.get("OPBENCH_TEST_SLURM"), reason="run by `make test-slurm`"),
]

BACKENDS = """
import json, os, pathlib, time

HERE = pathlib.Path(__file__).parent

def witness(x):
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        task = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format(**os.environ)
        seen = [task, os.environ["SLURM_JOB_NAME"], os.environ.get("CUDA_VISIBLE_DEVICES")]
        with (HERE / "seen.jsonl").open("a") as file:
            print(json.dumps([*seen, time.time()]), file=file)
        if x.shape == (52, 47) and (HERE / "stall").exists():
            (HERE / "stalled.tmp").write_text(seen[0])
            (HERE / "stalled.tmp").rename(HERE / "stalled")
            time.sleep(600)
    return x + x

@opbench.op(inputs=inputs, dtypes=[torch.float32])
def twice(x):
    return x * 2

double.register("mine")(witness)
twice.register("mine")(witness)
"""


def queue():
    return subprocess.run(["squeue", "--noheader"], capture_output=True, text=True, check=True).stdout


def start_until_stalled(project):
    project.op(BACKENDS)
    file = project.params(
        shapes={"double": {"rows": [51, 52], "cols": 47}}, check_shapes={"double": []}, slurm={"gpus": 1}
    )
    project.write("stall", "")
    process = project.start("run", file, "--engine", "slurm")
    project.wait_for(lambda: (project.folder / "stalled").exists() or process.poll() is not None)
    assert process.poll() is None, process.communicate()[0]
    return process


def test_slurm_gives_the_same_checks_as_the_local_engine(project):
    project.op(BACKENDS + "double.register('wrong')(lambda x: x * 2.01)")
    slurm = {"partition": "test", "gpus": 1, "cpus": 2, "memory": "4G", "time": "10min"}
    file = project.params(ops=["kernels.py", "rmsnorm"], backends=["mine", "wrong", "cpp"], slurm=slurm)
    for engine in ("local", "slurm"):
        code, output = project.run("run", file, "--engine", engine)
        assert code == 1, output
    local, cluster = map(opbench.load_run, project.runs())
    assert (cluster.meta["engine"], cluster.meta["state"]) == ("slurm", "complete"), output
    assert_frame_equal(local.checks, cluster.checks)
    same = ["op", "backend", "dtype", "shape", "status", "device_name", "device_id"]
    assert_frame_equal(local.timings[same], cluster.timings[same])
    assert not list(project.results.glob(".slurm-*"))

    seen = [json.loads(line) for line in (project.folder / "seen.jsonl").read_text().splitlines()]
    assert all("_" in task and gpu in ("0", "1") for task, _, gpu, _ in seen)
    # On the CPU a timing has the node: once one begins, each job's calls come in one stretch.
    timing = [task for task, name, *_ in seen[[name for _, name, *_ in seen].index("opbench-benchmark") :]]
    assert len(set(timing)) == 2
    assert timing == sorted(timing, key=timing.index)


@pytest.mark.parametrize("how", [[], ["--signal=KILL"]], ids=["cancelled", "killed"])
def test_a_lost_job_is_reported_and_resumed(project, how):
    process = start_until_stalled(project)
    subprocess.run(["scancel", *how, (project.folder / "stalled").read_text()], check=True)
    output = process.communicate(timeout=300)[0]
    run = opbench.load_run(project.results / "latest")
    assert (process.returncode, run.meta["state"]) == (1, "incomplete"), output
    assert list(run.unfinished) == ["benchmark-double"]
    assert "was lost" in output
    assert "was lost" in (run.path / "report.html").read_text()
    assert (len(run.missing), set(run.timings["status"])) == (2, {"ok"})

    (project.folder / "stall").unlink()
    code, output = project.run("run", "--resume", run.path)
    assert code == 0, output
    assert ": 1 job on" in output
    assert set(run.timings["median_us"]) < set(opbench.load_run(run.path).timings["median_us"])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_stopping_the_driver_cancels_its_jobs(project, number):
    process = start_until_stalled(project)
    process.send_signal(number)
    process.communicate(timeout=120)
    project.wait_for(lambda: not queue() and not project.survivors(), 60)
    run = opbench.load_run(project.runs()[0])
    assert run.meta["state"] == "incomplete"
    assert set(run.timings["status"]) == {"ok"}


def test_an_unknown_partition_is_bad_input(project):
    project.op("")
    code, output = project.run("run", project.params(slurm={"partition": "absent"}), "--engine", "slurm")
    assert code == 2
    assert "partition" in output
    assert "Traceback" not in output
    assert project.runs() == []
