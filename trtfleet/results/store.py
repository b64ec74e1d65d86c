"""A campaign's rows, layers and engines, in a folder or on S3-compatible storage."""

from __future__ import annotations

import json
import logging
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from datetime import datetime, timezone
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from trtfleet.records.columns import SCHEMA_VERSION, Cells, Row
from trtfleet.records.errors import InputError, TrtfleetError
from trtfleet.records.files import hash_file, hash_json
from trtfleet.records.layers import Layer
from trtfleet.records.notes import NOTES_FILE, NOTES_VERSION, CampaignNotes
from trtfleet.records.settings import validate
from trtfleet.records.trial import ENGINE_FILE
from trtfleet.records.workload import PIPELINE_FOLDER, RewrittenGraph, Workload
from trtfleet.results.locations import Location, without_secrets
from trtfleet.results.schema import SCHEMA, table_to_frame, to_table
from trtfleet.results.strays import SEGMENT_COLUMN, campaign_id_of, own_rows

logger = logging.getLogger(__name__)

# Rewriting the open segment stays quick, and a large store stays at few files.
SEGMENT_ROWS = 1000
# Sorts first, so that `pandas.read_parquet` takes its columns for the whole folder.
_SCHEMA_FILE = "results/0-schema.parquet"
_VERSION_KEY = b"trtfleet_schema_version"
_PARTITION = "device_type"
_CONTENTS_FILE = "contents.json"
_CONTENTS_TYPES: dict[str, Any] = {
    "engine_hash": str | None,
    **dict.fromkeys(["graph", "evaluation"], str),
    **dict.fromkeys(["graph_files", "shape_ranges"], dict),
    **dict.fromkeys(["inputs", "outputs"], list),
}


