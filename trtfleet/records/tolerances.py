"""How far an engine's outputs may lie from the FP32 reference before it is `wrong_output`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pydantic import Field

from trtfleet.records.config import UNKNOWN_PRECISION, Recipe
from trtfleet.records.settings import Settings
from trtfleet.records.workload import TensorSpec


def tolerance_key(recipe: Recipe) -> str:
    is_lossy = recipe.sparsity or recipe.passes or recipe.precision == UNKNOWN_PRECISION
    return "lossy" if is_lossy else recipe.precision


class Tolerances(Settings):
    """The `[tolerances]` table; docs/measurement.md gives the method.

    A sample's error is the RMS difference from the reference, in standard deviations of the
    reference's values. Outputs of all zeros are near 1, and another sample's near 1.4.
    Each precision's key limits the mean error over the samples.
    """

    fp32: float = Field(
        default=0.0005, gt=0, description="The limit on the mean output error of an FP32 engine."
    )
    tf32: float = Field(
        default=0.03, gt=0, description="The limit on the mean output error of a TF32 engine."
    )
    fp16: float = Field(
        default=0.05, gt=0, description="The limit on the mean output error of an FP16 engine."
    )
    bf16: float = Field(
        default=0.2, gt=0, description="The limit on the mean output error of a BF16 engine."
    )
    int8: float = Field(
        default=0.7, gt=0, description="The limit on the mean output error of an INT8 engine."
    )
    fp8: float = Field(
        default=0.7, gt=0, description="The limit on the mean output error of an FP8 engine."
    )
    int8_weights: float = Field(
        default=0.4, gt=0, description="The limit on the mean output error of INT8 weights."
    )
    int4_weights: float = Field(
        default=0.8, gt=0, description="The limit on the mean output error of INT4 weights."
    )
    lossy: float = Field(
        default=0.95,
        gt=0,
        description="The limit under 2:4 sparsity or your own passes, whatever the precision.",
    )
    sample_factor: float = Field(
        default=10.0,
        ge=1,
        description="No single sample's error may pass this many times the limit.",
    )
    boxes: float = Field(
        default=0.02,
        ge=0,
        description="Added to the limit where detections are matched by overlap.",
    )
    min_accuracy_share: float = Field(
        default=0.2,
        ge=0,
        le=1,
        description="The share of FP32's accuracy that must remain, for a metric that is itself a "
        "share. For an error rate, that accuracy is 1 less the rate.",
    )

    def applying_to(self, recipe: Recipe, outputs: Sequence[TensorSpec]) -> dict[str, float]:
        """The keys that can make an engine of `recipe` wrong, with their values."""
        key = tolerance_key(recipe)
        if key in ("fp32", "tf32") and any(spec.dtype == "float16" for spec in outputs):
            key = "fp16"
        return self.model_dump(include={key, "sample_factor", "boxes", "min_accuracy_share"})

    @staticmethod
    def first_tightened(before: Mapping[str, float], now: Mapping[str, float]) -> str | None:
        """A key by which an engine that passed under `before` could fail `now`."""
        for key, value in now.items():
            earlier = before.get(key, value)
            if value > earlier if key == "min_accuracy_share" else value < earlier:
                return key
        return None
