"""What bench/run.py makes of the figures that the benchmarks give it."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from programs import ROOT

pytest.importorskip("matplotlib")

SUITES = re.findall(r"<!-- bench: (\w+) -->", (ROOT / "docs/performance.md").read_text())
PEERS = [
    {"name": "a peer", "value": 4, "target": 2},
    {"name": "a bus", "value": 20, "target": 0.85, "ceiling": True},
]
FIGURES = [
    {"work": "Send", "value": 10, "unit": "GB/s", "baselines": PEERS, "chart": "Sending"},
    {"work": "Call", "value": 10, "unit": "µs", "baselines": PEERS[:1], "target": 20},
]


def publish(folder, suites):
    shutil.copy(ROOT / "docs/performance.md", folder)
    results = {name: {"host": "A host", "figures": FIGURES} for name in suites}
    (folder / "results.json").write_text(json.dumps(results))
    command = [sys.executable, ROOT / "bench/run.py", f"--out={folder}", f"--publish={folder}"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_publishing_replaces_every_table_and_marks_what_is_missed(tmp_path):
    assert publish(tmp_path, SUITES).returncode == 0
    tables = re.findall(r"-->\n.*\n.*\n((?:\|.*\n)*)", (tmp_path / "performance.md").read_text())
    assert tables == len(SUITES) * [
        "| Send | 10.0 GB/s | a peer | 4.00 | 2.50 | ≥ 2× |\n"
        "|  |  | *a bus* | 20.0 | 0.50 | **≥ 0.85×: missed** |\n"
        "| Call | 10.0 µs | a peer | 4.00 | 2.50 | ≤ 20 µs; **≤ 2×: missed** |\n"
    ]
    chart = (tmp_path / "speed.svg").read_text()
    assert all(text in chart for text in ("Sending (GB/s)", "a bus", "A host"))


def test_part_of_a_run_is_not_published(tmp_path):
    assert f"without the figures of {SUITES[0]}" in publish(tmp_path, SUITES[1:]).stderr
    assert not (tmp_path / "speed.svg").exists()
