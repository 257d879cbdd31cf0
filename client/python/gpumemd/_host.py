"""What this process may use of its host."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path


def available_cpus(root: Path = Path("/")) -> int:
    """The CPUs that both the affinity mask and the cgroup quotas allow."""
    quotas = (_quota(directory) for directory in _cgroup_directories(root))
    return min([len(os.sched_getaffinity(0)), *filter(None, quotas)])


def _cgroup_directories(root: Path) -> Iterator[Path]:
    """This process's cgroup and its ancestors, whose limits apply as well."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / part for part in (group, *group.parents))


def _quota(directory: Path) -> int | None:
    version_1 = (_read(directory / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
    match (_read(directory / "cpu.max") or " ".join(version_1)).split():
        case [quota, period] if quota.isdigit():
            return math.ceil(int(quota) / int(period))
    return None


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
