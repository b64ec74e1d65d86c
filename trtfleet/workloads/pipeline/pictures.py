"""From a picture to a tensor: resize, crop or letterbox, and normalisation."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from trtfleet.records.errors import InputError
from trtfleet.workloads.pipeline.storage import Encoded

MAX_PIXELS = 150_000_000
_YOLO_GREY = 114
Rectangle = tuple[int, int, int, int]  # Left, top, width, height.
# What is done to a picture of another size where no `resize` is set: it is scaled to cover the
# input and cropped, stretched to it, or put in its centre at its own scale.
Fit = Literal["cover", "stretch", "centre"]
Settings = Any  # With the keys of a campaign's `images`.


class Picture(NamedTuple):
    origin: str  # For messages.
    content: Any  # A Path, encoded bytes, an array of pixels or a PIL image.


@contextmanager
def opened(picture: Picture, obey_exif: bool = True) -> Iterator[Image.Image]:
    """Any error within is taken for the file's, since Pillow decodes on first use."""
    content = picture.content
    try:
        if isinstance(content, np.ndarray | Image.Image):
            yield Image.fromarray(content) if isinstance(content, np.ndarray) else content
            return
        with Image.open(io.BytesIO(content) if isinstance(content, bytes) else content) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it is over the limit of {MAX_PIXELS:,} pixels")
            yield ImageOps.exif_transpose(image) if obey_exif else image
    except InputError:
        raise
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        cause = "unknown format" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(
            f"{picture.origin} cannot be read as an image ({cause}). Replace or remove it."
        ) from None


def converted(image: Image.Image, channels: int) -> Image.Image:
    if image.mode == "F" and 0 < np.asarray(image).max() < 2:
        raise ValueError("its pixels are fractions, which would all be black in 8 bits")
    if image.mode.startswith("I"):  # Pillow would clip 16 bits at 255.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    elif "transparency" in image.info:
        image = image.convert("RGBA")
    return image.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels])


def scaled_resize(settings: Settings, size: tuple[int, int]) -> int | tuple[int, int] | None:
    """`settings.resize`, for a crop of `size`."""
    resize: int | tuple[int, int] | None = settings.resize
    crop: tuple[int, int] | None = settings.crop
    if resize is None or crop is None:
        return resize
    if isinstance(resize, int):
        return round(resize * min(size) / min(crop))
    return round(resize[0] * size[0] / crop[0]), round(resize[1] * size[1] / crop[1])


@dataclass(frozen=True)
class ImageTransform:
    """Makes one input's samples."""

    input: str
    settings: Settings
    size: tuple[int, int]  # Height and width.
    channels: int
    channels_last: bool
    dtype: str
    obey_exif: bool = True
    fit: Fit = "cover"

    def __post_init__(self) -> None:
        for key, values in (("mean", self.settings.mean), ("std", self.settings.std)):
            if values is not None and len(values) not in (1, self.channels):
                raise InputError(
                    f"images.{key} has {len(values)} values for {self.channels} channels. "
                    "Give one for each, or one for all."
                )
        resize = scaled_resize(self.settings, self.size)
        sides = (resize, resize) if isinstance(resize, int) else resize
        least = (min(self.size),) * 2 if isinstance(resize, int) else self.size
        if sides and not self.settings.letterbox and (sides[0] < least[0] or sides[1] < least[1]):
            raise InputError(
                f"images.resize gives {resize}, less than the input's "
                f"{self.size[0]}×{self.size[1]}. Raise it."
            )

    def __call__(self, picture: Picture) -> Encoded:
        """The facts are the picture's own `size`, and the `place` of all of it in the tensor."""
        with opened(picture, self.obey_exif) as stored:
            image = converted(stored, self.channels)
        place = left, top, width, height = self._place(*image.size)
        method = Image.Resampling[(self.settings.interpolation or "bilinear").upper()]
        if width * height > MAX_PIXELS:
            raise InputError(f"{picture.origin} is too long and thin to resize. Remove it.")
        if (grey := self.settings.pad_value) is None:
            grey = 0 if self.fit == "centre" else _YOLO_GREY
        canvas = Image.new(image.mode, self.size[::-1], (grey,) * self.channels)
        canvas.paste(image.resize((width, height), method), (left, top))
        pixels = np.asarray(canvas).reshape(*self.size, self.channels)
        if self.settings.channels == "bgr" and self.channels > 1:
            pixels = pixels[..., [2, 1, 0, 3][: self.channels]]
        planes = pixels.transpose(2, 0, 1)  # numpy is slow along an axis of three.
        if self.dtype != "uint8":
            planes = planes.astype(np.float32, order="C")
            planes /= np.float32(255 / (self.settings.pixel_max or 1))
            planes -= np.array(self.settings.mean or 0, np.float32).reshape(-1, 1, 1)
            planes /= np.array(self.settings.std or 1, np.float32).reshape(-1, 1, 1)
        tensor = planes.transpose(1, 2, 0) if self.channels_last else planes
        return {self.input: tensor}, {"place": np.array(place), "size": np.array(image.size)}

    def _place(self, width: int, height: int) -> Rectangle:
        to_height, to_width = self.size
        resize = scaled_resize(self.settings, self.size)
        if self.settings.letterbox:
            scale = min(to_width / width, to_height / height)
            width, height = max(round(width * scale), 1), max(round(height * scale), 1)
            return (to_width - width) // 2, (to_height - height) // 2, width, height
        if isinstance(resize, tuple | list):
            height, width = resize
        elif resize is None and self.fit == "stretch":
            height, width = self.size
        elif resize or self.fit == "cover":
            scale = max((resize or 0) / min(width, height), to_width / width, to_height / height)
            # Rounded as torchvision does, so that published accuracies carry over.
            width, height = int(width * scale + 1e-6), int(height * scale + 1e-6)
        return -round((width - to_width) / 2), -round((height - to_height) / 2), width, height
