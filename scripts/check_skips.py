"""Fails if JUnit reports have a test that was skipped for a reason not in tests/expected_skips.txt.

A package or a tool that failed to install shows only as skipped tests.
"""

from __future__ import annotations

import sys
from pathlib import Path
from xml.etree import ElementTree

EXPECTED = Path(__file__).resolve().parents[1] / "tests/expected_skips.txt"


def main(reports: list[Path]) -> int:
    expected = [line for line in EXPECTED.read_text().splitlines() if line and line[0] != "#"]
    cases = [case for report in reports for case in ElementTree.parse(report).iter("testcase")]
    status = 0 if cases else 1
    for case in cases:
        for skip in case.iter("skipped"):
            reason = skip.text or skip.get("message", "")
            if not any(known in reason for known in expected):
                print(f"Unexpected skip of {case.get('name')}: {reason}")
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main([Path(argument) for argument in sys.argv[1:]]))
