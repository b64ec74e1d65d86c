"""A table of texts with columns that a task gives a meaning, in any format and any split."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtfleet.records.data_spec import DataSpec
from trtfleet.records.errors import InputError
from trtfleet.records.samples import Array
from trtfleet.records.tables import read_table
from trtfleet.workloads.data import columns, parquet
from trtfleet.workloads.data.dataset import Dataset, parse_labels
from trtfleet.workloads.data.layouts import PARQUET_SUFFIXES, TEXT_SUFFIXES, files_of_split
from trtfleet.workloads.data.texts import cleaned


class TextTable:
    """Its header is read at once, and a column of Parquet when it is asked for."""

    def __init__(self, files: Sequence[Path], spec: DataSpec, usual: Sequence[str]) -> None:
        self.files, self.spec, self.schema = files, spec, None
        self.origin = str(files[0] if len(files) == 1 else spec)
        if files[0].suffix.lower() in PARQUET_SUFFIXES:
            self.schema, self.count = parquet.describe(files)
            self.header = tuple(self.schema.names)
        else:
            self._table = read_table(files[0], columns.known_columns(spec, usual))
            self.header, self.count = self._table.header, len(self._table.rows)

    @classmethod
    def open(cls, spec: DataSpec, role: str, usual: Sequence[str]) -> TextTable | None:
        """None where the data is no single table. `usual` are the names that mark its header."""
        if shards := files_of_split(spec, role, PARQUET_SUFFIXES):
            return cls(shards, spec, usual)
        files = files_of_split(spec, role, TEXT_SUFFIXES)
        return cls(files, spec, usual) if len(files) == 1 else None

    def find(self, usual: Sequence[str], position: int | None = None) -> str | None:
        """The column at `position` in the user's `columns`, or else the one of a usual name."""
        if position is not None and position < len(self.spec.columns):
            return columns.named_columns(self.header, self.spec.columns, self.origin)[position]
        return columns.find_column(self.header, usual, self.origin)

    def find_labels(self, usual: Sequence[str]) -> str | None:
        if self.spec.label_column:
            return columns.label_column(self.header, self.spec, self.origin)
        return self.find(usual)

    def place(self, row: int) -> str:
        if self.schema is None:
            return self._table.place(self._table.rows[row])
        return f"{self.origin}, row {row + 1}"

    def column(self, name: str) -> list[Any]:
        if self.schema is None:
            return self._table.column(name)
        return [row[name] for _, _, row in parquet.read_rows(self.files, [name], range(self.count))]

    def texts(self, name: str) -> list[str]:
        return [self.text(cell, row, name) for row, cell in enumerate(self.column(name))]

    def text(self, cell: object, row: int, name: str) -> str:
        if not (isinstance(cell, str) and cell.strip()):
            raise InputError(f"{self.place(row)}: {name} holds no text. Add it, or remove the row.")
        return cleaned(cell)

    def numbers(self, name: str) -> Array | None:
        """None where the column is empty, or its labels are hidden."""
        cells = [int(it) if isinstance(it, bool) else it for it in self.column(name)]
        values = parse_labels(cells, self.place)
        if values is not None and (values.ndim > 1 or values.dtype.kind not in "iuf"):
            alone = (parse_labels([cell], self.place) for cell in cells)
            are_odd = (it is not None and (it.ndim > 1 or it.dtype.kind == "U") for it in alone)
            row = next((row for row, is_odd in enumerate(are_odd) if is_odd), 0)
            raise InputError(
                f"{self.place(row)}: {name} is {str(cells[row])[:40]!r}, and must be one number. "
                "Correct it, or name another column as `label_column`."
            )
        return values if values is None else values.astype(np.float64)

    def label_numbers(
        self, usual: Sequence[str], beside: Sequence[str]
    ) -> tuple[Array | None, tuple[str, ...]]:
        """The labels, or else a note on the columns that may hold them."""
        name = self.find_labels(usual)
        notes = columns.unread_columns(self.header, beside, name, self.origin)
        return self.numbers(name) if name else None, notes

    def missing(self, what: str, example: str) -> InputError:
        return InputError(
            f"{self.origin} has no {what} among its columns ({', '.join(self.header[:12])[:200]}). "
            f'Name them: {{ path = "...", {example} }}.'
        )


def texts_dataset(
    origin: str, samples: Sequence[tuple[str, ...]], reading: object, **more: Any
) -> Dataset:
    """Of texts or pairs that are in memory. `reading` is whatever chose them from the files."""

    def read(rows: Sequence[int]) -> list[tuple[str, ...]]:
        return [samples[row] for row in rows]

    return Dataset(origin, "texts", len(samples), read, reading=repr(reading), **more)
