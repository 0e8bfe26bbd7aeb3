"""--json: standard output holds one valid document, whatever else prints."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from opbench import cli

SCHEMA = json.loads(Path(cli.__file__).with_name("schema.json").read_text())
KERNEL = """
import os, torch
print("loading")
dtypes = [torch.float32]
def inputs(dtype, device, rows=2, cols=8): return (torch.randn(rows, cols, dtype=dtype, device=device),)
def reference(x): return x * 2
def candidate(x):
    os.write(1, b"running")
    assert x.shape[1] != 1, "too narrow"
    if x.shape[1] > 1000: raise MemoryError("too wide")
    return {}
"""


def parsed(text):
    document = json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))
    jsonschema.validate(document, SCHEMA)
    return document


@pytest.fixture
def opbench(monkeypatch, capfd, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "mine.py").write_text(KERNEL.format("x + x"))
    (tmp_path / "nans.py").write_text(KERNEL.format("x * float('nan')"))

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["opbench", *words, "--json"])
        output = os.dup(1)
        try:
            with pytest.raises(SystemExit) as leaving:
                cli.main()
        finally:
            os.dup2(output, 1)
            os.close(output)
        document = parsed(capfd.readouterr().out)
        assert document["ok"] == (leaving.value.code == 0)
        return leaving.value.code, document

    return call


def test_a_check_of_two_targets_gives_causes_lines_and_shrunk_shapes(opbench):
    options = ("--probes", "quick", "--probe", "shape,contract.repeat", "--device", "cpu", "--no-isolate")
    code, document = opbench("check", "mine.py", "nans.py", *options)
    error, refusal = (cause for cause in document["causes"] if cause["op"] == "mine")
    assert (code, document["verdict"], document["causes"][0]["op"]) == (1, "failed", "nans")
    assert (error["level"], error["line"]) == ("failure", "mine.py:10")
    assert error["shrunk_shape"] == {"rows": 1, "cols": 1001} and "cols=1001" in error["reproduce"]
    assert (refusal["fails"], refusal["refused"]["shapes"]) == (False, [{"cols": 1}])
    assert "refused" in {entry["cause"] for entry in document["unchecked"]}
    assert document["backends"][0]["properties"] == {"deterministic": True, "batch_invariant": None}


@pytest.mark.parametrize(("more", "verdict"), [((), "passed"), (("--strict",), "failed")])
def test_a_refusal_fails_only_with_strict(opbench, more, verdict):
    _, document = opbench("check", "mine.py", "--probe", "shape.one", "--device", "cpu", *more)
    assert (document["verdict"], [cause["level"] for cause in document["causes"]]) == (verdict, ["refusal"])


def test_status(opbench):
    _, document = opbench("status", "mine.py")
    assert {row["backend"]: row["available"] for row in document["backends"]} == {
        "candidate": True,
        "pytorch": True,
    }


@pytest.mark.parametrize(
    "words", [("check",), ("check", "absent.py"), ("bench", "mine.py", "--seed", "x"), ("status", "--what")]
)
def test_a_usage_error_is_a_document_too(opbench, words):
    code, document = opbench(*words)
    assert (code, document["error"]["kind"]) == (2, "usage")


@pytest.mark.slow
def test_bench_has_no_nan_and_nothing_printed_from_c_or_at_exit(tmp_path):
    noise = "import atexit, ctypes; atexit.register(print, 'bye'); ctypes.CDLL(None).puts(b'from C')"
    (tmp_path / "nans.py").write_text(KERNEL.format("x * float('nan')") + noise)
    words = ["bench", "nans.py", "--budget", "0.02", "--device", "cpu", "--no-isolate", "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "opbench", *words], cwd=tmp_path, capture_output=True, text=True
    )
    rows = {row["backend"]: row for row in parsed(done.stdout)["timings"]}
    assert (done.returncode, rows["candidate"]["median_us"]) == (1, None)
    assert rows["pytorch"]["shape"] == {"rows": 2, "cols": 8} and rows["pytorch"]["median_us"] > 0
    assert "bye" in done.stderr and "from C" in done.stderr
