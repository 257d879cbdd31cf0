"""What bench/run.py makes of the figures that the benchmarks give it."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from figures import Figure, number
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


def publish(folder, suites, figures=FIGURES, host="A host"):
    if not (folder / "performance.md").exists():
        shutil.copy(ROOT / "docs/performance.md", folder)
    results = {name: {"host": host, "figures": figures} for name in suites}
    (folder / "results.json").write_text(json.dumps(results))
    command = [sys.executable, ROOT / "bench/run.py", f"--out={folder}", f"--publish={folder}"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def tables_in(folder):
    page = (folder / "performance.md").read_text()
    return dict(re.findall(r"<!-- bench: (\w+) -->\n((?:\|.*\n)*)", page))


def point(kib, micros, **fields):
    driver = {"name": "the driver", "value": 10, "target": 1}
    figure = {"work": f"Move {kib} KiB", "value": micros, "unit": "µs", "baselines": [driver]}
    return figure | {"chart": "Moving", "size": kib << 10} | fields


def test_publishing_replaces_every_table_and_marks_what_is_missed(tmp_path):
    assert publish(tmp_path, SUITES).returncode == 0
    tables = re.findall(r"-->\n.*\n.*\n((?:\|.*\n)*)", (tmp_path / "performance.md").read_text())
    assert tables == len(SUITES) * [
        "| Send | 10.0 GB/s | a peer: 4.00, 2.50× (≥2×)<br>"
        "*a bus*: 20.0, 0.50× (**≥0.85×: missed**) |\n"
        "| Call | 10.0 µs (≤20) | a peer: 4.00, 2.50× (**≤2×: missed**) |\n"
    ]
    chart = (tmp_path / "speed.svg").read_text()
    assert all(text in chart for text in ("Sending (GB/s)", "a bus", "A host"))


def test_suites_that_were_not_run_keep_their_tables_and_panels(tmp_path):
    first, second = SUITES[:2]
    publish(tmp_path, [first])
    before = tables_in(tmp_path)
    outcome = publish(tmp_path, [second], [point(4, 5), point(16, 8)], "Another host")
    assert f"kept the published figures of {first}" in outcome.stdout
    after = tables_in(tmp_path)
    assert [name for name in SUITES if before[name] != after[name]] == [second]
    chart = (tmp_path / "speed.svg").read_text()
    for text in "Sending", "Moving", f"A host ({first})", f"Another host ({second})":
        assert chart.count(text) == 1


def test_a_new_run_of_a_suite_replaces_its_panels(tmp_path):
    publish(tmp_path, SUITES[:1])
    publish(tmp_path, SUITES[:1], FIGURES[1:])
    assert "Sending" not in (tmp_path / "speed.svg").read_text()


def test_a_detail_is_in_the_table_only_if_it_misses_a_target(tmp_path):
    met, missed = point(16, 8, detail=True), point(64, 11, detail=True)
    missed_own = point(256, 9, detail=True, target=8)
    publish(tmp_path, SUITES[:1], [point(4, 5), met, missed, missed_own])
    assert re.findall(r"Move (\d+)", tables_in(tmp_path)[SUITES[0]]) == ["4", "64", "256"]
    assert ">16<" in (tmp_path / "speed.svg").read_text()


@pytest.mark.parametrize(
    ("suites", "complaint"), [([], "no figures"), (["load"], "lacks <!-- bench: load -->")]
)
def test_nothing_is_published_without_figures_or_a_place_for_them(tmp_path, suites, complaint):
    (tmp_path / "performance.md").write_text("# Performance\n")
    assert complaint in publish(tmp_path, suites).stderr
    assert not (tmp_path / "speed.svg").exists()


def test_the_manual_has_the_figures_that_are_kept_for_the_chart():
    tables = tables_in(ROOT / "docs")
    for name, suite in json.loads((ROOT / "docs/speed.json").read_text()).items():
        for figure in map(Figure.from_json, suite["figures"]):
            row = f"| {figure.work} | {number(figure.value)} {figure.unit} "
            assert figure.detail or row in tables[name]
