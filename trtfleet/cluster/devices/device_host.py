"""The actor's side of a slot: a device runner, its stage, and the node's cache."""

from __future__ import annotations

import os
import shutil
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from trtfleet.actors import DeviceRunner, doctor
from trtfleet.actors.builder_log import FEED
from trtfleet.actors.hidden_gpus import refuse_hidden_gpu
from trtfleet.cluster import artifacts
from trtfleet.cluster.artifacts import ArtifactCache, Manifest
from trtfleet.cluster.bootstrap import use_temporary_folder
from trtfleet.cluster.scratch import scratch_folder, temporary_folder
from trtfleet.records.cache_limit import lease
from trtfleet.records.devices import Device
from trtfleet.records.faults import check_cached, files_lost
from trtfleet.records.files import cache_root
from trtfleet.records.offloads import Offload, OffloadResult
from trtfleet.records.runtimes import DeviceInfo, RuntimeSpec
from trtfleet.records.trial import TrialRequest, TrialResult

_STAGE_WAIT_S = 30


class DeviceHost:
    """One thread at a time drives the device; others may ask its stage, add builds or close it."""

    def __init__(self) -> None:
        self.device: Device | None = None
        self._resources = ExitStack()
        self._stage: str | None = None
        self._stage_changed = threading.Condition()

    def open(
        self,
        runtimes: Sequence[RuntimeSpec],
        use_gpu: bool,
        for_lack_of_gpu: bool,
        expects_offloads: bool = False,
    ) -> DeviceInfo:
        if for_lack_of_gpu:
            refuse_hidden_gpu(os.environ)
        self._temporary = self._resources.enter_context(temporary_folder())
        use_temporary_folder(str(self._temporary))
        self._resources.enter_context(lease())
        drafts = self._resources.enter_context(scratch_folder(cache_root() / "in-transit"))
        self.cache = ArtifactCache(
            cache_root() / "artifacts", drafts, artifacts.cache_limit_bytes()
        )
        self._runner = DeviceRunner(runtimes, use_gpu)
        self._resources.callback(self._runner.close)
        device_info = self._runner.describe()
        # Only now: a GPU in exclusive mode takes one process, which must be the runtime's.
        if expects_offloads:
            self._runner.expect_offloads()
        self.device = device_info.device
        return device_info

    def close(self) -> None:
        self._resources.close()

    def measure(self, requests: Sequence[TrialRequest], confirm: bool) -> list[TrialResult]:
        """Confirm them all, or run the first. A trial whose files have gone has no outcome."""
        try:
            if confirm:
                return self._runner.confirm(requests, self._set_stage)
            return [self._runner.run(requests[0], self._set_stage, requests[1:])]
        finally:
            lost = self.cache.damaged() if self._temporary.is_dir() else [self._temporary]
            self.cache.unpin_all()
            self._set_stage(None)
            check_cached(Path(__file__).parents[3])  # The source that the driver sent.
            if lost:
                raise files_lost(lost[0])

    def build_ahead(self, requests: Sequence[TrialRequest]) -> None:
        self._runner.build_ahead(requests[0], requests[1:])

    def offload(self, offload: Offload) -> OffloadResult:
        self._set_stage("preparing")
        try:
            return self._runner.offload(offload)
        finally:
            self.cache.unpin_all()
            self._set_stage(None)

    def _set_stage(self, stage: str | None) -> None:
        with self._stage_changed:
            self._stage = stage
            self._stage_changed.notify_all()

    def next_stage(self, known: str | None) -> str | None:
        """The stage, once it differs from `known`. Polling would disturb a CPU's timings."""
        with self._stage_changed:
            self._stage_changed.wait_for(lambda: self._stage != known, _STAGE_WAIT_S)
            return self._stage

    next_log_lines = staticmethod(FEED.next_lines)
    examine = staticmethod(doctor.examine)

    # How the driver fetches an engine's folder.
    manifest = staticmethod(Manifest.of)
    read = staticmethod(artifacts.read_piece)

    def discard(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
