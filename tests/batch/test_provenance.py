import subprocess

from opbench.batch import provenance


def test_digests_follow_imports_and_named_sources_and_nothing_else(project):
    (project.folder / "csrc").mkdir()
    used = [
        project.write("kernels.py", "import torch\ndef load():\n    from helper import SOURCE"),
        project.write("helper.py", "SOURCE = HERE / 'csrc' / 'norm.cu'"),
        project.write("csrc/norm.cu", '#include "common.cuh"'),
        project.write("csrc/common.cuh", ""),
    ]
    project.write("unrelated.py", "")
    params = {"ops": [f"{used[0]}:norm", "rope"]}
    before = provenance.digests(params)
    assert set(before) == {"opbench", *map(str, used)}
    used[-1].write_text("// changed")
    assert provenance.changed(before, provenance.digests(params)) == [str(used[-1])]


def test_commit(tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True).strip()

    git("init", "--initial-branch=work")
    assert provenance.commit(tmp_path)["commit"] is None
    (tmp_path / "file").write_text("one")
    git("add", "file")
    git("commit", "-m", "one")
    assert provenance.commit(tmp_path) == {
        "commit": git("rev-parse", "HEAD"),
        "branch": "work",
        "dirty": False,
    }
    (tmp_path / "file").write_text("two")
    assert provenance.commit(tmp_path)["dirty"]
