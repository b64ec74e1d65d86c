"""What the cache holds, and keeping that within its limit.

Each running command holds a lease: a locked file, whose time is the command's start. Each use of a
`cached_folder` renews the time of its stamps, in any process. So what has not been used since the
oldest lease began is in use by no one.
"""

from __future__ import annotations

import fcntl
import math
import os
import re
import shutil
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from trtfleet.records.errors import InputError
from trtfleet.records.files import cache_root, paths_matching, stamps_file

KINDS = {
    "graphs": "ONNX graphs, as exported and in each precision",
    "samples": "decoded and preprocessed data",
    "evaluations": "the FP32 reference's outputs",
    "unpacked": "the arrays of .npz files",
    "statistics": "calibration statistics",
    "sensitivity": "each layer's sensitivity to quantization",
    "fp32_nodes": "the layers that must stay in FP32",
    "passes": "graphs after your own passes",
    "modules": "PyTorch modules, for that runtime",
    "metrics": "metric functions given to sweep",
    "baselines": "copies of existing engines",
    "kernels": "TensorRT's timing and runtime caches",
    "builds": "engines that were built ahead",
    "recommenders": "trained recommenders",
    "source": "trtfleet's code, as a driver sent it",
    "artifacts": "files that drivers sent to this node",
    "chunks": "files that were submitted to this head",
}
_LIMITED_ELSEWHERE = ("artifacts", "chunks")  # By TRTFLEET_NODE_CACHE_GIB.
_DEFAULT_LIMIT_GIB = 20.0
_TRIM_INTERVAL_S = 60.0
_OTHER_FOLDERS = ("stamps", "leases", "in-transit", "outbox")
# Of the entries without stamps. Other programs name things after hashes too.
_OUR_NAME = re.compile(
    r"\w+/\.draft-.+|statistics/[0-9a-f]{32}\.(npz|lock)|kernels/.+_tensorrt(-rtx)?-.+_cuda-.+"
)
_HASH = re.compile(r"[0-9a-f]{16}|[0-9a-f]{32}|[0-9a-f]{64}")
_own_leases: set[Path] = set()
_roomy_until_s: dict[tuple[Path, int], float] = {}


@dataclass(frozen=True)
class _Entry:
    path: Path
    sizes_bytes: dict[int, int]  # By inode, since entries share files through hard links.
    used_ns: int
    has_stamps: bool  # Without them, reading it leaves no trace.


class _Users(NamedTuple):
    since_ns: float  # When the oldest began.
    running: int

    def may_need(self, entry: _Entry) -> bool:
        # An actor loads its source before it can take a lease.
        is_traced = entry.has_stamps and entry.path.parent.name != "source"
        return entry.used_ns >= self.since_ns or (self.running > 0 and not is_traced)


class KindUsage(NamedTuple):
    kind: str
    entries: int
    size_mib: float
    in_use_mib: float
    holds: str | None


def limit_bytes(variable: str = "TRTFLEET_CACHE_GIB") -> int:
    """The limit that an environment variable gives in GiB."""
    text = os.environ.get(variable) or str(_DEFAULT_LIMIT_GIB)
    try:
        limit_gib = float(text)
    except ValueError:
        limit_gib = math.nan
    if not 0 <= limit_gib < math.inf:
        raise InputError(f"{variable} is {text!r}. Set it to a number, such as 20.")
    return int(limit_gib * 2**30)


@contextmanager
def lease() -> Iterator[None]:
    """Keep what any process uses from now on, until the block ends or this process dies."""
    path = cache_root() / "leases" / uuid.uuid4().hex
    with ExitStack() as stack:
        with suppress(OSError):  # The first real use of such a cache says what is wrong.
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("w"))
            fcntl.flock(file, fcntl.LOCK_EX)
            stack.callback(_remove, path)
        _own_leases.add(path)
        stack.callback(_own_leases.discard, path)
        yield


@contextmanager
def using_cache() -> Iterator[None]:
    """A `lease`, with the cache trimmed to its limit now and then, and at the end."""
    limit, ended, is_outermost = limit_bytes(), threading.Event(), not _own_leases

    def keep_trimming() -> None:
        while not ended.wait(_TRIM_INTERVAL_S):
            _trim(limit, has_finished=False)

    with lease():
        threading.Thread(target=keep_trimming, name="trtfleet-cache", daemon=True).start()
        try:
            yield
        finally:
            ended.set()
        _trim(limit, has_finished=is_outermost and len(_own_leases) == 1)


