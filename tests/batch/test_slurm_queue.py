"""The Slurm engine and submitit against stand-in commands, on a clock that only sleeping moves."""

import contextlib
import os
import pickle
import re
import time

import pytest

from opbench.batch.progress import Progress
from opbench.batch.slurm import SlurmEngine
from opbench.errors import UsageError
from opbench.params.schema import Slurm
from opbench.store.journal import Journal

pytest.importorskip("submitit")

# `queue` has squeue's lines. `array_size` and `room` are MaxArraySize and MaxSubmitJobs.
COMMANDS = {
    "sbatch": """
        [ ! -e down ] || fail 'sbatch: error: Batch job submission failed: Unable to contact slurm controller'
        last=$(sed -n 's/.*--array=0-\\([0-9]*\\).*/\\1/p' "$1")
        [ "${last:--1}" -lt "$(cat array_size)" ] || fail 'sbatch: error: Invalid job array specification'
        queued=$(grep -cE 'PENDING|RUNNING' queue)
        [ $((queued + ${last:-0})) -lt "$(cat room)" ] || fail 'sbatch: error: QOSMaxSubmitJobPerUserLimit'
        echo >>submitted; id=$(wc -l <submitted | tr -d ' '); cp "$1" "script$id"; env >"env$id"
        for job in $([ "$last" ] && seq -f "${id}_%g" 0 "$last" || echo "$id"); do
          echo "$job PENDING 0 N/A N/A main None" >>queue
        done
        echo "Submitted batch job $id"
    """,
    "squeue": """
        [ ! -e down ] || fail 'slurm_load_jobs error: Unable to contact slurm controller (connect failure)'
        [ -z "$SQUEUE_PARTITION" ] && [ -s queue ] || fail 'slurm_load_jobs error: Invalid job id specified'
        cat queue
    """,
    "scancel": """
        [ ! -e down ] && [ -z "$SCANCEL_PARTITION" ] || fail 'scancel: error'
        for job; do echo "$job" >>cancelled; grep -v "^$job[ _]" queue >rest; mv rest queue; done
    """,
    "srun": "",
}


