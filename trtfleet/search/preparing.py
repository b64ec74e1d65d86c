"""Everything that can be checked before a device is touched."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from trtfleet import quantize, workloads
from trtfleet.quantize.checks import warn_of_other_weights
from trtfleet.records.activities import activity
from trtfleet.records.campaign import Campaign
from trtfleet.records.campaign_tables import Runtime
from trtfleet.records.capabilities import capabilities
from trtfleet.records.errors import InputError, did_you_mean
from trtfleet.records.faults import machine_faults
from trtfleet.records.model_spec import ModelSpec
from trtfleet.records.scales import Scale
from trtfleet.records.workload import Workload
from trtfleet.search.space.configurations import (
    Dims,
    Workloads,
    recipes_of,
    runs_model,
    workload_key,
)
from trtfleet.serving.lengths import tell_of_buckets

logger = logging.getLogger(__name__)


def prepare(
    campaign: Campaign,
    before_model: Callable[[int, Workloads], None] | None = None,
    on_draft: Callable[[Workload], None] | None = None,
) -> Workloads:
    """Each model at each of its sizes, with its data and its reference outputs.

    `before_model` is given a model's index, and the workloads of the models before it.
    `on_draft` is as for `workloads.prepare`.
    """
    for space in campaign.spaces():
        recipes_of(campaign, space)
    _check_recommender(campaign)
    for model in campaign.models:
        _runtimes_of(campaign, model)
    prepared: dict[tuple[str, Dims], Workload] = {}
    for index, model in enumerate(campaign.models):
        if before_model:
            before_model(index, dict(prepared))
        for workload in prepare_model(campaign, model, on_draft):
            prepared[workload_key(workload)] = workload
    _check_dims(campaign, prepared)
    _check_accuracy_targets(campaign, prepared)
    for workload in prepared.values():
        if campaign.serving:
            tell_of_buckets(workload, campaign.serving)
    check_graphs(campaign, prepared, {runtime.backend for runtime in campaign.runtimes})
    for workload in {it.name: it for it in prepared.values()}.values():
        with machine_faults(workload.graph, trust_ours=True):
            warn_of_other_weights(workload, campaign.quantization)  # A Ray task's log is not shown.
    return prepared


def can_stand_alone(part: Campaign, prepared: Workloads) -> bool:
    """Whether some of the models pass the checks across models. If not, a later one may help."""
    try:
        with muted(__name__, type(part.targets).__module__):
            _check_dims(part, prepared)
            _check_accuracy_targets(part, prepared)
        if part.quantization.rules:
            check_graphs(part, prepared, ())
    except InputError:
        return False
    return True


@contextmanager
def muted(*modules: str) -> Iterator[None]:
    """For warnings about some of the models, which are given once all are prepared."""
    with ExitStack() as stack:
        for each in map(logging.getLogger, modules):
            stack.callback(setattr, each, "disabled", each.disabled)
            each.disabled = True
        yield


def check_graphs(campaign: Campaign, prepared: Workloads, backends: Collection[str]) -> None:
    """Refuse rules, plans and passes that do not fit, and graphs that a backend cannot take."""
    with machine_faults(*(it.graph for it in prepared.values()), trust_ours=True):
        quantize.check(list(prepared.values()), campaign.quantization, backends)


def nothing_to_run(reasons: Mapping[str, Sequence[str]]) -> str:
    """The message for a campaign of which no device type can run anything."""
    why = "".join(f"\n  {name}, {reason}" for name, found in reasons.items() for reason in found)
    return f"No device can run anything in this campaign. Change [space] or [[runtimes]].{why}"


def _runtimes_of(campaign: Campaign, model: ModelSpec) -> list[Runtime]:
    runtimes = [it for it in campaign.runtimes if runs_model(campaign, it.name, model.name)]
    if campaign.runtimes and not runtimes:
        raise InputError(f"No runtime takes the model {model.name!r}. Add it to one's `models`.")
    return runtimes


def prepare_model(
    campaign: Campaign, model: ModelSpec, on_draft: Callable[[Workload], None] | None = None
) -> list[Workload]:
    runtimes = _runtimes_of(campaign, model)
    dims: dict[str, list[int]] = {}
    for space in [campaign.space_for(it.name) for it in runtimes] or [campaign.space]:
        for name, sizes in space.dims.items():
            dims[name] = sorted({*dims.get(name, ()), *sizes})
    logger.info("Preparing %s.", model.name)
    with activity(f"Preparing {model.name}"):
        return workloads.prepare(
            model,
            dims,
            calibration_samples=campaign.quantization.calibration_samples,
            seed=campaign.quantization.seed,
            keep_torch_module=any(capabilities(it.backend).runs_module for it in runtimes),
            on_draft=on_draft,
        )


def _check_dims(campaign: Campaign, prepared: Workloads) -> None:
    known = sorted({name for workload in prepared.values() for name in workload.dims})
    for space in (campaign.space, *campaign.runtimes):
        for name in space.dims.keys() - known:
            listing = f" Theirs are: {', '.join(known)}." if known else " Remove it."
            remedy = did_you_mean(name, known) or listing
            raise InputError(f"dims.{name}: no model has that dynamic dimension.{remedy}")


def _check_accuracy_targets(campaign: Campaign, prepared: Workloads) -> None:
    metrics = {(it.metric, it.scale) for it in prepared.values() if it.metric}
    try:
        campaign.targets.check(metrics)
    except InputError as error:
        raise InputError(f"targets.{error}") from None
    others = sorted(name for name, scale in metrics if scale != Scale())
    if others and campaign.search.recommender:
        logger.warning(
            "The recommender cannot predict %s, so it chooses trials without regard to accuracy.",
            ", ".join(others),
        )
    unscored = sorted({workload.name for workload in prepared.values() if not workload.metric})
    keys = [limit.key for limit in campaign.targets.limits() if limit.is_on_accuracy]
    if not (unscored and keys):
        return
    message = (
        f"targets.{keys[0]} cannot be met by {', '.join(unscored)}, for which no accuracy is "
        "measured. Give a trained model its `evaluation` data, or remove the target."
    )
    if len(unscored) == len(campaign.models):
        raise InputError(message)
    logger.warning("%s", message)


def _check_recommender(campaign: Campaign) -> None:
    folder = campaign.search.recommender
    if folder is not None:
        from trtfleet.recommender.model import storage

        try:
            storage.load(folder)
        except InputError as error:
            raise InputError(f"search.recommender: {error}") from None
