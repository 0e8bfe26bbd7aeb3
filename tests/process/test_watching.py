"""What the watch on a worker's loading sees, and that it costs a timed call nothing."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

# Needs no torch. It prints what it found under each name.
SCRIPT = """
import ctypes, io, json, os, pickle, runpy, subprocess, sys, tempfile
from importlib import import_module
from pathlib import Path
from opbench.sources import hooks, record, wrapping

def kernel():
    import json
    id(1), sys._getframe().f_code, ctypes.addressof(ctypes.c_int()), import_module("json")
    open("opened.cu").close()

def files_run_by(function):
    files = set()
    def trace(frame, event, argument):
        files.add(Path(frame.f_code.co_filename).parent.name)
    sys.settrace(trace)
    function()
    sys.settrace(None)
    return sorted(files)

hooks_added = []
sys.addaudithook(lambda event, args: event == "sys.addaudithook" and hooks_added.append(event))
import loaded_before
hooks.watch()
found = {"audit hooks": hooks_added, "watched": files_run_by(kernel)}
with wrapping.at_full_speed():
    found["timed"] = files_run_by(kernel)
    import loaded_late

import_module("loaded_before")
runpy.run_path("by_path.py")
Path("read.cuh").read_text()
os.system("true by_shell.cpp"), subprocess.run(["true", "by_program.cpp"])
ctypes.CDLL("./linked.so")
Path("written.h").write_text(""), open(file="written.h").close()
with tempfile.TemporaryDirectory() as scratch:
    os.symlink(os.path.abspath("read.cuh"), f"{scratch}/scratch.h"), open(f"{scratch}/scratch.h").close()

sys.path.append("site-packages")
os.environ["VENDOR_CACHE_DIR"] = os.path.abspath("scratch")
import vendor
for name in ("given.cu", ".vendor/cache/1/kernel.ptx", "scratch/1/kernel.cubin"):
    vendor.read(name)

class Reader:
    opener = open
Reader().opener("in_a_class.cu").close()
assert pickle.loads(pickle.dumps(open)) is open is io.open
found["recorded"] = sorted(os.path.relpath(file) for file in record.digests)
print(json.dumps(found))
"""
SEEN = [
    *("loaded_before.py", "loaded_late.py", "by_path.py", "opened.cu", "read.cuh", "in_a_class.cu"),
    *("by_shell.cpp", "by_program.cpp", "linked.so", "given.cu", "site-packages/vendor.py"),
]
CACHED = [".vendor/cache/1/kernel.ptx", "scratch/1/kernel.cubin"]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    for name in [*SEEN, *CACHED]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    (folder / "site-packages/vendor.py").write_text("def read(name):\n    open(name).close()")
    (folder / "linked.so").unlink()
    with Path("/proc/self/maps").open() as maps:
        (folder / "linked.so").symlink_to(next(line.split()[-1] for line in maps if "/libm." in line))
    (folder / "main.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "main.py"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_none_of_it_runs_inside_a_timed_call(found):
    assert "sources" in found["watched"]
    assert "sources" not in found["timed"] and not found["audit hooks"]


def test_it_sees_each_way_to_load_a_file_but_not_what_the_process_wrote_or_a_library_cached(found):
    assert found["recorded"] == sorted(SEEN)
