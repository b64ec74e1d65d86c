"""A retrieval set in BEIR's layout: corpus.jsonl, queries.jsonl and qrels/SPLIT.tsv."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from trtfleet.records.data_spec import DataSpec
from trtfleet.records.errors import InputError
from trtfleet.workloads.data.dataset import Dataset, listed
from trtfleet.workloads.data.text_tables import TextTable, texts_dataset
from trtfleet.workloads.data.texts import cleaned
from trtfleet.workloads.pipeline.tokens import Prompted

_JUDGEMENT_COLUMNS = ("query-id", "corpus-id", "score")


def is_beir(path: Path | None) -> bool:
    return bool(path and (path / "corpus.jsonl").is_file())


def read_beir(folder: Path, spec: DataSpec, prompts: Mapping[str, str]) -> Dataset:
    """The passages, then the judged queries. Each is annotated with its id, and a query with gains.

    Under a `limit`, the queries and their judged passages are always kept.
    """
    files = [folder / "corpus.jsonl", folder / "queries.jsonl", _judgements_file(folder, spec)]
    corpus, queries = (_texts_by_id(file) for file in files[:2])
    table = TextTable(files[2:], DataSpec(path=files[2]), _JUDGEMENT_COLUMNS)
    names = [table.find([name]) or "" for name in _JUDGEMENT_COLUMNS]
    if not all(names) or (scores := table.numbers(names[2])) is None:
        raise InputError(f"{files[2]} needs the columns {', '.join(_JUDGEMENT_COLUMNS)}. Add them.")
    gains: dict[str, dict[str, float]] = defaultdict(dict)
    absent = []
    for row, (query, passage) in enumerate(zip(*map(table.column, names[:2]), strict=True)):
        if query not in queries:
            raise InputError(
                f"{table.place(row)}: {files[1]} has no query {query!r}. Add it, or remove the row."
            )
        if scores[row] > 0:
            # It still counts towards the ideal ranking, as in trec_eval.
            absent += [passage] * (passage not in corpus)
            gains[query][passage] = float(scores[row])
    judged = {passage for each in gains.values() for passage in each}
    if judged.isdisjoint(corpus):
        raise InputError(f"{files[2]} calls no passage of {files[0]} relevant. Correct its ids.")
    note = (
        f"{files[2]}: {len(absent):,} relevant passages are not in the corpus ({listed(absent)}), "
        "so they count as never found. Add them, or remove their rows."
    )
    texts = [(prompts.get("passage", ""), text) for text in corpus.values()]
    texts += [(prompts.get("query", ""), queries[query]) for query in gains]
    groups = [-1 if key in judged else row for row, key in enumerate(corpus)] + [-1] * len(gains)
    return texts_dataset(
        str(folder),
        [Prompted([prompt + text]) if prompt else (text,) for prompt, text in texts],
        sorted(prompts.items()),
        files=files,
        annotations=[*([key, None] for key in corpus), *map(list, gains.items())],
        groups=np.array(groups),
        is_whole=True,
        notes=(note,) if absent else (),
    )


def _judgements_file(folder: Path, spec: DataSpec) -> Path:
    splits = (spec.split,) if spec.split else ("test", "dev", "train")
    for file in (folder / "qrels" / f"{split}.tsv" for split in splits):
        if file.is_file():
            return file
    raise InputError(f"{folder} has no qrels/{splits[0]}.tsv. Add it, or name another `split`.")


def _texts_by_id(file: Path) -> dict[str, str]:
    table = TextTable([file], DataSpec.model_construct(path=file), ())
    key, text, title = (table.find(it) for it in (["_id"], ["text"], ["title"]))
    if not (key and text):
        raise InputError(f"{file} needs `_id` and `text` on each line. Add them.")
    titles = table.column(title) if title else [""] * table.count
    texts: dict[str, str] = {}
    for row, (name, body) in enumerate(zip(table.column(key), table.column(text), strict=True)):
        if name is None or str(name) in texts:
            raise InputError(f"{table.place(row)}: the _id is missing or taken. Give it its own.")
        texts[str(name)] = cleaned(f"{titles[row] or ''} {body or ''}")
    return texts
