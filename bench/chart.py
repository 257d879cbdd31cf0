"""Draws the headline figures, each beside its peers and ceilings."""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import matplotlib.figure
from figures import Figure, number
from harness import size_name

OURS, PEER, CEILING = "#1f6feb", "#8c959f", "#e1e4e8"
# Text stays text, and the same figures give the same file.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "gpumemd", "font.size": 9}


def title(figure: Figure) -> str:
    return f"{figure.chart} ({figure.unit}{'' if figure.is_rate else ', less is better'})"


def draw_bars(axes: Any, figure: Figure, slots: int) -> None:
    names = ["gpumemd", *(baseline.name for baseline in figure.baselines)]
    values = [figure.value, *(baseline.value for baseline in figure.baselines)]
    colours = [OURS, *(CEILING if baseline.ceiling else PEER for baseline in figure.baselines)]
    bars = axes.barh(names, values, color=colours, height=0.72)
    axes.bar_label(bars, [number(value) for value in values], padding=3)
    axes.set_title(title(figure), size=9.5, weight="bold", x=0.25)
    axes.set(xlim=(0, max(values) * 1.2), ylim=(slots - 0.5, -0.5), xticks=[], frame_on=False)
    axes.tick_params(length=0)


def draw_curves(axes: Any, points: list[Figure]) -> None:
    """Against size, ours and each baseline's."""
    first, sizes = points[0], [point.size or 0 for point in points]
    style = {"marker": "o", "markersize": 3}
    ours = [point.value for point in points]
    axes.loglog(sizes, ours, color=OURS, label="gpumemd", zorder=3, **style)
    for index, baseline in enumerate(first.baselines):
        values = [point.baselines[index].value for point in points]
        colour = CEILING if baseline.ceiling else PEER
        axes.loglog(sizes, values, color=colour, label=baseline.name, **style)
    ticks = [size for size in sizes if size.bit_length() % 2]  # The powers of four.
    axes.set_xticks(ticks, [size_name(size).replace(" ", "\n") for size in ticks])
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.minorticks_off()
    axes.tick_params(length=0, labelsize=8)
    axes.grid(color=CEILING, linewidth=0.6)
    axes.set(frame_on=False)
    axes.legend(frameon=False, loc="upper left")
    axes.set_title(title(first), size=9.5, weight="bold")


def draw(figures: Iterable[Figure], caption: str, path: Path) -> None:
    """Two panels to a line: first those with bars, then those with curves."""
    bars: list[Figure] = []
    curves: dict[str, list[Figure]] = {}
    for figure in figures:
        if figure.chart:
            (curves.setdefault(figure.chart, []) if figure.size else bars).append(figure)
    slots = 1 + max((len(figure.baselines) for figure in bars), default=0)
    bar_lines, curve_lines = math.ceil(len(bars) / 2), math.ceil(len(curves) / 2)
    caption = f"{caption}\nPale bars are ceilings."
    heights = [1.25 * bar_lines, 2.4 * curve_lines, 0.05 + 0.15 * len(caption.splitlines())]
    with matplotlib.rc_context(STYLE):
        page = matplotlib.figure.Figure((9, sum(heights)), layout="constrained")
        # Each part has its own margins, so the bars' long names do not narrow the curves.
        grid = page.add_gridspec(3, 1, height_ratios=[max(height, 0.01) for height in heights])
        top, middle, bottom = (page.add_subfigure(grid[index]) for index in range(3))
        for index, figure in enumerate(bars, 1):
            draw_bars(top.add_subplot(bar_lines, 2, index), figure, slots)
        for index, points in enumerate(curves.values(), 1):
            draw_curves(middle.add_subplot(curve_lines, 2, index), points)
        bottom.text(0.5, 0.5, caption, ha="center", va="center", size=8, color="#57606a")
        page.savefig(path, metadata={"Date": None})
