"""The actor's side of a rewrite on a spare node, and the cached measurements that it needs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from trtfleet import quantize
from trtfleet.cluster import artifacts
from trtfleet.cluster.bootstrap import use_temporary_folder
from trtfleet.cluster.scratch import scratch_folder, temporary_folder
from trtfleet.graphs.offloading import GpuAccess
from trtfleet.records.cache_limit import lease
from trtfleet.records.errors import InputError, TrialError
from trtfleet.records.files import cache_root, paths_matching, stamps_file

# With statistics, these are the entries of the cache that come of running the model on samples.
_MEASURED_KINDS = ("sensitivity", "fp32_nodes")


def measurements_used(since_s: float) -> set[Path]:
    """The files of this cache's measurements that were made or read since a Unix time."""
    root, used = cache_root(), set[Path]()
    folders = (it for kind in _MEASURED_KINDS for it in paths_matching(root / kind, "[!.]*"))
    for entry in (*paths_matching(root, "statistics/*.npz"), *folders):
        with suppress(OSError):  # It was evicted.
            # Each use renews the time of an entry's stamps, or of its lock.
            if entry.is_dir() and stamps_file(entry).stat().st_mtime >= since_s:
                used.update([stamps_file(entry), *entry.iterdir()])
            elif entry.is_file() and entry.with_suffix(".lock").stat().st_mtime >= since_s:
                used.add(entry)
    return used


def simd_extensions() -> object:
    """Numpy's powers, products and ties in a sort may differ with the instructions that it uses."""
    return np.show_config("dicts")["SIMD Extensions"]


def _leave_to_driver() -> NoReturn:
    raise TrialError("unsupported", "It needs a measurement that the driver has not made.")


class RewriteHost:
    """Makes one graph, in a private cache that holds the driver's measurements alone."""

    def __init__(self) -> None:
        self._resources = ExitStack()
        self._given: set[tuple[Path, int]] = set()
        enter, in_transit = self._resources.enter_context, cache_root() / "in-transit"
        enter(lease())
        use_temporary_folder(str(enter(temporary_folder())))
        drafts, limit_bytes = enter(scratch_folder(in_transit)), artifacts.cache_limit_bytes()
        self.cache = artifacts.ArtifactCache(cache_root() / "artifacts", drafts, limit_bytes)
        os.environ["TRTFLEET_CACHE"] = str(enter(scratch_folder(in_transit)))

    def add_measurement(self, name: Path, content: bytes, mtime_ns: int) -> None:
        """Its time goes with it, since stamps and `fresh_statistics` go by that."""
        artifacts.write_piece(cache_root(), str(name), 0, content)
        os.utime(cache_root() / name, ns=(mtime_ns, mtime_ns))
        self._given.add((cache_root() / name, mtime_ns))

    def rewrite(self, may_use_gpu: bool, *arguments: Any) -> Mapping[Path, artifacts.Manifest]:
        """The folders of the graph and its steps. Empty: it is left to the driver."""
        # Calibration and sensitivity ask for a GPU before they begin, which stops them here.
        access = GpuAccess(None, b"", may_use_gpu)
        with suppress(TrialError, InputError), access.granted(_leave_to_driver):
            quantize.rewrite(*arguments)
            used = (it for it in measurements_used(0) if it.parent.name != "stamps")
            if self._given.issuperset((it, it.stat().st_mtime_ns) for it in used):
                return {it: artifacts.Manifest.of(it) for it in cache_root().glob("graphs/*")}
        return {}

    def close(self) -> None:
        self._resources.close()

    read = staticmethod(artifacts.read_piece)
    simd_extensions = staticmethod(simd_extensions)
