"""Runs the benchmarks on a GPU, and writes results.json and speed.svg.

Suites that are not named keep the figures that results.json has for them.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import chart
from figures import Figure
from tables import rows, table

BENCH = Path(__file__).resolve().parent
DOCS = BENCH.parent / "docs"
SUITES = (
    "load",
    "local_cpp",
    "local_python",
    "remote",
    "calls",
    "attach",
    "pretrained",
    "vllm_starts",
    "tiers",
    "s3",
    "peers",
    "fleet",
    "plans",
    "secure",
    "survival",
    "scale",
)


def describe_cpus() -> str:
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return f"{len(os.sched_getaffinity(0))} CPUs of {cpu}"


def describe_host() -> str:
    query = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    gpu, driver = subprocess.check_output(query, text=True).strip().split(", ")
    return f"{gpu}, driver {driver}, {describe_cpus()}"


def run_suite(name: str) -> list[Any] | None:
    """Its figures, which are shown as they come, or None if it fails."""
    start, figures = time.monotonic(), []
    with subprocess.Popen([sys.executable, BENCH / f"{name}.py"], stdout=subprocess.PIPE) as suite:
        assert suite.stdout is not None
        for line in suite.stdout:
            if line.startswith(b"{"):  # Some peers print, too.
                figures.append(json.loads(line))
                print(*rows(Figure.from_json(figures[-1])), sep="\n", flush=True)
    outcome = "FAILED after" if suite.returncode else "took"
    print(f"{name} {outcome} {time.monotonic() - start:.0f} s\n", flush=True)
    return None if suite.returncode else figures


def figures_of(suite: dict[str, Any]) -> list[Figure]:
    return [Figure.from_json(fields) for fields in suite["figures"]]


def draw(results: dict[str, Any], path: Path) -> None:
    suites = [results[name] for name in SUITES if name in results]
    suites = [suite for suite in suites if any(figure.chart for figure in figures_of(suite))]
    hosts = "; ".join(sorted({suite["host"] for suite in suites}))
    chart.draw((figure for suite in suites for figure in figures_of(suite)), hosts, path)


def publish(results: dict[str, Any], docs: Path) -> None:
    """Replaces the chart, and the table under each suite's mark in the manual."""
    if missing := [name for name in SUITES if name not in results]:
        sys.exit(f"cannot publish without the figures of {', '.join(missing)}")
    page = docs / "performance.md"
    marks = re.compile(r"(<!-- bench: (\w+) -->\n)(\|.*\n)*")
    filled = marks.sub(lambda m: f"{m[1]}{table(figures_of(results[m[2]]))}\n", page.read_text())
    page.write_text(filled)
    draw(results, docs / "speed.svg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--out", type=Path, default=BENCH.parent / "build/bench", metavar="FOLDER")
    parser.add_argument(
        "--publish",
        nargs="?",
        const=DOCS,
        type=Path,
        metavar="DOCS",
        help="run nothing, and put the figures of results.json in the manual",
    )
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(sorted(unknown))}")
    file = options.out / "results.json"
    results = json.loads(file.read_text()) if file.exists() else {}
    if options.publish:
        publish(results, options.publish)
        return

    try:
        host = describe_cpus() if options.suites == ["fleet"] else describe_host()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"all suites but fleet need an NVIDIA GPU: {error}")
    options.out.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in options.suites or SUITES:
        if (figures := run_suite(name)) is None:
            failed.append(name)
            results.pop(name, None)
        else:
            results[name] = {"host": host, "date": time.strftime("%F"), "figures": figures}
        file.write_text(json.dumps(results, indent=1, ensure_ascii=False))
    draw(results, options.out / "speed.svg")
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
