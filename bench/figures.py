"""What a benchmark reports: figures, each beside its peers and ceilings from the same run."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Baseline:
    """Another way to do the work; or, as a ceiling, a part of it that no way can leave out."""

    name: str
    value: float
    target: float | None = None  # For the ratio of our figure to this.
    ceiling: bool = False


@dataclass(frozen=True)
class Figure:
    work: str
    value: float
    unit: str
    baselines: tuple[Baseline, ...] = ()
    target: float | None = None
    chart: str | None = None  # Its title, if the chart shows it.
    size: int | None = None  # In bytes. Figures with sizes and the same title are one curve.
    detail: bool = False  # Whether its table leaves it out while it meets its targets.

    @property
    def is_rate(self) -> bool:
        """Whether more is better."""
        return self.unit.endswith("/s")

    def meets(self, value: float, target: float | None) -> bool:
        """`value` is its own, or its ratio to a baseline."""
        return target is None or (value >= target if self.is_rate else value <= target)

    @property
    def misses_a_target(self) -> bool:
        ratios = [(self.value / baseline.value, baseline.target) for baseline in self.baselines]
        return not all(self.meets(*each) for each in [(self.value, self.target), *ratios])

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Figure:
        baselines = tuple(Baseline(**baseline) for baseline in fields["baselines"])
        return dataclasses.replace(cls(**fields), baselines=baselines)


def report(
    work: str,
    value: float,
    unit: str,
    *baselines: Baseline,
    target: float | None = None,
    chart: str | None = None,
    size: int | None = None,
    detail: bool = False,
) -> None:
    """Prints a figure as one line of JSON, for run.py."""
    figure = Figure(work, value, unit, baselines, target, chart, size, detail)
    print(json.dumps(dataclasses.asdict(figure)), flush=True)


def number(value: float) -> str:
    """Three significant digits, or all of them from 1000 on."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"
