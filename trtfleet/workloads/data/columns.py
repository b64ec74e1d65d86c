"""Which columns of a table hold the samples and the labels."""

from __future__ import annotations

from collections.abc import Sequence

from trtfleet.records.data_spec import DataSpec
from trtfleet.records.errors import InputError
from trtfleet.records.tables import column_key
from trtfleet.workloads.data.dataset import LABEL_COLUMNS, listed

_TEXT_PAIRS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("text_a", "text_b"),
    ("text1", "text2"),
)
_TEXTS = ("text", "sentence", "review", "content", "comment", "message", "tweet", "document")
TEXT_COLUMNS = (*_TEXTS, *(name for pair in _TEXT_PAIRS for name in pair))


def known_columns(spec: DataSpec, usual: Sequence[str]) -> tuple[str, ...]:
    """The names that mark a row as the header."""
    return (*spec.columns, *filter(None, [spec.label_column]), *usual, *LABEL_COLUMNS)


def find_column(header: Sequence[str], names: Sequence[str], origin: str) -> str | None:
    """The column that the first possible of `names` means, whatever its case and punctuation."""
    for name in names:
        matches = [column for column in header if column_key(column) == column_key(name)]
        if len(matches) > 1:
            raise InputError(f"{origin}: two columns are called {name!r}. Rename or remove one.")
        if matches:
            return matches[0]
    return None


def named_columns(header: Sequence[str], names: Sequence[str], origin: str) -> list[str]:
    found = [find_column(header, [name], origin) for name in names]
    if None in found:
        raise InputError(
            f"{origin} has no column {names[found.index(None)]!r}. Name one of: "
            f"{', '.join(header[:40])}."
        )
    return [column for column in found if column]


def label_column(header: Sequence[str], spec: DataSpec, origin: str) -> str | None:
    if spec.label_column:
        return named_columns(header, [spec.label_column], origin)[0]
    return find_column(header, LABEL_COLUMNS, origin)


def unread_columns(
    header: Sequence[str], read: Sequence[str], label: str | None, origin: str
) -> tuple[str, ...]:
    """A note on the columns that may be the labels, where none was found."""
    others = [column for column in header if column and column not in read]
    if label or not others:
        return ()
    return (
        f"{origin} is read without labels. If one of its other columns ({listed(others)}) holds "
        "them, name it as `label_column`.",
    )


def text_columns(
    header: Sequence[str], spec: DataSpec, label: str | None, origin: str
) -> list[str]:
    if spec.columns:
        return named_columns(header, spec.columns, origin)
    for names in (*_TEXT_PAIRS, *((name,) for name in _TEXTS)):
        if all(find_column(header, [name], origin) for name in names):
            return named_columns(header, names, origin)
    others = [column for column in header if column != label]
    if label and len(others) == 1:
        return others
    raise InputError(
        f"{origin}: none of the columns ({', '.join(header[:12])[:200]}) is an image or is called "
        'text or sentence. Add a header, or name one: { path = "...", columns = ["NAME"] }.'
    )
