"""A table of file names and labels, with a header or without."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from trtfleet.records.data_spec import DataSpec
from trtfleet.records.errors import InputError
from trtfleet.records.samples import Array
from trtfleet.records.tables import Table, TableRow, column_key, read_table
from trtfleet.workloads.data.columns import find_column, known_columns, label_column, named_columns
from trtfleet.workloads.data.dataset import parse_labels

_FILE_COLUMNS = (
    "file_name",
    "file",
    "image",
    "path",
    "file_path",
    "image_path",
    "image_name",
    "img",
    "image_id",
    "id",
    "name",
)
_NUMBER_OR_FILE = re.compile(r"[\d.,]+|.+\.(jpe?g|png|bmp|gif|webp|tiff?)", re.IGNORECASE)
Finder = Callable[[str, str], Path]  # From a name, and its place for messages, to the image.


def table_labels(file: Path, spec: DataSpec, find: Finder) -> tuple[list[Path], Array | None]:
    """The images that the table lists, in text order, and their labels."""
    known = known_columns(spec, _FILE_COLUMNS)
    table = read_table(file, known)
    if table.header_line and _is_a_row(table, known, find):
        table = _without_header(file, find)
    header = table.header
    label = label_column(header, spec, str(file))
    named = named_columns(header, spec.columns, str(file))
    column = named[0] if named else find_column(header, _FILE_COLUMNS, str(file))
    if len(header) == len(set(header)) == 2:
        column = column or next(name for name in header if name != label)
        label = label or next(name for name in header if name != column)
    if column is None or label is None:
        raise InputError(
            f"{file}: "
            f"which of {', '.join(header[:12])[:200]} hold the file and the label is not clear. "
            "Give two columns under the header file,label; or set `columns` and `label_column`."
        )
    if not table.rows:
        raise InputError(f"{file} has a header and no rows. Add each image's name and label.")
    labelled: dict[Path, tuple[TableRow, object]] = {}
    for row, name, value in zip(table.rows, table.column(column), table.column(label), strict=True):
        image = find(str(name or ""), table.place(row))
        first_row, first_value = labelled.setdefault(image, (row, value))
        if first_value != value:
            raise InputError(
                f"{table.place(row)}: {image.name} has another label on line {first_row.line}. "
                "Keep one."
            )
    images = sorted(labelled)
    rows, values = zip(*(labelled[image] for image in images), strict=True)
    return images, parse_labels(values, lambda index: table.place(rows[index]))


def _image(name: str, find: Finder) -> Path | None:
    try:
        return find(name, "")
    except InputError:
        return None


def _is_a_row(table: Table, known: Sequence[str], find: Finder) -> bool:
    """Whether what was taken for the header is data."""
    header = table.header
    if header == ("0", "1"):  # pandas numbers the columns that have no name.
        first = _image("0", find)
        return bool(first) and all(_image(name, find) != first for name in table.column("0"))
    keys = set(map(column_key, known))
    unknown = [cell for cell in header if column_key(cell) not in keys]
    if len(unknown) < len(header):  # A class may be called "y" or "target".
        return any(("." in it or it.isdecimal()) and _image(it, find) for it in unknown)
    return any(_NUMBER_OR_FILE.fullmatch(cell) or _image(cell, find) for cell in unknown)


def _without_header(file: Path, find: Finder) -> Table:
    table = read_table(file)
    if len(table.header) != 2:
        raise InputError(
            f"{file} has no header, and not two columns. Give each image's name and label on a "
            "line, parted by a comma; or add a header that calls two columns file and label."
        )
    rows = [TableRow(table.header_line, table.header), *table.rows]
    # Labels can be the names of images too, but of fewer.
    first, second = ({_image(row.cells[n], find) for row in rows} - {None} for n in (0, 1))
    has_repeats = len({row.cells[0] for row in rows}) < len(rows)
    is_turned = len(second) > len(first) if has_repeats else not first and len(second) == len(rows)
    return replace(table, header=("label", "file") if is_turned else ("file", "label"), rows=rows)
