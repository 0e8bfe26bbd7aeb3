"""Memory limits, in folders laid out as Slurm and containers lay out their control groups."""

import pytest

from opbench.machine import cgroups, host

MIB = 2**20
V1 = "9:name=systemd:/\n4:memory:{}\n0::/", "cgroup cgroup rw,memory", "memory.limit_in_bytes", 2**63 - 4096
V2 = "0::{}", "cgroup2 cgroup2 rw,nsdelegate", "memory.max", "max"


@pytest.mark.parametrize(
    ("version", "root", "job", "task"),
    [
        (V1, "", "/slurm/uid_1000/job_7", "/step_0/task_0"),
        (V1, "/docker/abc", "/slurm/uid_1000/job_7", "/step_0"),
        (V2, "", "/system.slice/slurmstepd.scope/job_7", "/step_0/user/task_0"),
        (V2, "", "", ""),
    ],
    ids=["v1", "v1 in a container", "v2", "a container"],
)
def test_a_worker_is_stopped_below_its_jobs_limit(tmp_path, monkeypatch, version, root, job, task):
    groups, kind, file, unlimited = version
    monkeypatch.delenv("OPBENCH_MEMORY_GIB", raising=False)
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    whole = host.hardware()["memory_gib"]
    mount = tmp_path / "mount"
    (tmp_path / "cgroup").write_text(groups.format(root + job + task or "/") + "\n")
    (tmp_path / "mountinfo").write_text(
        f"22 1 8:1 / / rw - ext4 /dev/sda1 rw\n40 36 0:36 {root or '/'} {mount} rw shared:9 - {kind}\n"
    )
    outer, inner = mount / job.lstrip("/"), mount / (job + task).lstrip("/")
    inner.mkdir(parents=True)
    (inner / file).write_text(f"{unlimited}\n")
    (outer / file).write_text(f"{300 * MIB}\n")
    held = "rss 0\ntotal_rss {}\ntotal_cache {}\n" if version is V1 else "anon {}\nfile {}\n"
    (outer / "memory.stat").write_text(held.format(100 * MIB, 150 * MIB))

    assert host.free_memory("cpu") == 200 * MIB
    assert host.worker_memory_limit() == 180 * MIB
    # A run that ran out of memory can be resumed with more, which it could not on other hardware.
    assert host.hardware()["memory_gib"] == (whole if job else 0)
