"""The measured cost of each layer, which weighs what `keep_float_share` keeps in float."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from trtfleet.quantize.layers import WITH_ACTIVATIONS
from trtfleet.records.columns import Row
from trtfleet.records.config import Config
from trtfleet.records.devices import Device
from trtfleet.records.files import hash_json
from trtfleet.records.notes import CampaignNotes
from trtfleet.records.workload import Workload
from trtfleet.results import ResultStore
from trtfleet.search.folder.campaign_folder import CampaignFolder
from trtfleet.search.loop.layer_costs import float_costs_ms, reformat_times_ms, times_by_layer
from trtfleet.search.space.configurations import DeviceSpace, Subject, subject_of


def fully_quantized(config: Config) -> Config:
    return replace(config, recipe=replace(config.recipe, keep_float_share=None, float_regions=()))


def noted_costs_ms(
    notes: CampaignNotes, store: ResultStore, device_type: str, config: Config
) -> dict[str, float] | None:
    """The costs by which a stored row's `keep_float_share` chose its layers, if by any."""
    if not config.recipe.keep_float_share:
        return None
    of_trial, of_costs = _keys(device_type, config)
    if trial_id := notes.layer_time_trials.get(of_trial):  # Release 0.1 went by one trial's times.
        return times_by_layer(store.read_layers(trial_id) or (), None) or None
    return notes.layer_costs_ms.get(of_costs) or None


def _keys(device_type: str, config: Config) -> tuple[str, str]:
    """In `layer_time_trials`, and in `layer_costs_ms`."""
    subject = [device_type, *subject_of(config)]
    return hash_json(subject)[:16], hash_json([*subject, config.recipe.precision])[:16]


class LayerTimes:
    """The costs of each model and precision on one device type, from the profiles of two trials.

    They are written down before any row that used them. Others would give the same
    `keep_float_share` another graph after a resume.
    """

    def __init__(self, folder: CampaignFolder, device: Device, space: DeviceSpace) -> None:
        self._folder, self._device, self._space = folder, device, space
        self._rows: dict[Subject, dict[Config, Row]] = defaultdict(dict)

    def note(self, config: Config, row: Row) -> None:
        if config == fully_quantized(config) and row["purpose"] in ("search", "screen"):
            self._rows[subject_of(config)][config] = row

    def are_settled(self, config: Config) -> bool:
        """Whether `config` has a quantized trial to go by, or will never have one."""
        if self._is_decided(config) or self._source(config):
            return True
        twin = fully_quantized(config).recipe
        return any(it.recipe == twin for it in self._rows[subject_of(config)])

    def missing_float(self, config: Config) -> Config | None:
        """The float configuration in the space whose profile would complete the costs."""
        source = None if self._is_decided(config) else self._source(config)
        twin = source and self._space.float_twin(source, self._device.is_gpu)
        return None if twin in self._rows[subject_of(config)] else twin

    def for_config(self, config: Config, workload: Workload) -> dict[str, float] | None:
        """Node name to milliseconds; None where they are not needed, or the runtime gives none."""
        folder, device_type = self._folder, self._device.device_type
        if not self._is_decided(config):
            source = self._source(config)
            key = _keys(device_type, config)[1]
            folder.notes.layer_costs_ms[key] = self._measure(source, workload) if source else {}
            folder.queue_notes()
        return noted_costs_ms(folder.notes, folder.store, device_type, config)

    def _is_decided(self, config: Config) -> bool:
        notes, (of_trial, of_costs) = self._folder.notes, _keys(self._device.device_type, config)
        is_noted = of_trial in notes.layer_time_trials or of_costs in notes.layer_costs_ms
        return is_noted or not config.recipe.keep_float_share

    def _source(self, config: Config) -> Config | None:
        """A trial with every layer quantized; at best one that has been measured in float too."""
        rows, is_gpu = self._rows[subject_of(config)], self._device.is_gpu
        sources = (
            it
            for it, row in rows.items()
            if row["status"] == "ok" and it.recipe.precision == config.recipe.precision
        )

        def merit(source: Config) -> tuple[int, bool]:
            # At a large batch, a layer's time is its work and not its launch.
            return source.batch_size, self._space.float_twin(source, is_gpu) in rows

        return max(sources, key=merit, default=None)

    def _measure(self, source: Config, workload: Workload) -> dict[str, float]:
        rows, store = self._rows[subject_of(source)], self._folder.store
        twin = self._space.float_twin(source, self._device.is_gpu)
        quantized, floats = (
            (it in rows and store.read_layers(rows[it]["trial_id"])) or [] for it in (source, twin)
        )
        regions = store.read_regions(rows[source]["trial_id"])
        if not (layers := {name for name, region in regions.items() if region != "residual"}):
            return times_by_layer(quantized, None)
        reformats_ms = {}
        if source.recipe.precision in WITH_ACTIVATIONS and any(it.is_reformat for it in quantized):
            reformats_ms = reformat_times_ms(workload, source.batch_size, layers, quantized)
        return float_costs_ms(layers, quantized, floats, reformats_ms)
