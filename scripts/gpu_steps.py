"""The steps of the GPU report, the most valuable first, and the process that runs them."""

import contextlib
import importlib.util
import io
import itertools
import json
import re
import runpy
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from opbench import ops as built_in
from opbench import timing, validation
from opbench.batch.measuring import device_id
from opbench.params.selection import backends_of
from opbench.process.workers import set_phase
from opbench.profiling.options import ProfileOptions
from opbench.profiling.plan import plan_profiles
from opbench.profiling.rows import PROFILE_KEY
from opbench.profiling.run import run_profiles
from opbench.statuses import Cause
from opbench.targets.resolving import resolve_targets
from opbench.targets.target import Target
from opbench.timing.plan import NOT_TIMED

ROOT = Path(__file__).resolve().parents[1]
TIMEOUT = 60.0  # for one call
TABLES = ("checks", "timings")  # a job for each
BOTH_DIRECTIONS = ("forward", "forward+backward")
PROFILED = ("cuda_inline", "triton", "liger")

TOKENS = [1, 256, 4096]
MANY_TOKENS = [1, 256, 16384]  # the last is several times the size of any L2
HEADS = {"batch": 1, "heads": 16, "kv_heads": 2, "head_dim": 128}
PROMPTS = {"batch": [1, 8], "text": 512, "height": 16, "width": 16}
IMAGES = {"images": [1, 8], "frames": 1, "height": 16, "width": 16}
LAYER = {"batch": 16, "channels": 256, "filters": 256, "height": 14, "width": 14}
PROJECTION = {"m": TOKENS, "n": 2560, "k": 2048}
# Qwen2.5-VL-3B, Qwen3-30B-A3B's experts and ResNet-50. The largest size of each dimension stands last.
MEMORY_BOUND = {
    "rmsnorm": {"rows": MANY_TOKENS, "cols": 2048},
    "add_rmsnorm": {"rows": MANY_TOKENS, "cols": 2048},
    "silu_and_mul": {"rows": TOKENS, "cols": 11008},
    "layernorm": {"rows": [1, 256, 32768], "cols": 1280},
    "rope": {"seq": MANY_TOKENS, **HEADS},
    "m_rope": {"seq": MANY_TOKENS, **HEADS},
    "permute": {"tokens": TOKENS, "cols": 2048, "topk": 8, "experts": 128},
    "unpermute": {"tokens": TOKENS, "cols": 2048, "topk": 8},
    "cross_entropy": {"rows": [1, 1024], "classes": 151936},
    "scaled_fp8_quant": {"rows": MANY_TOKENS, "cols": 2048},
}
SHAPES = {
    **MEMORY_BOUND,
    "sdpa": {"seq": 2048, "kv_seq": 2048, **HEADS},
    **dict.fromkeys(("fused_matmul", "scaled_mm", "quant_matmul"), PROJECTION),
    **dict.fromkeys(
        ("conv2d", "conv2d_input_grad", "conv2d_filter_grad", "fused_conv2d", "graph_conv2d"), LAYER
    ),
    "rot_pos_emb": IMAGES,
    "get_window_index": IMAGES,
    "get_rope_index": PROMPTS,
    "get_rope_index_spatial": PROMPTS,
}
SHAPES |= {name: {} for name in built_in.__all__ if name not in SHAPES}  # at their factories' defaults


@dataclass(frozen=True)
class Step:
    stage: str
    subject: str  # an op, or a file of tests
    table: str  # "checks" or "timings"; "tests", "flush" and "profiles" give one result, and no rows
    target: Target | None = None
    options: Any = None
    items: Sequence[Any] = ()  # planned rows

    @property
    def name(self) -> str:
        return f"{self.stage}: {self.subject}"

    @property
    def uses_cupti(self) -> bool:
        return self.table == "profiles" or getattr(self.options, "clocks", None) == "kernel"


