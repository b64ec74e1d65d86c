"""A campaign's rows, layers and engines, in a folder or on S3-compatible storage."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from trtfleet.records.errors import InputError, TrtfleetError
from trtfleet.records.files import hash_file, hash_json
from trtfleet.records.layers import Layer
from trtfleet.records.trial import ENGINE_FILE
from trtfleet.records.workload import PIPELINE_FOLDER, RewrittenGraph, Workload
from trtfleet.results.locations import without_secrets
from trtfleet.results.row_store import RowStore

_CONTENTS_FILE = "contents.json"
_CONTENTS_TYPES: dict[str, Any] = {
    "engine_hash": str | None,
    **dict.fromkeys(["graph", "evaluation"], str),
    **dict.fromkeys(["graph_files", "shape_ranges"], dict),
    **dict.fromkeys(["inputs", "outputs"], list),
}


class ResultStore(RowStore):
    """What a campaign keeps. `location` is a folder or `s3://BUCKET/PREFIX`.

    Nothing is created before the first write. Writes are safe across threads, and a row is durable
    when `append` returns. A failed write raises `TrtfleetError` and leaves the store as it was.
    """

    def __init__(self, location: str | Path) -> None:
        super().__init__(location)
        self._engines_lock = threading.RLock()
        # Neither a rewritten graph nor a kept engine's record ever changes.
        self._graph_hashes: dict[Path, dict[str, str]] = {}
        self._graph_ids: dict[str, list[str]] = {}
        self._staged_layers: dict[str, dict[str, Any]] = {}

    def write_log(self, trial_id: str, text: str) -> None:
        """Keep what a runtime logged during a trial."""
        self._files.write(log_file(trial_id), without_secrets(text).encode(errors="replace"))

    def write_layers(
        self,
        trial_id: str,
        layers: Iterable[Layer],
        sensitivity: Mapping[str, float],
        regions: Mapping[str, str] | None = None,
    ) -> None:
        """Keep a trial's built layers, and the sensitivity and region of its quantized nodes."""
        self.stage_layers(trial_id, layers, sensitivity, regions)()

    def stage_layers(
        self,
        trial_id: str,
        layers: Iterable[Layer],
        sensitivity: Mapping[str, float],
        regions: Mapping[str, str] | None = None,
    ) -> Callable[[], None]:
        """As `write_layers` for this store's readers. The result does the writing, when called."""
        self._staged_layers[trial_id] = value = {
            "layers": [vars(layer) for layer in layers],
            "sensitivity": {name: float(error) for name, error in sensitivity.items()},
            "regions": dict(regions or {}),
        }

        def write() -> None:
            try:
                self.write_json(_layers_file(trial_id), value)
            finally:
                self._staged_layers.pop(trial_id, None)

        return write

    def _layers_record(self, trial_id: str) -> dict[str, Any]:
        return self._staged_layers.get(trial_id) or self.read_json(_layers_file(trial_id)) or {}

    def read_layers(self, trial_id: str) -> list[Layer] | None:
        """A trial's built layers, or None where none were kept."""
        stored = self._layers_record(trial_id)
        if not stored.get("layers"):
            return None
        known = {field.name for field in fields(Layer)}
        layers = (it | {"onnx_nodes": tuple(it["onnx_nodes"])} for it in stored["layers"])
        return [Layer(**{key: it[key] for key in it.keys() & known}) for it in layers]

    def read_sensitivity(self, trial_id: str) -> dict[str, float]:
        """The output error from quantizing each ONNX node alone; empty where not measured."""
        return dict(self._layers_record(trial_id).get("sensitivity", {}))

    def read_regions(self, trial_id: str) -> dict[str, str]:
        """The region of each quantized ONNX node; empty where none were kept."""
        return dict(self._layers_record(trial_id).get("regions", {}))

    def layer_trials(self) -> set[str]:
        """The trials for which `write_layers` was called."""
        return {unquote(Path(name).stem) for name in self._files.list("layers")}

    def put_engine(
        self, trial_id: str, engine: Path | None, graph: RewrittenGraph, workload: Workload
    ) -> None:
        """Keep what `export` hands over. `engine` is a folder with the engine file.

        It is None for a runtime that serializes nothing. Engines of one graph share one copy of it.
        """
        pipeline = workload.evaluation / PIPELINE_FOLDER
        graph_id, graph_files = self._bundle(graph.folder)
        pipeline_id, pipeline_files = self._bundle(pipeline)
        contents = {
            "engine_hash": hash_file(engine / ENGINE_FILE) if engine else None,
            "graph": graph_id,
            "graph_files": graph_files,
            "pipeline": pipeline_id,
            "pipeline_files": pipeline_files,
            "inputs": [asdict(spec) for spec in workload.inputs],
            "outputs": [asdict(spec) for spec in workload.outputs],
            "shape_ranges": workload.shape_ranges,
            "evaluation": str(workload.evaluation),
        }
        folder = _engine_folder(trial_id)
        with self._engines_lock:
            if self.engine_contents(trial_id):
                self.delete_engine(trial_id)
            try:
                for source in (graph.folder, pipeline):
                    bundle_id, files = self._bundle(source)
                    if files and self._files.read(f"graphs/{bundle_id}.json") is None:
                        for name in files:
                            self._files.upload(source / name, f"graphs/{bundle_id}/{name}")
                        self.write_json(f"graphs/{bundle_id}.json", files)
                if engine:
                    self._files.upload(engine / ENGINE_FILE, f"{folder}/{ENGINE_FILE}")
                # Last, so that an engine counts as kept only once all of it is there.
                self.write_json(f"{folder}/{_CONTENTS_FILE}", contents)
            except TrtfleetError:
                with suppress(TrtfleetError):
                    self.delete_engine(trial_id)
                raise

    def _bundle(self, folder: Path) -> tuple[str, dict[str, str]]:
        """The id of a folder that engines share, a graph's or a pipeline's, and its hashes."""
        files = self._graph_hashes.get(folder) or {
            path.relative_to(folder).as_posix(): hash_file(path)
            for path in sorted(folder.rglob("*"))
            if path.is_file()
        }
        self._graph_hashes[folder] = files
        return hash_json(files)[:32], files

    def engine_trials(self) -> set[str]:
        """The trials whose engines are kept."""
        paths = map(Path, self._files.list("engines"))
        return {unquote(path.parent.name) for path in paths if path.name == _CONTENTS_FILE}

    def engine_contents(self, trial_id: str) -> dict[str, Any] | None:
        """The hashes, inputs and outputs of what is kept under a trial, or None."""
        folder = _engine_folder(trial_id)
        if (text := self._files.read(f"{folder}/{_CONTENTS_FILE}")) is None:
            return None
        with suppress(ValueError, TypeError, KeyError):
            contents = dict(json.loads(text))
            if all(isinstance(contents[key], kind) for key, kind in _CONTENTS_TYPES.items()):
                return contents
        raise InputError(
            f"{self}/{folder}/{_CONTENTS_FILE} is damaged. Restore it, or delete its folder, "
            "which loses that engine and no row."
        )

    def fetch_engine(self, trial_id: str, to: Path) -> Path:
        """Copy a kept engine with its graph, plan and pipeline into `to`, checked by hash."""
        with self._engines_lock:
            contents = self.engine_contents(trial_id)
            if contents is None:
                raise InputError(f"{self} keeps no engine for trial {trial_id}.")
            wanted = {
                name: (f"graphs/{contents['graph']}/{name}", digest)
                for name, digest in contents["graph_files"].items()
            }
            for name, digest in contents.get("pipeline_files", {}).items():
                source = f"graphs/{contents['pipeline']}/{name}"
                wanted[f"{PIPELINE_FOLDER}/{name}"] = (source, digest)
            if digest := contents["engine_hash"]:
                wanted[ENGINE_FILE] = (f"{_engine_folder(trial_id)}/{ENGINE_FILE}", digest)
            for name, (source, digest) in wanted.items():
                if not (to / name).resolve().is_relative_to(to.resolve()):
                    raise InputError(f"{self} lists {name!r}, which lies outside its folder.")
                self._files.download(source, to / name)
                if hash_file(to / name) != digest:
                    (to / name).unlink()
                    raise TrtfleetError(
                        f"{self}/{source} has changed since it was measured: its hash differs. "
                        "Restore it, or measure this configuration again in a new folder."
                    )
        return to

    def delete_engine(self, trial_id: str) -> None:
        """Drop a trial's engine, and every graph that no kept engine needs. Its row stays."""
        with self._engines_lock:
            self._files.delete(f"{_engine_folder(trial_id)}/{_CONTENTS_FILE}")
            self._files.delete(_engine_folder(trial_id))
            self._graph_ids.pop(trial_id, None)
            kept = self.engine_trials()
            for other in kept - self._graph_ids.keys():
                contents = self.engine_contents(other) or {}
                self._graph_ids[other] = [contents.get(key, "") for key in ("graph", "pipeline")]
            stored = {n.split("/")[1].removesuffix(".json") for n in self._files.list("graphs")}
            for graph_id in stored - {it for other in kept for it in self._graph_ids[other]}:
                self._files.delete(f"graphs/{graph_id}.json")
                self._files.delete(f"graphs/{graph_id}")


def _file_name(trial_id: str) -> str:
    return quote(trial_id, safe="").replace(".", "%2E")


def log_file(trial_id: str) -> str:
    """The name of a trial's log in the store."""
    return f"logs/{_file_name(trial_id)}.log"


def _layers_file(trial_id: str) -> str:
    return f"layers/{_file_name(trial_id)}.json"


def _engine_folder(trial_id: str) -> str:
    if not trial_id:
        raise ValueError("The trial id is empty.")
    return f"engines/{_file_name(trial_id)}"
