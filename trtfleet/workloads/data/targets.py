"""Pictures whose labels are pictures too: masks, or what a restoration should give."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from trtfleet.records.data_spec import DataSpec
from trtfleet.records.errors import InputError
from trtfleet.records.samples import Array
from trtfleet.workloads.data.dataset import Dataset
from trtfleet.workloads.data.folders import pictures_in, pictures_of
from trtfleet.workloads.pipeline.pictures import Picture, opened

_PROBED_FILES = 8
_MOST_CLASSES = 32  # In one mask. A photo has many more shades.
_MOST_PALETTE_CLASSES = 200
_NEARLY = 20


def targets_of(spec: DataSpec) -> list[Path]:
    """The pictures in `labels`, unless that is a folder of YOLO files."""
    if not (spec.path and spec.path.is_dir() and spec.labels and spec.labels.is_dir()):
        return []
    targets = pictures_in(spec.labels)
    return [] if any(it.with_suffix(".txt").exists() for it in targets) else targets


def are_masks(targets: list[Path]) -> bool:
    for file in targets[:: -(-len(targets) // _PROBED_FILES)]:
        with opened(Picture(str(file), file)) as image:
            plain = image.convert("I") if image.mode.startswith("I") else image
            most = _MOST_PALETTE_CLASSES if image.mode == "P" else _MOST_CLASSES
            if not (plain.getcolors(most) or is_smoothed_mask(np.asarray(image.convert("L")))):
                return False
    return True


def is_smoothed_mask(grey: Array) -> bool:
    """Black and white, with many shades along its edges: too many, and too light, to be classes."""
    is_extreme = (grey < _NEARLY) | (grey > 255 - _NEARLY)
    return bool(
        is_extreme.mean() > 0.8 and len(np.unique(grey[grey > 200])) > 2 and grey.min() == 0
    )


def read_pairs(spec: DataSpec, what: str) -> Dataset:
    """Each picture, annotated with the file of the same name in `labels`, whatever its suffix."""
    assert spec.path and spec.labels
    by_name: dict[str, list[Path]] = defaultdict(list)
    for file in targets_of(spec):
        for name in {_name(file, spec.labels), file.stem.casefold()}:
            by_name[name].append(file)
    pictures = pictures_in(spec.path)
    if spec.labels != spec.path and spec.labels.is_relative_to(spec.path):
        pictures = [it for it in pictures if not it.is_relative_to(spec.labels)]
    targets = []
    for picture in pictures:
        name = _name(picture, spec.path)
        near = by_name.get(name) or by_name.get(picture.stem.casefold(), [])
        found = [it for it in near if _name(it, spec.labels) == name] or near
        if not found:
            raise InputError(
                f"{picture} has no {what} in {spec.labels}. Add one named {picture.stem}.png, or "
                "remove the picture."
            )
        if len(found) > 1:
            raise InputError(f"{picture} has two {what}s, {found[0]} and {found[1]}. Remove one.")
        targets.append(found[0])
    return replace(pictures_of(str(spec.path), pictures), annotations=targets)


def need_size(target: Image.Image, file: Path, picture: str, size: tuple[int, int]) -> None:
    if target.size != size:
        raise InputError(
            f"{file} is {target.width}×{target.height}, and must be {size[0]}×{size[1]} to go with "
            f"{picture}. Save it at that size, or give the right folder as `labels`."
        )


def _name(file: Path, folder: Path) -> str:
    return file.relative_to(folder).with_suffix("").as_posix().casefold()
