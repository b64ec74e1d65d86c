"""Printing rows as a table, CSV or JSON, such that text stays text in each."""

from __future__ import annotations

import argparse
import csv
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from datetime import datetime
from typing import TYPE_CHECKING, Any

from trtfleet.records.columns import Cells
from trtfleet.records.errors import MachineError, printable

if TYPE_CHECKING:
    import pandas as pd

MAIN_FIGURES = ("latency_ms", "throughput_per_s", "accuracy", "energy_mj_per_sample")
_MAX_CELL_CHARACTERS = 100
_CHUNK_ROWS = 10_000
# A spreadsheet takes a cell that starts with one of these for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@")


class _Stdout:
    """Standard output, whose failure cannot be taken for that of another file."""

    def __init__(self) -> None:
        self._stream = sys.stdout

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> Any:
        return self._checked(self._stream.write, text)

    def flush(self) -> None:
        self._checked(self._stream.flush)

    def _checked(self, method: Callable[..., Any], *arguments: str) -> Any:
        try:
            return method(*arguments)
        except OSError as error:
            # Python would try the rest again as it exits, and complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            if isinstance(error, BrokenPipeError):
                raise
            raise MachineError(
                f"Cannot write to standard output: {error.strerror}. Free some space, or send it "
                "elsewhere."
            ) from None


@contextmanager
def checked_stdout() -> Iterator[None]:
    """Make sure that all that the block prints is written, or raise an error that says so."""
    stream: Any = _Stdout()
    with redirect_stdout(stream):
        try:
            yield
        finally:
            stream.flush()


def comma_separated(text: str) -> list[str]:
    """An option's `a,b` as a list."""
    return [name.strip() for name in text.split(",")]


def add_format_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=["table", "csv", "json"],
        default="table",
        help="a table of the main columns (the default), or every column as CSV or JSON",
    )


def print_rows(rows: pd.DataFrame, format: str, table_columns: Sequence[str] | None = None) -> None:
    """Write `rows` to standard output.

    CSV and JSON hold every column at full precision. A table holds `table_columns`, less those
    that are null throughout, and fits the terminal.
    """
    if format == "json":
        _print_json(rows)
    elif format == "csv":
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(_csv_cell(name) for name in rows.columns)
        writer.writerows(map(_csv_cell, row.values()) for row in _each_row(rows))
    else:
        _print_table(rows if table_columns is None else rows.filter(list(table_columns)))


def rounded(value: float, digits: int) -> str:
    return f"{value:.0f}" if abs(value) >= 10**digits - 1 else f"{value:.{digits}g}"


def with_interval(row: Cells, column: str) -> str | None:
    """A predicted figure, and its interval from the columns `_low` and `_high`."""
    if row[column] is None:
        return None
    value, low, high = (rounded(row[column + end], 3) for end in ("", "_low", "_high"))
    return f"{value} ({low} to {high})"


def _each_row(rows: pd.DataFrame) -> Iterator[Cells]:
    from trtfleet.results import to_rows  # Loads pandas, which `--help` does not need.

    for start in range(0, len(rows), _CHUNK_ROWS):
        yield from to_rows(rows.iloc[start : start + _CHUNK_ROWS])


def _print_json(rows: pd.DataFrame) -> None:
    print("[", end="")
    for index, row in enumerate(_each_row(rows)):
        print(",\n" if index else "\n", json.dumps(row, default=_text), end="")
    print("\n]")


def _text(value: Any) -> str:
    return value.isoformat() if isinstance(value, datetime) else str(value)


def _csv_cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = printable(_text(value))
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _table_cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}"
    text = " ".join(printable(str(value)).split())
    return text if len(text) <= _MAX_CELL_CHARACTERS else text[: _MAX_CELL_CHARACTERS - 3] + "..."


def _print_table(rows: pd.DataFrame) -> None:
    from trtfleet.cli.tables import Column, table_lines, terminal_width

    records = list(_each_row(rows))
    columns = []
    for name in map(str, rows.columns):
        values = [record[name] for record in records]
        if not values or any(value is not None for value in values):
            is_numeric = any(type(value) in (int, float) for value in values)
            columns.append(Column(_table_cell(name), list(map(_table_cell, values)), is_numeric))
    for line in table_lines(columns, terminal_width()):
        print(line)
