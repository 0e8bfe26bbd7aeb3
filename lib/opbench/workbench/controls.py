"""The explorer's widgets."""

from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets as widgets

from opbench.errors import UsageError
from opbench.params import parsers
from opbench.targets.target import Target
from opbench.workbench.selection import Selection, default_backends, default_shape

_LABEL = {"description_width": "initial"}
_FIELD = {"width": "auto", "margin": "2px 16px 2px 0"}


class Controls:
    """Menus and buttons for a `Selection`. A button calls `run(timed)`."""

    def __init__(self, targets: Mapping[str, Target], first: Selection, run: Callable[[bool], None]) -> None:
        self.targets, self._run = targets, run
        self.op = widgets.Dropdown(
            options=list(targets), value=first.target.name, description="op", style=_LABEL, layout=_FIELD
        )
        self.dtype = widgets.Dropdown(description="dtype", style=_LABEL, layout=_FIELD)
        self.check = widgets.Button(description="Check", tooltip="The quick probes, and these shapes")
        self.time = widgets.Button(description="Check and time", button_style="primary")
        self.box = widgets.VBox(layout={"margin": "4px 0 8px"})
        self._show(first)
        self.op.observe(self._op_changed, "value")
        for button in (self.check, self.time):
            button.on_click(self._pressed)

    def selection(self) -> Selection:
        backends = [name for name, box in self.backends.items() if box.value]
        if not backends:
            raise UsageError("Tick at least one backend.")
        shape = {name: _sizes(name, field.value) for name, field in self.shape.items()}
        variant = {name: menu.value for name, menu in self.variant.items()}
        return Selection(self.targets[self.op.value], self.dtype.value, shape, variant, backends)

    def _show(self, selection: Selection) -> None:
        target = selection.target
        self.dtype.options = list(dict.fromkeys([*target.dtypes, selection.dtype]))
        self.dtype.value = selection.dtype
        self.variant = {
            name: widgets.Dropdown(options=labels, description=name, style=_LABEL, layout=_FIELD)
            for name, labels in target.variants.items()
        }
        self.shape = {
            name: widgets.Text(
                ", ".join(map(str, sizes)), description=name, style=_LABEL, layout=_FIELD | {"width": "13em"}
            )
            for name, sizes in selection.shape.items()
        }
        self.backends = {
            name: widgets.Checkbox(name in selection.backends, description=name, indent=False, layout=_FIELD)
            for name in target.backends
        }
        self.box.children = [
            _row("Case", self.op, self.dtype, *self.variant.values()),
            *([_row("Shape", *self.shape.values())] if self.shape else []),
            _row("Backends", *self.backends.values()),
            _row("", self.check, self.time),
        ]

    def _op_changed(self, change: Any) -> None:
        target = self.targets[self.op.value]
        dtype = self.dtype.value if self.dtype.value in target.dtypes else target.dtypes[0]
        self._show(Selection(target, dtype, default_shape(target), {}, default_backends(target)))

    def _pressed(self, button: Any) -> None:
        self.check.disabled = self.time.disabled = True
        try:
            self._run(button is self.time)
        finally:
            self.check.disabled = self.time.disabled = False


def _row(title: str, *fields: Any) -> Any:
    label = widgets.Label(title, layout={"width": "6em", "flex": "none"}, style={"font_weight": "bold"})
    return widgets.HBox([label, widgets.HBox(fields, layout={"flex_flow": "row wrap", "flex": "1"})])


def _sizes(dimension: str, text: str) -> list[int]:
    try:
        return [parsers.size(word) for word in text.replace(",", " ").split() or [""]]
    except UsageError as error:
        raise UsageError(f"{dimension}: {error}") from None