class Cluster:
    """`step()` is called whenever the engine sleeps, which moves the clock on by at least `pace` seconds."""

    def __init__(self, folder):
        self.folder, self.now, self.pace, self.step = folder, 0.0, 0.0, lambda: None
        for name, body in COMMANDS.items():
            self.write(name, f'#!/bin/sh\ncd "{folder}"\nfail() {{ echo "$1" >&2; exit 1; }}\n{body}')
            (folder / name).chmod(0o755)
        for name, text in {"queue": "", "cancelled": "", "array_size": 1001, "room": 1000}.items():
            self.write(name, text)

    def write(self, name, text=""):
        (self.folder / name).write_text(str(text))

    def read(self, name):
        return (self.folder / name).read_text()

    def sleep(self, seconds):
        if seconds >= 0.5:  # not subprocess, waiting for an exit
            self.now += max(seconds, self.pace)
            assert self.now < 200 * max(15, self.pace), "it waits for ever"
            self.step()

    def queued(self):
        return re.findall(r"^(\S+) (?:PENDING|RUNNING)", self.read("queue"), re.MULTILINE)

    def set(self, job, state, reason="None", start="N/A", preempted="N/A", restarts=0, partition="main"):
        """Change what squeue says of a job. With no state, Slurm forgets it."""
        line = f"{job} {state} {restarts} {preempted} {start} {partition} {reason}\n" if state else ""
        self.write("queue", re.sub(f"(?m)^{job} .*\n", line, self.read("queue")))

    def finish(self, job, state="COMPLETED", problem="", **more):
        """Leave the outcome that the job's notebook would."""
        submitted = pickle.loads((self.engine.logs / f"{job}_submitted.pkl").read_bytes())
        Journal(self.folder, submitted.args[0]).write_outcome(problem, 1.0)
        self.set(job, state, **more)

    def start(self, **options):
        params = {"device": "cpu", "slurm": Slurm.model_validate(options).model_dump()}
        self.engine = SlurmEngine(params, self.folder)
        return self.engine

    def run(self, names, **options):
        """Each job's problem."""
        jobs = [{"name": name, "table": "checks", "planned": 1} for name in names]
        with contextlib.closing(Progress(self.folder, jobs)) as progress:
            self.start(**options).run(self.folder, {"device": "cpu"}, jobs, progress)
        return [Journal(self.folder, name).outcome()["problem"] for name in names]


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    made = Cluster(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(time, "sleep", made.sleep)
    monkeypatch.setattr(time, "monotonic", lambda: made.now)
    return made


def test_sbatch_gets_the_users_defaults_unless_the_params_differ(cluster, monkeypatch):
    given = {"SBATCH_ACCOUNT": "lab", "SBATCH_PARTITION": "gpu", "SBATCH_QOS": "low", "SLURM_CONF": "/conf"}
    for name, value in (given | {"SBATCH_WAIT": "1", "SLURM_JOB_ID": "7", "SLURM_MEM_PER_CPU": "1"}).items():
        monkeypatch.setenv(name, value)
    cluster.step = lambda: cluster.finish(*cluster.queued())
    cluster.run("a")
    cluster.run("b", partition="debug", sbatch={"qos": "high"})
    first, second = (
        dict(re.findall(r"(?m)^((?:SBATCH|SLURM)_\w+)=(.*)", cluster.read(f"env{n}"))) for n in "12"
    )
    assert first == given
    assert set(second) == {"SBATCH_ACCOUNT", "SLURM_CONF"}
    assert {"--partition=debug", "--qos=high"} < set(cluster.read("script2").split())
    assert "wckey" not in cluster.read("script1")


@pytest.mark.parametrize("options", [{"cpus": 6}, {"sbatch": {"cpus_per_task": 6}}])
def test_cpus_reach_srun_for_one_task(cluster, options):
    cluster.step = lambda: cluster.finish("1")
    cluster.run("a", **options)
    assert re.search(
        r"(?ms)^#SBATCH --cpus-per-task=6$.*^srun [^\n]* --ntasks=1 --cpus-per-task=6 ",
        cluster.read("script1"),
    )


def test_a_long_wait_is_explained_in_few_lines(cluster, capsys):
    def step():
        reason = "Resources" if cluster.now % 1800 else "Priority"
        start = f"2031-01-02T03:{int(cluster.now / 600):02}:00" if cluster.now > 1800 else "N/A"
        for job in cluster.queued():
            cluster.set(job, "PENDING", reason, start)
            if cluster.now > 6 * 3600:
                cluster.finish(job)

    cluster.step, cluster.pace = step, 600
    assert cluster.run("ab") == ["", ""]
    lines = capsys.readouterr().err.splitlines()
    assert (
        "Waiting for a (job 1_0), b (job 1_1): the CPUs, memory or GPUs that it needs are in use "
        "(Resources); Slurm expects it to start at 2031-01-02 03:05."
    ) in lines
    assert 6 <= sum("Still waiting" in line for line in lines) < len(lines) < 16


def test_a_terminal_shows_what_runs_and_what_waits(cluster, capsys, monkeypatch):
    def step():
        cluster.set("1_0", "RUNNING")
        cluster.set("1_1", "PENDING", "Priority")
        if cluster.now > 4:
            cluster.finish("1_0")
            cluster.finish("1_1")

    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    cluster.step = step
    cluster.run("ab")
    assert "a, 1 waiting: jobs of higher priority" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("reason", "partition", "words", "seconds"),
    [
        ("PartitionTimeLimit", "main", "cannot start.*`slurm.time` is more than its partition", (0, 1200)),
        ("QOSMaxGRESPerJob", "main", "cannot start.*more than its account or QOS allows", (0, 1200)),
        ("launch failed requeued held", "main", "cannot start.*failed to launch", (1800, 2400)),
        ("PartitionTimeLimit", "short,long", "`slurm.max_wait`", (3600, 4200)),
        ("QOSMaxGRESPerUser", "main", "`slurm.max_wait`: a limit of its user", (3600, 4200)),
        ("ReqNodeNotAvail, UnavailableNodes:n7", "main", r"reserved \(ReqNodeNotAvail\)$", (3600, 4200)),
        ("NewInSlurm99", "main", "`slurm.max_wait`.*NewInSlurm99", (3600, 4200)),
    ],
)
def test_a_job_that_does_not_start_is_given_up(cluster, monkeypatch, reason, partition, words, seconds):
    for name in ("SQUEUE_PARTITION", "SCANCEL_PARTITION"):
        monkeypatch.setenv(name, "another")
    cluster.step, cluster.pace = lambda: cluster.set("1", "PENDING", reason, partition=partition), 600
    with pytest.raises(UsageError, match=words):
        cluster.start(max_wait="1h").plan(None)
    assert seconds[0] <= cluster.now <= seconds[1]
    assert cluster.read("cancelled") == "1\n"