def plan_steps(ops: Sequence[str], backends: Sequence[str] | None, device: str, tests: bool) -> list[Step]:
    """On the virtual GPU every op has its default shape, since emulation is slow."""
    targets = resolve_targets([op for op in SHAPES if op in ops])
    bound = [target for target in targets if target.name in MEMORY_BOUND]
    planner = _Planner(backends, device)
    files = _gpu_test_files() if tests else []
    timer_tests = [file for file in files if file.startswith("tests/timing/")]
    largest = {"largest": True, "directions": BOTH_DIRECTIONS}
    steps = [
        *(Step("timer's tests", file, "tests") for file in timer_tests),
        *(planner.timing("bandwidth", target, clocks="device", **largest) for target in bound),
        *(planner.timing("kernel clock", target, clocks="kernel", **largest) for target in bound),
        Step("L2 flush", "benchmarks/l2_flush.py", "flush"),
        *(planner.check("checks", target) for target in targets),
        *(planner.timing("largest shapes", target, clocks="device", **largest) for target in targets),
        *(planner.timing("all shapes and clocks", target) for target in targets),
        *(step for target in bound for step in planner.profiles(target)),
        *(planner.check("other variants", target, all_variants=True) for target in targets),
        *(Step("other tests", file, "tests") for file in files if file not in timer_tests),
        *(
            planner.timing("float32 bandwidth", t, dtypes="float32", clocks="device", **largest)
            for t in bound
        ),
        *(planner.check("float32 checks", target, dtypes="float32") for target in targets),
        *(planner.check("over 2^31 elements", target, only="gpu.huge") for target in bound),
        *(planner.timing("torch.compile", t, compiled=True, clocks="device", **largest) for t in targets),
        *(planner.check("torch.compile's checks", target, compiled=True) for target in targets),
    ]
    return [step for step in steps if step.items or step.table not in TABLES]


class _Planner:
    """Each row belongs to the first step that asks for it."""

    def __init__(self, backends: Sequence[str] | None, device: str) -> None:
        self.backends, self.device = backends, device
        self.taken: set[tuple[str, ...]] = set()

    def timing(self, stage: str, target: Target, largest: bool = False, **chosen: Any) -> Step:
        grid = self._grid(target, largest)
        options = timing.TimingOptions(shapes=grid, budget=0.2, **self._options(target, **chosen))
        planned = timing.plan_timings(target, options) if options.backends else []
        items = [
            replace(item, skip=None) if item.skip == (Cause.EMULATED, NOT_TIMED) else item for item in planned
        ]
        return Step(stage, target.name, "timings", target, options, self._new(items))

    def check(self, stage: str, target: Target, all_variants: bool = False, **chosen: Any) -> Step:
        variants = None if all_variants else {name: labels[0] for name, labels in target.variants.items()}
        options = validation.CheckOptions(
            probes="quick", variants=variants, **self._options(target, **chosen)
        )
        planned = validation.plan_checks(target, options) if options.backends else []
        if options.only:  # the reference against itself would only fill the card's memory
            planned = [item for item in planned if item.backend != "pytorch"]
        return Step(stage, target.name, "checks", target, options, self._new(planned))

    def profiles(self, target: Target) -> list[Step]:
        """One step for the op's own kernels and Liger's, if any of them is wanted."""
        chosen = self._options(target)
        chosen["backends"] = [name for name in chosen["backends"] if name in PROFILED]
        options = ProfileOptions(shapes=self._grid(target, True), directions=BOTH_DIRECTIONS, **chosen)
        return [Step("profiles", target.name, "profiles", target, options)] if options.backends else []

    def _grid(self, target: Target, largest: bool) -> dict[str, Any]:
        grid = {} if self.device == "virtual" else SHAPES[target.name]
        if largest:
            return {name: sizes[-1] if isinstance(sizes, list) else sizes for name, sizes in grid.items()}
        return grid

    def _options(self, target: Target, compiled: bool = False, **chosen: Any) -> dict[str, Any]:
        wanted = target.select_backends(backends_of(target, self.backends))
        backends = [
            name
            for name, backend in target.backends.items()
            if name in wanted and backend.compiles_per_shape == compiled and backend.devices != ("cpu",)
        ]
        dtype = chosen.pop("dtypes", "bfloat16" if "bfloat16" in target.dtypes else target.dtypes[0])
        backends = backends if dtype in target.dtypes else []
        return {"backends": backends, "dtypes": dtype, "device": self.device, "timeout": TIMEOUT} | chosen

    def _new(self, items: Sequence[Any]) -> list[Any]:
        new = [item for item in items if tuple(item.key().values()) not in self.taken]
        self.taken.update(tuple(item.key().values()) for item in new)
        return new


