"""The README's picture of our steps beside FBGEMM's."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

BAR = 0.38


class Seconds(NamedTuple):
    fbgemm: float | None  # None without PyTorch.
    ours: float


def draw(steps: Mapping[str, Seconds], path: Path) -> None:
    """Each pair of bars is scaled to FBGEMM's time, since the steps differ so much in length."""
    fbgemm, ours = np.array(list(steps.values())).T
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(steps))
    for name, seconds, shift, color in (
        ("FBGEMM", fbgemm, -BAR / 2, "silver"),
        ("jaxopt_ext", ours, BAR / 2, "tab:blue"),
    ):
        bars = axes.barh(places + shift, seconds / fbgemm, BAR, label=name, color=color)
        axes.bar_label(bars, [f"{s * 1e3:.3g} ms" for s in seconds], padding=3, fontsize=8)
    axes.set_yticks(places, list(steps))
    axes.set(xticks=[], xlabel="time of a training step; shorter is better")
    axes.margins(x=0.12, y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
