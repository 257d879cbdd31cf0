"""Figures as Markdown tables."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from figures import Figure, number

HEAD = ["| Work | gpumemd | Against | | Ratio | Target |", "|---|--:|---|--:|--:|---|"]


def verdict(figure: Figure, value: float, target: float | None, unit: str) -> str:
    if target is None:
        return ""
    bound = f"{'≥' if figure.is_rate else '≤'} {target:,g}{unit}"
    return bound if figure.meets(value, target) else f"**{bound}: missed**"


def rows(figure: Figure) -> Iterator[str]:
    """The figure beside its first baseline, and then a row for each other one."""
    own = verdict(figure, figure.value, figure.target, f" {figure.unit}")
    comparisons = []
    for baseline in figure.baselines:
        ratio = figure.value / baseline.value
        name = f"*{baseline.name}*" if baseline.ceiling else baseline.name
        target = verdict(figure, ratio, baseline.target, "×")
        comparisons.append([name, number(baseline.value), f"{ratio:.2f}", target])
    first, *others = comparisons or [[""] * 4]
    first[-1] = "; ".join(filter(None, [own, first[-1]]))
    lead = [figure.work, f"{number(figure.value)} {figure.unit}"]
    for cells in [lead + first, *(["", "", *other] for other in others)]:
        yield f"| {' | '.join(cells)} |"


def table(figures: Iterable[Figure]) -> str:
    shown = [figure for figure in figures if not figure.detail or figure.misses_a_target]
    return "\n".join([*HEAD, *(row for figure in shown for row in rows(figure))])
