"""`campaign.json`: what a campaign's rows cannot say. Losing it loses no measurement."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from trtfleet.records.targets import Targets

NOTES_FILE = "campaign.json"
RECOMMENDER_FILE = "recommender.json"  # What a trained recommender's folder has in its place.
NOTES_VERSION = 1


class _Notes(BaseModel):
    # What a later release adds is kept.
    model_config = ConfigDict(extra="allow")


class SlowCard(_Notes):
    device_uuid: str
    host: str
    slowdown: float


class ReferenceNote(_Notes):
    """What computed the FP32 reference that a model's rows are held to."""

    device_name: str | None = None  # None for the CPU.
    accuracy: float | None = None


class CardTime(_Notes):
    """One card's seconds in one run; docs/campaign.md explains the keys."""

    device_type: str
    device_uuid: str | None = None
    host: str
    held_s: float = 0.0
    build_s: float = 0.0
    evaluate_s: float = 0.0
    measure_s: float = 0.0
    overhead_s: float = 0.0
    idle_s: float = 0.0
    busy_share: float | None = None
    prepare_s: float = Field(default=0.0, description="Computing references and calibrating.")
    wall_busy_share: float | None = Field(
        default=None,
        description="The share of the run's whole `wall_s` spent preparing, building, evaluating "
        "and measuring. `busy_share` counts only from the first trial.",
    )


class RunTime(_Notes):
    started_at: str
    trials: int = 0
    wall_s: float
    preparing_s: float = 0.0
    starting_s: float = 0.0
    trials_s: float = 0.0
    rewriting_s: float = 0.0
    driver_s: float = 0.0
    cards: list[CardTime]


class CampaignNotes(_Notes):
    format_version: int = NOTES_VERSION
    id: str | None = None
    name: str | None = None
    trtfleet_version: str | None = None
    studies: str | None = None  # A database's URL, less its password.
    results_location: str | None = None  # Only in the local folder of a campaign on S3.
    targets: Targets = Targets()
    objectives: list[str] = []
    runtimes: list[str] = []
    # As JSON. A model that has left the campaign stays here, as its rows do.
    models: dict[str, dict[str, Any]] = {}
    settings: dict[str, Any] = {}
    defaults: dict[str, Any] = {}  # As they were when it began, by key.
    # From a `Workload.mixed_data_hash` to its `data_hash`, so that an older store can be compared.
    data_hashes: dict[str, str | None] = {}
    references: dict[str, dict[str, ReferenceNote]] = {}  # By model, and its dims as JSON.
    spent_s: dict[str, float] = {}  # Searching, by device type.
    slow_cards: dict[str, list[SlowCard]] = {}
    layer_time_trials: dict[str, str | None] = {}  # Only read: `layer_costs_ms` has replaced it.
    layer_costs_ms: dict[str, dict[str, float]] = {}
    time_use: list[RunTime] = []
