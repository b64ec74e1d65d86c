"""A data set, and how its pictures or clips become tensors."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    ValidationInfo,
    model_serializer,
    model_validator,
)

from trtfleet.records.errors import did_you_mean
from trtfleet.records.settings import LocalPath, Settings, base_folder
from trtfleet.records.user_code import is_reference

MAX_IMAGE_SIDE = 16_384


def must_exist(path: Path) -> Path:
    if not path.exists():
        beside = (other.name for other in path.parent.iterdir()) if path.parent.is_dir() else ()
        hint = did_you_mean(path.name, beside) or " Correct the path."
        raise ValueError(f"{path} does not exist.{hint}")
    return path


def _twice_if_single(value: Any) -> Any:
    return (value, value) if isinstance(value, int) else value


def _listed(value: Any) -> Any:
    return (value,) if isinstance(value, int | float) else value


def _data_table(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str | Path):
        return value
    if isinstance(value, str) and is_reference(value) and not (base_folder(info) / value).exists():
        return {"factory": value}
    return {"path": value}


ExistingPath = Annotated[LocalPath, AfterValidator(must_exist)]
Size = Annotated[int, Field(gt=0)]
Side = Annotated[int, Field(gt=0, le=MAX_IMAGE_SIDE)]


class DataSpec(Settings):
    """One data set. A plain string stands for `path`, or for `factory` if it has that form."""

    path: ExistingPath | None = Field(
        default=None, description="The file or folder that holds the samples."
    )
    factory: str | None = Field(
        default=None,
        description="In place of `path`, a `module:function` that returns the samples.",
    )
    arguments: dict[str, Any] = Field(default={}, description="Keywords for the factory.")
    labels: ExistingPath | None = Field(
        default=None,
        description="Labels that are kept apart: a table of file names and labels, a `.npy`, COCO "
        "JSON, or a folder of YOLO files, masks or target pictures.",
    )
    columns: tuple[str, ...] = Field(
        default=(),
        max_length=2,
        description="The column of the image, or of one or two texts, where the usual names do "
        "not apply.",
    )
    label_column: str | None = Field(
        default=None,
        description="The column or array of the labels, where the usual names do not apply.",
    )
    first_label: int | None = Field(
        default=None,
        ge=-1000,
        le=1000,
        description="The label of the model's class 0, such as 1 where classes are counted from 1.",
    )
    split: str | None = Field(
        default=None,
        description="By default the first present of `calibration` and `train` calibrates, and "
        "the first of `evaluation`, `validation`, `val`, `dev` and `test` is "
        "evaluated.",
    )
    limit: Size | None = Field(
        default=None,
        description="Use a seeded sample of this many; from a factory, the first ones.",
    )

    @model_validator(mode="after")
    def _one_origin(self) -> DataSpec:
        if (self.path is None) == (self.factory is None):
            raise ValueError("give either path or factory (on the command line, --data).")
        return self

    @model_serializer(mode="wrap")
    def _dump(self, dump: Callable[[DataSpec], dict[str, Any]]) -> Any:
        # Left out unless set, so that a campaign stored without the key reads as unchanged.
        return {k: v for k, v in dump(self).items() if k != "first_label" or v is not None}

    def __str__(self) -> str:
        return str(self.path or self.factory)


Data = Annotated[DataSpec, BeforeValidator(_data_table)]


class ImageSettings(Settings):
    """How a picture becomes a tensor. What is not set is the model's own."""

    resize: Side | tuple[Side, Side] | None = Field(
        default=None,
        description="The shorter side, or `[height, width]`. With no default from the model, it "
        "just covers the crop.",
    )
    crop: Annotated[tuple[Side, Side], BeforeValidator(_twice_if_single)] | None = Field(
        default=None,
        description="The centre crop: a side, or `[height, width]`. With no default from the "
        "model, the input's size.",
    )
    letterbox: bool | None = Field(
        default=None, description="Fit the whole picture and pad it, as detectors do by default."
    )
    pad_value: int | None = Field(
        default=None, ge=0, le=255, description="The grey of that padding; otherwise 114."
    )
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None = Field(
        default=None, description="How pictures are resampled; otherwise `bilinear`."
    )
    pixel_max: PositiveFloat | None = Field(
        default=None,
        description="What white is before `mean` and `std` apply: often 255, and otherwise 1.",
    )
    mean: Annotated[tuple[float, ...], BeforeValidator(_listed)] | None = Field(
        default=None, description="Subtracted from the pixels: one value, or one for each channel."
    )
    std: Annotated[tuple[PositiveFloat, ...], BeforeValidator(_listed)] | None = Field(
        default=None,
        description="What they are then divided by: one value, or one for each channel.",
    )
    channels: Literal["rgb", "bgr"] | None = Field(
        default=None, description="The order of the channels; otherwise `rgb`."
    )


class AudioSettings(Settings):
    """How a clip becomes a tensor. What is not set is the model's own."""

    rate_hz: int | None = Field(
        default=None, ge=1000, le=384_000, description="The rate that clips are resampled to."
    )
    normalize: bool | None = Field(
        default=None, description="Bring each clip to a mean of 0 and a variance of 1."
    )