def test_a_controller_that_comes_back_costs_nothing(cluster, capsys):
    def step():
        if cluster.now in (600, 1500):
            (cluster.folder / "down").unlink()
        if cluster.now == 900:
            cluster.write("down")
        if cluster.now == 1500:
            cluster.finish("1")

    cluster.write("down")
    cluster.step, cluster.pace = step, 300
    assert cluster.run("a") == [""]
    assert capsys.readouterr().err.count("Waiting for a: Slurm does not answer (sbatch: error") == 1


def test_a_controller_that_stays_down_ends_the_run(cluster, capsys):
    def step():
        cluster.write("down")
        cluster.finish("1_0")

    cluster.step, cluster.pace = step, 300
    with pytest.raises(UsageError, match=r"after 30 minutes: Slurm does not answer .*Unable to contact"):
        cluster.run("ab")
    output = capsys.readouterr().err
    assert "Waiting for b (job 1_1): Slurm does not answer" in output
    assert re.search(r"(?m)^  a .* 1 s$", output)
    assert output.endswith("run: scancel 1\n")


def test_a_forgotten_plan_is_judged_by_its_result(cluster):
    def step():
        cluster.set("1", None)
        if cluster.now > 20:  # as on NFS
            (cluster.engine.logs / "1_0_result.pkl").write_bytes(pickle.dumps(("success", ["the plan"])))

    cluster.step, cluster.pace = step, 10
    assert cluster.start().plan(None) == ["the plan"]


def test_forgotten_jobs_are_judged_by_their_results(cluster):
    def step():
        cluster.write("queue")
        if cluster.now > 20:
            cluster.finish("1_0")
            cluster.finish("1_1", problem="cell 2 raised KeyError")

    cluster.step, cluster.pace = step, 10
    lost = "Slurm job 1_2 was lost (gone from the queue, with no result)"
    assert cluster.run("abc") == ["", "cell 2 raised KeyError", lost]


def test_only_jobs_that_were_taken_away_are_submitted_again(cluster, capsys):
    def step():
        for job in cluster.queued():
            if job == "1_0":
                cluster.finish(job, "PREEMPTED", "it was stopped")
            elif job == "1_1":
                cluster.finish(job, "COMPLETED", "it was stopped", preempted="2031-01-02T03:04:05")
            elif job in ("1_2", "1_3", "1_4"):
                cluster.set(job, {"1_2": "NODE_FAIL", "1_3": "CANCELLED", "1_4": "TIMEOUT"}[job])
            else:
                cluster.finish(job)

    cluster.step = step
    lost = [
        "Slurm job 1_3 was lost (CANCELLED)",
        "Slurm job 1_4 was lost (TIMEOUT: it needs more `slurm.time`)",
    ]
    assert cluster.run("abcde") == ["", "", "", *lost]
    assert "Submitted Slurm job 2: a, b, c\n" in capsys.readouterr().err
    assert "no-requeue" not in cluster.read("script1")

    cluster.step = lambda: cluster.set(*cluster.queued(), "PREEMPTED")
    assert cluster.run("f") == ["Slurm job 7 was lost (it was preempted, after 5 submissions)"]


def test_a_job_that_is_requeued_as_it_finishes_does_not_run_again(cluster):
    cluster.step = lambda: cluster.finish("1", "PENDING", restarts=1)
    assert cluster.run("a") == [""]
    assert cluster.queued() == []


@pytest.mark.parametrize(("array_size", "room", "most"), [(3, 99, 4), (0, 99, 4), (99, 2, 2)])
def test_arrays_are_split_to_fit_the_clusters_limits(cluster, capsys, array_size, room, most):
    def step():
        sizes.append(len(cluster.queued()))
        cluster.finish(cluster.queued()[0])

    cluster.write("array_size", array_size)
    cluster.write("room", room)
    cluster.step, sizes = step, []
    assert cluster.run("abcdefg", max_parallel=4) == [""] * 7
    assert (len(sizes), max(sizes)) == (7, most)
    assert "error" not in capsys.readouterr().err


def test_a_full_queue_is_waited_for(cluster, capsys):
    def step():
        cluster.write("room", int(cluster.now > 60))
        for job in cluster.queued():
            cluster.finish(job)

    cluster.write("room", 0)
    cluster.step, cluster.pace = step, 30
    assert cluster.run("a") == [""]
    assert (
        capsys.readouterr().err.count("as many of your jobs as Slurm allows (QOSMaxSubmitJobPerUserLimit)")
        == 1
    )
