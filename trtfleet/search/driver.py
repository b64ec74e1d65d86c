"""Running a campaign, and saying what it would do."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
import pandas as pd

from trtfleet import cluster
from trtfleet.graphs.offloading import GpuAccess
from trtfleet.quantize.recipes import needs_data
from trtfleet.records.cache_limit import using_cache
from trtfleet.records.campaign import Campaign, load_campaign
from trtfleet.records.defaults import defaults_of, with_defaults
from trtfleet.records.devices import match_device_types
from trtfleet.records.errors import InputError
from trtfleet.results import ResultStore
from trtfleet.search.early_trials import EarlyTrials
from trtfleet.search.folder import campaign_folder as folders
from trtfleet.search.folder.references import cpu_references
from trtfleet.search.head_start import HeadStart
from trtfleet.search.lending import Lender
from trtfleet.search.loop.rewrites import Rewrites
from trtfleet.search.loop.scheduler import Scheduler
from trtfleet.search.loop.time_use import TimeUse
from trtfleet.search.preparing import check_graphs, nothing_to_run, prepare
from trtfleet.search.progress import Watcher
from trtfleet.search.space.configurations import Workloads, device_space, recipes_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """What a campaign would do on one device type."""

    device_type: str
    cards: int
    runtimes: tuple[str, ...]
    configurations: int
    measured: int  # Of those, in an earlier run.
    trials: int  # Still to run, at most.
    left_out: tuple[str, ...]


@using_cache()
def run(
    campaign: Campaign | str | Path,
    out: str | Path | None = None,
    address: str | None = None,
    *,
    watch: Watcher | None = None,
    retry_failed: bool = False,
) -> pd.DataFrame:
    """Run or resume a campaign, and return all its rows. `trtfleet.run` also writes the report.

    `watch` is called with each device type's `Progress` about twice a second; while later models
    are prepared, on another thread. `retry_failed` measures the configurations again that failed in
    earlier runs.
    """
    time_use = TimeUse()
    campaign, place, defaults = _load(campaign, out)
    hardware = campaign.hardware
    fleet = cluster.Fleet(campaign.runtime_specs(), hardware.devices, hardware.wait_s)
    store = ResultStore(place.results)
    from_cpu = cpu_references(store.read_notes())
    with ExitStack() as stack:
        lender = Lender(fleet, time_use)
        access = stack.enter_context(lender.serving(hardware.prepare_on_gpu, from_cpu))
        rewrites = Rewrites(campaign.quantization, access)
        head_start = HeadStart(campaign, place.folder, address, fleet, access, rewrites, stack)
        head_start.begin()

        def open_scheduler(workloads: Workloads) -> Scheduler:
            stack.enter_context(_quiet_optuna())
            folder = stack.enter_context(
                folders.open_folder(campaign, place, workloads, retry_failed)
            )
            head_start.holds_folder, folder.notes.defaults = True, defaults
            studies = stack.enter_context(folders.open_studies(campaign, place))
            stack.enter_context(head_start.connected())
            stack.enter_context(fleet)
            stack.callback(rewrites.close)  # Before Ray is left.
            return Scheduler(campaign, place, fleet, folder, studies, time_use, rewrites, watch)

        early = EarlyTrials(campaign, store, head_start, open_scheduler)
        time_use.note_preparing()
        with access.granted(head_start.find_gpu):
            with early.measuring():
                workloads = prepare(campaign, early.before_model, head_start.rewrite_ahead)
            workloads = _with_first_metrics(campaign, place, workloads)
        time_use.note_prepared()
        return (early.scheduler or open_scheduler(workloads)).run(campaign, workloads)


@using_cache()
def plan(
    campaign: Campaign | str | Path,
    out: str | Path | None = None,
    address: str | None = None,
    *,
    retry_failed: bool = False,
) -> list[Plan]:
    """Check a campaign as `run` would, and say what it would do. Nothing is built or stored."""
    campaign, place, _ = _load(campaign, out)
    store = ResultStore(place.results)
    # It borrows no GPU, but judges the rows by the reference that `run` would take.
    access = GpuAccess(
        None, b"", campaign.hardware.prepare_on_gpu, cpu_references(store.read_notes())
    )
    with access.granted(lambda: False):
        workloads = _with_first_metrics(campaign, place, prepare(campaign))
    folder = folders.CampaignFolder(campaign, workloads, store, retry_failed=retry_failed)
    found = cluster.list_devices(address, campaign.runtime_specs())
    cards = Counter(device_info.device.device_type for device_info in found)
    device_infos = {device_info.device.device_type: device_info for device_info in found}
    plans = []
    for device_type in _chosen_types(campaign, list(cards)):
        device_info = device_infos[device_type]
        if not campaign.runtimes:
            check_graphs(campaign, workloads, {runtime.backend for runtime in device_info.runtimes})
        space = device_space(campaign, workloads, device_info)
        rows, _ = folder.earlier.on_device(device_type, space)
        measured = sum(row["purpose"] == "search" for row in rows)
        budget = min(campaign.search.trial_budget() or len(space), len(space))
        runtimes = tuple(f"{it.name} ({it.backend} {it.version})" for it in device_info.runtimes)
        counts = (len(space), measured, max(budget - measured, 0))
        plans.append(Plan(device_type, cards[device_type], runtimes, *counts, (*space.left_out,)))
    if plans and not any(it.configurations for it in plans):
        raise InputError(nothing_to_run({it.device_type: it.left_out for it in plans}))
    return plans


def _load(
    campaign: Campaign | str | Path, out: str | Path | None
) -> tuple[Campaign, folders.Place, dict[str, Any]]:
    """The campaign with the defaults that it began with, its place, and those defaults."""
    campaign = campaign if isinstance(campaign, Campaign) else load_campaign(campaign)
    place = folders.locate(campaign, out)
    store = ResultStore(place.results)
    defaults = defaults_of(store.read_notes())
    calibrates = needs_calibration(with_defaults(campaign, defaults))
    # Once there are rows, holding samples out would change what their accuracy is of.
    if calibrates and not defaults["holds_out"]:
        defaults["holds_out"] = not folders.measured_rows(campaign, store)
    return with_defaults(campaign, defaults, calibrates), place, defaults


def needs_calibration(campaign: Campaign) -> bool:
    recipes = [recipe for space in campaign.spaces() for recipe in recipes_of(campaign, space)]
    return any(needs_data(it) or it.keep_float_share or it.passes for it in recipes)


def _with_first_metrics(
    campaign: Campaign, place: folders.Place, workloads: Workloads
) -> Workloads:
    """A resumed campaign keeps the metric that it began with."""
    if not (began_with := folders.default_metrics(campaign, place, workloads)):
        return workloads
    for name, metric in began_with.items():
        logger.warning(
            "%s keeps the metric %s, with which its rows were scored. In a new --out it would get "
            "one that suits it better.",
            *(name, metric),
        )
    models = [
        it.model_copy(update={"metric": began_with.get(it.name, it.metric)})
        for it in campaign.models
    ]
    return prepare(campaign.model_copy(update={"models": tuple(models)}))


def _chosen_types(campaign: Campaign, present: list[str]) -> list[str]:
    chosen = set() if campaign.hardware.devices else set(present)
    for name in campaign.hardware.devices:
        matches = match_device_types(name, present)
        if not matches and not campaign.hardware.wait_s:
            raise InputError(
                f"The cluster has no free {name}. It has {', '.join(present) or 'none free'}. "
                "Change hardware.devices, or set hardware.wait_s to ask Ray's autoscaler."
            )
        chosen.update(matches)
    return sorted(chosen)


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
