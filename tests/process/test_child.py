"""The one mechanism that starts, watches and ends a process."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from opbench.process import child


def fork(script, **options):
    return child.fork(lambda: os.execv("/bin/sh", ["sh", "-c", script]), **options)


def spawn(script, **options):
    return child.spawn(["/bin/sh", "-c", script], **options)


@pytest.mark.parametrize("start", [fork, spawn])
@pytest.mark.parametrize(
    ("ending", "code", "words"),
    [
        ("exit 3", 3, "the process exited with code 3"),
        ("kill -s TERM $$", -signal.SIGTERM, "killed by SIGTERM (Terminated)"),
    ],
)
def test_an_exit_is_described_with_the_end_of_the_log(start, ending, code, words):
    process = start(f"cat; seq 100000; echo last >&2; {ending}")
    assert process.wait() and process.has_ended()
    assert (process.end(), process.end(), process.describe_exit()) == (code, code, words)
    assert process.describe_exit(with_last_line=True) == f"{words}: last"
    assert process.log.endswith("100000\nlast") and len(process.log) < 100_000


@pytest.mark.parametrize("start", [fork, spawn])
def test_end_kills_the_whole_group_and_the_watchdog(project, start):
    before = set(psutil.Process().children())
    process = start("sleep 600 & echo $!; wait")
    project.wait_for(lambda: process.log)
    grandchild = psutil.Process(int(process.log))
    assert (os.getsid(grandchild.pid), process.has_ended()) == (process.pid, False)
    assert process.end() == -signal.SIGKILL
    project.wait_for(lambda: not project.is_running(grandchild.pid), 60)
    assert not any(project.is_running(each.pid) for each in set(psutil.Process().children()) - before)


def test_a_fork_can_be_ended_at_once():
    assert child.fork(lambda: time.sleep(600)).end() == -signal.SIGKILL


def test_a_fork_reports_its_exception_and_never_returns_to_the_caller(monkeypatch):
    monkeypatch.setattr(sys, "stderr", sys.__stderr__)
    process = child.fork(lambda: 1 / 0)
    process.wait()
    assert process.describe_exit(with_last_line=True).endswith("code 1: ZeroDivisionError: division by zero")


PARENT = """
import os, signal, time
from opbench.process import child

stubborn = "trap 'touch got_sigterm' TERM; exec 2>/dev/null; echo ready; while :; do sleep 0.1; done"
children = [
    child.spawn(["/bin/sh", "-c", stubborn], grace=2, scratch="first scratch"),
    child.fork(lambda: (print("ready", flush=True), time.sleep(600)), scratch="second scratch"),
    child.fork(lambda: (print("ready", flush=True), time.sleep(600))),  # holds the others' watchdogs open
]
while not all(each.log for each in children):
    time.sleep(0.01)
children[2].send(signal.SIGSTOP)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_the_watchdogs_clean_up_after_a_killed_parent(project):
    for name in ("first scratch", "second scratch"):
        (project.folder / name).mkdir()
    project.write("parent.py", PARENT)
    assert project.run(module="parent") == (-signal.SIGKILL, "")
    project.wait_for(lambda: not project.survivors(), 60)
    assert (project.folder / "got_sigterm").exists()
    assert not list(project.folder.glob("* scratch"))


def test_the_process_with_the_token_imports_nothing_heavy():
    code = "import sys, opbench.pr.launch; print({'torch', 'numpy', 'pandas', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