def _gpu_test_files() -> list[str]:
    """Only these are collected: other tests import packages that may be absent."""
    files = sorted(ROOT.glob("tests/*/test_*.py"))
    marked = [path for path in files if re.search(r"mark\.gpu|each_backend\(", path.read_text())]
    return [str(path.relative_to(ROOT)) for path in marked]


def run_steps(steps: Sequence[Step], isolated: set[str]) -> Iterator[tuple[str, Any]]:
    """Yields ("row", row) for each row, and ("end", result) after each step.

    Backends run in this process, so that torch, the context and the compilers start once. A step that is
    `isolated`, having ended such a process before, gets workers, which can tell who is to blame.
    It ends after the steps that use CUPTI, which stays attached and would slow the launches of later ones.
    """
    for previous, step in itertools.pairwise([steps[0], *steps]):
        if previous.uses_cupti and not step.uses_cupti:
            return
        began, result = time.monotonic(), {}
        if step.target is None:
            result = _run_tests(step.subject) if step.table == "tests" else _compare_flushes(step.subject)
        elif step.table == "profiles":
            result = _profile(step.target, replace(step.options, isolate=step.name in isolated))
        else:
            run = validation.run_checks if step.table == "checks" else timing.run_timings
            for row in run(step.target, step.items, replace(step.options, isolate=step.name in isolated)):
                torch.cuda.synchronize()  # a broken context ends this process, before it is blamed on others
                yield "row", row | {"device_id": device_id(row)}
        torch.cuda.empty_cache()
        yield "end", result | {"seconds": round(time.monotonic() - began, 1)}


def _profile(target: Target, options: ProfileOptions) -> dict[str, Any]:
    """Each call's outcome, sentences, trace and launches, for this card's architecture."""
    options = replace(options, arch="sm_{}{}".format(*torch.cuda.get_device_capability()))
    profiles = []
    for row in run_profiles(target, plan_profiles(target, options), options):
        tables = {name: json.loads(row[name] or "[]") for name in ("trace", "launches")}
        for launch in tables["launches"]:
            del launch["ptx_file"], launch["sass_file"]  # paths of this machine
        profiles.append({name: row[name] for name in (*PROFILE_KEY, "status", "reason", "summary")} | tables)
    return {"profiles": profiles}


def _compare_flushes(file: str) -> dict[str, Any]:
    return {"rows": runpy.run_path(str(ROOT / file))["compare_flushes"]()}


class _TestResults:
    """A plugin for pytest."""

    def __init__(self) -> None:
        self.passed, self.failed, self.skipped = 0, {}, {}

    def pytest_runtest_logreport(self, report: Any) -> None:
        set_phase(report.nodeid)
        self.passed += report.passed and report.when == "call"
        self.pytest_collectreport(report)

    def pytest_collectreport(self, report: Any) -> None:
        if report.skipped:
            self.skipped[report.nodeid] = report.longrepr[2].removeprefix("Skipped: ")
        elif report.failed and (absent := re.search(r"ModuleNotFoundError: (.*)", report.longreprtext)):
            self.skipped[report.nodeid] = absent[1]
        elif report.failed:
            self.failed[report.nodeid] = report.longreprtext[-3000:]


def _run_tests(file: str) -> dict[str, Any]:
    results = _TestResults()
    if not importlib.util.find_spec("pytest"):
        return vars(results) | {"skipped": {file: "pytest is not installed"}}
    import pytest

    with contextlib.redirect_stdout(io.StringIO()) as log, contextlib.redirect_stderr(log):
        options = ["-m", "gpu and not slow", "-p", "no:cacheprovider", "--tb=short", "--capture=sys"]
        code = pytest.main([*options, str(ROOT / file)], [results])
    if code and not (results.failed or results.skipped or code == pytest.ExitCode.NO_TESTS_COLLECTED):
        results.failed[file] = log.getvalue()[-3000:]
    return vars(results)
