"""Images in a folder, labelled by their subfolders, by a table, or with boxes."""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from trtfleet.records.data_spec import DataSpec
from trtfleet.records.data_yaml import read_data_yaml, yolo_label_folder
from trtfleet.records.errors import InputError
from trtfleet.records.samples import Array
from trtfleet.workloads.data.arrays import open_npy
from trtfleet.workloads.data.boxes import read_coco, read_yolo
from trtfleet.workloads.data.dataset import BoxLabels, Dataset, listed, parse_labels, walk
from trtfleet.workloads.data.label_tables import table_labels
from trtfleet.workloads.data.numbering import natural_order
from trtfleet.workloads.pipeline.pictures import Picture

IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".avif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)
_LABEL_SUFFIXES = (".npy", ".csv", ".tsv", ".jsonl")
_LABEL_FILES = (
    "labels.csv",
    "labels.tsv",
    "metadata.csv",
    "metadata.jsonl",
    "_annotations.coco.json",
)


def read_image_folder(
    folder: Path, images: list[Path], files: Sequence[Path], spec: DataSpec
) -> Dataset:
    """`images` are the pictures among `files`, which are all that `folder` holds."""
    source = spec.labels or _labels_beside(folder, images, files)
    labels, boxes, every = None, None, images
    notes: list[str] = []
    if source is None:
        labels = _subfolder_labels(folder, images)
        tables = [file.name for file in files if file.suffix.lower() in _LABEL_SUFFIXES]
        if labels is None and tables:
            notes.append(
                f"{folder} is read without labels. If {listed(tables)} holds them, set `labels`."
            )
    elif source.is_dir():
        root = folder / "images" if source == folder / "labels" else folder
        every = images = [image for image in images if image.is_relative_to(root)]
        boxes, notes = read_yolo(source, [image.relative_to(root) for image in images])
    elif source.suffix.lower() == ".json":
        images, boxes = read_coco(source, finder(folder, images))
    elif source.suffix.lower() == ".npy":
        labels = np.atleast_1d(open_npy(source))
        ordered = natural_order(images, folder)
        if ordered != images and len(labels) == len(images):
            place = {image: index for index, image in enumerate(ordered)}
            labels = labels[[place[image] for image in images]]
            notes.append(
                f"{source} is paired with the images in the order of their numbers "
                f"({listed([image.name for image in ordered])}). For another order, give `labels` "
                "as a table of file and label."
            )
    else:
        images, labels = table_labels(source, spec, finder(folder, images))
        if labels is None:
            notes.append(
                f"{source} gives no image a label, so {folder} is read without labels. "
                "Fill them in, or remove the file."
            )
    if left_out := [image.name for image in sorted(set(every) - set(images))]:
        notes.append(
            f"{source} has no label for {len(left_out):,} of the {len(every):,} images in {folder} "
            f"({listed(left_out)}), so they are left out. Label them, or move them away."
        )
    return replace(pictures_of(str(folder), images), labels=labels, boxes=boxes, notes=tuple(notes))


def pictures_in(folder: Path) -> list[Path]:
    return [file for file in walk(folder) if file.suffix.lower() in IMAGE_SUFFIXES]


def pictures_of(origin: str, images: Sequence[Path]) -> Dataset:
    def read(rows: Sequence[int]) -> list[Picture]:
        return [Picture(str(images[row]), images[row]) for row in rows]

    return Dataset(origin, "images", len(images), read, files=images)


def read_ultralytics(file: Path, role: str, split: str | None) -> Dataset:
    """One split of a data.yaml, with its YOLO labels and the names of its classes."""
    layout, images = read_data_yaml(file), []
    boxes: list[Array] = []
    notes: list[str] = []
    for source in layout.sources(role, split):
        by_folder = defaultdict(list)
        for image in pictures_in(source) if source.is_dir() else layout.listed_in(source):
            if not image.is_file():
                raise InputError(f"{source} lists {image}, which does not exist. Remove the line.")
            by_folder[source if source.is_dir() else image.parent].append(image)
        for folder, found in by_folder.items():
            images += found
            relative = [image.relative_to(folder) for image in found]
            beside = layout.labels_of(folder) or folder
            if role != "evaluation":
                continue
            if any((beside / it).with_suffix(".txt").exists() for it in relative):
                labels, more = read_yolo(beside, relative, layout.has_keypoints)
                boxes += labels.boxes
                notes += more if source.is_dir() else ()  # A list may leave pictures out.
            else:
                boxes += [np.zeros((0, 6))] * len(found)
                notes.append(
                    f"{folder} has no labels, so its pictures count as holding no objects."
                )
    for image, rows in zip(images, boxes, strict=False):
        if layout.names and (unnamed := set(rows[:, 4].astype(int).tolist()) - set(layout.names)):
            raise InputError(
                f"{image} is labelled with the class {min(unnamed)}, which {file} does not name. "
                "Add it to `names`, or correct the label."
            )
    named = BoxLabels(boxes, layout.names) if any(map(len, boxes)) else None
    return replace(pictures_of(str(file), images), boxes=named, notes=tuple(notes))


def _labels_beside(folder: Path, images: Sequence[Path], files: Sequence[Path]) -> Path | None:
    for file in files:
        if file.parent == folder and file.name.lower() in _LABEL_FILES:
            return file
    if (folder / "images").is_dir() and (folder / "labels").is_dir():
        return folder / "labels"
    texts = {file.with_suffix("") for file in files if file.suffix.lower() == ".txt"}
    has_own = any(image.parent == folder and image.with_suffix("") in texts for image in images)
    return yolo_label_folder(folder) or (folder if has_own else None)


def _subfolder_labels(folder: Path, images: Sequence[Path]) -> Array | None:
    paths = [image.relative_to(folder).parts for image in images]
    loose = [parts[0] for parts in paths if len(parts) == 1]
    if len(loose) == len(paths) or {parts[0].lower() for parts in paths} == {"images"}:
        return None
    if loose:
        raise InputError(
            f"{folder / loose[0]} lies outside the class folders beside it. "
            "Move it into one, or away."
        )
    return parse_labels([parts[0] for parts in paths], lambda index: str(images[index]))


def finder(folder: Path, images: Sequence[Path], what: str = "image") -> Callable[[str, str], Path]:
    """Finds an image by its path or its name, with or without the extension, in any case."""

    def loose(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    exact = {image.relative_to(folder).as_posix(): image for image in images}
    near: dict[str, set[Path]] = defaultdict(set)
    for relative, image in exact.items():
        for name in (relative, relative.removesuffix(image.suffix), image.name, image.stem):
            near[loose(name)].add(image)

    def find(name: str, place: str) -> Path:
        path = PurePosixPath(name.replace("\\", "/"))
        if str(path) in exact:
            return exact[str(path)]
        tails = ("/".join(path.parts[start:]) for start in range(len(path.parts)))
        matches = next((near[loose(tail)] for tail in tails if loose(tail) in near), set())
        if len(matches) == 1:
            return next(iter(matches))
        if matches:
            raise InputError(
                f"{place}: {len(matches)} {what}s in {folder} are called {name!r}. "
                "Give its whole path."
            )
        raise InputError(f"{place}: {folder} has no {what} {name!r}. Add it, or remove its labels.")

    return find
