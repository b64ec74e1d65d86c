"""Laying out a table, within the terminal's width where there is one."""

from __future__ import annotations

import itertools
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rich.cells import cell_len, chop_cells

_GAP = "  "
_NARROWEST_TEXT = 22
_NARROWEST_HEADING = 8
_WITH_INTERVAL = re.compile(r"(\S+) (\(\S+ to \S+\))")


@dataclass(frozen=True)
class Column:
    """A line break in the heading or in a cell continues it below."""

    heading: str
    cells: list[str]
    is_numeric: bool = False

    @property
    def width(self) -> int:
        return _widest([self.heading, *self.cells])


def terminal_width() -> int | None:
    """None for a pipe or a file, whose reader wants one line for each row."""
    is_known = sys.stdout.isatty() or os.environ.get("COLUMNS", "").isdecimal()
    return shutil.get_terminal_size().columns if is_known else None


def table_lines(columns: Sequence[Column], width: int | None) -> Iterator[str]:
    """The table, narrowed step by step until it fits. Nothing is cut."""
    if width is None or _width(columns) <= width:
        yield from _lines(columns)
        return
    width = max(width, 2 * _NARROWEST_TEXT)
    alike = [it for it in columns if len(it.cells) > 1 and len(set(it.cells)) == 1]
    if 0 < len(alike) < len(columns):
        shared = ", ".join(f"{it.heading} {it.cells[0]}" for it in alike)
        yield from _wrapped(f"In every row: {shared}", width).split("\n")
        columns = [it for it in columns if it not in alike]
    for narrowed in (_with_stacked_heading, _with_stacked_intervals):
        columns = list(map(narrowed, columns)) if _width(columns) > width else columns
    for number, block in enumerate(_blocks(columns, width)):
        yield from [""] * bool(number)
        yield from _lines(_with_wrapped_text(block, width))


def _blocks(columns: Sequence[Column], width: int) -> list[list[Column]]:
    """Tables that follow one another, each led by a column that says which row is which."""
    if _least_width(columns) <= width:
        return [list(columns)]
    key, *others = columns
    if len(set(key.cells)) < len(key.cells):
        key, others = Column("row", [str(n + 1) for n in range(len(key.cells))], True), [*columns]
    blocks = [[key]]
    for column in others:
        if len(blocks[-1]) > 1 and _least_width([*blocks[-1], column]) > width:
            blocks.append([key])
        blocks[-1].append(column)
    return blocks


def _with_stacked_heading(column: Column) -> Column:
    room, lines = max(_widest(column.cells), _NARROWEST_HEADING), [""]
    for word in re.findall(r"[^_]*_|[^_]+", column.heading):
        if lines[-1] and len(lines[-1] + word) > room:
            lines.append("")
        lines[-1] += word
    return replace(column, heading="\n".join(lines))


def _with_stacked_intervals(column: Column) -> Column:
    found = ((cell, _WITH_INTERVAL.fullmatch(cell)) for cell in column.cells)
    return replace(column, cells=["\n".join(it.groups()) if it else cell for cell, it in found])


def _with_wrapped_text(columns: Sequence[Column], width: int) -> list[Column]:
    """The widest columns give up the room that is lacking."""
    widths = [it.width for it in columns]
    room, most = width - len(_GAP) * (len(columns) - 1), max(widths)
    while most > 1 and sum(min(it, most) for it in widths) > room:
        most -= 1
    return [
        Column(_wrapped(it.heading, most), [_wrapped(c, most) for c in it.cells], it.is_numeric)
        if own > most
        else it
        for it, own in zip(columns, widths, strict=True)
    ]


def _wrapped(text: str, width: int) -> str:
    lines = (part for it in text.split("\n") for part in textwrap.wrap(it, width))
    return "\n".join(part for line in lines for part in chop_cells(line, width))


def _widest(texts: Sequence[str]) -> int:
    return max((cell_len(line) for text in texts for line in text.split("\n")), default=0)


def _width(columns: Sequence[Column]) -> int:
    return sum(it.width + len(_GAP) for it in columns) - len(_GAP)


def _least_width(columns: Sequence[Column]) -> int:
    return sum(min(it.width, _NARROWEST_TEXT) + len(_GAP) for it in columns) - len(_GAP)


def _lines(columns: Sequence[Column]) -> Iterator[str]:
    layouts = [(it.width, it.is_numeric) for it in columns]
    for row in zip(*([it.heading, *it.cells] for it in columns), strict=True):
        for texts in itertools.zip_longest(*(cell.split("\n") for cell in row), fillvalue=""):
            cells = []
            for text, (width, is_numeric) in zip(texts, layouts, strict=True):
                padding = " " * (width - cell_len(text))
                cells.append(padding + text if is_numeric else text + padding)
            yield _GAP.join(cells).rstrip()
