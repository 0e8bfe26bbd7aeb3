"""Made-up rows of a check, as the validator writes them."""

import json

from opbench.params import plan
from opbench.store import tables

BASE = "rows=4 cols=8"


def row(probe="base", shape=BASE, **more):
    key = {"op": "op", "backend": "mine", "dtype": "float32", "device": "cpu", "variant": "default"}
    values = dict.fromkeys(("cause", "reason", "kind", "level", "symptom", "line", "remedy", "also"), "")
    return key | values | {"probe": probe, "shape": shape, "mode": "native", "status": "ok"} | more


def finding(level="failure", cause="wrong_result", symptom="value: output", **more):
    """An entry of `also`."""
    kind = "error" if cause in ("exception", "refused", "kernel_fault") else "value"
    values = {"level": level, "kind": kind, "cause": cause, "symptom": symptom, "line": "", "remedy": ""}
    return values | {"reason": f"because of {symptom}"} | more


def found(probe, *findings, shape=BASE, strict=False, **more):
    """A row with these findings. By default, one wrong output."""
    first, *also = findings or [finding()]
    failing = "error" if first["kind"] == "error" else "wrong"
    status = failing if strict or first["level"] == "failure" else "skipped"
    values = {"status": status, "also": json.dumps(also) if also else "", "reproduce": f"again {probe}"}
    return row(probe, shape, **first | values | more)


def skipped(probe, shape, cause, reason="why", **more):
    return row(probe, shape, status="skipped", cause=cause, reason=reason, **more)


def frame(*rows):
    return tables.as_frame(rows, plan.tables()["checks"]["columns"])


WARNING = finding("warning", symptom="value: eps", remedy='deviations={"argument.scalar": "why"}')
REFUSAL = finding("refusal", "refused", "AssertionError at k.py:7", line="k.py:7")
