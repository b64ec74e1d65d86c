"""From a table's cells to result rows."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from trtfleet.records import purposes
from trtfleet.records.columns import COLUMNS, SCHEMA_VERSION, STATUSES, Cells
from trtfleet.records.config import PRECISIONS, Config, Recipe
from trtfleet.records.devices import device_type_of
from trtfleet.records.errors import InputError
from trtfleet.records.files import hash_json
from trtfleet.records.scales import NUMBER, SCALE_COLUMNS, SHARE, Scale
from trtfleet.records.tables import Table
from trtfleet.results.importing import cells
from trtfleet.results.importing.fields import DIMENSION, IGNORE, OPTION, Field

logger = logging.getLogger(__name__)

_PRECISION_WORDS = {
    **{name: name for name in PRECISIONS},
    **dict.fromkeys(("float32", "f32", "float"), "fp32"),
    **dict.fromkeys(("float16", "f16", "half"), "fp16"),
    "bfloat16": "bf16",
    "i8": "int8",
    "float8": "fp8",
}
# Real precisions that trtfleet does not build. They are kept as they are written.
_OTHER_PRECISION = re.compile(
    r"int(4|16|32)|uint8|(fp|float)64|double|(nv|mx)?fp[468]|nf4|w(4|8|16)a(4|8|16)|mixed|amp"
)
_SPARSE_WORDS = {"sparse", "sparsity"}
_GPU_CHIP = re.compile(
    r"[RG]TXA?\d{3,4}\w*|A\d{1,4}[GX]?|G?[HB]\d{2,3}|L\d\d?S?|T4G?|T\d{3,4}|V100S?|P40?|P100",
    re.IGNORECASE,
)
_SIGNED = ("accuracy_drop", "temperature_c")
# Tools write 0 for what they could not measure, and an optimiser would love it.
_ZERO_MEANS_UNKNOWN = ("energy_mj_per_sample", "power_w", "memory_mib")


@dataclass(frozen=True)
class Record:
    """One row of a table."""

    place: str
    row: Cells
    unread: dict[str, Any]  # The cells of the columns that mean nothing to us, by header.


def read_value(field: Field, cell: Any, marks: set[str], scale: Scale) -> Any:
    """A cell in its field's type and unit. `ValueError` says what is wrong with it.

    `scale` is that of its row's accuracy.
    """
    if field.column in SCALE_COLUMNS:
        return _read_scale_word(field.column, cells.to_text(cell))
    if field.kind == "text":
        return cells.to_text(cell) or None
    if field.kind == "bool":
        return cells.to_boolean(cell)
    if field.kind == "time":
        return cells.to_time(cell)
    if field.kind == "int":
        value: float = cells.to_integer(cell, marks)
    elif cells.has_percent_sign(cell):
        if not field.column.startswith("accuracy"):
            raise ValueError("is a percentage, and this column holds none. Correct it")
        if scale.unit != SHARE:
            raise ValueError(f"is a percentage, but its unit is {scale.unit}. Remove the sign")
        value = cells.to_number(cell, marks) / 100
    else:
        value = cells.to_number(cell, marks) * field.factor
    if field.column == "accuracy" and scale.unit != SHARE:
        return value
    if value == 0 and field.column in _ZERO_MEANS_UNKNOWN:
        return None
    is_positive = field.column.startswith(("latency", "throughput", "batch_size", DIMENSION))
    if (value < 0 and not field.column.startswith(_SIGNED)) or (value == 0 and is_positive):
        raise ValueError("is not above 0. Correct it, or leave the cell empty")
    if field.column == "accuracy" and value > 1 and scale.direction == "higher":
        raise ValueError(
            "is over 1. Correct it, or for percentages give --column THEIRS=accuracy_percent, "
            "or name its unit with --set accuracy_unit=UNIT"
        )
    return value


def _read_scale_word(column: str, text: str) -> str | None:
    words = (SHARE, NUMBER) if column == "accuracy_unit" else ("higher", "lower")
    if text.lower() in words:
        return text.lower()
    if text and column == "accuracy_direction":
        raise ValueError("is neither higher nor lower. Write the one that is better")
    return text or None


def read_records(
    source: Table, fields: Mapping[int, Field], given: Cells, decimal: str | None = None
) -> list[Record]:
    """The rows of `source` with each cell read. `given` holds what the user says of all of them."""
    naming = {i: field for i, field in fields.items() if field.column in SCALE_COLUMNS}
    named = _read_cells(source, naming, {i: set() for i in naming}, [Scale()] * len(source.rows))
    scales = [Scale.of_row(given | record.row) for record in named]
    are_shares = all(scale.unit == SHARE for scale in scales)
    marks = (
        {i: {decimal} for i in fields} if decimal else _decimal_marks(source, fields, are_shares)
    )
    if set(scales) == {Scale()}:
        fields = {i: _percent_aware(source, i, field, marks[i]) for i, field in fields.items()}
    return _read_cells(source, fields, marks, scales)


def _read_cells(
    source: Table,
    fields: Mapping[int, Field],
    marks: Mapping[int, set[str]],
    scales: Sequence[Scale],
) -> list[Record]:
    records = []
    for source_row, scale in zip(source.rows, scales, strict=True):
        place, values = source.place(source_row), source_row.cells
        row: Cells = {}
        for index, field in fields.items():
            cell = values[index]
            # A model may well be called "none".
            is_empty = cell in (None, "") if field.column == "model" else cells.is_null(cell)
            if is_empty or field.column == IGNORE:
                continue
            try:
                row[field.column] = read_value(field, cell, marks[index], scale)
            except ValueError as error:
                raise InputError(f"{place}: {source.header[index]} {cell!r} {error}.") from None
        unread = {name: values[i] for i, name in enumerate(source.header) if i not in fields}
        records.append(Record(place, {k: v for k, v in row.items() if v is not None}, unread))
    return records


def _decimal_marks(
    source: Table, fields: Mapping[int, Field], are_shares: bool
) -> dict[int, set[str]]:
    # No share reaches a thousand.
    small = {i for i, field in fields.items() if are_shares and field.column.startswith("accuracy")}
    columns = {index: [row[index] for _, row in source.rows] for index in fields}
    proven = {
        mark
        for index, field in fields.items()
        if field.kind in ("int", "float")
        for mark in cells.decimal_marks(columns[index], index in small)
    }
    return {
        index: proven
        if index in small
        else cells.column_marks(column, proven, source.separator == ",")
        for index, column in columns.items()
    }


def _percent_aware(source: Table, index: int, field: Field, marks: set[str]) -> Field:
    if field != Field("accuracy"):
        return field
    filled = [row[index] for _, row in source.rows if not cells.is_null(row[index])]
    try:
        numbers = [cells.to_number(cell, marks) for cell in filled]
    except ValueError:
        return field  # Reading the rows names the line.
    if not numbers or min(numbers) <= 1 or any(map(cells.has_percent_sign, filled)):
        return field
    logger.info("%s: every accuracy is over 1, so they are read as percentages.", source.path)
    return Field("accuracy", 0.01)


def tidy_device_type(name: str) -> str:
    """A user's name of a device as its type: "tesla t4" is "T4"."""
    chip, _, rest = device_type_of(name.replace("_", " ")).partition("-")
    if not _GPU_CHIP.fullmatch(chip):
        return device_type_of(name)
    return "-".join(filter(None, [chip.upper(), rest]))


