"""Which rows a campaign confirms, and which engines it keeps."""

import random
from unittest.mock import Mock

import pytest

from testbed.campaigns import write_campaign
from testbed.scripted import failed, slowed
from tests.search.test_campaign_loop import GRID, of
from tests.support.rows import make_row
from trtfleet import results, search
from trtfleet.search.loop.winners import Winners


def test_a_lucky_sample_does_not_win(fleet, sweep, out):
    def script(call):
        if (call.config.recipe.precision, call.config.batch_size) == ("fp32", 8):
            slowed(call.columns, 1 if call.confirming else 0.01)

    fleet.script = script
    rows = sweep("[search]\nsampler = 'grid'\nconfirm = 2")
    assert [(it.recipe.precision, it.batch_size) for it in fleet.rounds[0]] == [
        ("fp32", 8),
        ("int8", 32),
    ]
    (pick,) = results.to_rows(results.picks(rows, results.campaign_targets(out)))
    assert (pick["purpose"], pick["precision"], pick["batch_size"]) == ("confirm", "int8", 32)
    assert pick["engine_hash"] in set(of(rows, "search").engine_hash)  # The very engine.
    assert len(sweep("[search]\nsampler = 'grid'\nconfirm = 2")) == len(rows) == 11
    assert fleet.calls == []


def test_the_next_in_line_is_confirmed_when_the_leaders_fail(fleet, sweep, out):
    def script(call):
        if call.confirming and call.config.recipe.precision == "int8":
            failed(call.columns, "wrong_output")

    fleet.script = script
    rows = sweep("[search]\nsampler = 'grid'\nconfirm = 2")
    (pick,) = results.to_rows(results.picks(rows, results.campaign_targets(out)))
    assert (pick["purpose"], pick["precision"]) == ("confirm", "fp16")
    store = results.ResultStore(out)
    kept = {store.engine_contents(it)["engine_hash"] for it in store.engine_trials()}
    assert pick["engine_hash"] in kept


@pytest.mark.parametrize(
    ("table", "slowdown", "confirmed"),
    [
        ("", 1, [1, 2]),
        ("confirm = true", 1, [1, 2]),
        ("", 2, [1, 2, 3]),
        ("confirm = 3", 1, [1, 2, 3]),
    ],
)
def test_a_row_that_is_clearly_behind_is_confirmed_only_if_asked_for_or_if_it_comes_to_lead(
    fleet, sweep, table, slowdown, confirmed
):
    def script(call):
        latency_ms = {1: 1.0, 2: 1.025, 3: 1.035}[call.config.batch_size]
        latency_ms *= slowdown if call.confirming else 1
        slowed(call.columns, latency_ms / call.columns["latency_ms"])

    fleet.script = script
    space = "[space]\nprecision = 'fp16'\nbatch_size = [1, 2, 3]\n[targets]\nrank_by = 'latency'\n"
    rows = sweep(f"{space}[search]\nsampler = 'grid'\n{table}")
    assert sorted(of(rows, "confirm").batch_size) == confirmed


def test_confirmation_ends_where_every_figure_drops_under_load(fleet, sweep):
    fleet.script = lambda call: call.confirming and slowed(call.columns, 100)
    for _ in range(2):
        assert len(of(sweep("[search]\nsampler = 'grid'\nconfirm = 1"), "confirm")) == 3


@pytest.mark.parametrize("keep", ["front", "all", "none"])
def test_which_engines_are_kept(fleet, sweep, out, tmp_path, keep):
    rows = sweep(f"[search]\nsampler = 'grid'\n[storage]\nkeep_engines = '{keep}'")
    searched = of(rows, "search")
    expected = {"front": searched[searched.precision != "fp32"], "all": searched, "none": rows[:0]}
    assert results.ResultStore(out).engine_trials() == set(expected[keep].trial_id)
    for request in (call.request for call in fleet.calls if call.confirming):
        assert request.engine and request.first_row["config_id"] == request.config.config_id
    assert not any((tmp_path / "in-transit").iterdir())


