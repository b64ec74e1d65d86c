"""Rows as Arrow tables and as DataFrames, with one type for each column."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from trtfleet.records.columns import COLUMNS, Cells
from trtfleet.records.errors import did_you_mean

_ARROW_TYPES = {
    "text": pa.string(),
    "int": pa.int64(),
    "float": pa.float64(),
    "bool": pa.bool_(),
    "time": pa.timestamp("us", tz="UTC"),
}
# Without these, one null would turn a column of integers into floats.
_NULLABLE_TYPES = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
# For fewer, such as a campaign's shortlist, handing the columns to threads is most of the work.
_ROWS_WORTH_THREADS = 1000

SCHEMA = pa.schema([(name, _ARROW_TYPES[column.kind]) for name, column in COLUMNS.items()])


def plain(value: Any) -> Any:
    """`value` as a built-in type; None for every kind of null and for infinities."""
    if value is None or value is pd.NA or value is pd.NaT:
        return None
    if isinstance(value, pd.Timestamp):
        return value.to_pydatetime(warn=False)
    if isinstance(value, np.generic):
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _storable(name: str, value: Any) -> Any:
    if name not in COLUMNS:
        raise ValueError(f"{name!r} is not a result column.{did_you_mean(name, COLUMNS)}")
    if value is None or type(value) in (int, bool):  # Most cells, which need no closer look.
        return value
    value = plain(value)
    if isinstance(value, str):
        if COLUMNS[name].kind == "time":
            return datetime.fromisoformat(value)
        # A runtime's message may hold bytes that were never text.
        return value.encode(errors="backslashreplace").decode()
    return value


def to_table(rows: Iterable[Mapping[str, Any]], schema: pa.Schema = SCHEMA) -> pa.Table:
    """`rows` with every column of `schema`; those that a row leaves out are null."""
    storable = [{name: _storable(name, value) for name, value in row.items()} for row in rows]
    return pa.Table.from_pylist(storable, schema=schema)


def table_to_frame(table: pa.Table) -> pd.DataFrame:
    frame: pd.DataFrame = table.to_pandas(
        types_mapper=_NULLABLE_TYPES.get,
        split_blocks=False,
        use_threads=table.num_rows >= _ROWS_WORTH_THREADS,
    )
    return frame


def to_frame(
    rows: Iterable[Mapping[str, Any]], columns: Collection[str] | None = None
) -> pd.DataFrame:
    """`rows` as a store would give them back: every column or just `columns`, each in its type."""
    if columns is None:
        return table_to_frame(to_table(rows))
    schema = pa.schema(field for field in SCHEMA if field.name in columns)
    return table_to_frame(to_table(({it: row.get(it) for it in columns} for row in rows), schema))


def to_rows(frame: pd.DataFrame) -> list[Cells]:
    """Each row of `frame` as a dict of built-in values, with None for null."""
    names = list(map(str, frame.columns))
    columns = [_plain_values(column) for _, column in frame.items()]
    return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


def _plain_values(column: pd.Series[Any]) -> list[Any]:
    if isinstance(column.dtype, pd.StringDtype | pd.Int64Dtype | pd.BooleanDtype):
        return list(column.to_numpy(dtype=object, na_value=None))  # type: ignore[call-overload]
    return list(map(plain, column.tolist()))


def numbers(frame: pd.DataFrame | Mapping[str, Any], column: str) -> NDArray[np.float64]:
    """A column as floats, with NaN for null. A column that `frame` lacks is all null."""
    if isinstance(frame, Mapping):
        return np.asarray(frame.get(column), dtype=np.float64)
    if column not in frame:
        return np.full(len(frame), np.nan)
    return frame[column].to_numpy(dtype=np.float64, na_value=np.nan)


def is_one_of(
    frame: pd.DataFrame | Mapping[str, Any], column: str, *values: object
) -> NDArray[np.bool_]:
    """Where a column holds one of `values`. A column that `frame` lacks holds none."""
    if isinstance(frame, Mapping):
        return np.asarray(plain(frame.get(column)) in values)
    if column not in frame:
        return np.zeros(len(frame), dtype=bool)
    return frame[column].isin(values).to_numpy(dtype=bool)
