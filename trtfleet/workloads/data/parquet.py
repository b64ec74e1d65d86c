"""Parquet in the Hugging Face layout: images as `{bytes, path}`, or columns of text."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from trtfleet.records.data_spec import DataSpec
from trtfleet.records.errors import InputError
from trtfleet.workloads.data import columns
from trtfleet.workloads.data.dataset import Dataset, parse_labels
from trtfleet.workloads.pipeline.pictures import Picture

_ROWS_PER_READ = 256


def read_parquet(files: Sequence[Path], origin: str, spec: DataSpec) -> Dataset:
    """The rows of `files`, in order."""
    schema, count = describe(files)
    label = columns.label_column(schema.names, spec, origin)
    images = [field.name for field in schema if holds_files(field.type)]
    if spec.columns:
        chosen = columns.named_columns(schema.names, spec.columns, origin)
    elif images:
        chosen = images[:1]
    else:
        strings = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
        chosen = columns.text_columns(strings, spec, label, origin)
    is_images = chosen[0] in images
    labels = None
    if label:
        values = [row[label] for _, _, row in read_rows(files, [label], range(count))]
        labels = parse_labels(values, lambda index: f"{origin}, row {index + 1}")

    def read(rows: Sequence[int]) -> Iterator[Any]:
        for file, number, row in read_rows(files, chosen, rows):
            place = f"{file}, row {number + 1}"
            if is_images:
                yield Picture(place, file_in(row[chosen[0]], file, place, "image"))
            elif all(isinstance(row[name], str) for name in chosen):
                yield tuple(row[name] for name in chosen)
            else:
                raise InputError(f"{place} holds no text. Fill it, or name the right `columns`.")

    return Dataset(
        origin,
        "images" if is_images else "texts",
        count,
        read,
        labels,
        files=files,
        reading=repr(chosen),
        notes=columns.unread_columns(schema.names, chosen, label, origin),
    )


def describe(files: Sequence[Path]) -> tuple[Any, int]:
    """The schema that the shards share, and their count of rows."""
    footers = [_open(file) for file in files]
    schema = footers[0].schema_arrow
    for file, footer in zip(files, footers, strict=True):
        if footer.schema_arrow.names != schema.names:
            raise InputError(
                f"{file} and {files[0]} have different columns. Name one split or file."
            )
    return schema, sum(footer.metadata.num_rows for footer in footers)


def class_label_names(schema: Any, column: str) -> list[str] | None:
    """The names that the `datasets` library has noted for a column of numbered classes."""
    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return [str(name) for name in feature["names"]]
    except (LookupError, TypeError, ValueError, AttributeError):
        return None


def holds_files(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def file_in(cell: Any, file: Path, place: str, what: str) -> Any:
    """The bytes that a cell holds, or the path that it gives."""
    if isinstance(cell, dict):
        cell = cell["bytes"] or (cell.get("path") and file.parent / cell["path"])
    if not cell:
        raise InputError(f"{place} holds no {what}. Remove the row.")
    return cell


def _unreadable(file: Path, error: Exception) -> InputError:
    return InputError(f"{file} is not a whole Parquet file ({error}). Copy or write it again.")


def _open(file: Path) -> Any:
    try:
        return pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise _unreadable(file, error) from None


def read_rows(
    files: Sequence[Path], names: list[str], rows: Sequence[int]
) -> Iterator[tuple[Path, int, dict[str, Any]]]:
    wanted = iter(rows)
    row = next(wanted, None)
    start = 0
    for file in files:
        file_start = start
        try:
            for batch in _open(file).iter_batches(_ROWS_PER_READ, columns=names):
                cells = batch.to_pylist() if row is not None and row < start + len(batch) else []
                while row is not None and row < start + len(batch):
                    yield file, row - file_start, cells[row - start]
                    row = next(wanted, None)
                if row is None:
                    return
                start += len(batch)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise _unreadable(file, error) from None
    if row is not None:
        raise _unreadable(files[-1], ValueError("it has fewer rows than it says"))
