"""The trials that measure existing engines. They take no part in the search or its budget."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from concurrent.futures import Future

from trtfleet.records.campaign import Campaign
from trtfleet.records.columns import Row
from trtfleet.records.runtimes import DeviceInfo
from trtfleet.records.trial import TrialResult
from trtfleet.records.workload import RewrittenGraph
from trtfleet.search.loop.trials import Trial
from trtfleet.search.space.baselines import Baselines
from trtfleet.search.space.configurations import Workloads

logger = logging.getLogger(__name__)


def baseline_trials(
    campaign: Campaign,
    workloads: Workloads,
    baselines: Baselines,
    device_info: DeviceInfo,
    rows: Sequence[Row],
) -> list[Trial]:
    """Those that the device type's `rows` lack."""
    runtimes = {runtime.name: runtime for runtime in device_info.runtimes}
    wanted = baselines.on_device(device_info)
    for model in campaign.models:
        if None in model.baseline_files() and all(it.model != model.name for it in wanted):
            logger.warning(
                "%s has no TensorRT runtime for %s, so %s is not measured there.",
                *(device_info.device.device_type, model.name, model.baseline),
            )
    # Another version may load what this one could not.
    done = {
        row["config_id"]
        for row in rows
        if row["purpose"] == "baseline"
        and row["runtime"] in runtimes
        and (row["status"] == "ok" or row["runtime_version"] == runtimes[row["runtime"]].version)
    }
    trials = []
    for config, folder in wanted.items():
        if config.config_id not in done:
            workload = workloads[config.model, config.dims]
            graph: Future[RewrittenGraph] = Future()
            graph.set_result(RewrittenGraph(workload.graph))
            trial = Trial(config, "baseline", workload, runtimes[config.runtime], graph=graph)
            trial.urgent, trial.existing_engine = True, folder
            trials.append(trial)
    return trials


def warn_of_another_gpu(outcome: TrialResult) -> None:
    """TensorRT runs an engine on any GPU of its compute capability, and only logs the misfit."""
    if "across different models of devices" in (outcome.log or ""):
        logger.warning(
            "TensorRT says that the baseline of %s was built on another model of GPU than this %s. "
            "It may be slower here than on its own, which would flatter the campaign's engines.",
            *(outcome.columns["model"], outcome.columns["device_type"]),
        )
