"""Writing down what one device type measured: the engine, then the row, and only then the study."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from trtfleet.quantize.layers import QUANTIZED
from trtfleet.records import purposes
from trtfleet.records.campaign import Campaign
from trtfleet.records.columns import Row
from trtfleet.records.faults import check_cached, machine_faults
from trtfleet.records.io_types import typed_inputs, typed_outputs
from trtfleet.records.trial import LOG_NOTE, TrialResult
from trtfleet.results.locations import without_secrets
from trtfleet.results.store import log_file
from trtfleet.search.folder.campaign_folder import CampaignFolder
from trtfleet.search.folder.queued_study import QueuedStudy
from trtfleet.search.folder.resuming import provenance
from trtfleet.search.loop.rewrites import Rewrites
from trtfleet.search.loop.trials import Assignment, Trial
from trtfleet.search.loop.winners import Winners
from trtfleet.search.space.placements import quantized_nodes
from trtfleet.serving.goal import goal_of, serving_columns

logger = logging.getLogger(__name__)

_Write = Callable[[], None]
# What a layer profile adds to a row. A slow engine is not profiled again when it is confirmed.
_PROFILE_COLUMNS = ("built_precisions", "sparse_layers")


class Recorder:
    """In that order, a driver that dies between two writes leaves no row without its engine.

    It decides on the driver's thread, and leaves the writing to the folder's `WriteQueue`.
    """

    def __init__(
        self,
        campaign: Campaign,
        folder: CampaignFolder,
        study: QueuedStudy,
        winners: Winners,
        rewrites: Rewrites,
    ) -> None:
        self._rewrites = rewrites
        self._campaign, self._folder, self._study, self._winners = campaign, folder, study, winners

    def record(self, trials: Assignment, outcomes: Sequence[TrialResult]) -> list[Row]:
        """Queue outcomes to be written, and return their rows. One round's land together."""
        self._folder.writes.check()
        stored = [
            it for it in zip(trials, outcomes, strict=True) if it[0].purpose in purposes.STORED
        ]
        with machine_faults(*(it for trial in trials for it in trial.folders()), trust_ours=True):
            rows = [self._row(*it) for it in stored]
            self._winners.add(*rows)
            file_writes = [
                write
                for (trial, outcome), row in zip(stored, rows, strict=True)
                for write in self._file_writes(trial, outcome, row)
            ]
        self._folder.writes.add(partial(self._write, file_writes, outcomes, rows))
        if trials[0].purpose in purposes.CANDIDATE:
            self._study.finish(trials[0].config, rows[0])
        self._study.note_standing(rows, self._winners.picks)
        if rows and trials[0].purpose != "confirm":  # Until then, a runner-up may be next.
            self._delete_engines(final=False)
        return rows

    def announce(self, line: str) -> None:
        """Log it once all that was recorded is stored: a row that was shown is never lost."""
        self._folder.writes.add(partial(logger.info, "%s", line))

    def finish(self) -> None:
        """Delete the engines that were kept only in case they won."""
        self._winners.review(final=True)
        self._delete_engines(final=True)

    def _write(
        self, file_writes: Sequence[_Write], outcomes: Sequence[TrialResult], rows: Sequence[Row]
    ) -> None:
        self._folder.check_still_ours()
        with machine_faults(trust_ours=True):
            for write in file_writes:
                write()
            for engine in filter(None, (outcome.engine for outcome in outcomes)):
                shutil.rmtree(engine, ignore_errors=True)
            if rows:
                self._folder.store.extend(rows)

    def _row(self, trial: Trial, outcome: TrialResult) -> Row:
        row: Row = {
            **outcome.columns,
            **provenance(trial.config, trial.workload, self._campaign.tolerances),
            "campaign": self._campaign.name,
            "trial_id": trial.trial_id,
            "purpose": trial.purpose,
            "origin": "measured",
            "float_fallback": trial.fallback.column(),
            "placed": trial.is_placed,
            "rewrite_s": self._rewrites.duration_s(trial.graph),
        }
        if trial.has_graph() and trial.config.recipe.precision in QUANTIZED:
            regions = set(quantized_nodes(trial.rewritten()).values())
            row["quantized_regions"] = ",".join(sorted(regions))
        if trial.kept_engine and row["status"] == "ok" and not outcome.layers:
            first = self._winners.row_of(trial.kept_engine)
            row |= cast(Row, {column: first.get(column) for column in _PROFILE_COLUMNS})
        if (
            (serving := self._campaign.serving)
            and row["status"] == "ok"
            and trial.config.batch_sizes
        ):
            row |= serving_columns(row, goal_of(trial.workload, serving))
        if trial.first_error and row["status"] in ("build_failed", "unsupported"):
            row["error"] = f"{trial.first_error}\nLeaving layers in float did not help."
            row["float_fallback"] = None
        if _log_to_keep(outcome):
            row["error"] = f"{row['error']}{LOG_NOTE.format(log_file(trial.trial_id))}"
        # The store would do so itself, but the log and the study show the error too.
        return {**row, "error": without_secrets(error)} if (error := row.get("error")) else row

    def _file_writes(self, trial: Trial, outcome: TrialResult, row: Row) -> list[_Write]:
        store = self._folder.store
        writes: list[_Write] = []
        if log := _log_to_keep(outcome):
            writes.append(partial(store.write_log, trial.trial_id, log))
        if not trial.has_graph() or trial.purpose == "anchor":
            return writes
        graph = trial.rewritten()
        if outcome.layers or graph.sensitivity:
            layers = outcome.layers, graph.sensitivity, quantized_nodes(graph)
            writes.append(store.stage_layers(trial.trial_id, *layers))
        is_new = trial.purpose not in purposes.NEVER_RANKED and not trial.kept_engine
        # A later round may yet bring a rebuilt contender to the front.
        wanted = self._winners.wants_engine(row["config_id"]) or (
            trial.purpose == "confirm" and self._campaign.storage.keep_engines != "none"
        )
        if is_new and wanted and row["status"] == "ok":
            writes.append(partial(self._put_engine, trial, outcome))
            self._winners.engines[row["config_id"]] = trial.trial_id
        return writes

    def _put_engine(self, trial: Trial, outcome: TrialResult) -> None:
        workload, recipe, graph = trial.workload, trial.config.recipe, trial.rewritten()
        inputs, outputs = typed_inputs(workload, recipe), typed_outputs(workload, recipe)
        workload = replace(workload, inputs=inputs, outputs=outputs)
        with machine_faults(*trial.folders(), trust_ours=True):
            self._folder.store.put_engine(trial.trial_id, outcome.engine, graph, workload)
        check_cached(graph.folder)  # Or only a part of it may have been stored.

    def _delete_engines(self, final: bool) -> None:
        for config_id, trial_id in list(self._winners.engines.items()):
            if not self._winners.wants_engine(config_id, final):
                self._folder.writes.add(partial(self._folder.store.delete_engine, trial_id))
                del self._winners.engines[config_id]


def _log_to_keep(outcome: TrialResult) -> str | None:
    return None if outcome.columns["status"] == "ok" else outcome.log
