"""Figures as Markdown tables."""

from __future__ import annotations

from collections.abc import Iterable

from figures import Baseline, Figure, number

HEAD = ["| Work | gpumemd | Baseline: its figure, our ratio (target) |", "|---|---|---|"]


def verdict(figure: Figure, value: float, target: float | None, unit: str) -> str:
    if target is None:
        return ""
    bound = f"{'≥' if figure.is_rate else '≤'}{target:,g}{unit}"
    return f" ({bound})" if figure.meets(value, target) else f" (**{bound}: missed**)"


def comparison(figure: Figure, baseline: Baseline) -> str:
    ratio = figure.value / baseline.value
    name = f"*{baseline.name}*" if baseline.ceiling else baseline.name
    target = verdict(figure, ratio, baseline.target, "×")
    digits = 3 if round(ratio, 2) == baseline.target else 2  # Or a near miss would look met.
    return f"{name}: {number(baseline.value)}, {ratio:.{digits}f}×{target}"


def row(figure: Figure) -> str:
    target = verdict(figure, figure.value, figure.target, "")
    baselines = "<br>".join(comparison(figure, baseline) for baseline in figure.baselines)
    return f"| {figure.work} | {number(figure.value)} {figure.unit}{target} | {baselines} |"


def table(figures: Iterable[Figure]) -> str:
    shown = [figure for figure in figures if not figure.detail or figure.misses_a_target]
    return "\n".join([*HEAD, *map(row, shown)])