class ResultStore:
    """What a campaign keeps. `location` is a folder or `s3://BUCKET/PREFIX`.

    Nothing is created before the first write. Writes are safe across threads, and a row is durable
    when `append` returns. A failed write raises `TrtfleetError` and leaves the store as it was.
    """

    def __init__(self, location: str | Path) -> None:
        self._files = Location(location)
        self._rows_lock = threading.Lock()
        self._engines_lock = threading.RLock()
        # Set by a campaign's driver. It goes into the names of new files, which tells a stray one.
        self.campaign_id: str | None = None
        self.strays: set[str] = set()  # The files that a read has passed over.
        self._has_schema = False
        self._open_segments: dict[str, tuple[str, pa.Table]] = {}
        # Neither a rewritten graph nor a kept engine's record ever changes.
        self._graph_hashes: dict[Path, dict[str, str]] = {}
        self._graph_ids: dict[str, list[str]] = {}
        self._staged_layers: dict[str, dict[str, Any]] = {}
        self._stored_schema()

    def __str__(self) -> str:
        return self._files.name

    @property
    def folder(self) -> Path | None:
        """The local folder; None on S3."""
        return self._files.folder

    @property
    def location(self) -> Location:
        return self._files

    def exists(self) -> bool:
        """Whether a campaign or an import has written here."""
        return self._stored_schema() is not None or bool(self._segments())

    def append(self, row: Row | Cells) -> None:
        """Store one row. It needs `trial_id` and `device_type`; columns left out are null."""
        self.extend([row])

    def extend(self, rows: Iterable[Row | Cells]) -> None:
        """Store several rows."""
        by_device: dict[str, list[Cells]] = {}
        for given in rows:
            row: Cells = {**given, "schema_version": SCHEMA_VERSION}
            if not (row.get("trial_id") and row.get(_PARTITION)):
                raise ValueError("A row needs a trial_id and a device_type.")
            if isinstance(row.get("error"), str):
                row["error"] = without_secrets(row["error"])
            by_device.setdefault(row[_PARTITION], []).append(row)
        tables = {device: to_table(rows) for device, rows in by_device.items()}
        with self._rows_lock:
            self._write_schema()
            for device_type, table in tables.items():
                self._write_rows(device_type, table.drop_columns(_PARTITION))

    def read(self, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """Every row, by device type and then in the order written."""
        # Arrow would otherwise join a text column's segments anew for each selection of rows.
        return table_to_frame(self.read_table(columns).combine_chunks())

    def rows(self) -> list[Row]:
        """Every row as a dict, with None for null."""
        return list(self.read_table().to_pylist())

    def read_table(
        self, columns: Sequence[str] | None = None, segments: Sequence[str] | None = None
    ) -> pa.Table:
        """Rows as Arrow has them. The further column `__filename` gives each row's segment.

        Each trial comes once, and a warning names any file that does not belong in the store.
        """
        paths = list(self._segments() if segments is None else segments)
        wanted = list(SCHEMA.names if columns is None else columns)
        table = self._read(paths, list(dict.fromkeys([*wanted, "trial_id"])))
        if pc.count_distinct(table["trial_id"]).as_py() < len(table):
            origins = ["trial_id", _PARTITION, "device_name", SEGMENT_COLUMN]
            table = self._read(paths, list(dict.fromkeys([*wanted, *origins])))
            is_own, strays = own_rows(table.select(origins))
            table = table.filter(is_own)
            self._tell_of(strays)
        return table.select(wanted)

    def amend(self, changes: Mapping[str, Cells]) -> None:
        """Set some columns of stored rows, by trial. Only a driver may, before it adds rows."""
        if not changes:
            return
        found = self.read_table(["trial_id", SEGMENT_COLUMN]).to_pylist()
        with self._rows_lock:
            self._write_schema()
            for path in {row[SEGMENT_COLUMN] for row in found if row["trial_id"] in changes}:
                rows = self._read([path], SCHEMA.names).to_pylist()
                table = to_table(row | changes.get(row["trial_id"], {}) for row in rows)
                self._files.write(self._name_of(path), _parquet(table.drop_columns(_PARTITION)))

    def usual_campaign_id(self) -> str | None:
        """The id of the campaign that wrote most of the files, if their names give one."""
        ids = Counter(filter(None, map(campaign_id_of, self._segments())))
        return max(ids, key=ids.__getitem__, default=None)

    def _read(self, paths: list[str], names: list[str]) -> pa.Table:
        with suppress(OSError, pa.ArrowException):
            return self._scan(paths, names)
        # Either a writer replaced an S3 object in the middle of the scan, or a file is damaged.
        tables = []
        for path in paths:
            try:
                tables.append(self._scan([path], names))
            except (OSError, pa.ArrowException):
                self._files.read(self._name_of(path))
                raise InputError(
                    f"{path} is damaged or is not a trtfleet segment. "
                    "Restore it, or move it out of the folder to read the other rows."
                ) from None
        return pa.concat_tables(tables)

    def write_json(self, name: str, value: Any) -> None:
        """Keep a JSON value under a name such as `campaign.json`."""
        with self._rows_lock:
            self._write_schema()
        self._files.write(name, without_secrets(json.dumps(value, indent=1) + "\n").encode())

    def write_log(self, trial_id: str, text: str) -> None:
        """Keep what a runtime logged during a trial."""
        self._files.write(log_file(trial_id), without_secrets(text).encode(errors="replace"))

    def read_json(self, name: str) -> Any | None:
        """What `write_json` kept, or None."""
        content = self._files.read(name)
        try:
            return None if content is None else json.loads(content)
        except ValueError as error:
            raise InputError(f"{self}/{name} is not valid JSON: {error}. Restore it.") from None

    def read_notes(self) -> CampaignNotes | None:
        """What `campaign.json` holds; None where no campaign has run."""
        if not (stored := self.read_json(NOTES_FILE)):
            return None
        if not isinstance(stored, dict):
            raise InputError(f"{self}/{NOTES_FILE} is not trtfleet's. Choose another folder.")
        if isinstance(version := stored.get("format_version"), int) and version > NOTES_VERSION:
            raise InputError(
                f"{self}/{NOTES_FILE} has format version {version}, from a newer trtfleet; this "
                f"one reads up to version {NOTES_VERSION}. Upgrade trtfleet."
            )
        given = {key: value for key, value in stored.items() if value is not None}
        return validate(CampaignNotes, given, f"{self}/{NOTES_FILE}")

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

    def _segments(self) -> list[str]:
        names = [it for it in self._files.list("results") if it.endswith(".parquet")]
        notes = self.read_notes() if any(map(campaign_id_of, names)) else None
        own_id = notes and notes.id
        paths, strays = [], {}
        for name in names:
            path = self._files.path(name)
            if not name.startswith(f"results/{_PARTITION}="):
                if name != _SCHEMA_FILE:
                    strays[path] = "is in no device type's folder, and is not read"
            elif own_id and campaign_id_of(name) not in (None, own_id):
                strays[path] = "is from another campaign's folder, and is not read"
            else:
                paths.append(path)
        self._tell_of(strays)
        return paths

    def _tell_of(self, strays: Mapping[str, str]) -> None:
        for path in sorted(strays.keys() - self.strays):
            logger.warning(
                "%s/%s %s. Move it out of results/; to join rows, give a command both folders, "
                "or use `trtfleet import`.",
                *(self, self._name_of(path), strays[path]),
            )
        self.strays.update(strays)

    def _name_of(self, path: str) -> str:
        return path.removeprefix(self._files.path(""))

    def _scan(self, paths: list[str], columns: list[str] | None) -> pa.Table:
        # Each field of the schema costs time in every file, whether it is read or not.
        fields = [it for it in SCHEMA if columns is None or it.name in (*columns, _PARTITION)]
        dataset = ds.dataset(
            paths,
            schema=pa.schema(fields),
            format="parquet",
            filesystem=self._files.filesystem,
            partitioning=ds.partitioning(pa.schema([SCHEMA.field(_PARTITION)]), flavor="hive"),
            partition_base_dir=self._files.path("results"),
        )
        return dataset.to_table(columns=columns)

    def _stored_schema(self) -> pa.Schema | None:
        content = self._files.read(_SCHEMA_FILE)
        if content is None:
            return None
        try:
            schema = pq.read_schema(pa.BufferReader(content))
            version = int((schema.metadata or {})[_VERSION_KEY])
        except (OSError, KeyError, ValueError):
            raise InputError(
                f"{self}/{_SCHEMA_FILE} is damaged. It holds no rows, so delete it."
            ) from None
        if version > SCHEMA_VERSION:
            raise InputError(
                f"{self} has format version {version}, from a newer trtfleet; this one reads "
                f"up to version {SCHEMA_VERSION}. Upgrade trtfleet."
            )
        return schema

    def _write_schema(self) -> None:
        if self._has_schema:
            return
        ours = SCHEMA.remove(SCHEMA.get_field_index(_PARTITION))
        stored = self._stored_schema()
        if stored is None or not set(ours.names) <= set(stored.names):
            schema = ours if stored is None else pa.unify_schemas([ours, stored])
            schema = schema.with_metadata({_VERSION_KEY: str(SCHEMA_VERSION)})
            self._files.write(_SCHEMA_FILE, _parquet(schema.empty_table()))
        self._has_schema = True

    def _write_rows(self, device_type: str, table: pa.Table) -> None:
        while len(table):
            name, segment = self._open_segments.get(device_type) or ("", table.slice(0, 0))
            if not 0 < len(segment) < SEGMENT_ROWS:
                stamp = f"{datetime.now(timezone.utc):%Y%m%dT%H%M%S%f}-{uuid.uuid4().hex[:8]}"
                stamp += f"-{self.campaign_id}" if self.campaign_id else ""
                name = f"results/{_PARTITION}={quote(device_type, safe='')}/{stamp}.parquet"
                segment = table.slice(0, 0)
            room = SEGMENT_ROWS - len(segment)
            segment = pa.concat_tables([segment, table.slice(0, room)]).combine_chunks()
            self._files.write(name, _parquet(segment))
            self._open_segments[device_type] = (name, segment)
            table = table.slice(min(room, len(table)))


def _parquet(table: pa.Table) -> bytes:
    buffer = pa.BufferOutputStream()
    # Statistics would double the footer, which is most of the cost of reading a small file.
    pq.write_table(table, buffer, write_statistics=False)
    return bytes(buffer.getvalue())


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
