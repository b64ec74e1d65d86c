"""The placement search of one device type: where it starts for each model, and for how long."""

from __future__ import annotations

import functools
import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from trtfleet.quantize.layers import WITH_ACTIVATIONS
from trtfleet.records import purposes
from trtfleet.records.campaign import Campaign
from trtfleet.records.columns import Row
from trtfleet.records.config import Config
from trtfleet.records.devices import Device
from trtfleet.results import ResultStore
from trtfleet.results.noise import noise_between
from trtfleet.search.loop.layer_costs import times_by_layer
from trtfleet.search.loop.placement import Ground, meets, next_placement
from trtfleet.search.sampling.objectives import cost
from trtfleet.search.space.configurations import DeviceSpace, Subject, subject_of
from trtfleet.search.space.placements import can_be_placed, with_share

logger = logging.getLogger(__name__)

_DEFAULT_MINUTES = 5.0


class PlacementPhase:
    """Proposes one trial at a time for each model, from its `search` and `placement` rows."""

    def __init__(
        self, campaign: Campaign, device: Device, space: DeviceSpace, store: ResultStore
    ) -> None:
        self._campaign, self._device, self._space, self._store = campaign, device, space, store
        limits = campaign.targets.limits()
        self._limits = [it for it in limits if it.is_on_accuracy]
        self._other_limits = [it for it in limits if it not in self._limits]
        minutes = campaign.search.placement_minutes
        self._is_asked_for = bool(minutes)
        if minutes is None:
            minutes = _DEFAULT_MINUTES if device.is_gpu and self._limits else 0.0
        self._allowed_s = 60 * minutes
        self._rows: dict[Subject, dict[Config, Row]] = defaultdict(dict)
        self._spent_s: dict[str, float] = defaultdict(float)
        self._next: dict[str, Config | None] = {}
        self._said: set[str] = set()

    def note(self, config: Config, row: Row) -> None:
        if self._allowed_s and row["purpose"] in purposes.CANDIDATE:
            self._rows[subject_of(config)][config] = row
            self._next.pop(config.model, None)
            if row["purpose"] == "placement":
                self._spent_s[config.model] += _seconds(row)

    def models(self) -> list[str]:
        return sorted({model for model, _, _ in self._rows})

    def next_for(self, model: str) -> Config | None:
        if model not in self._next:
            self._next[model] = next(self._steps(model), None)
        return self._next[model]

    def say_once(self, model: str, reason: str, level: int = logging.WARNING) -> None:
        """Why a model's search ends."""
        message = f"{self._device.device_type}: the placement search of {model} stops: {reason}."
        if message not in self._said:
            self._said.add(message)
            logger.log(level, "%s", message)

    def _steps(self, model: str) -> Iterator[Config]:
        """The next of each of the model's dims and runtimes, the most promising first."""
        leaders = (self._leader(subject) for subject in sorted(self._rows) if subject[0] == model)
        for leader in sorted(filter(None, leaders), key=self._standing):
            if not (config := self._step(self._start_beside(leader))):
                continue
            rows = self._rows[subject_of(leader)]
            placed = [_seconds(row) for row in rows.values() if row["purpose"] == "placement"]
            # The leader's own rewrite included the calibration, which is not made again.
            expected_s = max(placed, default=_seconds({**rows[leader], "rewrite_s": None}))
            if self._spent_s[model] + expected_s <= self._allowed_s:
                yield config
            else:
                self.say_once(model, "another trial would pass search.placement_minutes")

    def _step(self, start: Config) -> Config | None:
        rows = self._rows[subject_of(start)]
        twin = self._space.float_twin(start, self._device.is_gpu)
        if missing := [it for it in (twin, start) if it and it not in rows]:
            return missing[0]
        if rows[start]["status"] != "ok":
            return None
        if rows[start].get("quantized_regions") is None:
            self.say_once(start.model, "its rows are from an earlier release. Use a new --out")
            return None
        float_row = rows[twin] if twin and meets(rows[twin], self._limits) else None
        if float_row and not meets({**float_row, "placed": True}, self._limits):
            reason = "too few evaluation samples to show that any placement keeps the accuracy"
            self.say_once(start.model, f"there are {reason}")
            return None
        savings_ms = self._savings_ms(rows[start], float_row) if float_row else {}
        share = functools.partial(with_share, self._campaign.quantization)
        step = next_placement(Ground(start, rows, float_row, self._limits, savings_ms, share))
        if step is None:
            what = f"{start.recipe.precision} at batch {start.batch_size} under {start.runtime}"
            self.say_once(start.model, f"no other placement of {what} can win", logging.INFO)
        return step

    def _candidates(self, subject: Subject) -> dict[Config, Row]:
        return {
            config: row
            for config, row in self._rows[subject].items()
            if row["status"] == "ok"
            and config in self._space
            and can_be_placed(config.recipe)
            and row.get("quantized_regions") != ""  # A plan, or the model itself, has fixed them.
            and (self._is_asked_for or config.recipe.precision in WITH_ACTIVATIONS)
            and not (self._limits and row.get("accuracy") is None)
            # Weights stay pruned in float.
            and (not config.recipe.sparsity or meets(row, self._limits))
        }

    def _leader(self, subject: Subject) -> Config | None:
        """The best quantized configuration, were it not for its accuracy."""
        rows = self._candidates(subject)
        if not (best := min(rows, key=self._standing, default=None)):
            return None
        misses, fastest = self._standing(best)[:2]
        margin = abs(fastest) * noise_between(rows[best], rows[best])
        tied = (it for it in rows if self._standing(it)[:2] <= (misses, fastest + margin))
        return min(tied, key=lambda it: (cost(rows[it], "accuracy"), self._standing(it)))

    def _standing(self, config: Config) -> tuple[bool, float, float, str]:
        row, rank_by = self._rows[subject_of(config)][config], self._campaign.targets.rank_by
        speed = cost(row, "throughput")
        ranked = speed if rank_by == "accuracy" else cost(row, rank_by)
        return not meets(row, self._other_limits), ranked, speed, config.config_id

    def _start_beside(self, leader: Config) -> Config:
        """A sampler may have met the most accurate recipe only at another batch size."""
        rows = self._candidates(subject_of(leader))
        if meets(rows[leader], self._limits):
            return leader

        def kind(config: Config) -> tuple[object, ...]:
            return config.recipe.precision, config.recipe.sparsity, config.recipe.keep_float_share

        alike = (it for it in rows if kind(it) == kind(leader))
        best = min(alike, key=lambda it: (cost(rows[it], "accuracy"), it != leader, it.config_id))
        start = replace(leader, recipe=best.recipe)
        return start if start in rows or start not in self._rows[subject_of(leader)] else leader

    def _savings_ms(self, row: Row, float_row: Row) -> dict[str, float]:
        regions = self._store.read_regions(row["trial_id"])
        layers = {name: region for name, region in regions.items() if region != "residual"}
        quantized, floats = (
            times_by_layer(self._store.read_layers(it["trial_id"]) or (), layers)
            for it in (row, float_row)
        )
        savings: dict[str, float] = defaultdict(float)
        for name, region in layers.items():
            savings[region] += floats.get(name, math.nan) - quantized.get(name, math.nan)
        return {region: it for region, it in savings.items() if not math.isnan(it)}


def _seconds(row: Row) -> float:
    stages = (row.get(name) for name in ("rewrite_s", "build_s", "evaluate_s", "measure_s"))
    return sum(it for it in stages if isinstance(it, float | int))
