"""Arrays of raw pixels, which get the preprocessing of pictures."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trtfleet.graphs.interface import image_axes, sample_shape
from trtfleet.records.data_spec import ImageSettings
from trtfleet.records.errors import InputError
from trtfleet.records.samples import Array
from trtfleet.records.workload import TensorSpec
from trtfleet.workloads.data.dataset import Dataset
from trtfleet.workloads.data.images import merged
from trtfleet.workloads.data.shapes import fits
from trtfleet.workloads.pipeline.pictures import Picture

_CHANNEL_COUNTS = (3, 1, 4)
_PROBED_SAMPLES = 16
_UNSET = ImageSettings()


def with_pixels(
    dataset: Dataset, own: ImageSettings, chosen: ImageSettings, inputs: Sequence[TensorSpec]
) -> Dataset:
    """`dataset` with its raw pixels as Pictures, and a note wherever `chosen` has no effect."""
    settings, origin = merged(own, chosen), dataset.origin
    takers = [each for each in inputs if image_axes(each)]
    # A further input with no colours is a mask or a depth map.
    takers[1:] = [each for each in takers[1:] if 3 in sample_shape(each)[::2]]
    notes = list(dataset.notes)
    if dataset.kind == "arrays" and takers:
        rows = range(0, dataset.count, -(-dataset.count // _PROBED_SAMPLES))
        probed = list(dataset.read(rows))
        is_asked = chosen != _UNSET or bool(own.mean or own.std or own.pixel_max)
        raw = [it for it in takers if _is_raw([s[it.name] for s in probed], it, settings)]
        if raw and is_asked:
            dataset = _as_pictures(dataset, raw, bool(settings.crop))
        elif raw:
            notes.append(
                f"{origin}: pixels from 0 to 255 go into the model as they are. If it expects "
                "otherwise, set images.mean and images.std; if not, images.pixel_max = 255."
            )
    is_rescaled = chosen.mean or chosen.std or chosen.pixel_max
    if dataset.kind != "images" and not dataset.pixels:
        if chosen != _UNSET:
            notes.append(
                f"{origin}: `images` is not applied, and the samples go in as they are. It is for "
                "pictures and raw pixels: save those as uint8, with a height and a width."
            )
    elif is_rescaled and any(each.dtype == "uint8" for each in takers):
        notes.append(
            "images.mean, std and pixel_max are not applied: the model takes uint8. Remove them."
        )
    return replace(dataset, notes=tuple(notes))


def channels_last(array: Array, spec: TensorSpec | None = None) -> Array | None:
    """One picture as height, width and channels. Where both ends could be those, as in `spec`."""
    if array.ndim != 3:
        return array[..., None] if array.ndim == 2 else None
    ends = (2, 0) if spec and image_axes(spec) == (0, 1) else (0, 2)
    counts = (sample_shape(spec)[ends[0]], *_CHANNEL_COUNTS) if spec else _CHANNEL_COUNTS
    axis = next((end for count in counts for end in ends if array.shape[end] == count), None)
    return None if axis is None else np.moveaxis(array, axis, 2)


def _are_bytes(array: Array) -> bool:
    if array.dtype == np.uint8:
        return True
    return array.dtype.kind in "iuf" and bool((array == array.clip(0, 255).round()).all())


def _is_raw(samples: Sequence[Array], spec: TensorSpec, settings: ImageSettings) -> bool:
    first = samples[0]
    if channels_last(first, spec) is None or not all(map(_are_bytes, samples)):
        return False
    if first.dtype == np.uint8 and spec.dtype != "uint8":
        return True
    if first.dtype != np.uint8 and max(each.max(initial=0) for each in samples) <= 1:
        return False
    # Where preprocessing leaves bytes, an array that fits the input may have had it already.
    rescales = settings.mean or settings.std or settings.pixel_max != 255
    return not fits(first.shape, sample_shape(spec)) or bool(rescales and spec.dtype != "uint8")


def _as_pictures(dataset: Dataset, inputs: Sequence[TensorSpec], has_crop: bool) -> Dataset:
    def pixels(array: Array, spec: TensorSpec, place: str) -> Array:
        found = channels_last(array, spec)
        if found is None or not _are_bytes(found):
            raise InputError(
                f"{place}: {spec.name!r} is not pixels from 0 to 255, as in other samples. "
                "Save all of them as uint8."
            )
        return (found[..., 0] if found.shape[2] == 1 else found).astype(np.uint8)

    def read(rows: Sequence[int]) -> Iterator[dict[str, Any]]:
        for row, sample in zip(rows, dataset.read(rows), strict=True):
            place = f"{dataset.origin}, sample {row + 1}"
            found = {it.name: Picture(place, pixels(sample[it.name], it, place)) for it in inputs}
            yield sample | found

    shapes, first = dict(dataset.shapes), next(iter(read([0])))
    for each in inputs:
        sides = first[each.name].content.shape[:2]
        # A dynamic height and width are the crop's, or else the array's own.
        own_shape = (*sides, 0) if image_axes(each) == (0, 1) else (0, *sides)
        shapes[each.name] = () if has_crop else own_shape
    return replace(dataset, read=read, shapes=shapes, pixels=tuple(it.name for it in inputs))
