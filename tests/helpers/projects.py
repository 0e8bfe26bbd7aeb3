import json
import os
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import pytest

DOUBLE = """
import torch, opbench

def inputs(dtype, device, rows=2, cols=8):
    return (torch.randn(rows, cols, dtype=dtype, device=device),)

@opbench.op(inputs=inputs, dtypes=[torch.float32])
def double(x):
    return x * 2
"""


class Project:
    """A user's folder, and the real command run in it."""

    def __init__(self, folder):
        self.folder = folder
        self.results = folder / "results"
        self.tag = uuid.uuid4().hex  # every process that a run starts inherits it
        (folder / "tmp").mkdir()  # and with it, timing locks that no other test waits for
        self.env = os.environ | {"OPBENCH_TEST_TAG": self.tag, "TMPDIR": str(folder / "tmp")}
        self.env |= {"OMP_NUM_THREADS": "1"}

    def write(self, name, text):
        path = self.folder / name
        path.write_text(textwrap.dedent(text))
        return path

    def op(self, backends):
        return self.write("kernels.py", DOUBLE + textwrap.dedent(backends))

    def params(self, **more):
        values = {"ops": "kernels.py", "device": "cpu", "budget": 0.02} | more
        return self.write("params.yaml", json.dumps(values))

    def notebook(self, name, *sources, parameters=None):
        import nbformat  # the GPU report runs tests where little is installed

        cells = [nbformat.v4.new_code_cell(source) for source in sources]
        if parameters is not None:
            cells.insert(0, nbformat.v4.new_code_cell(parameters, metadata={"tags": ["parameters"]}))
        nbformat.write(nbformat.v4.new_notebook(cells=cells), self.folder / name)
        return name

    def start(self, *arguments, module="opbench", **env):
        return subprocess.Popen(
            [sys.executable, "-m", module, *map(str, arguments)],
            cwd=self.folder,
            env=self.env | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def run(self, *arguments, **env):
        process = self.start(*arguments, **env)
        try:
            output = process.communicate(timeout=900)[0]
        finally:
            process.kill()
        return process.returncode, output

    def runs(self):
        return sorted(path.parent for path in self.results.glob("2*/run.json"))

    def survivors(self):
        import psutil

        found = []
        for process in psutil.process_iter(["environ", "status"]):
            tagged = (process.info["environ"] or {}).get("OPBENCH_TEST_TAG") == self.tag
            if tagged and process.info["status"] != psutil.STATUS_ZOMBIE:
                found.append(process)
        return found

    @staticmethod
    def is_running(pid):
        import psutil

        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    @staticmethod
    def wait_for(condition, seconds=300, pause=0.1):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(pause)

    def end(self):
        for process in self.survivors():
            process.kill()


def pip_install(source, site):
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source]
    subprocess.run(command, check=True)


@pytest.fixture(scope="session")
def installed_site(tmp_path_factory):
    """A folder into which pip has installed the wheel of this working tree."""
    site = tmp_path_factory.mktemp("site")
    pip_install(Path(__file__).parents[2], site)
    return site


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path)
    yield made
    made.end()


@pytest.fixture(scope="module")
def module_project(tmp_path_factory):
    # Papermill formats its paths, and shells split them.
    made = Project(tmp_path_factory.mktemp("run"))
    made.results = made.folder / "my {results}"
    yield made
    made.end()
