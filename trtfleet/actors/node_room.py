"""The cores and the memory that fall to one card, within a container's limits."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import psutil

from trtfleet.records.cores import cgroup_limit, cpu_threads

# Of control groups, under /sys/fs/cgroup: version 2, then version 1.
_LIMIT_AND_USE = (
    ["memory.max", "memory.current"],
    ["memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"],
)


class Memory(NamedTuple):
    total: int
    free: int


def memory_bytes(root: Path = Path("/")) -> Memory:
    machine = psutil.virtual_memory()
    total, free = machine.total, machine.available
    for names in _LIMIT_AND_USE:
        if limited := cgroup_limit(root / "sys/fs/cgroup", names):
            total, free = min(total, limited[0]), min(free, max(limited[0] - limited[1], 0))
    return Memory(total, free)


def room_of_a_card(root: Path = Path("/")) -> tuple[int, float]:
    """Its share of the cores, and of the free memory in bytes."""
    cards = max(len(list((root / "dev").glob("nvidia[0-9]*"))), 1)
    return cpu_threads(root) // cards, memory_bytes(root).free / cards
