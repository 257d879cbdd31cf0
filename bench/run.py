"""Runs the benchmarks on a GPU, and writes results.json and speed.svg.

Suites that are not named keep the figures that results.json has for them. Publishing leaves the
tables of suites that it lacks as they are, and charts those from speed.json, beside the chart.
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
from tables import row, table

BENCH = Path(__file__).resolve().parent
DOCS = BENCH.parent / "docs"
SUITES = (
    "load",
    "local_cpp",
    "local_python",
    "small",
    "ring",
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
    "vulkan",
    "secure",
    "survival",
    "scale",
)
WITHOUT_GPU = ("ring", "fleet", "scale")
MARK = re.compile(r"(<!-- bench: (\w+) -->\n)(\|.*\n)*")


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
                print(row(Figure.from_json(figures[-1])), flush=True)
    outcome = "FAILED after" if suite.returncode else "took"
    print(f"{name} {outcome} {time.monotonic() - start:.0f} s\n", flush=True)
    return None if suite.returncode else figures


def figures_of(suite: dict[str, Any]) -> list[Figure]:
    return [Figure.from_json(fields) for fields in suite["figures"]]


def read(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_text())) if file.exists() else {}


def write(results: dict[str, Any], file: Path) -> None:
    file.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")


def charted(results: dict[str, Any]) -> dict[str, Any]:
    """The part of them that the chart shows."""
    part = {}
    for name in filter(results.__contains__, SUITES):
        if figures := [fields for fields in results[name]["figures"] if fields.get("chart")]:
            part[name] = results[name] | {"figures": figures}
    return part


def draw(results: dict[str, Any], path: Path) -> None:
    # Suites with one panel come first, so that each pair of panels shares a line.
    suites = sorted(charted(results).items(), key=lambda item: len(item[1]["figures"]) > 1)
    hosts: dict[str, list[str]] = {}
    for name, suite in suites:
        hosts.setdefault(suite["host"], []).append(name)
    caption = "\n".join(f"{host} ({', '.join(names)})" for host, names in hosts.items())
    chart.draw((figure for _, suite in suites for figure in figures_of(suite)), caption, path)


def publish(results: dict[str, Any], docs: Path) -> None:
    """Replaces these suites' panels in the chart, and the tables under their marks."""
    page = docs / "performance.md"
    text = page.read_text()
    marked = [mark[2] for mark in MARK.finditer(text)]
    if unmarked := [f"<!-- bench: {name} -->" for name in results if name not in marked]:
        sys.exit(f"cannot publish, as {page} lacks {', '.join(unmarked)}")

    def fill(mark: re.Match[str]) -> str:
        suite = results.get(mark[2])
        return f"{mark[1]}{table(figures_of(suite))}\n" if suite else mark[0]

    shown = charted(read(docs / "speed.json") | results)
    draw(shown, docs / "speed.svg")
    write(shown, docs / "speed.json")
    page.write_text(MARK.sub(fill, text))
    if kept := [name for name in marked if name not in results]:
        print(f"kept the published figures of {', '.join(kept)}")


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
    results = read(file)
    if options.publish:
        if not results:
            sys.exit(f"no figures to publish in {file}")
        publish(results, options.publish)
        return

    names = options.suites or SUITES
    try:
        host = describe_cpus() if set(names) <= set(WITHOUT_GPU) else describe_host()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"all suites but {', '.join(WITHOUT_GPU)} need an NVIDIA GPU: {error}")
    options.out.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in names:
        if (figures := run_suite(name)) is None:
            failed.append(name)
            results.pop(name, None)
        else:
            results[name] = {"host": host, "date": time.strftime("%F"), "figures": figures}
        write(results, file)
    draw(results, options.out / "speed.svg")
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
