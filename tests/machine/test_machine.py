import subprocess
from types import SimpleNamespace

from opbench.machine import host as machine


def test_versions_name_the_compiler_and_the_driver(monkeypatch):
    monkeypatch.setenv("CXX", "g++")
    library = SimpleNamespace(NVMLError=OSError, nvmlSystemGetDriverVersion=lambda: "580.65.06")
    monkeypatch.setattr(machine, "nvml", lambda: library)
    versions = machine.versions()
    assert subprocess.getoutput("g++ -dumpfullversion") in versions["compiler"]
    assert versions["driver"] == "580.65.06"


def test_versions_leave_out_what_is_absent(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(machine, "nvml", lambda: None)
    assert not {"compiler", "driver"} & set(machine.versions())