def device_of_folder(path: Path) -> str | None:
    """The device that a file's folder is named after, if its name is a GPU's."""
    folder = path.absolute().parent.name
    if folder.startswith("device_type="):
        return unquote(folder.removeprefix("device_type="))
    device_type = tidy_device_type(folder)
    return device_type if _GPU_CHIP.fullmatch(device_type.partition("-")[0]) else None


def check_stored_row(place: str, row: Cells) -> None:
    """Refuse what the rest of trtfleet could not read."""
    if row.get("schema_version", 0) > SCHEMA_VERSION:
        raise InputError(
            f"{place}: format version {row['schema_version']} is from a newer trtfleet; this one "
            f"reads up to version {SCHEMA_VERSION}. Upgrade trtfleet."
        )
    for column, allowed in (("status", STATUSES), ("purpose", purposes.STORED)):
        if row[column] not in allowed:
            raise InputError(
                f"{place}: the {column} {row[column]!r} is none of {', '.join(allowed)}. Correct "
                f"it, or pass over the column with --column {column}=ignore."
            )
    for column in ("config", "input_shapes", "built_precisions"):
        if column in row and not _is_well_formed(column, row[column]):
            raise InputError(
                f"{place}: {column} is not the JSON object that trtfleet writes there. Correct "
                f"it, or map the column to something else, as in --column {column}=option.{column}."
            )


