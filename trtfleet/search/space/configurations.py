"""Every distinct configuration that one device type can run, and what it cannot."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from trtfleet import quantize
from trtfleet.records.campaign import Campaign
from trtfleet.records.capabilities import capabilities
from trtfleet.records.config import RECIPE_DIMENSIONS, RUNTIME_OPTIONS, Config, Recipe
from trtfleet.records.errors import InputError
from trtfleet.records.io_types import where_they_apply
from trtfleet.records.runtimes import DeviceInfo, RuntimeInfo, why_unsupported
from trtfleet.records.space import Space
from trtfleet.records.workload import Workload
from trtfleet.results.ranking import FLOAT_PRECISIONS
from trtfleet.search.space.placements import parent_of
from trtfleet.serving.lengths import bucket_shares

# The space is held in memory, so that no configuration is ever proposed twice.
MAX_CONFIGURATIONS = 250_000

Dims = tuple[tuple[str, int], ...]
Workloads = Mapping[tuple[str, Dims], Workload]
Subject = tuple[str, Dims, str]  # A model, its dimensions and a runtime.
# A model, its dimensions, a runtime and a recipe: configurations that share one rewritten graph.
Family = tuple[str, Dims, str, Recipe]


class _Sizes(NamedTuple):
    batch_size: int
    batch_sizes: tuple[int, ...] = ()
    buckets: tuple[int, ...] = ()


def workload_key(workload: Workload) -> tuple[str, Dims]:
    return workload.name, tuple(sorted(workload.dims.items()))


def subject_of(config: Config) -> Subject:
    return config.model, config.dims, config.runtime


def family_of(config: Config) -> Family:
    return config.model, config.dims, config.runtime, config.recipe


@dataclass
class DeviceSpace:
    """The space of one device type."""

    families: dict[Family, list[Config]] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)  # What was asked for and cannot run, and why.

    def __iter__(self) -> Iterator[Config]:
        return itertools.chain.from_iterable(self.families.values())

    def __len__(self) -> int:
        return sum(map(len, self.families.values()))

    def __contains__(self, config: object) -> bool:
        return config in self._members

    @cached_property
    def _members(self) -> frozenset[Config]:
        return frozenset(self)

    def float_twin(self, config: Config, on_gpu: bool) -> Config | None:
        """The same in the float precision that is to be beaten, if the space has one."""
        for precision in FLOAT_PRECISIONS if on_gpu else reversed(FLOAT_PRECISIONS):
            for recipe in self._dense_recipes.get(precision, ()):
                if (twin := replace(config, recipe=recipe)) in self:
                    return twin
        return None

    @cached_property
    def _dense_recipes(self) -> dict[str, list[Recipe]]:
        found = defaultdict(list)
        for recipe in dict.fromkeys(
            family[3] for family in self.families if not family[3].sparsity
        ):
            found[recipe.precision].append(recipe)
        return found

    def typical(self, family: Family) -> Config:
        """The family's configuration at its middle batch size and its first other options."""
        members = self.families[family]
        sizes = sorted({config.batch_size for config in members})
        return next(config for config in members if config.batch_size == sizes[len(sizes) // 2])


def recipes_of(campaign: Campaign, space: Space) -> list[Recipe]:
    """The distinct recipes that a `[space]` table spans."""
    choices = {key: values for key in RECIPE_DIMENSIONS if (values := getattr(space, key))}
    _check_size(math.prod(map(len, choices.values())))
    picks = (dict(zip(choices, pick, strict=True)) for pick in itertools.product(*choices.values()))
    return list(dict.fromkeys(quantize.make_recipe(campaign.quantization, **it) for it in picks))


def runs_model(campaign: Campaign, runtime_name: str, model: str) -> bool:
    """Whether the campaign gives a model to a runtime."""
    chosen = next((it.models for it in campaign.runtimes if it.name == runtime_name), ())
    return not chosen or model in chosen


def _own_recipes(recipes: Sequence[Recipe], workload: Workload, backend: str) -> list[Recipe]:
    if workload.fixed_precision:
        return [Recipe(workload.fixed_precision)]
    if capabilities(backend).runs_module:
        own = (replace(it, input_type=None, output_type=None) for it in recipes)
    else:
        own = (where_they_apply(it, workload) for it in recipes)
    return list(dict.fromkeys(own))


def _sizes(campaign: Campaign, space: Space, workload: Workload) -> list[_Sizes]:
    """An engine for each batch size; under `[serving]`, one engine for them all."""
    fixed = workload.fixed_batch_size
    batch_sizes = [fixed] if fixed else list(dict.fromkeys(space.batch_size))
    if not campaign.serving:
        return list(map(_Sizes, batch_sizes))
    buckets = tuple(filter(None, bucket_shares(workload, campaign.serving)))
    return [_Sizes(max(batch_sizes), tuple(sorted(batch_sizes)), buckets)]


def device_space(campaign: Campaign, workloads: Workloads, device_info: DeviceInfo) -> DeviceSpace:
    """What `campaign` can run on a device. An option that does not apply makes no new point."""
    result = DeviceSpace()
    left_out: dict[str, None] = {}
    size = 0
    for runtime in device_info.runtimes:
        space = campaign.space_for(runtime.name)
        recipes = recipes_of(campaign, space)
        for (model, dims), workload in workloads.items():
            wanted = all(value in space.dims.get(name, [value]) for name, value in dims)
            if not (wanted and runs_model(campaign, runtime.name, model)):
                continue
            if capabilities(runtime.backend).runs_module and workload.torch_module is None:
                left_out[f"{runtime.name}: {model} has no PyTorch module"] = None
                continue
            if campaign.serving and not runtime.max_instances:
                left_out[f"{runtime.name}: it cannot be measured as a server"] = None
                continue
            if any(it.input_type == "uint8" for it in recipes) and not workload.pixel_input:
                left_out[f"{runtime.name}: uint8 inputs need pictures as {model}'s data"] = None
            variants = _variants(space, runtime, _sizes(campaign, space, workload))
            for recipe in _own_recipes(recipes, workload, runtime.backend):
                if reason := why_unsupported(recipe, runtime, device_info.device):
                    left_out[f"{runtime.name}: {reason}"] = None
                    continue
                size += len(variants)
                _check_size(size)
                result.families[model, dims, runtime.name, recipe] = [
                    Config(model, runtime.name, recipe, dims=dims, **variant)
                    for variant in variants
                ]
    result.left_out = list(left_out)
    return result


class Membership:
    """What lies outside a campaign's space on every device, and so needs none to tell."""

    def __init__(self, campaign: Campaign, workloads: Workloads) -> None:
        self._campaign, self._workloads = campaign, workloads
        self._spaces = cache(campaign.space_for)
        self._recipes, self._sizes = cache(self._find_recipes), cache(self._find_sizes)

    def parent(self, config: Config) -> Config:
        """The configuration from which the placement search would make `config`."""
        recipes = self._recipes(config.runtime, config.model, config.dims)
        return replace(
            config, recipe=parent_of(self._campaign.quantization, config.recipe, recipes)
        )

    def why_subject_is_outside(self, config: Config) -> str | None:
        """As `why_outside`, by its model, its runtime and its dims alone."""
        campaign, space = self._campaign, self._spaces(config.runtime)
        if all(model.name != config.model for model in campaign.models):
            return f"the model {config.model!r} has left the campaign"
        names = [it.name for it in campaign.runtimes] or [config.runtime]
        if config.runtime not in names or not runs_model(campaign, config.runtime, config.model):
            return f"the runtime {config.runtime!r} no longer runs {config.model!r}"
        workload = self._workloads.get((config.model, config.dims))
        if not (workload and all(n in space.dims.get(name, [n]) for name, n in config.dims)):
            return "the dims are no longer in [space]"
        return None

    def why_outside(self, config: Config) -> str | None:
        if reason := self.why_subject_is_outside(config):
            return reason
        campaign, space = self._campaign, self._spaces(config.runtime)
        workload = self._workloads[config.model, config.dims]
        recipes = self._recipes(config.runtime, config.model, config.dims)
        if not workload.fixed_precision and config.recipe not in recipes:
            plain = {replace(it, settings_hash=None, passes=()) for it in recipes}
            if replace(config.recipe, settings_hash=None, passes=()) in plain:
                return "[quantization], or a file that it names, has changed"
            return "the precision or its options are no longer in [space]"
        sizes = self._sizes(config.runtime, config.model, config.dims)
        if bool(campaign.serving) != bool(config.batch_sizes):
            return f"the campaign {'now has' if campaign.serving else 'no longer has'} [serving]"
        if (config.batch_size, config.batch_sizes) not in (it[:2] for it in sizes):
            return "the batch_size is no longer in [space]"
        if config.buckets != sizes[0].buckets:
            return "the lengths are now padded to other buckets"
        for key in RUNTIME_OPTIONS:
            if getattr(config, key) not in (None, *getattr(space, key)):
                return f"the {key} is no longer in [space]"
        return None

    def _find_recipes(self, runtime: str, model: str, dims: Dims) -> set[Recipe]:
        recipes = recipes_of(self._campaign, self._spaces(runtime))
        backend = next((it.backend for it in self._campaign.runtimes if it.name == runtime), "")
        workload = self._workloads.get((model, dims))
        return set(_own_recipes(recipes, workload, backend) if workload else recipes)

    def _find_sizes(self, runtime: str, model: str, dims: Dims) -> list[_Sizes]:
        return _sizes(self._campaign, self._spaces(runtime), self._workloads[model, dims])


def _variants(space: Space, runtime: RuntimeInfo, sizes: list[_Sizes]) -> list[dict[str, Any]]:
    choices: dict[str, Sequence[Any]] = {
        key: list(dict.fromkeys(values))
        for key in RUNTIME_OPTIONS
        if key in runtime.options and (values := getattr(space, key))
    }
    _check_size(math.prod(map(len, [*choices.values(), sizes])))
    picks = itertools.product(*choices.values(), sizes)
    return [dict(zip(choices, pick, strict=True), **own._asdict()) for *pick, own in picks]


def _check_size(size: int) -> None:
    if size > MAX_CONFIGURATIONS:
        raise InputError(
            f"[space] spans more than {MAX_CONFIGURATIONS:,} configurations for one device type. "
            "Shorten its lists, or split the campaign."
        )
