"""The `[serving]` table; docs/serving.md describes it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, field_validator

from trtfleet.records.settings import Settings

DEFAULT_BATCH_SIZES = (1, 2, 4, 8, 16, 32)
_Positive = Annotated[float, Field(gt=0)]


class Demand(Settings):
    """The traffic to carry, and what GPUs cost."""

    rate_per_s: _Positive = Field(
        description="Requests a second, on average. A request is one sample."
    )
    max_p99_ms: _Positive = Field(
        description="The limit on the 99th percentile of the time from a request's arrival to its "
        "answer."
    )
    headroom: float = Field(
        default=0.0,
        description="The share of each GPU's rate to keep spare. With 0.2, a GPU is given 80% of "
        "what it can carry.",
    )
    prices: dict[str, _Positive] = Field(
        default={},
        description="The cost of one GPU for an hour, by device type: `{ T4 = 0.35 }`. A month is "
        "730 hours.",
    )

    @field_validator("headroom")
    @classmethod
    def _is_a_share(cls, share: float) -> float:
        if not 0 <= share < 1:
            raise ValueError(f"{share:g} is no share below 1. To keep 20% spare, write 0.2.")
        return share


class ServingSettings(Demand):
    lengths: dict[Annotated[int, Field(gt=0)], _Positive] = Field(
        default={},
        description="For text, each length's share of the requests: `{ 32 = 0.8, 128 = 0.2 }`. By "
        "default as in the evaluation data.",
    )
    buckets: Annotated[int, Field(ge=1, le=16, strict=True)] = Field(
        default=4,
        description="The most lengths that texts are padded to. With 1, every text is padded to "
        "the longest.",
    )

    @field_validator("lengths", mode="before")
    @classmethod
    def _is_a_table(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            raise ValueError("give each length's share, as in lengths = { 32 = 0.8, 128 = 0.2 }.")
        return value
