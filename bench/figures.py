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

    @property
    def is_rate(self) -> bool:
        """Whether more is better."""
        return self.unit.endswith("/s")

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
) -> None:
    """Prints a figure as one line of JSON, for run.py."""
    figure = Figure(work, value, unit, baselines, target, chart)
    print(json.dumps(dataclasses.asdict(figure)), flush=True)


def number(value: float) -> str:
    """Three significant digits, or all of them from 1000 on."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"
