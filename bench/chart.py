"""Draws the headline figures, each beside its peers and ceilings."""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import matplotlib.figure
from figures import Figure, number

OURS, PEER, CEILING = "#1f6feb", "#8c959f", "#e1e4e8"
# Text stays text, and the same figures give the same file.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "gpumemd", "font.size": 9}


def draw_panel(axes: Any, figure: Figure, slots: int) -> None:
    names = ["gpumemd", *(baseline.name for baseline in figure.baselines)]
    values = [figure.value, *(baseline.value for baseline in figure.baselines)]
    colours = [OURS, *(CEILING if baseline.ceiling else PEER for baseline in figure.baselines)]
    bars = axes.barh(names, values, color=colours, height=0.72)
    axes.bar_label(bars, [number(value) for value in values], padding=3)
    direction = "" if figure.is_rate else ", less is better"
    axes.set_title(f"{figure.chart} ({figure.unit}{direction})", size=9.5, weight="bold", x=0.25)
    axes.set(xlim=(0, max(values) * 1.2), ylim=(slots - 0.5, -0.5), xticks=[], frame_on=False)
    axes.tick_params(length=0)


def draw(figures: Iterable[Figure], caption: str, path: Path) -> None:
    shown = [figure for figure in figures if figure.chart]
    lines = max(1, math.ceil(len(shown) / 2))
    slots = 1 + max((len(figure.baselines) for figure in shown), default=0)
    with matplotlib.rc_context(STYLE):
        page = matplotlib.figure.Figure((9, 0.3 + 1.25 * lines), layout="constrained")
        for index, figure in enumerate(shown, 1):
            draw_panel(page.add_subplot(lines, 2, index), figure, slots)
        page.supxlabel(f"{caption}. Pale bars are ceilings.", size=8, color="#57606a")
        page.savefig(path, metadata={"Date": None})
