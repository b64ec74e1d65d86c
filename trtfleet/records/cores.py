"""How many threads this process should start, and on which cores, within its container's limits."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# Under /sys/fs/cgroup, by controller: version 2 has no name, and version 1 a folder of its own.
_QUOTA_AND_PERIOD = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def cpu_threads(root: Path = Path("/")) -> int:
    """The whole cores that this process may keep busy, by its affinity and its CPU quota.

    More threads than the quota are stopped for part of every period, which shows as latency.
    Ray's OMP_NUM_THREADS=1 is no measure of the machine.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(math.floor(min([cores or 1, *_quotas(root)])), 1)


@contextlib.contextmanager
def leaving_cores() -> Iterator[None]:
    """Keep this process off a quarter of its cores, for workers that time engines meanwhile.

    One that waits for a core launches its runs late. Every process leaves the same cores.
    """
    if not hasattr(os, "sched_setaffinity"):  # No GPU is measured there.
        yield
        return
    cores = sorted(os.sched_getaffinity(0))
    _confine_threads(cores[: max(cpu_threads() * 3 // 4, 1)])
    try:
        yield
    finally:
        _confine_threads(cores)


def _confine_threads(cores: list[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):  # It has ended.
            os.sched_setaffinity(int(thread), cores)


def cgroup_limit(folder: Path, names: list[str]) -> tuple[int, int] | None:
    """The two numbers in these files; None where the first is "max" or -1, for no limit."""
    try:
        limit, other = map(int, " ".join((folder / name).read_text() for name in names).split())
    except (OSError, ValueError):
        return None
    return (limit, other) if limit > 0 else None


def _quotas(root: Path) -> Iterator[float]:
    """In cores, of this process's control group and of each one above it."""
    groups: dict[str, str] = {}
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            groups |= dict.fromkeys(controllers.split(","), path)
    for controller, names in _QUOTA_AND_PERIOD.items():
        own = PurePosixPath(groups.get(controller, "/").lstrip("/"))
        for group in (own, *own.parents):
            if limit := cgroup_limit(root / "sys/fs/cgroup" / controller / group, names):
                yield limit[0] / limit[1]
