"""What an operation costs beside ten times the handles or leases, as crowds.cc measures it."""

from __future__ import annotations

import json
import os
import subprocess

from figures import Baseline, report
from harness import BIN

if __name__ == "__main__":
    # On a GPU, waiting for the device would hide what the lookups cost.
    environment = os.environ | {
        "GPUMEMD_BINARY": str(BIN / "gpumemd"),
        "GPUMEMD_TEST_BACKEND": "cpu",
    }
    for line in subprocess.check_output(BIN / "crowds", env=environment).splitlines():
        row = json.loads(line)
        work = "An operation in a batch" if row["batched"] else "A call"
        few = Baseline(f"beside {row['few']:,}", row["few_us"])
        report(f"{work}, beside {10 * row['few']:,} {row['beside']}", row["many_us"], "µs", few)