def test_every_engine_of_a_wide_front_is_kept_and_no_other(fleet, sweep, out):
    def script(call):
        chance = random.Random(call.config.config_id)
        slowed(call.columns, chance.uniform(0.7, 1.3))
        call.columns["energy_mj_per_sample"] *= chance.uniform(0.7, 1.3)

    fleet.script = script
    tables = f"[space]\nbatch_size = {list(range(1, 21))}\n[targets]\nmax_accuracy_drop = 0.01\n"
    rows = sweep(tables + GRID)
    fronts = [
        results.pareto_front(rows, targets=it) for it in (None, results.campaign_targets(out))
    ]
    expected = {trial for front in fronts for trial in front.trial_id}
    assert 15 < len(expected) < 45
    assert results.ResultStore(out).engine_trials() == expected


@pytest.mark.parametrize("seed", range(3))
def test_after_each_row_the_pick_and_the_front_are_those_of_all_rows(tmp_path, seed):
    campaign = search.load_campaign(write_campaign(tmp_path, "[targets]\nmax_latency_ms = 2.5"))
    chance, winners, rows = random.Random(seed), Winners(campaign, [], set()), []
    for size in range(1, 31):  # Most take the lead, until they pass the limit.
        latency_ms = (0.5 + 0.1 * size) * chance.uniform(0.85, 1.15)
        rows.append(make_row("fp16", size, latency_ms, energy_mj_per_sample=chance.random()))
        winners.add(rows[-1])
        frame = results.to_frame(rows)
        assert winners.best["trial_id"] == results.picks(frame, campaign.targets).trial_id.item()
        assert all(map(winners.wants_engine, results.pareto_front(frame).config_id))


@pytest.mark.parametrize(
    "oddity",
    [
        {},
        {"latency_ms": 0.9},  # Level with one another.
        {"placed": True, "precision": "int8", "quantized_regions": "a"},
        {"purpose": "confirm"},
        {"calibrated": False},
        {"model": "other", "data_hash": "other"},
    ],
    ids=str,
)
def test_after_each_row_the_leaders_are_those_of_the_whole_ranking(tmp_path, oddity):
    tables = "[targets]\nrank_by = 'latency'\n[storage]\nkeep_engines = 'none'"
    campaign = search.load_campaign(write_campaign(tmp_path, tables))
    chance, winners, rows = random.Random(0), Winners(campaign, [], set()), []
    for size in range(1, 25):  # Most take the lead, by less than the noise.
        columns = {"precision": "fp16", "latency_ms": 1 - size / 300 - chance.random() / 100}
        rows.append(make_row(batch_size=size, **columns | (oddity if size % 5 == 0 else {})))
        winners.add(rows[-1])
        ranked = results.rank(results.to_frame(rows), campaign.targets)
        assert [it["trial_id"] for it in winners.picks] == list(ranked.query("rank == 1").trial_id)
        if "placed" not in oddity:  # A runner-up that it brings forward is built again.
            kept = {it["config_id"] for it in rows if winners.wants_engine(it["config_id"])}
            assert kept == set(ranked.query("rank <= 3").config_id)


def test_all_rows_are_ranked_once_for_each_change(tmp_path, monkeypatch):
    campaign = search.load_campaign(write_campaign(tmp_path, ""))
    slow, quick = make_row("fp16", 1, 1.0), make_row("fp16", 8, 2.0)
    rank = Mock(wraps=results.rank)
    monkeypatch.setattr(results, "rank", rank)
    winners = Winners(campaign, [slow, quick], set())
    assert winners.to_confirm() == [[quick]] and rank.call_count == 1
    confirmed = make_row("fp16", 8, 2.0, purpose="confirm")
    winners.add(confirmed)
    assert winners.to_confirm() == []
    winners.review(final=True)
    assert winners.best == confirmed and rank.call_count == 2
