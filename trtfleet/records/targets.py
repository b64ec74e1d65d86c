"""One meaning of "best" for search, report, recommend and export."""

from __future__ import annotations

import logging
from collections.abc import Collection
from typing import TYPE_CHECKING, Literal, NamedTuple

from pydantic import Field

from trtfleet.records.errors import InputError
from trtfleet.records.scales import SHARE, Direction, Scale
from trtfleet.records.settings import Settings

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

logger = logging.getLogger(__name__)

ObjectiveName = Literal["latency", "p99", "throughput", "accuracy", "energy", "memory", "capacity"]

# 8 of 800 samples must meet a limit of 0.01, although the subtraction gives 0.010000000000000009.
LIMIT_ROUNDING = 1e-9
# The key that limits the figure itself, by which way its metric is better.
FIGURE_KEYS: dict[Direction, str] = {"higher": "min_accuracy", "lower": "max_error"}
# Those that `capacity` keeps. The others limit one batch, which its own limit replaces.
LIMITS_BESIDE_SPEED = ("max_accuracy_drop", "min_accuracy", "max_error", "max_memory_mib")


class Objective(NamedTuple):
    column: str
    maximize: bool


OBJECTIVES: dict[str, Objective] = {
    "latency": Objective("latency_ms", maximize=False),
    "p99": Objective("latency_p99_ms", maximize=False),
    "throughput": Objective("throughput_per_s", maximize=True),
    "accuracy": Objective("accuracy", maximize=True),  # Times its metric's `Scale.sign`.
    "energy": Objective("energy_mj_per_sample", maximize=False),
    "memory": Objective("memory_mib", maximize=False),
    "capacity": Objective("rate_per_gpu_per_s", maximize=True),
}
DEFAULT_OBJECTIVES: tuple[ObjectiveName, ...] = ("latency", "throughput", "accuracy", "energy")


class Limit(NamedTuple):
    key: str
    column: str
    value: float
    is_upper: bool

    def __str__(self) -> str:
        return f"{self.key} = {self.value:g}"

    @property
    def is_on_accuracy(self) -> bool:
        return self.column.startswith("accuracy")

    def fits(self, scale: Scale) -> bool:
        """Whether it applies to a metric of this direction."""
        return self.column != "accuracy" or self.key == FIGURE_KEYS[scale.direction]

    def excess(self, figures: NDArray[np.float64]) -> NDArray[np.float64]:
        """How far figures lie past it. They meet it at 0 or below, and not at NaN."""
        # A squared error may itself be as small as the usual allowance.
        rounding = min(LIMIT_ROUNDING, 1e-6 * abs(self.value)) or LIMIT_ROUNDING
        return (figures - self.value if self.is_upper else self.value - figures) - rounding


_LIMITED_COLUMNS = {
    "max_accuracy_drop": "accuracy_drop",
    "min_accuracy": "accuracy",
    "max_error": "accuracy",
    "max_latency_ms": "latency_ms",
    "max_p99_ms": "latency_p99_ms",
    "min_throughput": "throughput_per_s",
    "max_energy_mj": "energy_mj_per_sample",
    "max_memory_mib": "memory_mib",
    "max_request_p99_ms": "request_p99_ms",
}


class Targets(Settings):
    """What an engine must meet, and how those that do are ranked. A null figure meets no limit."""

    # These three are in the metric's unit, so only `check` can judge their range.
    max_accuracy_drop: float | None = Field(
        default=None,
        ge=0,
        description="The largest loss against FP32, in the metric's unit: 0.01 of top-1 is one "
        "point, and 0.5 of PSNR is 0.5 dB.",
    )
    min_accuracy: float | None = Field(
        default=None,
        description="The lowest figure of a metric where higher is better, such as 0.75 for top-1.",
    )
    max_error: float | None = Field(
        default=None,
        description="The highest figure of a metric where lower is better, such as 0.08 for WER.",
    )
    max_latency_ms: float | None = Field(
        default=None, gt=0, description="The highest median time of one batch."
    )
    max_p99_ms: float | None = Field(
        default=None, gt=0, description="The highest 99th percentile of the time of one batch."
    )
    min_throughput: float | None = Field(
        default=None, gt=0, description="The fewest samples a second."
    )
    max_energy_mj: float | None = Field(
        default=None, gt=0, description="The most energy for one sample."
    )
    max_memory_mib: float | None = Field(default=None, gt=0, description="The most device memory.")
    rank_by: ObjectiveName = Field(
        default="throughput",
        description="What decides among the engines that meet the limits. Under `[serving]` the "
        "default is `capacity`.",
    )
    max_request_p99_ms: float | None = Field(
        default=None,
        gt=0,
        description="The highest p99 of a request. Do not set it: it follows `serving.max_p99_ms`.",
    )

    def for_one_batch(self) -> Targets:
        """For what knows nothing of queues."""
        rank_by = self.rank_by.replace("capacity", "throughput")
        return self.model_copy(update={"max_request_p99_ms": None, "rank_by": rank_by})

    def limits(self) -> list[Limit]:
        """The limits that are set."""
        return [
            Limit(key, column, value, is_upper=key.startswith("max_"))
            for key, column in _LIMITED_COLUMNS.items()
            if (value := getattr(self, key)) is not None
        ]

    def check(
        self, metrics: Collection[tuple[str, Scale]], excused: Collection[Limit] = ()
    ) -> None:
        """Refuse a limit that makes no sense for these metrics, each a name and a scale.

        A limit that is `excused` need fit none of them, since it may be meant for another.
        """
        named = sorted(set(metrics))
        for limit in (it for it in self.limits() if it.is_on_accuracy):
            fitting = [(name, scale) for name, scale in named if limit.fits(scale)]
            if named and not fitting and limit not in excused:
                raise InputError(_misfit(limit, *named[0]))
            for name, scale in fitting:
                if scale.unit == SHARE:
                    _check_share(limit, name)
            if len({scale.unit for _, scale in fitting}) > 1:
                units = ", ".join(f"{name} ({scale.unit})" for name, scale in fitting)
                logger.warning("%s is taken in each metric's own unit: %s.", limit, units)
        for note in filter(None, (self.unlimited_note(*metric) for metric in named)):
            logger.warning("%s", note)

    def unlimited_note(self, metric: str, scale: Scale) -> str | None:
        """A sentence for a metric whose figure is limited only in the other direction."""
        limits = [it for it in self.limits() if it.column == "accuracy"]
        if not limits or any(it.fits(scale) for it in limits):
            return None
        return _misfit(limits[0], metric, scale)


def _misfit(limit: Limit, metric: str, scale: Scale) -> str:
    return (
        f"{limit} does not apply to {metric}, where {scale.direction} is better. "
        f"Limit that with {FIGURE_KEYS[scale.direction]}."
    )


def _check_share(limit: Limit, metric: str) -> None:
    value = limit.value
    if 0 <= value < 1 or (value == 1 and limit.column == "accuracy"):
        return
    cause = f"{limit}, but {metric} is a share, of which 1 is the whole."
    remedy = f"Write {value:g}% as {value / 100:g}." if value > 0 else "Give 0 or more."
    if limit.key != "max_error" or value < 0:
        raise InputError(f"{cause} {remedy}")
    logger.warning("%s %s", cause, remedy)  # An error rate can pass 1, so it may be meant.
