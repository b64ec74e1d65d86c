"""What becomes of a folder's rows under the campaign as it is now.

A change to what an accuracy means is refused. Any other change only outdates the rows that the
campaign would no longer produce: they stay in the store, and take no part in it.
"""

from __future__ import annotations

import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from trtfleet.records import purposes
from trtfleet.records.campaign import Campaign
from trtfleet.records.columns import Cells, Row
from trtfleet.records.config import Config
from trtfleet.records.errors import InputError
from trtfleet.records.model_spec import ModelSpec
from trtfleet.records.notes import CampaignNotes
from trtfleet.records.tolerances import Tolerances
from trtfleet.records.user_code import is_reference, source_hashes
from trtfleet.records.workload import Workload
from trtfleet.search.space.baselines import Baselines
from trtfleet.search.space.configurations import DeviceSpace, Membership, Workloads
from trtfleet.serving.goal import goal_of, serving_columns
from trtfleet.workloads.scoring.first_look import is_hopeless

logger = logging.getLogger(__name__)

_REMEDY = "Restore it, give it a new name, or choose another --out."
_IDENTITY = {
    "data_hash": "the data",
    "accuracy_metric": "the metric",
    "metric_hash": "the source of the metric",
    "decoding_hash": "the output, class order, postprocess or reference",
}
_DECODING_KEYS = ("output", "classes", "postprocess", "coco_ids")
_SCORE_ROUNDING = 1e-4  # Another CPU sums the reference's outputs in another order.
_SUPERSEDED = "a later measurement takes its place"
_NOT_ON_DEVICE = "the runtimes on this device now build with other options"
_OTHER_GOAL = "its load test was for another limit, or other lengths"


def config_of(row: Row) -> Config:
    return Config.from_dict(json.loads(row["config"]))


def provenance(config: Config, workload: Workload, tolerances: Tolerances) -> Row:
    """The columns that say what else produced a row, beside its configuration."""
    recipe = config.recipe
    # Even FP16 finds the layers that must stay in FP32 on the calibration data.
    is_as_given = (
        recipe.precision in ("fp32", "tf32") or workload.fixed_precision or config.baseline
    )
    return {
        "data_hash": workload.data_hash,
        "calibration_hash": None if is_as_given else workload.calibration_hash,
        "metric_hash": workload.metric_hash,
        "decoding_hash": workload.decoding_hash,
        "tolerances": json.dumps(tolerances.applying_to(recipe, workload.outputs)),
    }


def model_notes(campaign: Campaign) -> dict[str, dict[str, Any]]:
    """Each model's settings. A dotted key is something from elsewhere that bears on its rows."""
    shared = {
        "quantization.calibration_samples": campaign.quantization.calibration_samples,
        "quantization.seed": campaign.quantization.seed,
    }
    return {
        model.name: {**model.model_dump(mode="json"), **shared, **_code_notes(model)}
        for model in campaign.models
    }


def _code_notes(model: ModelSpec) -> dict[str, str]:
    names = [name for name in (model.metric, model.postprocess) if name and is_reference(name)]
    return {
        f"the hash of {file}": digest[:12]
        for name in names
        for file, digest in source_hashes(name, model.folder).items()
    }


