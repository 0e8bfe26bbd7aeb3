"""The explorer notebook: choose an op, a dtype, shapes and backends, then check and time them.

Results go to ordinary outputs and not into widgets, so an executed notebook shows them with no kernel.
"""

import html
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from IPython.display import HTML, Image, display

from opbench import progress
from opbench.errors import UsageError, find_name
from opbench.params import loader, parsers
from opbench.store import ranking
from opbench.targets.cases import FAILURES, as_list, dtype_name
from opbench.targets.factories import builtin_ops
from opbench.targets.target import Target, resolve_targets
from opbench.timing import Timings, bench
from opbench.validation import check
from opbench.workbench import notebook
from opbench.workbench.choice import Choice, usual_backends, usual_shape

_PARAMETERS = ("ops", "op", "dtype", "shape", "backends", "device", "budget")
_PLACES = ("progress", "checks", "timings", "speedup", "latency")


class Explorer:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        given = {
            name: _parsed(name, value) for name, value in notebook.parameters(namespace, _PARAMETERS).items()
        }
        own = [] if given["ops"] is None else given["ops"]
        own = resolve_targets(list(own) if isinstance(own, (list, tuple)) else [own], base=Path.cwd())
        self.targets = {target.name: target for target in own}
        self.targets |= {
            t.name: t for t in resolve_targets(list(builtin_ops())) if t.name not in self.targets
        }
        self.device, self.budget = given["device"] or "auto", parsers.seconds(given["budget"] or 0.3)
        self.first = _choice(
            self.targets[find_name("op", given["op"] or (own[0].name if own else "rmsnorm"), self.targets)],
            given,
        )
        self._places: dict[str, Any] = {}

    def show(self) -> None:
        """The controls, and under them the results of the parameters' choice."""
        try:
            from opbench.workbench.controls import Controls
        except ModuleNotFoundError as error:
            print(f"No controls without {error.name}: pip install ipywidgets. The parameters still apply.")
        else:
            self.controls = Controls(self.targets, self.first, self._pressed)
            display(self.controls.box)
        self._places = {name: display(HTML(""), display_id=True) for name in _PLACES}
        self.run(self.first, timed=True)

    def run(self, choice: Choice, *, timed: bool) -> None:
        for place in self._places.values():
            place.update(HTML(""))
        shared: dict[str, Any] = {"backends": choice.backends, "dtypes": choice.dtype, "device": self.device}
        shared["variants"] = choice.variant
        with progress.shown_in(self._places["progress"]):
            # Float64 copies of the shapes to time would be slow, and timing checks its own outputs.
            self.report = check(
                choice.target, probes="quick", shapes=None if timed else choice.shape, **shared
            )
            self._places["checks"].update(self.report)
            if not timed:
                return
            frame = bench(choice.target, shapes=choice.shape, budget=self.budget, **shared).frame
        for (_, backend), why in ranking.unranked(self.report.frame, frame).items():
            barred = (frame["backend"] == backend) & ~frame["status"].isin([*FAILURES, "skipped"])
            frame.loc[barred, ["status", "reason"]] = "skipped", f"not ranked: {why}"
        self.timings = Timings(frame)
        self._places["timings"].update(self.timings)
        for kind in ("speedup", "latency"):
            self._places[kind].update(_picture(self.timings.plot(kind)))

    def _pressed(self, timed: bool) -> None:
        """An error in a callback would go to JupyterLab's log, where nobody looks."""
        try:
            self.run(self.controls.choice(), timed=timed)
        except (Exception, KeyboardInterrupt) as error:
            known = {UsageError: str(error), KeyboardInterrupt: "Interrupted."}
            text = html.escape(known.get(type(error)) or traceback.format_exc())
            style = "color:var(--jp-error-color1,#c00);white-space:pre-wrap"
            self._places["progress"].update(HTML(f'<pre class="mathjax_ignore" style="{style}">{text}</pre>'))


def _picture(figure: Any) -> Image:
    """At the size of the page's text, not of the figure's pixels."""
    return Image(figure._repr_png_(), width=round(figure.get_figwidth() * 90))


def _parsed(name: str, value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):  # from `papermill -p`
        return loader.parse(value, f"parameter {name}").data
    return parsers.untupled(value)


def _choice(target: Target, given: Mapping[str, Any]) -> Choice:
    shape = usual_shape(target)
    if not isinstance(given["shape"] or {}, Mapping):
        raise UsageError(
            f"shape must map dimensions to sizes, as in {{'rows': [1, '4k']}}; got {given['shape']!r}"
        )
    for name, sizes in (given["shape"] or {}).items():
        shape[find_name("dimension", name, shape)] = [
            parsers.size(s) for s in as_list(parsers.untupled(sizes))
        ]
    named = parsers.names(as_list(given["backends"] or []))
    return Choice(
        target,
        dtype_name(given["dtype"] or target.dtypes[0]),
        shape,
        {name: labels[0] for name, labels in target.variants.items()},
        target.select_backends(named) if named else usual_backends(target),
    )
