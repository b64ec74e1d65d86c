"""Text in CSV, TSV or JSON Lines, and its tokens."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from trtfleet.records.data_spec import DataSpec
from trtfleet.records.errors import InputError
from trtfleet.records.files import hash_file
from trtfleet.records.tables import column_key, read_table
from trtfleet.workloads.data import columns
from trtfleet.workloads.data.dataset import Dataset, parse_labels
from trtfleet.workloads.models.extras import hub_errors, import_extra


def read_texts(file: Path, spec: DataSpec) -> Dataset:
    """One text or a pair on each row, and optionally a label."""
    known = columns.known_columns(spec, columns.TEXT_COLUMNS)
    table = read_table(file, known)
    label = columns.label_column(table.header, spec, str(file))
    chosen = columns.text_columns(table.header, spec, label, str(file))
    samples = []
    for row, *texts in zip(table.rows, *map(table.column, chosen), strict=True):
        if not all(isinstance(text, str) and text.strip() for text in texts):
            raise InputError(f"{table.place(row)}: the text is missing. Add it, or remove the row.")
        samples.append(tuple(cleaned(str(text)) for text in texts))
    labels = None
    if label:
        values = table.column(label)
        if label in values and not {*map(column_key, chosen)} & {*map(column_key, known)}:
            raise InputError(f"{file}: {label!r} is a label, not a header. Add one: text,label.")
        labels = parse_labels(values, lambda index: table.place(table.rows[index]))
    return Dataset(
        str(file),
        "texts",
        len(samples),
        lambda rows: (samples[row] for row in rows),
        labels,
        files=[file],
        reading=repr(chosen),
        notes=columns.unread_columns(table.header, chosen, label, str(file)),
    )


def cleaned(text: str) -> str:
    """JSON can hold half of a surrogate pair, which no tokenizer takes."""
    return text.strip().encode(errors="replace").decode()


def load_tokenizer(name: str) -> Any:
    """A Hugging Face tokenizer that can pad."""
    transformers = import_extra("transformers", f"the tokenizer {name}")
    with hub_errors(f"the tokenizer {name}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def tokenizer_stamp(name: str | None) -> object:
    """What changes when a tokenizer does: its name, or the files in its folder."""
    files = sorted(Path(name).glob("*")) if name and Path(name).is_absolute() else []
    return [name, [hash_file(it) for it in files if it.suffix in (".json", ".txt", ".model")]]
