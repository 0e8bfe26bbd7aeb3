"""The explorer notebook: choose an op, a dtype, shapes and backends, then check and time them.

Results go to ordinary outputs and not into widgets, so an executed notebook shows them with no kernel.
"""

import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from IPython.display import HTML, Image, display

from opbench import progress
from opbench.errors import UsageError, find_name
from opbench.params import parsers
from opbench.statuses import FAILURES
from opbench.store import ranking
from opbench.table import element, notebook_html
from opbench.targets.cases import as_list, dtype_name
from opbench.targets.factories import builtin_ops
from opbench.targets.resolving import resolve_targets
from opbench.targets.target import Target
from opbench.timing import Timings, bench
from opbench.validation import check
from opbench.workbench import notebook
from opbench.workbench.selection import Selection, default_backends, default_shape

_PARAMETERS = ("ops", "op", "dtype", "shape", "backends", "device", "budget")
_SLOTS = ("progress", "checks", "timings", "speedup", "latency")


class Explorer:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        given = notebook.parsed(notebook.parameters(namespace, _PARAMETERS))
        own = [] if given["ops"] is None else given["ops"]
        own = resolve_targets(list(own) if isinstance(own, (list, tuple)) else [own], base=Path.cwd())
        self.targets = {target.name: target for target in own}
        self.targets |= {
            t.name: t for t in resolve_targets(list(builtin_ops())) if t.name not in self.targets
        }
        self.device, self.budget = given["device"] or "auto", parsers.seconds(given["budget"] or 0.3)
        self.first = _selection(
            self.targets[find_name("op", given["op"] or (own[0].name if own else "rmsnorm"), self.targets)],
            given,
        )
        self._slots: dict[str, Any] = {}

    def show(self) -> None:
        """Display the controls, and run the selection that the parameters give."""
        try:
            from opbench.workbench.controls import Controls
        except ModuleNotFoundError as error:
            print(f"No controls without {error.name}: pip install ipywidgets. The parameters still apply.")
        else:
            self.controls = Controls(self.targets, self.first, self._pressed)
            display(self.controls.box)
        self._slots = {name: display(HTML(""), display_id=True) for name in _SLOTS}
        self.run(self.first, timed=True)

    def run(self, chosen: Selection, *, timed: bool) -> None:
        for slot in self._slots.values():
            slot.update(HTML(""))
        shared: dict[str, Any] = {"backends": chosen.backends, "dtypes": chosen.dtype, "device": self.device}
        shared["variants"] = chosen.variant
        with progress.shown_in(self._slots["progress"]):
            # Float64 copies of the shapes to time would be slow, and timing checks its own outputs.
            self.report = check(
                chosen.target, probes="quick", shapes=None if timed else chosen.shape, **shared
            )
            self._slots["checks"].update(self.report)
            if not timed:
                return
            frame = bench(chosen.target, shapes=chosen.shape, budget=self.budget, **shared).frame
        for (_, backend), why in ranking.unranked(self.report.frame, frame).items():
            barred = (frame["backend"] == backend) & ~frame["status"].isin([*FAILURES, "skipped"])
            frame.loc[barred, ["status", "reason"]] = "skipped", f"not ranked: {why}"
        self.timings = Timings(frame)
        self._slots["timings"].update(self.timings)
        for kind in ("speedup", "latency"):
            self._slots[kind].update(_picture(self.timings.plot(kind)))

    def _pressed(self, timed: bool) -> None:
        """Run the selection and display any error, which would otherwise go only to JupyterLab's log."""
        try:
            self.run(self.controls.selection(), timed=timed)
        except (Exception, KeyboardInterrupt) as error:
            known = {UsageError: str(error), KeyboardInterrupt: "Interrupted."}
            text = known.get(type(error)) or traceback.format_exc()
            self._slots["progress"].update(HTML(notebook_html(element("pre", text, "failure lines"))))


def _picture(figure: Any) -> Image:
    """The figure as an image, scaled so that its text matches the page's."""
    return Image(figure._repr_png_(), width=round(figure.get_figwidth() * 90))


def _selection(target: Target, given: Mapping[str, Any]) -> Selection:
    shape = default_shape(target)
    if not isinstance(given["shape"] or {}, Mapping):
        raise UsageError(
            f"shape must map dimensions to sizes, as in {{'rows': [1, '4k']}}; got {given['shape']!r}"
        )
    for name, sizes in (given["shape"] or {}).items():
        shape[find_name("dimension", name, shape)] = [
            parsers.size(s) for s in as_list(parsers.untupled(sizes))
        ]
    named = parsers.names(as_list(given["backends"] or []))
    return Selection(
        target,
        dtype_name(given["dtype"] or target.dtypes[0]),
        shape,
        {name: labels[0] for name, labels in target.variants.items()},
        target.select_backends(named) if named else default_backends(target),
    )
