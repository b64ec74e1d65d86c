"""The `[quantization]` table."""

from __future__ import annotations

import re
import time
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from trtfleet.records.settings import LocalPath, Settings, base_folder
from trtfleet.records.user_code import module_files

LayerPrecision = Literal["fp32", "fp16", "bf16", "int8", "fp8", "int8_weights", "int4_weights"]


class Rule(Settings):
    """Sets the precision of the nodes that match. Where rules overlap, the last one wins."""

    precision: LayerPrecision = Field(
        description="`fp32`, the recipe's float type or the recipe's own precision; also "
        "`int8_weights` within `int4_weights`. Other recipes ignore the rule, as do "
        "`fp32` and `tf32`."
    )
    op_type: str | None = Field(
        default=None, description="Selects the nodes of this ONNX operator."
    )
    name: str | None = Field(
        default=None, description="Selects nodes by name; `*` and `?` are wildcards."
    )

    @model_validator(mode="after")
    def _selects_something(self) -> Rule:
        if self.op_type is None and self.name is None:
            raise ValueError("a rule selects its nodes by op_type, name or both. Add one")
        return self


class QuantizationSettings(Settings):
    """The `[quantization]` table."""

    calibration_samples: int = Field(
        default=512, ge=1, description="The most samples to calibrate on."
    )
    calibration_batch_size: int | None = Field(
        default=None,
        ge=1,
        description="Samples in one calibration run. It changes only speed and memory, and by "
        "default follows the memory.",
    )
    seed: int = Field(default=0, ge=0, description="Chooses the calibration samples.")
    fresh_statistics: bool = Field(
        default=False,
        description="Ignore cached statistics, and collect them again once for this run.",
    )
    percentile: float = Field(
        default=99.99,
        gt=50,
        le=100,
        description="The percentile that the `percentile` calibrator keeps.",
    )
    sensitivity_samples: int = Field(
        default=16,
        ge=1,
        description="The samples that rank layers for `keep_float_share`. Each is run once for "
        "every layer.",
    )
    float_type: Literal["fp16", "fp32"] = Field(
        default="fp16", description="The type of what a quantized graph leaves in float."
    )
    int4_block_size: Literal[64, 128] = Field(
        default=128,
        description="How many inputs share a scale in `int4_weights`. 64 also serves widths that "
        "128 does not divide.",
    )
    rules: tuple[Rule, ...] = Field(
        default=(),
        description="Precisions for chosen nodes. Rules override trtfleet's own choices, the last "
        "match wins, and one that matches nothing is an error.",
    )
    passes: tuple[str, ...] = Field(
        default=(),
        description="Your own `module:function` rewrites, run in order on a copy of the model "
        "before every recipe. Each takes an `onnx.ModelProto`, and returns one or "
        "edits it. It must keep the names and types of the inputs and outputs.",
    )
    passes_folder: LocalPath | None = Field(
        default=None,
        validate_default=True,
        description="Where the passes' modules are. By default beside the campaign file.",
    )
    plan: LocalPath | None = Field(
        default=None,
        description="A saved plan, or a TensorRT calibration cache. It replaces the recipe of its "
        "own precision; the other precisions are searched as usual.",
    )
    clean_graph: bool | None = Field(
        default=None,
        description="Whether to simplify attention and patch embeddings for TensorRT before any "
        "precision but `fp32` and `tf32`. On by default.",
    )

    _fresh_since: float | None = PrivateAttr(default=None)
    _cleans_by_default: bool = PrivateAttr(default=True)

    @field_validator("passes")
    @classmethod
    def _name_functions(cls, passes: tuple[str, ...]) -> tuple[str, ...]:
        for reference in passes:
            if not re.fullmatch(r".+:[\w.]+", reference):
                raise ValueError(f"{reference!r} names no function. Write it as module:function")
        return passes

    @field_validator("passes_folder")
    @classmethod
    def _start_beside_the_file(cls, folder: Path | None, info: ValidationInfo) -> Path | None:
        return folder or (base_folder(info) if info.data.get("passes") else None)

    def model_post_init(self, context: Any) -> None:
        if self.fresh_statistics:
            self._fresh_since = time.time()

    @property
    def fresh_since(self) -> float | None:
        """Statistics older than this Unix time are collected again, once for the whole run."""
        return self._fresh_since

    @property
    def cleans_graph(self) -> bool:
        return self._cleans_by_default if self.clean_graph is None else self.clean_graph

    @property
    def overrides_cleaning(self) -> bool:
        return self.cleans_graph != self._cleans_by_default

    def cleaning_by_default(self, cleans: bool) -> QuantizationSettings:
        """With a campaign's own default, under which its configurations keep their ids."""
        copy = self.model_copy()
        copy._cleans_by_default = cleans
        return copy

    def pass_files(self) -> list[Path]:
        """The source files of the user's passes."""
        folder = self.passes_folder or Path.cwd()
        return [path for reference in self.passes for path in module_files(reference, folder)]

    def local_paths(self) -> list[Path]:
        """Every file that these settings read."""
        return [*([self.plan] if self.plan else []), *self.pass_files()]
