"""Which device computed each model's FP32 reference, so that a resumed campaign keeps to it."""

from __future__ import annotations

import json
import logging
import math

from trtfleet.records.notes import CampaignNotes, ReferenceNote
from trtfleet.search.space.configurations import Workloads

logger = logging.getLogger(__name__)

_SCORE_ROUNDING = 1e-5


def cpu_references(notes: CampaignNotes | None) -> frozenset[str]:
    """The models whose earlier rows were held to a reference from the CPU."""
    notes = notes or CampaignNotes()
    return frozenset(
        name
        for name in notes.models
        if not any(it.device_name for it in notes.references.get(name, {}).values())
    )


def note_references(notes: CampaignNotes, workloads: Workloads) -> None:
    """Write them down, and warn of one that is no longer what the earlier rows were held to."""
    for workload in workloads.values():
        now = ReferenceNote(
            device_name=workload.reference_device, accuracy=workload.reference_accuracy
        )
        by_dims = notes.references.setdefault(workload.name, {})
        first = by_dims.setdefault(json.dumps(workload.dims, sort_keys=True), now)
        if first.device_name != now.device_name or (now.device_name and not _agree(first, now)):
            logger.warning(
                "%s: this campaign began with an FP32 reference from the %s, and now has one from "
                "the %s. %s",
                *(workload.name, first.device_name or "CPU", now.device_name or "CPU"),
                "They differ by rounding, and score the same."
                if _agree(first, now)
                else f"They score {first.accuracy} and {now.accuracy}, so the accuracy_drop of "
                "earlier and later rows differs by as much. For one basis, choose another --out.",
            )


def _agree(one: ReferenceNote, other: ReferenceNote) -> bool:
    return math.isclose(one.accuracy or 0, other.accuracy or 0, rel_tol=_SCORE_ROUNDING)
