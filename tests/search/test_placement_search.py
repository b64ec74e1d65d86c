"""The placement search, on GPUs whose time and error follow from the graph that they are given."""

import functools
import json
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from testbed.campaigns import write_model
from testbed.scripted import station, stored_studies
from tests.support.placed_models import quantized, write_net
from trtfleet import report, results, search
from trtfleet.quantize import make_recipe
from trtfleet.quantize.layers import QUANTIZED
from trtfleet.recommender import recommend
from trtfleet.records.config import OFF_AT_ZERO, Config, Recipe
from trtfleet.records.layers import Layer
from trtfleet.records.quantization import QuantizationSettings
from trtfleet.records.targets import Targets
from trtfleet.search.loop.placement import Ground, next_placement
from trtfleet.search.loop.placement_phase import PlacementPhase
from trtfleet.search.space.configurations import DeviceSpace, family_of
from trtfleet.search.space.placements import parent_of, with_share

CAMPAIGN = """
[space]
precision = ["fp16", "int8"]
batch_size = [8]
[targets]
max_accuracy_drop = 0.01
[search]
anchors = 0
"""
# What quantizing each region adds to the 10 ms of the float engine.
VIT_MS = {"stem": 0.0, "projections": -1.0, "attention": 4.0, "mlp": -2.0, "head": 0.1}
RESNET_MS = {"stem": -1.0, "body": -4.0, "residual": -0.5, "head": 0.0}


@pytest.fixture
def sweep(sweep, tmp_path):
    for name in ("vit", "resnet"):
        write_net(tmp_path, name)
    return sweep


def behave(fleet, added_ms, drops=(), margin=0.002, profiled=False, build_s=10.0):
    """`drops` is the accuracy that quantizing a region or a node costs."""
    regions = {}

    def script(call):
        regions.update(call.request.graph.regions)
        nodes = quantized(call) & regions.keys()
        counts, sizes = Counter(map(regions.get, nodes)), Counter(regions.values())
        latency_ms = 10 + sum(added_ms[it] * counts[it] / sizes[it] for it in counts)
        drop = sum(dict(drops).get(it, 0) for it in {*nodes, *counts})
        call.columns.update(
            latency_ms=latency_ms,
            throughput_per_s=1000 * call.config.batch_size / latency_ms,
            accuracy=0.8 - drop,
            accuracy_drop=drop,
            accuracy_drop_high=drop + margin,
            output_error=math.sqrt(drop),
            build_s=build_s,
        )
        call.layers = ()
        if profiled:
            # The float trial may come first, so its layers take their names from the graph.
            asked = call.request.graph.requested_precisions
            extra_ms = {it: added_ms[regions[it]] / sizes[regions[it]] for it in nodes}
            call.layers = tuple(
                Layer(it, onnx_nodes=(it,), time_ms=2 + extra_ms.get(it, 0)) for it in asked
            )

    fleet.script = script


def placed(rows):
    configs = map(json.loads, rows[rows.purpose == "placement"].config)
    return [("+".join(it.get("float_regions", ())), it.get("keep_float_share")) for it in configs]


def pick(out):
    rows = results.load_results(out)
    (row,) = results.to_rows(results.picks(rows, results.campaign_targets(out)))
    return row


def test_a_region_stays_quantized_only_where_the_engine_is_faster_for_it(
    fleet, sweep, out, tmp_path
):
    behave(fleet, VIT_MS)
    rows = sweep(CAMPAIGN, ["vit"])
    assert len(placed(rows)) == 5
    best = pick(out)
    assert (best["quantized_regions"], best["latency_ms"]) == ("mlp,projections", 7.0)
    assert best["purpose"] == "confirm" and best["placed"]
    assert all(it.request.engine for it in fleet.calls if it.confirming)
    assert report.export(out, tmp_path / "shipped")["row"]["trial_id"] == best["trial_id"]
    assert len(stored_studies(out)["T4"].trials) == 2 + 5

    assert sweep(CAMPAIGN, ["vit"]).outdated.isna().all() and not fleet.calls
    rows = sweep(CAMPAIGN.replace(', "int8"', ""), ["vit"])
    assert list(rows.outdated.notna()) == list(rows.precision == "int8")
    assert sweep(CAMPAIGN, ["vit"]).outdated.isna().sum() == len(rows) and not fleet.calls


