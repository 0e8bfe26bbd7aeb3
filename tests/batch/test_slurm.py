"""The Slurm engine against a real single-node Slurm: `make test-slurm`."""

import json
import os
import re
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from pandas.testing import assert_frame_equal

import opbench
from opbench.store.journal import Journal

pytestmark = [
    pytest.mark.slow,
    pytest.mark.special("a running Slurm"),
    pytest.mark.skipif(not os.environ.get("OPBENCH_TEST_SLURM"), reason="run by `make test-slurm`"),
]

BACKENDS = """
import json, os, pathlib, time

HERE = pathlib.Path(__file__).parent

def witness(x):
    if job := os.environ.get("SLURM_JOB_ID"):
        names = "job_name", "cpus_on_node", "procid"
        seen = {name: os.environ.get(f"SLURM_{name.upper()}") for name in names}
        seen |= {"job": job, "gpu": os.environ.get("CUDA_VISIBLE_DEVICES"), "rows": len(x) if x.ndim else 0}
        with (HERE / "seen.jsonl").open("a") as file:
            print(json.dumps(seen), file=file)
        if x.shape == (52, 47) and (HERE / "stall").exists():
            (HERE / "stalled.tmp").write_text(job)
            (HERE / "stalled.tmp").rename(HERE / "stalled")
            time.sleep(600)
    return x + x

@opbench.op(inputs=inputs, dtypes=[torch.float32])
def twice(x):
    return x * 2

double.register("mine")(witness)
twice.register("mine")(witness)
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def queue(*options):
    return slurm("squeue", "--noheader", "--format=%i", *options).split()


def occupy_the_node(partition):
    options = ["--parsable", "--exclusive", "--time=30", "--output=/dev/null", f"--partition={partition}"]
    return slurm("sbatch", *options, "--wrap=sleep 1800")


def calls(project):
    return [json.loads(line) for line in (project.folder / "seen.jsonl").read_text().splitlines()]


@pytest.fixture(autouse=True)
def empty_queue():
    yield
    slurm("scancel", "--user=root")


class Driver:
    """A run whose timing of `double` stalls at its second shape, and what the run has printed so far."""

    def __init__(self, project):
        project.op(BACKENDS.partition("@opbench.op")[0] + 'double.register("mine")(witness)')
        shapes = {"shapes": {"double": {"rows": [51, 52], "cols": 47}}, "check_shapes": {"double": []}}
        file = project.params(**shapes, timeout=600, slurm={"gpus": 1})
        project.write("stall", "")
        self.project = project
        self.start(file, "--engine", "slurm")

    def start(self, *arguments):
        self.process, self.output = self.project.start("run", *arguments), ""
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self.output += line

    def until(self, condition):
        self.project.wait_for(lambda: condition() or self.process.poll() is not None, 600, pause=1)
        assert condition(), self.output

    def until_it_says(self, pattern):
        self.until(lambda: re.search(pattern, self.output))

    def until_stalled(self):
        """The id of the stalled job."""
        file = self.project.folder / "stalled"
        self.until(file.exists)
        job = file.read_text()
        file.unlink()
        return job

    def exit_code(self):
        code = self.process.wait(600)
        self.reader.join(10)
        return code


def test_slurm_gives_the_same_checks_as_the_local_engine(project):
    project.op(BACKENDS + "double.register('wrong')(lambda x: x * 2.01)")
    project.write("broken.py", "import absent_module")
    options = {"partition": "test", "gpus": 1, "cpus": 2, "memory": "4G", "time": "10min"}
    file = project.params(ops=["kernels.py", "broken.py"], backends=["mine", "wrong"], slurm=options)
    for engine in ("local", "slurm"):
        code, output = project.run("run", file, "--engine", engine, SBATCH_PARTITION="absent")
        assert code == 1, output
    local, cluster = map(opbench.load_run, project.runs())
    assert (cluster.meta["engine"], cluster.meta["state"]) == ("slurm", "complete"), output
    assert_frame_equal(local.checks, cluster.checks)
    same = ["op", "backend", "dtype", "shape", "status", "device_name", "device_id"]
    assert_frame_equal(local.timings[same], cluster.timings[same])
    assert not list(project.results.glob(".slurm-*"))

    seen = calls(project)
    assert {call["gpu"] for call in seen} <= {"0", "1"}
    # One task with 2 CPUs, also in a job that has all 8.
    assert {(call["procid"], call["cpus_on_node"]) for call in seen} == {("0", "2")}
    # On the CPU a timing has the node: once one begins, each job's calls come in one stretch.
    first = [call["job_name"] for call in seen].index("opbench-benchmark")
    timing = [call["job"] for call in seen[first:]]
    assert len(set(timing)) == 2
    assert timing == sorted(timing, key=timing.index)


def test_a_run_outlasts_a_full_node_a_silent_controller_and_being_forgotten(project):
    other = occupy_the_node("test")
    driver = Driver(project)
    driver.until_it_says(r"Waiting for plan \(job \d+\): .* in use \(Resources\); .* to start at 2\d+-")

    controller = int(Path(os.environ["SLURM_CONF"]).with_name("slurmctld.pid").read_text())
    os.kill(controller, signal.SIGSTOP)
    try:
        driver.until_it_says("Waiting for plan .*: Slurm does not answer .*timed out")
    finally:
        os.kill(controller, signal.SIGCONT)

    driver.process.send_signal(signal.SIGSTOP)
    slurm("scancel", other)
    driver.until(lambda: not queue("--states=all", "--name=opbench-plan"))
    driver.process.send_signal(signal.SIGCONT)
    driver.until_it_says("Submitted Slurm job .*double")
    assert driver.output.count("Waiting for plan") < 5


def test_a_job_goes_on_from_its_rows_after_a_requeue_and_a_preemption(project):
    driver = Driver(project)
    job = driver.until_stalled()
    before = len(calls(project))
    slurm("scontrol", "requeue", job)
    assert driver.until_stalled() == job
    driver.until_it_says(f"Slurm requeued job {job} ")

    (project.folder / "stall").unlink()
    other = occupy_the_node("urgent")
    driver.until_it_says("Submitting benchmark-double again, as it was preempted")
    slurm("scancel", other)
    assert driver.exit_code() == 0, driver.output

    run = opbench.load_run(project.results / "latest")
    assert (run.meta["state"], set(run.timings["status"])) == ("complete", {"ok"})
    assert Journal(run.path, "benchmark-double").count() == len(run.timings) == 4
    assert {call["rows"] for call in calls(project)[before:]} == {52}
    assert not list(project.results.glob(".slurm-*"))


def test_a_run_is_resumed_after_its_job_is_lost_and_after_its_driver_is_stopped(project):
    driver = Driver(project)
    for how, state in (([], "CANCELLED"), (["--signal=KILL"], "[A-Z]+")):
        slurm("scancel", *how, driver.until_stalled())
        assert driver.exit_code() == 1, driver.output
        run = opbench.load_run(project.results / "latest")
        assert (run.meta["state"], list(run.unfinished)) == ("incomplete", ["benchmark-double"])
        assert re.search(rf"was lost \({state}\); its log is in", driver.output)
        assert "was lost" in (run.path / "report.html").read_text()
        assert (len(run.missing), set(run.timings["status"])) == (2, {"ok"})
        driver.start("--resume", run.path)

    for number in (signal.SIGTERM, signal.SIGKILL):
        driver.until_stalled()
        driver.process.send_signal(number)
        driver.exit_code()
        project.wait_for(lambda: not queue() and not project.survivors(), 60, pause=1)
        assert opbench.load_run(run.path).meta["state"] == "incomplete"
        if number == signal.SIGKILL:
            (project.folder / "stall").unlink()
        driver.start("--resume", run.path)

    assert driver.exit_code() == 0, driver.output
    assert ": 1 job on" in driver.output
    timings = opbench.load_run(run.path).timings
    assert set(run.timings["median_us"]) < set(timings["median_us"])
    assert list(timings["status"]) == ["ok"] * 4


@pytest.mark.parametrize(
    ("partition", "words"), [("absent", "invalid partition"), ("short", "more than its partition allows")]
)
def test_a_job_that_can_never_start_is_bad_input(project, partition, words):
    project.op("")
    code, output = project.run("run", project.params(), "--engine", "slurm", SBATCH_PARTITION=partition)
    assert code == 2, output
    assert words in output
    assert "Traceback" not in output
    assert project.runs() == queue() == []
