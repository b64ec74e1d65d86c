"""Telling from a path which reader a data set needs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from trtfleet.records.data_spec import DataSpec
from trtfleet.records.data_yaml import is_data_yaml
from trtfleet.records.errors import InputError
from trtfleet.records.workload import TensorSpec
from trtfleet.workloads.data import arrays, cifar, factory, folders, parquet, texts
from trtfleet.workloads.data.dataset import Dataset, walk
from trtfleet.workloads.data.numbering import natural_order

_SPLIT_NAMES = {
    "calibration": ("calibration", "calib", "train", "training"),
    "evaluation": ("evaluation", "eval", "validation", "valid", "val", "dev", "test"),
}
PARQUET_SUFFIXES = (".parquet", ".pq")
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json")
_KNOWN = "an .npz, .npy, Parquet, CSV, TSV or JSON Lines file, CIFAR-10, a data.yaml or a folder"


def open_dataset(
    spec: DataSpec, role: str, inputs: Sequence[TensorSpec], code_folder: Path
) -> Dataset:
    """Index a data set. Where it has splits and `spec` names none, `role` picks one.

    `role` is "calibration" or "evaluation". `inputs` may be empty while they are not known.
    """
    with file_errors(spec):
        if spec.path is None:
            dataset = _relabelled(factory.read_factory(spec, inputs, code_folder), spec)
        else:
            dataset = _open(spec.path, spec, role, inputs)
    if spec.labels and dataset.labels is None and dataset.boxes is None:
        raise InputError(f"{spec.labels} gives no labels for {spec}. Give them as a .npy file.")
    if spec.first_label:
        if dataset.labels is None or dataset.labels.dtype.kind not in "iuf":
            raise InputError(f"{spec} has no numbers as labels. Remove first_label.")
        # Not in place, nor in the labels' own type, which may be unsigned.
        return replace(dataset, labels=dataset.labels - np.array([spec.first_label]))
    return dataset


@contextmanager
def file_errors(spec: DataSpec) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{error.filename or spec}: {error.strerror or error}. Check the file."
        ) from None


def files_of_split(spec: DataSpec, role: str, suffixes: Sequence[str]) -> list[Path]:
    """The data's file, or those of the chosen split in its folder, that have such a suffix."""
    if spec.path is None:
        return []
    every = walk(spec.path) if spec.path.is_dir() else [spec.path]
    files = [file for file in every if file.suffix.lower() in suffixes]
    return of_split(files, spec.path, spec, role) if files and spec.path.is_dir() else files


def _relabelled(dataset: Dataset, spec: DataSpec) -> Dataset:
    """With the labels that `spec` names, for a layout whose samples have no file names."""
    if spec.labels is None:
        return dataset
    if spec.labels.suffix.lower() != ".npy":
        note = f"{spec.labels} is not read: {spec} has labels of its own. Give others as a .npy."
        return replace(dataset, notes=(*dataset.notes, note))
    labels = np.atleast_1d(arrays.open_npy(spec.labels))
    notes = dataset.notes if dataset.kind == "arrays" else ()
    # A factory has stopped at the limit.
    return replace(dataset, labels=labels[: spec.limit if spec.factory else None], notes=notes)


def _open(path: Path, spec: DataSpec, role: str, inputs: Sequence[TensorSpec]) -> Dataset:
    if path.is_dir() and not cifar.is_cifar(path):
        return _open_folder(path, spec, role, inputs)
    return _relabelled(_open_file(path, spec, role, inputs), spec)


def _open_file(path: Path, spec: DataSpec, role: str, inputs: Sequence[TensorSpec]) -> Dataset:
    suffix = path.suffix.lower()
    if cifar.is_cifar(path):
        return cifar.read_cifar(path, spec.split or ("train" if role == "calibration" else "test"))
    if is_data_yaml(path):
        return folders.read_ultralytics(path, role, spec.split)
    if suffix in (".npz", ".npy"):
        return arrays.read_arrays(path, inputs, spec.label_column)
    if suffix in PARQUET_SUFFIXES:
        return parquet.read_parquet([path], str(path), spec)
    if suffix in TEXT_SUFFIXES:
        return texts.read_texts(path, spec)
    raise InputError(f"{path} is no kind of data that trtfleet reads. Give {_KNOWN}.")


def _open_folder(folder: Path, spec: DataSpec, role: str, inputs: Sequence[TensorSpec]) -> Dataset:
    files = list(walk(folder))
    if tables := [file for file in files if file.suffix.lower() == ".parquet"]:
        shards = of_split(tables, folder, spec, role)
        if spec.labels and spec.labels.suffix.lower() == ".npy":
            shards = natural_order(shards, folder)
        return _relabelled(parquet.read_parquet(shards, str(folder), spec), spec)
    if images := [file for file in files if file.suffix.lower() in folders.IMAGE_SUFFIXES]:
        if spec.labels is None:
            for root in (folder, folder / "images"):
                parts = sorted(it for it in root.glob("*") if it.is_dir() and split_of(it.name))
                if parts:
                    part = of_split(parts, root, spec, role)[0]
                    return _open_folder(part, spec.model_copy(update={"split": None}), role, inputs)
        return folders.read_image_folder(folder, images, files, spec)
    others = [file for file in files if file.suffix.lower() in (".npz", *TEXT_SUFFIXES)]
    if len(others) > 1:
        others = of_split(others, folder, spec, role)
    if len(others) == 1:
        return _open(others[0], spec, role, inputs)
    raise InputError(f"{folder} holds no single data set that trtfleet reads. Give {_KNOWN}.")


def split_of(name: str) -> str | None:
    known = "|".join(split for splits in _SPLIT_NAMES.values() for split in splits)
    match = re.search(rf"(?:^|/)(?:[^/]*-)?({known})(?:20\d\d)?(?:$|[/.]|-\d)", name.lower())
    return match[1] if match else None


def of_split(paths: list[Path], folder: Path, spec: DataSpec, role: str) -> list[Path]:
    names = {path: path.relative_to(folder).as_posix().lower() for path in paths}
    if spec.split:
        named = re.compile(rf"(?:^|[/-]){re.escape(spec.split.lower())}(?:$|[/.-])")
        if chosen := [path for path in paths if named.search(names[path])]:
            return chosen
        raise InputError(
            f"{folder} has no split {spec.split!r}. It holds {', '.join(list(names.values())[:8])}."
        )
    other = "evaluation" if role == "calibration" else "calibration"
    for split in (*_SPLIT_NAMES[role], *_SPLIT_NAMES[other]):
        if chosen := [path for path in paths if split_of(names[path]) == split]:
            return chosen
    return paths