def test_an_error_within_the_fastest_region_is_met_layer_by_layer(fleet, sweep, out):
    behave(fleet, RESNET_MS, profiled=True)
    by_region = fleet.script

    def script(call):
        by_region(call)
        if quantized(call) and not call.config.recipe.keep_float_share:
            call.columns.update(accuracy_drop=0.03, accuracy_drop_high=0.04, output_error=0.2)

    fleet.script = script
    rows = sweep(CAMPAIGN, ["resnet"])
    assert placed(rows)[-1] == ("", 0.05) and pick(out)["latency_ms"] < 6
    assert sweep(CAMPAIGN, ["resnet"]).outdated.isna().all() and not fleet.calls
    rows = sweep(CAMPAIGN + "[quantization]\nsensitivity_samples = 4", ["resnet"])
    assert set(rows[rows.outdated.notna()].config_id) == {rows.config_id[len(placed(rows))]}


def test_profiles_save_builds_and_a_placement_that_may_be_lucky_does_not_win(fleet, sweep, out):
    behave(fleet, VIT_MS, {"mlp": 0.008}, margin=0.005, profiled=True)
    rows = sweep(CAMPAIGN + "confirm = 0", ["vit"])
    assert placed(rows)[0] == ("attention+head+stem", None) and rows.latency_ms.min() == 7.0
    assert (pick(out)["quantized_regions"], pick(out)["latency_ms"]) == ("projections", 9.0)
    assert recommend(out, method="measured").trial_id[0] == pick(out)["trial_id"]


def test_each_budget_bounds_it_and_a_larger_one_goes_on(fleet, sweep, caplog):
    behave(fleet, VIT_MS, build_s=100.0)
    tables = CAMPAIGN + "confirm = 0\n"
    assert len(placed(sweep(tables + "trials = 3", ["vit"]))) == 1
    assert "search.trials is spent" in caplog.text
    assert len(sweep(tables.replace("[8]", "[4, 8]") + "trials = 3", ["vit"])) == 3
    assert len(placed(sweep(tables + "minutes = 1e-9", ["vit"]))) == 1
    assert len(placed(sweep(tables, ["vit"]))) == 2 and "placement_minutes" in caplog.text


def test_the_float_row_is_measured_where_the_sampler_passed_it_over(fleet, sweep, out, monkeypatch):
    monkeypatch.setattr("trtfleet.records.campaign_tables._DEFAULT_TRIALS", 1)
    behave(fleet, dict.fromkeys(RESNET_MS, 0.5), profiled=True)
    tables = CAMPAIGN.replace('"fp16", "int8"', '"int8", "fp16"').replace("= 0\n", "= 1\n")
    rows = sweep(tables + "confirm = 0", ["resnet"])
    assert list(zip(rows.purpose, rows.precision, strict=True)) == [
        ("search", "int8"),
        ("search", "fp16"),
    ]
    assert pick(out)["precision"] == "fp16"


def test_a_tie_goes_to_the_float_row_which_gets_its_engine_back(fleet, sweep, out, tmp_path):
    behave(fleet, dict.fromkeys(VIT_MS, 0.0) | {"mlp": -0.2})
    rows = sweep(CAMPAIGN + "confirm = 0", ["vit"])
    assert rows.latency_ms.min() == 9.8 and pick(out)["precision"] == "fp16"
    report.export(out, tmp_path / "shipped")


def simulated(config, added_ms, drops=(), margin=0.002):
    regions = set(added_ms) - set(config.recipe.float_regions) if config.recipe.calibrator else ()
    latency_ms = 10 + sum(added_ms[it] for it in regions)
    drop = sum(dict(drops).get(it, 0) for it in regions)
    is_placed = bool(config.recipe.float_regions or config.recipe.keep_float_share)
    return {
        **config.columns(),
        "trial_id": config.config_id,
        "status": "ok",
        "timer": "cuda_events",
        "purpose": "placement" if is_placed else "search",
        "placed": is_placed,
        "latency_ms": latency_ms,
        "throughput_per_s": 1 / latency_ms,
        "accuracy": 0.8 - drop,
        "accuracy_drop": drop,
        "accuracy_drop_high": drop + margin,
        "output_error": math.sqrt(drop),
        "quantized_regions": ",".join(sorted(regions)),
    }


