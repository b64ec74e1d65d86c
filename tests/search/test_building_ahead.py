"""What the driver tells a card of its coming trials."""

import json
import threading
from collections import Counter
from dataclasses import replace

import pytest

from testbed.campaigns import write_campaign
from testbed.scripted import station
from testbed.servers import wait_until
from tests.search.test_campaign_loop import GRID, assert_each_once
from trtfleet import quantize, search
from trtfleet.search.loop.device_search import DeviceSearch

SPACE = GRID + "anchors = 0\n[space]\nprecision = 'fp32'\nbatch_size = [1, 2, 3, 4, 5, 6]\n"


def compiling(card):
    plain = station("T4", card)
    return replace(plain, runtimes=(replace(plain.runtimes[0], builds_on_cpu=True),))


def test_cards_split_what_they_build_ahead_and_then_run_it(fleet, sweep):
    fleet.stations = [compiling("0"), compiling("1")]
    in_step = threading.Barrier(2, timeout=60)
    fleet.script = lambda call: in_step.wait()
    assert_each_once(sweep(SPACE + "cuda_graph = true"), 6)
    told = {(card, it.config) for card, _, upcoming in fleet.announced for it in upcoming}
    assert set(Counter(card for card, _ in told)) == {"T4-0", "T4-1"}
    assert len(told) == len({config for _, config in told}) == 4
    assert told < {(call.card, call.config) for call in fleet.calls}


def test_a_grid_runs_in_the_order_in_which_its_card_builds(fleet, sweep):
    fleet.stations = [compiling("0")]
    sweep(GRID + "[space]\nprecision = ['fp32', 'fp16', 'int8']\nbatch_size = [1, 2, 3, 4]")
    following = zip(fleet.announced, fleet.announced[1:], strict=False)
    pairs = [(upcoming[0], request) for (*_, upcoming), (_, request, _) in following if upcoming]
    assert len(pairs) >= 9 and all(told.config == ran.config for told, ran in pairs)


def test_a_card_that_is_building_hears_once_of_a_graph_that_was_not_ready(
    fleet, sweep, monkeypatch
):
    is_building, rewrite = threading.Event(), quantize.rewrite

    def in_turn(workload, recipe, *others):
        assert recipe.precision == "fp32" or is_building.wait(60)
        return rewrite(workload, recipe, *others)

    def script(call):
        if not is_building.is_set():
            call.slot.stage = "building"
            is_building.set()
            wait_until(lambda: call.slot.told_late, "word of the second graph")

    monkeypatch.setattr(quantize, "rewrite", in_turn)
    fleet.stations, fleet.script = [compiling("0")], script
    assert_each_once(sweep(GRID + "[space]\nprecision = ['fp32', 'fp16']\nbatch_size = 1"), 2)
    (requests,) = fleet.calls[0].slot.told_late
    assert [it.config.recipe.precision for it in requests] == ["fp32", "fp16"]


def test_a_second_card_measures_its_anchor_before_its_share_of_a_grid(fleet, sweep):
    fleet.stations = [compiling("0"), compiling("1")]
    in_step = threading.Barrier(2, timeout=60)
    fleet.script = lambda call: len(fleet.calls) <= 16 and in_step.wait()
    rows = sweep(GRID + f"[space]\nprecision = 'fp32'\nbatch_size = {list(range(1, 25))}")
    (anchor,) = rows[rows.purpose == "anchor"].itertuples()
    sizes = [call.config.batch_size for call in fleet.calls if call.card == anchor.device_uuid]
    assert sizes.index(anchor.batch_size) < 8


@pytest.mark.parametrize(("parallel_builds", "waiting", "told"), [(None, 4, 3), (1, 2, 0)])
def test_a_learning_sampler_is_asked_only_far_enough_ahead_to_hide_a_build(
    fleet, tmp_path, out, monkeypatch, parallel_builds, waiting, told
):
    asked, add = [], DeviceSearch._add
    monkeypatch.setattr(DeviceSearch, "_add", lambda *it: asked.append(add(*it)))
    fleet.stations = [compiling("0")]
    fleet.script = lambda call: wait_until(lambda: len(asked) > waiting, "the queue to fill")
    path = write_campaign(tmp_path, SPACE.replace("'grid'", "'tpe'") + "cuda_graph = true")
    if parallel_builds:
        path.write_text(path.read_text() + f"parallel_builds = {parallel_builds}")
    assert_each_once(search.run(path, out), 6)
    assert max(len(upcoming) for *_, upcoming in fleet.announced) == told


def test_a_build_ahead_that_takes_down_the_actor_costs_no_other_row(fleet, sweep):
    def script(call):
        _, request, upcoming = fleet.announced[-1]
        if any(it.config.batch_size == 6 for it in (request, *upcoming)):
            fleet.join(call.slot.device_info)
            fleet.lose(call.slot)

    fleet.stations, fleet.script = [compiling("0")], script
    rows = sweep(SPACE + "cuda_graph = true\n[hardware]\nmax_failures = 100")
    assert list(rows[rows.status != "ok"].batch_size) == [6] and len(rows) == 6


def test_no_more_graphs_are_sent_ahead_than_a_node_is_asked_to_hold(fleet, sweep, monkeypatch):
    monkeypatch.setattr("trtfleet.search.loop.trial_queue.folder_bytes", lambda folder: 1500 << 20)
    fleet.stations = [compiling("0")]
    assert_each_once(sweep(SPACE + "cuda_graph = true"), 6)
    assert max(len(upcoming) for *_, upcoming in fleet.announced) == 2


def test_other_runtimes_hear_only_of_trials_that_share_their_engine(fleet, sweep):
    assert_each_once(sweep(SPACE + "cuda_graph = [true, false]"), 12)
    pairs = [(request, it) for _, request, upcoming in fleet.announced for it in upcoming]
    assert len(pairs) == 6
    for request, twin in pairs:
        assert twin.config == replace(request.config, cuda_graph=not request.config.cuda_graph)


def test_a_card_is_charged_the_time_that_builds_held_it(fleet, sweep, out, monkeypatch):
    measure = fleet.run
    fleet.script = lambda call: call.columns.update(build_s=100.0)
    monkeypatch.setattr(fleet, "run", lambda *it: replace(measure(*it), card_build_s=0.001))
    assert set(sweep(SPACE).build_s) == {100.0}
    (run,) = json.loads((out / "campaign.json").read_text())["time_use"]
    assert run["cards"][0]["build_s"] == 0.006


def test_a_trial_knows_the_campaigns_targets(fleet, sweep):
    sweep(SPACE + "[targets]\nmax_accuracy_drop = 0.02")
    assert {call.request.targets.max_accuracy_drop for call in fleet.calls} == {0.02}