def _is_well_formed(column: str, text: str) -> bool:
    try:
        value = json.loads(text)
        if column == "config":
            return all(isinstance(size, int) for size in value.get("dims", {}).values())
        kind = list if column == "input_shapes" else int | float
        return all(isinstance(item, kind) for item in value.values())
    except (ValueError, AttributeError, RecursionError):
        return False


def describe_configuration(row: Cells) -> Cells:
    """`row` with `config` and `config_id` in place of its dimensions and options."""
    stored = {name: value for name, value in row.items() if name in COLUMNS}
    if "config" in row:
        return {"config_id": hash_json(json.loads(row["config"]))[:12]} | stored
    stored |= _read_precision(row["precision"], row) if "precision" in row else {}
    recipe = Recipe(
        stored.get("precision", ""), stored.get("calibrator"), stored.get("sparsity", False)
    )
    runtime, batch_size = row.get("runtime", ""), row.get("batch_size", 0)
    sizes = {k.removeprefix(DIMENSION): v for k, v in row.items() if k.startswith(DIMENSION)}
    dims = tuple(sorted(sizes.items()))
    cuda_graph = row.get("cuda_graph")
    config = Config(row["model"], runtime, recipe, batch_size, dims, cuda_graph=cuda_graph)
    flat = {k: v for k, v in config.to_dict().items() if v is False or v not in ("", 0)}
    options = {k.removeprefix(OPTION): v for k, v in row.items() if k.startswith(OPTION)}
    if "input_shapes" in row:
        options["input_shapes"] = row["input_shapes"]
    if options:
        flat["options"] = options
    return stored | {"config": json.dumps(flat, sort_keys=True), "config_id": hash_json(flat)[:12]}


def check_precision(place: str, row: Cells) -> None:
    """Refuse text that names no precision, unless it is that of trtfleet's own `config`."""
    text = row.get("precision")
    if text is None or text == json.loads(row.get("config", "{}")).get("precision"):
        return
    words = [*_words(text), *re.findall(r"[a-z0-9]+", text.lower())]
    if not any(word in _PRECISION_WORDS or _OTHER_PRECISION.fullmatch(word) for word in words):
        raise InputError(
            f"{place}: {text!r} is no precision. Write one of {', '.join(PRECISIONS)}; or, for a "
            "column that holds another setting, give --column THEIRS=option.NAME."
        )


def _words(text: str) -> list[str]:
    words = re.findall(r"[a-z]+[ _-]?\d+(?:[ _-]weights)?|[a-z0-9]+", text.lower())
    return [re.sub(r"[ _-]", "", word).replace("weights", "_weights") for word in words]


def _read_precision(text: str, row: Cells) -> Cells:
    """Takes apart a method's name, such as `sparsity_int8` or `int8_qat`."""
    words = _words(text)
    precisions = [_PRECISION_WORDS[word] for word in words if word in _PRECISION_WORDS]
    if len(precisions) != 1:
        return {"precision": text.lower()}
    found: Cells = {"precision": precisions[0]}
    if _SPARSE_WORDS & set(words):
        found["sparsity"] = True
    elif "tensorrt" in words:
        found["sparsity"] = row.get("sparsity", False)
    rest = [w for w in words if w not in {*_PRECISION_WORDS, *_SPARSE_WORDS, "tensorrt"}]
    if rest:
        found["calibrator"] = "_".join([*rest, *filter(None, [row.get("calibrator")])])
    return found
