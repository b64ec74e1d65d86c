"""Sound files with their transcripts, in the layouts that speech data comes in."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trtfleet.records.data_spec import DataSpec
from trtfleet.records.errors import InputError
from trtfleet.records.text_files import read_text
from trtfleet.workloads.data import parquet
from trtfleet.workloads.data.dataset import Dataset, listed, walk
from trtfleet.workloads.data.folders import finder
from trtfleet.workloads.data.layouts import files_of_split, of_split, split_of
from trtfleet.workloads.data.text_tables import TextTable
from trtfleet.workloads.pipeline.clips import CLIP_SUFFIXES, Clip

_CLIP_COLUMNS = ("audio", "audio_filepath", "file_name", "file", "path", "clip", "wav", "id")
_TRANSCRIPT_COLUMNS = ("transcription", "transcript", "text", "sentence", "label")
_TIMIT_SPAN = re.compile(r"^\d+ \d{4,} ")  # The first and the last sample, before the words.
_USUAL = (*_CLIP_COLUMNS, *_TRANSCRIPT_COLUMNS)
_TABLES = tuple(
    f"{stem}.{suffix}"
    for stem in ("metadata", "labels", "transcripts", "manifest")
    for suffix in ("csv", "tsv", "jsonl")
)


def read_recordings(spec: DataSpec, role: str) -> Dataset | None:
    """A folder of clips, a table that lists them, or Parquet that holds them; else None."""
    assert spec.path
    lists = sorted(it for it in spec.path.glob("*.tsv") if split_of(it.name))
    if lists and not spec.labels:  # Common Voice keeps a table for each split beside its clips.
        return _from_table(TextTable(of_split(lists, spec.path, spec, role)[:1], spec, _USUAL))
    if not (clips := files_of_split(spec, role, CLIP_SUFFIXES)) or spec.path.is_file():
        if table := TextTable.open(spec, role, _USUAL):
            return _from_table(table)
        return _dataset(spec.path, clips, None) if clips else None
    folders = dict.fromkeys(it for clip in clips for it in (clip.parent, *clip.parents[1:]))
    beside = (it / name for it in folders if it.is_relative_to(spec.path) for name in _TABLES)
    source = spec.labels or next((file for file in beside if file.is_file()), None)
    if source and source.is_file():
        return _from_table(TextTable([source], spec, _USUAL), spec.path, clips)
    return _dataset(spec.path, clips, _from_text_files(clips, source or spec.path, bool(source)))


def _from_text_files(clips: Sequence[Path], folder: Path, is_named: bool) -> list[str] | None:
    """A .txt named after each clip, or LibriSpeech's lines of a clip's name and its words."""
    by_name: dict[str, list[Path]] = {}
    lines: dict[str, str] = {}
    for file in walk(folder):
        if file.name.lower().endswith(".trans.txt"):
            lines |= dict(line.partition(" ")[::2] for line in read_text(file).split("\n"))
        elif file.suffix.lower() == ".txt":
            by_name.setdefault(file.stem, []).append(file)
    transcripts = []
    for clip in clips:
        files = by_name.get(clip.stem, [])
        files = [it for it in files if it.parent.name == clip.parent.name] or files
        transcripts.append(read_text(files[0]) if len(files) == 1 else lines.get(clip.stem))
    bare = [clip for clip, text in zip(clips, transcripts, strict=True) if text is None]
    if len(bare) == len(clips) and not is_named:
        return None
    if bare:
        raise InputError(
            f"{bare[0]} has no transcript in {folder}. Add one {bare[0].stem}.txt, or remove the "
            "clip."
        )
    texts = list(map(str, transcripts))
    return (
        [_TIMIT_SPAN.sub("", it) for it in texts] if all(map(_TIMIT_SPAN.match, texts)) else texts
    )


def _from_table(
    table: TextTable, folder: Path | None = None, clips: Sequence[Path] = ()
) -> Dataset:
    """`clips` are those of the chosen split in `folder`, where the data is one."""
    folder = folder or table.files[0].parent
    if not (column := table.find(_CLIP_COLUMNS, position=0)):
        raise table.missing("clips", 'columns = ["FILE"], label_column = "TRANSCRIPT"')
    words, transcripts = table.find_labels(_TRANSCRIPT_COLUMNS), None
    notes = []
    if words:
        transcripts = [str(it or "") for it in table.column(words)]
        if not any(map(str.strip, transcripts)):
            transcripts = None
            notes.append(f"{table.origin}: {words} is empty, so it is read without transcripts.")
        else:
            transcripts = [table.text(it, row, words) for row, it in enumerate(transcripts)]
    elif len(table.header) > 1:
        notes.append(f"{table.origin} is read without transcripts. Name them as `label_column`.")
    if table.schema and parquet.holds_files(table.schema.field(column).type):
        return _embedded(table, column, transcripts)
    names = [str(it or "").replace("\\", "/") for it in table.column(column)]
    files = [table.files[0].parent / name for name in names]
    if not all(file.is_file() for file in files):
        find = finder(
            folder, [it for it in walk(folder) if it.suffix.lower() in CLIP_SUFFIXES], "clip"
        )
        files = [find(name, table.place(row)) for row, name in enumerate(names)]
    real, chosen = [it.resolve() for it in files], {it.resolve() for it in clips}
    if rows := [row for row, file in enumerate(real) if file in chosen]:  # One table, many splits.
        files, transcripts = (
            [files[n] for n in rows],
            transcripts and [transcripts[n] for n in rows],
        )
    if left_out := sorted(chosen - set(real)):
        notes.append(
            f"{table.origin} does not list {len(left_out):,} of the clips in {folder} "
            f"({listed([it.name for it in left_out])}), so they are left out."
        )
    return _dataset(table.origin, files, transcripts, notes=tuple(notes))


def _embedded(table: TextTable, column: str, transcripts: list[str] | None) -> Dataset:
    def read(rows: Sequence[int]) -> Iterator[Clip]:
        for file, number, row in parquet.read_rows(table.files, [column], rows):
            place = f"{file}, row {number + 1}"
            yield Clip(place, parquet.file_in(row[column], file, place, "clip"))

    more: Any = {"files": table.files, "reading": column, "annotations": transcripts}
    return Dataset(table.origin, "clips", table.count, read, **more)


def _dataset(
    origin: Path | str, clips: Sequence[Path], transcripts: list[str] | None, **more: Any
) -> Dataset:
    def read(rows: Sequence[int]) -> list[Clip]:
        return [Clip(str(clips[row]), clips[row]) for row in rows]

    more |= {"files": clips, "annotations": transcripts}
    return Dataset(str(origin), "clips", len(clips), read, **more)