FLOAT = Config("net", "trt", Recipe("fp16"), 8)
START = replace(FLOAT, recipe=make_recipe(QuantizationSettings(), "int8"))
TARGETS = Targets(max_accuracy_drop=0.01)


def replayed(added_ms, drops=(), profiled=False):
    """Every row of a search, and its pick."""
    rows = {it: simulated(it, added_ms, drops) for it in (FLOAT, START)}
    savings_ms = {name: -it for name, it in added_ms.items() if profiled and name != "residual"}
    share = functools.partial(with_share, QuantizationSettings())
    ground = Ground(START, rows, rows[FLOAT], TARGETS.limits(), savings_ms, share)
    while config := next_placement(ground):
        rows[config] = simulated(config, added_ms, drops)
    (best,) = results.to_rows(results.picks(results.to_frame(rows.values()), TARGETS))
    return list(rows.values()), best


@pytest.mark.parametrize(("profiled", "builds"), [(True, 0), (False, 4)])
def test_where_no_region_gains_the_float_row_wins(profiled, builds):
    rows, best = replayed(dict.fromkeys(VIT_MS, 0.5) | {"mlp": -0.1}, profiled=profiled)
    assert (len(rows) - 2, best["precision"]) == (builds, "fp16")


def test_accuracy_is_regained_where_it_costs_least():
    _, best = replayed(RESNET_MS, {"stem": 0.006, "residual": 0.007, "body": 0.005})
    assert (best["quantized_regions"], best["latency_ms"]) == ("body", 6.0)


@pytest.mark.parametrize("seed", range(8))
def test_with_accuracy_to_spare_it_comes_within_the_noise_of_the_best(seed):
    added_ms = dict(zip(VIT_MS, np.random.default_rng(seed).uniform(-1.5, 1.5, 5), strict=True))
    rows, best = replayed(added_ms, profiled=seed % 2)
    least_ms = 10 + sum(min(it, 0) for it in added_ms.values())
    assert best["latency_ms"] <= min(least_ms * 1.03**2, 10) and len(rows) <= 2 + len(added_ms)


@pytest.mark.parametrize(
    ("device", "tables", "margin", "is_on"),
    [
        ("T4", {"targets": TARGETS}, 0.002, True),
        ("T4", {"targets": TARGETS}, 0.02, False),  # Too few samples for any placement to pass.
        ("T4", {"targets": TARGETS, "search": {"placement_minutes": 0}}, 0.002, False),
        ("T4", {}, 0.002, False),
        ("CPU", {"targets": TARGETS}, 0.002, False),
        ("CPU", {"search": {"placement_minutes": 1}}, 0.002, True),
    ],
)
def test_where_it_is_on(tmp_path, device, tables, margin, is_on):
    campaign = search.load_campaign(write_model(tmp_path), tables)
    space = DeviceSpace({family_of(it): [it] for it in (FLOAT, START)})
    phase = PlacementPhase(campaign, station(device).device, space, results.ResultStore(tmp_path))
    for config in space:
        phase.note(config, simulated(config, RESNET_MS, margin=margin))
    assert bool(phase.next_for("net")) == is_on


@pytest.mark.parametrize("precision", QUANTIZED)
def test_a_share_changes_nothing_else_in_a_recipe(precision):
    settings = QuantizationSettings(seed=1, sensitivity_samples=4)
    for choices in ({}, dict.fromkeys(OFF_AT_ZERO, 0.0)):
        recipe = make_recipe(settings, precision, **choices)
        mixed = with_share(settings, recipe, 0.1)
        assert mixed == make_recipe(settings, precision, **choices | {"keep_float_share": 0.1})
        assert parent_of(settings, replace(mixed, float_regions=("head",)), [recipe]) == recipe