def usage() -> list[KindUsage]:
    """What the cache holds of each kind, the largest first. A shared file is split between them."""
    entries, users = _entries(), _users()
    links = Counter(inode for entry in entries for inode in entry.sizes_bytes)

    def size_mib(some: list[_Entry]) -> float:
        return sum(n / links[inode] for it in some for inode, n in it.sizes_bytes.items()) / 2**20

    found = []
    for kind in {entry.path.parent.name for entry in entries}:
        own = [it for it in entries if it.path.parent.name == kind and it.path.suffix != ".lock"]
        in_use = list(filter(users.may_need, own))
        found.append(KindUsage(kind, len(own), size_mib(own), size_mib(in_use), KINDS.get(kind)))
    return sorted(found, key=lambda it: -it.size_mib)


def clear() -> None:
    """Remove all that no running command may need."""
    began_ns = time.time_ns() - 10**7  # Files take their times from a clock that lags by a tick.
    for entry in _entries():
        users = _users()
        _evict(entry, users._replace(since_ns=min(users.since_ns, began_ns)))


def _trim(limit: int, has_finished: bool) -> None:
    """Remove the entries that have lain unused for longest, until the others fit."""
    key = cache_root(), limit
    if time.monotonic() < _roomy_until_s.get(key, 0):  # A program may run many short campaigns.
        return
    entries = [it for it in _entries() if it.path.parent.name not in _LIMITED_ELSEWHERE]
    links = Counter(inode for entry in entries for inode in entry.sizes_bytes)
    total = sum({inode: n for it in entries for inode, n in it.sizes_bytes.items()}.values())
    if total < limit / 2:
        _roomy_until_s[key] = time.monotonic() + _TRIM_INTERVAL_S / 2
    users = _users()
    if not users.running:  # Its own lease was deleted, so nothing says what it needs.
        return
    users = users._replace(running=users.running - has_finished)
    for entry in sorted(entries, key=lambda it: it.used_ns):
        if total > limit and _evict(entry, users):
            links.subtract(entry.sizes_bytes.keys())
            total -= sum(n for inode, n in entry.sizes_bytes.items() if not links[inode])


def _users() -> _Users:
    starts_ns = []
    for path in paths_matching(cache_root() / "leases", "[0-9a-f]" * 32):
        with suppress(OSError), path.open() as file:
            began_ns = os.fstat(file.fileno()).st_mtime_ns
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                starts_ns.append(began_ns)
            else:  # Its process was killed, unless it is about to take the lock.
                if time.time() - began_ns / 1e9 > _TRIM_INTERVAL_S:
                    path.unlink()
    return _Users(min(starts_ns, default=math.inf), len(starts_ns))


def _entries() -> list[_Entry]:
    root, entries = cache_root(), []
    stamped = {it.name.rpartition("-")[0] for it in paths_matching(root, "stamps/*-*.json")}
    kinds = set(filter(str.isidentifier, KINDS.keys() | stamped))
    # TRTFLEET_CACHE may name a folder that holds other things too.
    is_all_ours = {it.name for it in paths_matching(root, "*")} <= {*kinds, *_OTHER_FOLDERS}

    def is_ours(path: Path) -> bool:
        if _HASH.fullmatch(path.name):
            return is_all_ours or stamps_file(path).exists()
        return bool(_OUR_NAME.fullmatch(f"{path.parent.name}/{path.name}"))

    for kind in kinds:
        for path in filter(is_ours, paths_matching(root / kind, "*")):
            with suppress(OSError):  # Another process has removed it.
                inner = (Path(top, name) for top, _, names in os.walk(path) for name in names)
                files = [it.lstat() for it in (inner if path.is_dir() else [path])]
                stamps = stamps_file(path)
                has_stamps = stamps.exists()
                dated = [stamps.stat()] if has_stamps else [*files, path.lstat()]
                used_ns = max(it.st_mtime_ns for it in dated)
                sizes_bytes = {it.st_ino: it.st_size for it in files}
                entries.append(_Entry(path, sizes_bytes, used_ns, has_stamps))
    return entries


def _evict(entry: _Entry, users: _Users) -> bool:
    if users.may_need(entry):
        return False
    if not entry.has_stamps:
        return _remove(entry.path)
    stamps = stamps_file(entry.path)
    with suppress(OSError), stamps.open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # Whoever wants it now waits, and then makes it anew.
        status = os.fstat(file.fileno())
        if status.st_nlink and status.st_mtime_ns < users.since_ns:
            file.truncate(0)
            return _remove(entry.path) and _remove(stamps)
    return False


def _remove(path: Path) -> bool:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    return not os.path.lexists(path)
