"""Sparklines: a series as a small inline SVG."""

import math

import numpy as np
from markupsafe import Markup

from opbench.store.robust import Matrix

_WIDTH, _HEIGHT, _PAD = 240, 60, 6
_LEAST_RANGE = math.log(1.25)  # so that a steady series looks flat


def sparkline(values: Matrix, changed_at: int | None = None) -> Markup:
    """Inline SVG on a logarithmic scale, with the runs from `changed_at` on in another colour."""
    runs = np.flatnonzero(np.isfinite(values))
    if len(runs) < 2:
        return Markup()
    logs = np.log(values[runs])
    heights = (logs - (logs.max() + logs.min()) / 2) / max(np.ptp(logs), _LEAST_RANGE)
    xs = _PAD + (_WIDTH - 2 * _PAD) * runs / (len(values) - 1)
    ys = _HEIGHT / 2 - (_HEIGHT - 2 * _PAD) * heights
    points = [f"{x} {y}" for x, y in zip(xs.astype(int).tolist(), ys.astype(int).tolist(), strict=True)]
    paths = f'<path d="M{" ".join(points)}"/>'
    if changed_at is not None:
        since = max(int(np.searchsorted(runs, changed_at)) - 1, 0)
        paths += f'<path class="since" d="M{" ".join(points[since:])}"/>'
    label = f"the last {len(values)} runs"
    return Markup(
        f'<svg class="spark" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}">{paths}</svg>'
    )
