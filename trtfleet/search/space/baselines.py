"""The existing engines that a campaign measures, to compare its own with."""

from __future__ import annotations

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from trtfleet.records.campaign import Campaign
from trtfleet.records.capabilities import capabilities
from trtfleet.records.config import UNKNOWN_PRECISION, Config, Recipe
from trtfleet.records.devices import match_device_types
from trtfleet.records.errors import InputError
from trtfleet.records.files import cached_folder, hash_file
from trtfleet.records.model_spec import ModelSpec
from trtfleet.records.runtimes import DeviceInfo
from trtfleet.records.space import Space
from trtfleet.records.trial import ENGINE_FILE
from trtfleet.records.workload import Workload
from trtfleet.search.space.configurations import Membership, Workloads

_MAX_METADATA_BYTES = 1 << 20


class Baselines:
    """Each model's `baseline` files, as they were when this was made."""

    def __init__(self, campaign: Campaign, workloads: Workloads) -> None:
        self._campaign, self._workloads = campaign, workloads
        self._membership = Membership(campaign, workloads)
        self._models = {it.name: it for it in campaign.models}
        files = {file for it in campaign.models for file in it.baseline_files().values()}
        self._hashes = {file: _hash(file) for file in files}

    def on_device(self, device_info: DeviceInfo) -> dict[Config, Path]:
        """What the device is to measure, each with the folder that holds its engine."""
        found, device_type = {}, device_info.device.device_type
        for runtime in device_info.runtimes:
            space = self._campaign.space_for(runtime.name)
            replays = _replays(space) if "cuda_graph" in runtime.options else None
            for (model, dims), workload in self._workloads.items():
                file = _file_for(self._models[model], device_type)
                if not (file and capabilities(runtime.backend).loads_engines):
                    continue
                for size in _batch_sizes(space, workload):
                    config = Config(
                        *(model, runtime.name, Recipe(UNKNOWN_PRECISION), size, dims),
                        cuda_graph=replays,
                        baseline=self._hashes[file],
                    )
                    if not self.why_outside(config, device_type):
                        found[config] = self._folder(file)
        return found

    def why_outside(self, config: Config, device_type: str) -> str | None:
        """Why the campaign would not measure this baseline there now; None if it would."""
        if reason := self._membership.why_subject_is_outside(config):
            return reason
        file = _file_for(self._models[config.model], device_type)
        if not file or config.baseline != self._hashes[file]:
            return "the model no longer has this engine as its baseline"
        space = self._campaign.space_for(config.runtime)
        workload = self._workloads[config.model, config.dims]
        if config.batch_size not in _batch_sizes(space, workload):
            return "the batch_size is no longer in [space]"
        if config.cuda_graph not in (None, _replays(space)):
            return "cuda_graph has changed in [space]"
        return None

    def _folder(self, file: Path) -> Path:
        def fill(folder: Path) -> None:
            with file.open("rb") as source, (folder / ENGINE_FILE).open("wb") as copy:
                _skip_metadata(source)
                shutil.copyfileobj(source, copy)
            if _hash(file) != self._hashes[file]:
                raise InputError(f"{file} has changed during the run. Run the same command again.")

        return cached_folder("baselines", self._hashes[file], fill)


def _replays(space: Space) -> bool:
    """A baseline is as quick as the campaign lets its own engines be."""
    return any(dict(space)["cuda_graph"])


def _batch_sizes(space: Space, workload: Workload) -> tuple[int, ...]:
    return (workload.fixed_batch_size,) if workload.fixed_batch_size else space.batch_size


def _hash(file: Path) -> str:
    try:
        return hash_file(file)[:16]
    except OSError as error:
        raise InputError(f"Cannot read the baseline {file}: {error.strerror}.") from None


def _file_for(model: ModelSpec, device_type: str) -> Path | None:
    """That of "A100-80GB" goes before that of "A100"."""
    files = model.baseline_files()
    names = [it for it in files if it is None or match_device_types(it, [device_type])]
    return files[max(names, key=lambda it: len(it or ""))] if names else None


def _skip_metadata(file: BinaryIO) -> None:
    """Ultralytics writes a length and that much JSON before the engine."""
    length = int.from_bytes(file.read(4), "little")
    with suppress(ValueError):
        if length < _MAX_METADATA_BYTES and isinstance(json.loads(file.read(length)), dict):
            return
    file.seek(0)
