"""What a trial builds, and the engines that wait on a card's node for their trials."""

from __future__ import annotations

import contextlib
import json
import logging
import shutil
import time
from pathlib import Path
from typing import cast

from trtfleet import __version__
from trtfleet.engines.interface import MIB, BuildRequest, Shapes
from trtfleet.records.batching import Profile
from trtfleet.records.columns import Row
from trtfleet.records.config import RUNTIME_OPTIONS, Config
from trtfleet.records.devices import Device
from trtfleet.records.errors import TrialError
from trtfleet.records.files import cache_root, hash_file, hash_json, paths_matching
from trtfleet.records.io_types import typed_inputs
from trtfleet.records.runtimes import RuntimeInfo, RuntimeSpec
from trtfleet.records.trial import ENGINE_FILE, TrialRequest
from trtfleet.records.workload import BATCH, GRAPH_FILE, TORCH_FILE, Workload
from trtfleet.workloads.data.disk import link_or_copy

logger = logging.getLogger(__name__)

KERNELS_FILE = "kernels.cache"
_RECEIPT_FILE = "receipt.json"
_HEX = "[0-9a-f]"  # TRTFLEET_CACHE may name a folder with other builds in it.
_LONGEST_WAIT_S = 24 * 3600  # By then its campaign has gone on without it.


def build_request(request: TrialRequest, folder: Path) -> BuildRequest:
    """The worker's order for this trial's engine, which is to be in `folder`."""
    config, workload, graph = request.config, request.workload, request.graph
    uses_own_calibrator = config.recipe.calibrator == "tensorrt"
    if uses_own_calibrator and workload.calibration is None:
        raise TrialError(
            "unsupported", "TensorRT's calibrator needs data. Give the model `calibration`."
        )
    return BuildRequest(
        graph_file=str(graph.folder / GRAPH_FILE),
        input_shapes=workload.input_shapes(config.batch_size),
        precision=config.recipe.precision,
        inputs=typed_inputs(workload, config.recipe),
        outputs=workload.outputs,
        shape_ranges=workload.shape_ranges,
        sparsity=config.recipe.sparsity,
        workspace_mib=config.workspace_mib,
        optimization_level=config.optimization_level,
        cuda_graph=bool(config.cuda_graph),
        fp32_nodes=graph.fp32_nodes,
        requested_precisions=graph.requested_precisions,
        calibration_folder=str(workload.calibration) if uses_own_calibrator else None,
        torch_file=str(workload.torch_module / TORCH_FILE) if workload.torch_module else None,
        engine_file=str(folder / ENGINE_FILE),
        options={key: it for key, it in config.to_dict().items() if key in RUNTIME_OPTIONS},
        profiles=_profiles(config, workload) if config.batch_sizes else {},
        is_existing=bool(config.baseline),
    )


def _profiles(config: Config, workload: Workload) -> dict[Profile, tuple[Shapes, ...]]:
    """Each takes the batches that are too large for the one below it, and the model's `shapes`.

    Only the first takes the ranges of the batch and the length, by which the others differ.
    """
    below = dict(zip(config.batch_sizes, (0, *config.batch_sizes), strict=False))
    profiles: dict[Profile, tuple[Shapes, ...]] = {}
    for index, profile in enumerate(config.profiles()):
        tuned = workload.input_shapes(*profile)
        least, most = (
            workload.input_shapes(below[profile.batch_size] + 1, profile.length),
            {**tuned},
        )
        own = {BATCH, *(workload.inputs[0].shape[1:] if profile.length else ())} if index else ()
        for spec in (it for it in workload.inputs if it.name in workload.shape_ranges):
            low, _, high = workload.shape_ranges[spec.name]
            for shapes, ends, widen in ((least, low, min), (most, high, max)):
                sizes = zip(spec.shape, shapes[spec.name], ends, strict=True)
                shapes[spec.name] = tuple(n if it in own else widen(n, end) for it, n, end in sizes)
        profiles[profile] = least, tuned, most
    return profiles


def log_label(config: Config) -> str:
    """Tells one build's lines from those of the builds beside it."""
    kind = "baseline" if config.baseline else config.recipe.precision
    return f"{config.model} {kind} batch {config.batch_size}"


def build_key(request: TrialRequest, spec: RuntimeSpec, runtime: RuntimeInfo) -> str:
    """The same for trials that one engine serves. A graph's folder is named by its content."""
    workload = request.workload
    return hash_json(
        [
            repr((__version__, spec, runtime.version, request.config.as_built())),
            repr((str(request.graph.folder), workload.data_hash, workload.shape_ranges)),
            request.engine is not None,  # Such a trial only loads, so nothing waits for it.
        ]
    )[:32]


def describe_build(folder: Path, columns: Row) -> Row:
    """What each row of the engine in `folder` says of its build; nothing where there is no file."""
    engine_file = folder / ENGINE_FILE
    if not engine_file.exists():
        return {}
    return {
        "build_s": columns.get("build_s"),
        "build_cache": columns.get("build_cache"),
        "engine_hash": hash_file(engine_file),
        "engine_mib": engine_file.stat().st_size / MIB,
    }


class WaitingEngines:
    """One card's built engines. They outlast the actor, so a resumed campaign finds them.

    Keeping one only saves time, so no fault here fails a trial.
    """

    def __init__(self, device: Device) -> None:
        card = hash_json([device.host, device.uuid, device.driver_version])[:16]
        self._root = cache_root() / "builds" / card
        for folder in paths_matching(self._root.parent, f"{_HEX * 16}/{_HEX * 32}"):
            with contextlib.suppress(OSError):
                if time.time() - folder.stat().st_mtime > _LONGEST_WAIT_S:
                    shutil.rmtree(folder)

    def __contains__(self, key: str) -> bool:
        return (self._root / key / _RECEIPT_FILE).exists()

    def keep(self, key: str, folder: Path, columns: Row) -> None:
        """Keep the engine in `folder`, with the `columns` of `describe_build`."""
        hashes = {ENGINE_FILE: columns["engine_hash"]}
        try:
            if (folder / KERNELS_FILE).exists():
                hashes[KERNELS_FILE] = hash_file(folder / KERNELS_FILE)
            (self._root / key).mkdir(parents=True, exist_ok=True)
            for name in hashes:
                _place(folder / name, self._root / key / name)
            receipt = json.dumps({"hashes": hashes, "columns": columns})
            (self._root / key / _RECEIPT_FILE).write_text(receipt)
        except OSError as error:
            logger.warning("An engine could not be kept for later: %s", error)
            self.drop(key)

    def fetch(self, key: str, folder: Path) -> Row | None:
        """Put the engine in `folder` and give its build's columns; None if it is not whole."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            receipt = json.loads((self._root / key / _RECEIPT_FILE).read_bytes())
            hashes = receipt["hashes"]
            copies = {it: _place(self._root / key / it, folder / it) for it in hashes}
            if {name: hash_file(copy) for name, copy in copies.items()} == hashes:
                return cast(Row, dict(receipt["columns"]))
        for name in (ENGINE_FILE, KERNELS_FILE):
            (folder / name).unlink(missing_ok=True)
        return None

    def drop(self, key: str) -> None:
        shutil.rmtree(self._root / key, ignore_errors=True)


def _place(source: Path, target: Path) -> Path:
    target.unlink(missing_ok=True)  # Writing to it would also change the files linked with it.
    link_or_copy(source, target)
    return target