class Resumption:
    """The `rows` of earlier runs, each as it is to be stored from now on.

    Raises InputError where new rows could not be compared with them.
    """

    def __init__(
        self,
        campaign: Campaign,
        workloads: Workloads,
        place: str,
        notes: CampaignNotes,
        rows: Sequence[Row],
        retry_failed: bool = False,
    ) -> None:
        self._campaign, self._workloads, self._place = campaign, workloads, place
        self._retry_failed = retry_failed
        self._models_before = notes.models
        self._models_now = model_notes(campaign)
        tolerances = notes.settings.get("tolerances")
        self._tolerances_before = Tolerances(**tolerances) if tolerances else campaign.tolerances
        self._membership = Membership(campaign, workloads)
        self.baselines = Baselines(campaign, workloads)
        serving = campaign.serving
        self._goals = {key: goal_of(it, serving) for key, it in workloads.items() if serving}
        self.rows = [row.copy() for row in rows]
        self._stored = [row.copy() for row in rows]
        self._histories: dict[str, dict[Config, list[list[Row]]]] = defaultdict(dict)
        for row in self.rows:
            config = config_of(row)
            self._complete(config, row)
            self._check(config, row)
            self._simulate_again(config, row)
            # Each entry is a first measurement, with the anchors and confirmations that followed.
            history = self._histories[row["device_type"]].setdefault(config, [])
            # After a change is undone, the one that is followed need not be the latest.
            alike = [it for it in history if it[0]["calibration_hash"] == row["calibration_hash"]]
            if row["purpose"] in purposes.FIRST_MEASUREMENT or not alike:
                history.append([row])
            else:
                alike[-1].append(row)
        for histories in self._histories.values():
            for config, history in histories.items():
                # Only the device itself can say that this has changed.
                was_left_out = any(rows[0]["outdated"] == _NOT_ON_DEVICE for rows in history)
                self._mark(config, history, () if was_left_out else None)

    def on_device(self, device_type: str, space: DeviceSpace) -> tuple[list[Row], list[Config]]:
        """A type's current rows, and the configurations in its space that have lost theirs."""
        to_repeat = []
        for config, history in self._histories[device_type].items():
            self._mark(config, history, space)
            firsts = [rows[0] for rows in history if rows[0]["purpose"] == "search"]
            if firsts and config in space and all(row["outdated"] for row in firsts):
                to_repeat.append(config)
        own = (row for row in self.rows if row["device_type"] == device_type)
        return [row for row in own if not row["outdated"]], to_repeat

    def take_changes(self) -> dict[str, Cells]:
        """By trial, the columns that have changed since the last call. New outdating is logged."""
        changes = {}
        for before, now in zip(self._stored, self.rows, strict=True):
            if before != now:
                changes[now["trial_id"]] = {k: v for k, v in now.items() if v != before[k]}
                before.update(now)
        for reason, count in Counter(it.get("outdated") for it in changes.values()).items():
            if reason and reason != _SUPERSEDED:
                rows = "1 earlier row stays" if count == 1 else f"{count} earlier rows stay"
                logger.warning("%s in the store, outdated: %s.", rows, reason)
        return changes

    def _complete(self, config: Config, row: Row) -> None:
        """Give a row from before `provenance` was stored those columns, if they hold for it."""
        workload = self._workloads.get((config.model, config.dims))
        if row["tolerances"] or not workload:
            return
        if row["data_hash"] not in (workload.mixed_data_hash, workload.data_hash):
            raise self._refusal(config, "the data", row["data_hash"], workload.mixed_data_hash)
        before, now = self._models_before.get(config.model, {}), self._models_now[config.model]
        accuracy, drop, expected = (
            row["accuracy"],
            row["accuracy_drop"],
            workload.reference_accuracy,
        )
        if accuracy is not None and drop is not None and expected is not None:
            reference = accuracy + drop
            is_same_metric = row["accuracy_metric"] == workload.metric
            if is_same_metric and abs(reference - expected) > _SCORE_ROUNDING:
                what = "the FP32 reference's accuracy, and so the metric, output or class order,"
                raise self._refusal(config, what, f"{reference:.4f}", f"{expected:.4f}")
        for key in _DECODING_KEYS if before and row["accuracy"] is not None else ():
            if _without_folder(before[key]) != _without_folder(now[key]):
                raise self._refusal(config, f"`{key}`")
        row.update(provenance(config, workload, self._tolerances_before))

    def _simulate_again(self, config: Config, row: Row) -> None:
        """An engine's times serve any limit and any mix of its lengths."""
        goal = self._goals.get((config.model, config.dims))
        is_stale = goal and row["serving_goal"] not in (None, goal) and not row["load_tested"]
        if goal and is_stale and not self._membership.why_outside(self._member(config, row)):
            row.update(serving_columns(row, goal))

    def _member(self, config: Config, row: Row) -> Config:
        """A placement stands as long as the configuration that it came from."""
        return self._membership.parent(config) if row["placed"] else config

    def _check(self, config: Config, row: Row) -> None:
        campaign = self._campaign
        named = (it for it in self._workloads.values() if it.name == config.model)
        if (twin := next(named, None)) and row["model_hash"] not in (None, twin.model_hash):
            raise self._refusal(config, "", row["model_hash"], twin.model_hash)
        if workload := self._workloads.get((config.model, config.dims)):
            now = provenance(config, workload, campaign.tolerances)
            # A failed row names no metric.
            now["accuracy_metric"] = row["accuracy_metric"] and workload.metric
            for column, what in _IDENTITY.items():
                if row[column] != now[column]:
                    raise self._refusal(config, what, row[column], now[column])
            shapes = self._models_now[config.model]["shapes"]
            if self._models_before.get(config.model, {}).get("shapes", shapes) != shapes:
                raise self._refusal(config, "the range of shapes")
        for runtime in campaign.runtimes:
            if runtime.name == config.runtime and row["backend"] not in (None, runtime.backend):
                raise InputError(
                    f"{self._place} cannot be continued: the backend of the runtime "
                    f"{config.runtime!r} has changed since its rows were measured (it was "
                    f"{row['backend']}, and is {runtime.backend}). {_REMEDY}"
                )
        mode = "copies" if campaign.measurement.include_copies else "device"
        if row["timer"] == "cuda_events" and row["transfer_mode"] not in (None, mode):
            raise InputError(
                f"{self._place} cannot be continued: measurement.include_copies has changed since "
                "its rows were measured. Restore it, or choose another --out."
            )

    def _refusal(self, config: Config, what: str, *figures: str | None) -> InputError:
        subject = f"{what} of the model {config.model!r}".removeprefix(" of ")
        values = " (it was {}, and is {})".format(*map(_short, figures)) if figures else ""
        before, now = self._models_before.get(config.model), self._models_now[config.model]
        return InputError(
            f"{self._place} cannot be continued: {subject} has changed since its rows were "
            f"measured{values}.{_changed_keys(before, now) if before else ''} {_REMEDY}"
        )

    def _mark(
        self, config: Config, history: list[list[Row]], space: Container[Config] | None
    ) -> None:
        """Leave current the latest measurement that the campaign would still produce, if any.

        `space` is the device's, where that is known.
        """
        has_standing = False
        for rows in reversed(history):
            member = self._member(config, rows[0])
            absence = None if space is None or member in space else _NOT_ON_DEVICE
            if config.baseline:
                outside = self.baselines.why_outside(config, rows[0]["device_type"])
            else:
                outside = self._membership.why_outside(member) or absence
            # A screen only lends its layer times, so it need not lie in the space.
            is_screen = rows[0]["purpose"] == "screen"
            reason = None if is_screen else outside or next(self._objections(config, rows), None)
            if not (reason or is_screen):
                reason, has_standing = _SUPERSEDED if has_standing else None, True
            verdict = next((it for it in reversed(rows) if it["purpose"] != "anchor"), rows[0])
            if self._retry_failed and not reason and verdict["status"] != "ok":
                reason = _SUPERSEDED
            goal = self._goals.get((config.model, config.dims))
            for row in rows:
                is_stale = row["load_tested"] and row["serving_goal"] != goal
                row["outdated"] = reason or (_OTHER_GOAL if is_stale else None)

    def _objections(self, config: Config, rows: list[Row]) -> Iterator[str]:
        campaign = self._campaign
        now = provenance(config, self._workloads[config.model, config.dims], campaign.tolerances)
        if rows[0]["calibration_hash"] != now["calibration_hash"]:
            yield "the calibration data has changed"
        passed = [row for row in rows if row["status"] == "ok" and row["purpose"] != "anchor"]
        for row in passed[-1:]:
            limits = (json.loads(it["tolerances"] or "{}") for it in (row, now))
            if key := Tolerances.first_tightened(*limits):
                yield f"tolerances.{key} has been tightened"
            may_stop = campaign.measurement.stop_hopeless_evaluations
            if row["accuracy_partial"] and not (may_stop and is_hopeless(row, campaign.targets)):
                yield "a partial accuracy no longer shows that the targets are missed"


def _changed_keys(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    changes = [
        f"{key} was {json.dumps(before[key])}, and is {json.dumps(now[key])}"
        for key in now
        if key in before and before[key] != now[key]
    ]
    if not changes:
        return " The model's settings are the same, so look at what its files hold."
    return f" Since the last run, {'; '.join(changes)}."


def _without_folder(setting: object) -> object:
    """A function's file lies elsewhere on a cluster's head."""
    return (
        setting.rpartition("/")[2]
        if ".py:" in str(setting) and isinstance(setting, str)
        else setting
    )


def _short(value: str | None) -> str:
    value = value or "none"
    return f"hash {value[:12]}" if re.fullmatch("[0-9a-f]{13,}", value) else value
