"""How often `opbench pr` cries wolf on an unchanged tree, and finds a planted slowdown and a wrong result.

    python benchmarks/pr_accuracy.py              # 20 runs of each kind
    python benchmarks/pr_accuracy.py --runs 3 --threads 2

Each attempt is the real command in a scratch repository. The two kinds take turns.
Exits 1 if a target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from opbench.report.pr.outcome import NEW_FAILURE, Outcome

STEPS = 20
FEWEST_ROWS = 20

KERNELS = """
import torch, opbench


def inputs(dtype, device, rows=8, cols=256):
    return tuple(torch.randn(rows, cols, dtype=dtype, device=device) for _ in range(2))


@opbench.op(inputs=inputs, dtypes=[torch.float32])
def gate(x, y):
    return x * torch.sigmoid(y)


def once(x, y):
    return torch.sigmoid(y).mul_(x)


@gate.register("repeated")
def _(x, y):
    # The same work over and over, so that the true slowdown is a ratio of counts.
    for _ in range({steps} - 1):
        once(x, y)
    return once(x, y)


@gate.register("in_place")
def _(x, y):
    return once(x, y) * {scale}


@gate.register("by_tanh")
def _(x, y):
    return x * (0.5 * torch.tanh(0.5 * y.double()) + 0.5).float()
"""


def git(repository: Path, *arguments: str) -> None:
    identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid"]
    subprocess.run(["git", *identity, *arguments], cwd=repository, check=True, capture_output=True)


def make_repository(folder: Path, threads: int, budget: float) -> None:
    shapes = {"gate": {"rows": [1, 8, 32, 64, 128, 256], "cols": 256}}
    params = {"ops": "kernels.py", "device": "cpu", "threads": threads, "budget": budget, "shapes": shapes}
    (folder / "pr.yaml").write_text(json.dumps(params | {"backward": False, "check_shapes": {"gate": []}}))
    (folder / "kernels.py").write_text(KERNELS.format(steps=STEPS, scale=1.0))
    (folder / ".gitignore").write_text("results/\n")
    git(folder, "init", "--initial-branch=main")
    git(folder, "add", ".")
    git(folder, "commit", "--no-gpg-sign", "-m", "Add the op")
    git(folder, "switch", "--create", "topic")  # a commit is not compared with itself
    git(folder, "commit", "--no-gpg-sign", "--allow-empty", "-m", "Change nothing")


def attempt(folder: Path, planted: bool) -> tuple[int, Outcome, float]:
    values = {"steps": round(1.1 * STEPS), "scale": 1.001} if planted else {"steps": STEPS, "scale": 1.0}
    (folder / "kernels.py").write_text(KERNELS.format(**values))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GITHUB_")}
    command = [sys.executable, "-m", "opbench", "pr", "--base", "main"]
    began = time.monotonic()
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode not in (0, 1) or "Summary: " not in done.stdout:
        sys.exit(f"opbench pr exited with {done.returncode}:\n{done.stderr}")
    return done.returncode, Outcome.load(folder / "results" / "latest"), time.monotonic() - began


def score(planted: bool, code: int, outcome: Outcome) -> dict[str, bool]:
    failing = {finding.backend for finding in outcome.of_kind(NEW_FAILURE)}
    changed = {change.backend for change in outcome.changed}
    if not planted:  # even a change that is reported as harmless counts
        too_few = len(outcome.changes) < FEWEST_ROWS
        return {"false alarm": bool(code or failing or changed), "too few rows": too_few}
    return {
        "slowdown found": code == 1 and any(change.backend == "repeated" for change in outcome.regressions),
        "wrong result found": code == 1 and "in_place" in failing,
        "bystander blamed": bool(failing - {"in_place"} or changed - {"repeated"}),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=20, help="of each kind")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--budget", type=float, default=0.2, help="seconds a case")
    given = parser.parse_args()
    totals: dict[str, int] = {}
    print("kind       run  exit  seconds  rows  measured again  inconclusive  regressions  result")
    with tempfile.TemporaryDirectory() as name:
        make_repository(Path(name), given.threads, given.budget)
        for run in range(1, given.runs + 1):
            for planted in (False, True):
                code, outcome, seconds = attempt(Path(name), planted)
                scores = score(planted, code, outcome)
                totals |= {key: totals.get(key, 0) + value for key, value in scores.items()}
                again = sum(len(change.pair_ratios) > 1 for change in outcome.changes)
                unsure = sum(change.verdict == "inconclusive" for change in outcome.changes)
                sizes = " ".join(f"{change.ratio - 1:+.1%}" for change in outcome.changed)
                print(
                    f"{'planted' if planted else 'unchanged':9}  {run:3}  {code:4}  {seconds:7.1f}  "
                    f"{len(outcome.changes):4}  {again:14}  {unsure:12}  {len(outcome.regressions):11}  "
                    f"{', '.join(key for key in scores if scores[key]) or 'quiet'}  {sizes}",
                    flush=True,
                )
    print(f"\n{outcome.hardware}; threads: {given.threads}; budget: {given.budget:g} s")
    for key, count in totals.items():
        print(f"{key}: {count} of {given.runs}")
    met = (
        totals["false alarm"] <= 0.1 * given.runs
        and not totals["too few rows"]
        and totals["slowdown found"] >= 0.9 * given.runs
        and totals["wrong result found"] == given.runs
    )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
