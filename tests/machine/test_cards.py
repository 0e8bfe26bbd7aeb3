"""A card that NVML sees and torch cannot use, with a stand-in for pynvml."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import opbench
from opbench.cli import direct
from opbench.machine import cards
from opbench.machine import host as machine
from opbench.params import plan
from opbench.report import findings, page, pr, recent_changes, summary
from opbench.report.pr import comment
from opbench.report.pr.outcome import Outcome
from opbench.store import environment
from opbench.targets.resolving import resolve_targets

FORMATS = Path(__file__).parents[1] / "store/formats"
H100, P100 = ("NVIDIA H100", (9, 0)), ("Tesla P100", (6, 0))
HEADLINE = "torch cannot use the NVIDIA H100: "


@pytest.fixture
def install(monkeypatch):
    """Sets what NVML and torch see. `usable` are the cards that CUDA lists."""

    def install(found=(H100,), cuda=None, usable=(), built=("sm_80", "sm_90"), visible=None):
        library = SimpleNamespace(
            NVMLError=OSError,
            nvmlSystemGetDriverVersion=lambda: "550.54.15",
            nvmlSystemGetCudaDriverVersion=lambda: 12040,
            nvmlDeviceGetCount=lambda: len(found),
            nvmlDeviceGetHandleByIndex=lambda index: index,
            nvmlDeviceGetName=lambda handle: found[handle][0],
            nvmlDeviceGetCudaComputeCapability=lambda handle: found[handle][1],
        )
        monkeypatch.setattr(machine, "nvml", lambda: library)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(usable))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(usable))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: usable[index][1])
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(built))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return library

    return install


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ({}, "is a CPU-only build. Install a torch built for CUDA 12 ("),
        (
            {"cuda": "13.0"},
            "needs CUDA 13.0, and the driver stops at 12.4. Install a torch built for CUDA 12",
        ),
        ({"cuda": "12.8"}, "CUDA does not start"),
        ({"cuda": "12.8", "visible": "1"}, "CUDA_VISIBLE_DEVICES='1' names no card"),
        ({"cuda": "12.8", "usable": [H100], "built": ["sm_80", "sm_100"]}, "Install a torch built for sm_90"),
        ({"cuda": "12.8", "usable": [H100], "built": ["compute_80a"]}, "Install a torch built for sm_90"),
    ],
)
def test_the_cause_comes_with_its_remedy(install, setting, said):
    install(**setting)
    assert cards.unusable_gpu().startswith(HEADLINE)
    assert said in cards.unusable_gpu()


@pytest.mark.parametrize(
    "setting",
    [
        {"found": []},
        {"visible": ""},
        {"cuda": "13.0", "visible": "-1"},
        {"cuda": "12.8", "usable": [H100]},
        {"cuda": "13.0", "usable": [H100]},  # through NVIDIA's forward compatibility
        {"cuda": "12.8", "usable": [H100], "built": ["sm_80", "compute_80"]},
        {"cuda": "12.8", "found": [("L4", (8, 9))], "usable": [("L4", (8, 9))], "built": ["sm_86"]},
        {"cuda": "12.8", "found": [P100, H100], "usable": [H100], "visible": "0"},
    ],
)
def test_no_false_alarm(install, setting):
    install(**setting)
    assert cards.unusable_gpu() == ""


def test_queries_that_nvml_refuses_are_done_without(install):
    def refuse(*args):
        raise OSError("not supported")

    library = install()
    library.nvmlSystemGetCudaDriverVersion = library.nvmlDeviceGetCudaComputeCapability = refuse
    assert list(cards.describe().values())[1:] == ["550.54.15", "NVIDIA H100"]
    assert "Install a torch built for CUDA (" in cards.unusable_gpu()


def test_status_starts_with_the_build_the_driver_and_the_card(install, capsys, monkeypatch):
    monkeypatch.setattr("opbench.targets.availability.rows_of", lambda target: [])
    install()
    direct.status(SimpleNamespace(targets=["conv2d"], kernels=[], json=False))
    assert capsys.readouterr().out.splitlines()[:4] == [
        f"torch   {torch.__version__}, CPU-only build",
        "driver  550.54.15, for CUDA up to 12.4",
        "card    NVIDIA H100 (sm_90)",
        cards.unusable_gpu(),
    ]
    install(cuda="12.8", visible="")
    assert cards.describe()["torch"].endswith("built for CUDA 12.8")
    assert cards.describe()["card"] == "NVIDIA H100 (sm_90), hidden by CUDA_VISIBLE_DEVICES=''"


def test_check_and_bench_say_it_first(install):
    install()
    given = {"inputs": (torch.randn(4),), "device": "cpu", "isolate": False}
    report = opbench.check(lambda x: x * 2, lambda x: x + x, only="base", **given)
    timings = opbench.bench(lambda x: x * 2, lambda x: x + x, budget=0.01, threads=1, **given)
    assert report.ok
    for result in (report, timings):
        assert cards.unusable_gpu() in repr(result).splitlines()[0]
        assert HEADLINE in result._repr_html_().partition("</p>")[0]


def test_a_run_keeps_it_for_its_headlines(install, tmp_path):
    install()
    config = plan.RunConfig({"ops": [], "device": "cpu", "probes": "quick"}, resolve_targets("rot_pos_emb"))
    why = plan.make_plan(config).meta["unusable_gpu"]
    assert why.startswith(HEADLINE)
    install(found=[])
    assert "unusable_gpu" not in plan.make_plan(config).meta

    folder = shutil.copytree(FORMATS / "run-1", tmp_path / "run")
    before = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(before | {"unusable_gpu": why}))
    run = opbench.load_run(folder)
    found = recent_changes.of_run(run)
    assert why in findings.in_words(run)[0] and why in findings.in_words(run, found.verdict)[0]
    assert HEADLINE in summary.render(run, [], found).splitlines()[0]
    assert HEADLINE in page.render(run, [], found).partition("<h1>")[2].partition("</h1>")[0]
    assert environment.differences(before, run.meta) == []


def test_a_pull_requests_comment_says_it_first(tmp_path):
    folder = shutil.copytree(FORMATS / "pr-1", tmp_path / "run")
    assert Outcome.load(folder).unusable_gpu == ""
    stored = json.loads((folder / "comparison.json").read_text())
    (folder / "comparison.json").write_text(json.dumps(stored | {"unusable_gpu": f"{HEADLINE}<b>old</b>."}))
    assert f"{HEADLINE}&lt;b&gt;old" in comment.render(Outcome.load(folder), {}).splitlines()[0]
    assert HEADLINE in pr.in_words(opbench.load_run(folder))[0]
