"""A store's rows, as Parquet segments by device type, and the notes that say whose they are."""

from __future__ import annotations

import json
import logging
import threading
import uuid
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from trtfleet.records.columns import SCHEMA_VERSION, Cells, Row
from trtfleet.records.errors import InputError
from trtfleet.records.notes import NOTES_FILE, NOTES_VERSION, CampaignNotes
from trtfleet.records.settings import validate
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


class RowStore:
    """A `ResultStore` without the files that belong to single trials."""

    def __init__(self, location: str | Path) -> None:
        self._files = Location(location)
        self._rows_lock = threading.Lock()
        # Set by a campaign's driver. It goes into the names of new files, which tells a stray one.
        self.campaign_id: str | None = None
        self.strays: set[str] = set()  # The files that a read has passed over.
        self._has_schema = False
        self._open_segments: dict[str, tuple[str, pa.Table]] = {}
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
