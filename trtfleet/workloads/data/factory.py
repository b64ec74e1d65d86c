"""Samples from the user's own function."""

from __future__ import annotations

import hashlib
import pickle
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from trtfleet.records.data_spec import DataSpec
from trtfleet.records.errors import InputError, TrtfleetError
from trtfleet.records.files import cache_root
from trtfleet.records.user_code import describe_fault, load_object
from trtfleet.records.workload import TensorSpec
from trtfleet.workloads.data.dataset import MAX_SAMPLES, Dataset, parse_labels
from trtfleet.workloads.data.keys import label_key, sort_keys
from trtfleet.workloads.pipeline.pictures import Picture


def read_factory(spec: DataSpec, inputs: Sequence[TensorSpec], code_folder: Path) -> Dataset:
    """Call the factory, and spool its samples to disk.

    It is called on every run, since nothing else tells whether what it reads has changed.
    """
    origin = str(spec.factory)
    factory = load_object(origin, code_folder)
    cache_root().mkdir(parents=True, exist_ok=True)
    spool = tempfile.TemporaryFile(dir=cache_root())  # noqa: SIM115 - closed with `read` below.
    offsets: list[int] = []
    labels, digest = [], hashlib.sha256()
    first: Any = None
    notes: dict[str, None] = {}

    def read(rows: Sequence[int]) -> Iterator[Any]:
        for row in rows:
            spool.seek(offsets[row])
            yield pickle.load(spool)

    weakref.finalize(read, spool.close)
    try:
        for number, item in enumerate(_items(factory(**spec.arguments))):
            place = f"{origin}, sample {number + 1}"
            sample, label, unread = _split(item, inputs, spec, place)
            notes |= dict.fromkeys(unread)
            first = sample if first is None else first
            if type(sample) is not type(first):
                raise InputError(f"{place} is of another kind than the first. Make them alike.")
            offsets.append(spool.tell())
            spool.write(content := pickle.dumps(sample))
            digest.update(content)
            labels.append(label)
            if len(offsets) == spec.limit or len(offsets) > MAX_SAMPLES:
                break
    except TrtfleetError:
        raise
    except Exception as error:
        raise InputError(
            f"{origin} failed: {describe_fault(error)}. Correct the function."
        ) from None
    arrays = first if isinstance(first, dict) else {}
    return Dataset(
        origin,
        "images" if isinstance(first, Picture) else "texts" if type(first) is tuple else "arrays",
        len(offsets),
        read,
        parse_labels(labels, lambda index: f"{origin}, sample {index + 1}"),
        shapes={name: array.shape for name, array in arrays.items()},
        content_hash=digest.hexdigest(),
        notes=tuple(notes),
    )


def _items(made: Any) -> Iterator[Any]:
    is_pair = isinstance(made, tuple) and len(made) == 2
    if isinstance(made, Mapping):  # Whole arrays, as in an .npz.
        for values in zip(*made.values(), strict=True):
            yield dict(zip(made, values, strict=True))
    elif is_pair and all(getattr(part, "shape", ()) for part in made):
        yield from zip(*made, strict=True)  # Samples and labels.
    elif getattr(made, "batch_size", None) and hasattr(made, "dataset"):  # A torch DataLoader.
        for batch in made:
            is_whole = isinstance(batch, Mapping) or hasattr(batch, "shape")
            yield from _items(batch) if is_whole else zip(*batch, strict=True)
    elif hasattr(made, "__len__") and hasattr(made, "__getitem__"):
        yield from (made[index] for index in range(len(made)))
    else:
        yield from made


def _split(
    item: Any, inputs: Sequence[TensorSpec], spec: DataSpec, place: str
) -> tuple[Any, Any, tuple[str, ...]]:
    """One item's sample, its label, and notes on what else it holds."""
    names = [each.name for each in inputs] or ["input"]
    label, chosen, origin = None, None, str(spec.factory)
    has_parts = isinstance(item, tuple) and len(item) > 1
    if isinstance(item, Mapping):
        chosen = spec.label_column
        key = label_key(list(item), inputs, chosen, origin)
        label = item[key] if key else None
        others = [value for name, value in item.items() if name != key]
        if len(others) == 1 and isinstance(others[0], str | Path | Image.Image):
            item = others[0]
    elif has_parts and len(item) == len(names) and hasattr(item[0], "shape") and np.ndim(item[-1]):
        item = dict(zip(names, item, strict=True))
    elif has_parts:
        *values, label = item
        item = values[0] if len(values) == 1 else dict(zip(names, values, strict=True))
    label = None if label is None else np.asarray(label).tolist()
    if isinstance(item, str):
        return (item,), label, ()
    if isinstance(item, Path | Image.Image):
        content = item.read_bytes() if isinstance(item, Path) else item.copy()
        return Picture(place, content), label, ()
    arrays = item if isinstance(item, Mapping) else {names[0]: item}
    _, feeds, notes = sort_keys(list(arrays), inputs, chosen, origin)
    return {name: np.asarray(arrays[key]) for name, key in feeds.items()}, label, notes
