"""One point of the space, and the dimensions along which points differ.

Each dimension is declared here alone, on its field: `[space]`, the flags of `trtfleet quantize`,
the samplers and `compare` follow. One that does not apply is None, so it makes no new point.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, Literal, get_args

from trtfleet.records.batching import Profile
from trtfleet.records.columns import Row
from trtfleet.records.files import hash_json

Precision = Literal["fp32", "tf32", "fp16", "bf16", "int8", "fp8", "int8_weights", "int4_weights"]
PRECISIONS: tuple[str, ...] = get_args(Precision)
UNKNOWN_PRECISION = "unknown"  # That of an existing engine, which no campaign can ask for.
Calibrator = Literal["max", "percentile", "entropy", "mse", "tensorrt"]
Rounding = Literal["balanced", "nearest", "learned", "floor", "ceiling", "truncate"]
_FULL, _WEIGHTS = ("int8", "fp8"), ("int8_weights", "int4_weights")
_LISTED = ("passes", "float_regions")  # Tuples in a recipe, and lists in JSON.
_SIZES = ("batch_sizes", "buckets")  # Likewise in a configuration.
_REDUCED = tuple(it for it in PRECISIONS if it not in ("fp32", "tf32"))


@dataclass(frozen=True)
class Dimension:
    """A key of `[space]`."""

    kind: Any  # The type of one choice.
    default: tuple[Any, ...]  # The choices where a campaign gives none.
    help: str
    precisions: tuple[str, ...]  # Where a recipe's dimension applies.
    bounds: Mapping[str, Any]  # As pydantic's `Field` takes them.


def dimension(
    kind: Any,
    default: list[Any],
    help: str,
    precisions: tuple[str, ...] = PRECISIONS,
    unset: Any = None,
    **bounds: Any,
) -> Any:
    """A field that a campaign can sweep. It is `unset` where it does not apply."""
    declared = Dimension(kind, tuple(default), help, precisions, bounds)
    return field(default=unset, metadata={"dimension": declared})


@dataclass(frozen=True)
class Recipe:
    """Everything that decides what a graph computes, and so its accuracy."""

    precision: str = dimension(
        Precision, ["fp32", "fp16", "int8"], "the layers' precision", unset=MISSING
    )
    calibrator: str | None = dimension(
        Calibrator, ["mse"], "how each activation's range is chosen", _FULL
    )
    sparsity: bool = dimension(
        bool, [False], "zero two of every four weights (2:4)", ("fp16", "bf16", *_FULL), unset=False
    )
    weight_granularity: str | None = dimension(
        Literal["channel", "tensor"],
        ["channel"],
        "which weights share a scale",
        (*_FULL, "int8_weights"),
    )
    weight_rounding: str | None = dimension(
        Rounding,
        ["balanced"],
        "how weights are rounded; learned is AdaRound, and needs data",
        ("int8", *_WEIGHTS),
    )
    bias_correction: bool | None = dimension(
        bool, [True], "take the rounded weights' mean error out of the bias", _FULL
    )
    smoothquant_alpha: float | None = dimension(
        float,
        [0.0],
        "SmoothQuant's strength, from 0 (off) to 1; try 0.5 on a transformer",
        _FULL,
        ge=0,
        le=1,
    )
    int4_method: str | None = dimension(
        Literal["rtn", "awq"],
        ["rtn"],
        "round to nearest, or AWQ, which needs data",
        ("int4_weights",),
    )
    keep_float_share: float | None = dimension(
        float,
        [0.0],
        "leave this share of the layers in float, the most sensitive first",
        _FULL + _WEIGHTS,
        ge=0,
        le=1,
    )
    passes: tuple[str, ...] = ()  # The user's own `module:function` rewrites.
    settings_hash: str | None = None  # Of other settings that apply and are not at their default.
    float_regions: tuple[str, ...] = ()  # Sorted: those that the placement search left in float.
    equalization: bool | None = dimension(
        bool, [True], "even out channels between neighbouring layers", ("int8",)
    )
    bias_fitting: bool | None = dimension(
        bool, [False], "fit biases to FP32's outputs on the samples", _FULL + _WEIGHTS
    )
    input_type: str | None = dimension(
        Literal["fp32", "fp16", "uint8"],
        ["fp32"],
        "the type in which float inputs arrive; uint8 is for pictures",
    )
    output_type: str | None = dimension(
        Literal["fp32", "fp16"], ["fp32"], "the type in which float outputs leave", _REDUCED
    )


@dataclass(frozen=True)
class Config:
    """What one trial builds and runs."""

    model: str
    runtime: str
    recipe: Recipe
    batch_size: int
    dims: tuple[tuple[str, int], ...] = ()  # Other dynamic dimensions, sorted by name.
    # A runtime's options. Each applies where the adapter lists it in `RuntimeInfo.options`.
    workspace_mib: int | None = dimension(
        int, [], "the builder's memory pool limit", gt=0, lt=2**31, strict=True
    )
    optimization_level: int | None = dimension(
        int, [], "how long the builder searches, from 0 to 5", ge=0, le=5, strict=True
    )
    cuda_graph: bool | None = dimension(bool, [True], "whether runs replay a CUDA graph")
    # Under `[serving]`, the engine has a profile for each of these sizes at each of these lengths.
    batch_sizes: tuple[int, ...] = ()
    buckets: tuple[int, ...] = ()
    baseline: str | None = None  # The hash of an existing engine, which is loaded and not built.

    def profiles(self) -> list[Profile]:
        """In the engine's order. The first is the largest, which the row's latency is of."""
        lengths: list[int | None] = [*sorted(self.buckets, reverse=True)] or [None]
        sizes = sorted(self.batch_sizes, reverse=True) or [self.batch_size]
        return [Profile(size, length) for length in lengths for size in sizes]

    def as_built(self) -> Config:
        """Equal for configurations that one engine serves: a CUDA graph is captured later."""
        return replace(self, cuda_graph=None)

    def to_dict(self) -> dict[str, Any]:
        """A flat JSON object. Unset options are left out, so that new ones keep old ids."""
        flat = dict(vars(self))
        flat.update(vars(flat.pop("recipe")), dims=dict(self.dims))
        flat.update({key: list(flat[key]) for key in _LISTED + _SIZES})
        return {key: value for key, value in flat.items() if value not in (None, {}, [])}

    @classmethod
    def from_dict(cls, flat: Mapping[str, Any]) -> Config:
        """The inverse of `to_dict`."""
        rest = dict(flat)
        recipe = {f.name: rest.pop(f.name) for f in fields(Recipe) if f.name in rest}
        recipe.update({key: tuple(recipe.get(key, ())) for key in _LISTED})
        rest.update({key: tuple(rest.get(key, ())) for key in _SIZES})
        rest["dims"] = tuple(sorted(rest.get("dims", {}).items()))
        return cls(recipe=Recipe(**recipe), **rest)

    @property
    def config_id(self) -> str:
        """The same for the same configuration, on every device and in every campaign."""
        return hash_json(self.to_dict())[:12]

    def columns(self) -> Row:
        """The configuration's part of a row."""
        return {
            "config_id": self.config_id,
            "model": self.model,
            "runtime": self.runtime,
            "precision": self.recipe.precision,
            "calibrator": self.recipe.calibrator,
            "sparsity": self.recipe.sparsity,
            "batch_size": self.batch_size,
            "config": json.dumps(self.to_dict(), sort_keys=True),
        }


def _dimensions(record: Any) -> dict[str, Dimension]:
    return {it.name: it.metadata["dimension"] for it in fields(record) if it.metadata}


RECIPE_DIMENSIONS, RUNTIME_OPTIONS = _dimensions(Recipe), _dimensions(Config)
# Zero or false switches these off, and is stored as None, as in rows from before they existed.
OFF_AT_ZERO = (
    *(name for name, it in RECIPE_DIMENSIONS.items() if it.kind is float),
    *("equalization", "bias_fitting"),
)
IO_TYPES = ("input_type", "output_type")  # For these, "fp32" is stored as None.
