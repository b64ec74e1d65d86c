"""What the driver does with a fleet: budgets, faults, anchors, winners and engines."""

import json
import signal
import threading
import time
from collections import Counter

import pytest
from optuna.trial import TrialState

from testbed.campaigns import write_model
from testbed.scripted import failed, slowed, station, stored_studies
from trtfleet import cluster, quantize, results, search
from trtfleet.records.errors import InputError, TrialError, TrtfleetError
from trtfleet.records.files import hash_json

GRID = "[search]\nsampler = 'grid'\nconfirm = 0\n"


def of(rows, purpose):
    return rows[rows.purpose == purpose]


def wait_for_rewrites():
    for thread in threading.enumerate():
        if thread.name == "trtfleet-rewrite":
            thread.join(60)


def assert_each_once(rows, count):
    searched = of(rows, "search")
    assert len(searched) == len(searched.drop_duplicates(["device_type", "config_id"])) == count


def test_every_card_of_every_type_works_at_once(fleet, sweep, out):
    fleet.stations = [station("T4", "0"), station("T4", "1"), station("A100")]
    together = threading.Barrier(3, timeout=60)
    started = set()

    def script(call):
        if call.card not in started:
            started.add(call.card)
            together.wait()

    fleet.script = script
    rows = sweep(GRID + "[space]\nprecision = ['fp32', 'fp16', 'bf16']")
    assert_each_once(rows, 6 + 9)
    assert set(rows[rows.precision == "bf16"].device_type) == {"A100"}
    assert {name: len(it.trials) for name, it in stored_studies(out).items()} == {
        "T4": 6,
        "A100": 9,
    }
    assert sorted(fleet.released) == ["A100-0", "T4-0", "T4-1"]
    assert len(fleet.rewrites) == 2 + 3  # One for each recipe and target.


def test_a_gpu_has_its_next_graphs_rewritten_while_it_works(fleet, sweep):
    def script(call):
        deadline = time.monotonic() + 60
        while len(fleet.rewrites) < 3:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    fleet.script = script
    assert_each_once(sweep(GRID), 9)


def test_a_cpu_never_measures_beside_a_rewrite(fleet, sweep):
    def script(call):
        before = len(fleet.rewrites)
        time.sleep(0.05)
        assert len(fleet.rewrites) == before == len({it.config.recipe for it in fleet.calls})

    fleet.stations, fleet.script = [station("CPU")], script
    assert_each_once(sweep(GRID + "trials = 4"), 4)


def test_anchors_meet_every_type_and_card_and_flag_a_slow_one(fleet, sweep, out, caplog):
    fleet.stations = [station("T4", card) for card in "012"] + [station("A100")]
    fleet.script = lambda call: call.card == "T4-2" and slowed(call.columns, 1.3)
    rows = sweep("[search]\ntrials = 4\n[space]\nprecision = ['bf16', 'fp16', 'int8']")
    anchors = set(of(rows, "anchor").config_id)
    assert len(anchors) == 2 and len(of(rows, "anchor")) == 4
    for _, measured in rows[rows.config_id.isin(anchors)].groupby("config_id"):
        cards = measured[measured.purpose != "confirm"].device_uuid
        assert sorted(cards) == ["A100-0", "T4-0", "T4-1", "T4-2"]
    assert "T4 on host-2 (T4-2) takes 30% longer" in caplog.text
    slow = json.loads((out / "campaign.json").read_text())["slow_cards"]
    assert slow == {"T4": [{"device_uuid": "T4-2", "host": "host-2", "slowdown": 1.3}]}
    assert "T4-2" not in set(of(rows, "confirm").device_uuid)


def test_a_lost_trial_runs_elsewhere_and_is_written_once(fleet, sweep, out):
    fleet.stations = [station("T4", "0"), station("T4", "1")]
    lost = []

    def script(call):
        if not lost:
            lost.append(call)
            fleet.lose(call.slot)

    fleet.script = script
    rows = sweep(GRID)
    assert_each_once(rows, 9)
    assert set(rows.status) == {"ok"} and lost[0].card not in set(rows.device_uuid)
    states = Counter(trial.state for trial in stored_studies(out)["T4"].trials)
    assert states == {TrialState.COMPLETE: 9, TrialState.FAIL: 1}


def test_a_configuration_that_takes_down_every_actor_gets_a_row(fleet, sweep):
    def script(call):
        if (call.config.recipe.precision, call.config.batch_size) == ("int8", 32):
            fleet.join(call.slot.device_info)
            fleet.lose(call.slot)

    fleet.script = script
    rows = sweep(GRID)
    assert_each_once(rows, 9)
    (error,) = rows[rows.status == "crashed"].error
    assert "lost 5 times" in error


def test_a_type_that_joins_late_gets_its_own_study(fleet, sweep):
    fleet.script = lambda call: len(fleet.calls) == 3 and fleet.join(station("A100"))
    assert_each_once(sweep(GRID), 18)


def test_a_type_that_has_left_does_not_hold_up_the_others(fleet, sweep, caplog):
    fleet.stations = [station("T4"), station("A100")]
    fleet.script = lambda call: call.card == "T4-0" and fleet.lose(call.slot)
    assert set(sweep(GRID + "[hardware]\nrejoin_s = 0").device_type) == {"A100"}
    assert "No working T4 was left" in caplog.text
    fleet.script = lambda call: None
    assert_each_once(sweep(GRID), 18)


def test_a_type_is_waited_for(fleet, sweep):
    def script(call):
        if len(fleet.calls) == 2:
            threading.Timer(0.7, fleet.join, [station("T4", "new")]).start()
            fleet.lose(call.slot)

    fleet.script = script
    assert_each_once(sweep(GRID), 9)


def test_a_card_that_keeps_failing_is_set_aside(fleet, sweep, caplog):
    def script(call):
        if call.card == "T4-bad":
            failed(call.columns, "crashed", "Xid 79")
        elif len(fleet.calls) == 1:
            fleet.join(station("T4", "bad"))
        else:
            deadline = time.monotonic() + 60
            while "T4-bad" not in fleet.released and time.monotonic() < deadline:
                time.sleep(0.01)

    fleet.script = script
    rows = sweep(GRID + "anchors = 0")
    assert_each_once(rows, 9)
    assert 3 <= Counter(rows.status)["crashed"] <= 6
    assert "(T4-bad) failed" in caplog.text and "set aside. The last error: Xid 79" in caplog.text


def test_a_run_of_bad_configurations_costs_their_rows_and_not_the_card(fleet, sweep, caplog):
    faults = iter(["ok", "timeout", "crashed", "out_of_memory"])

    def script(call):
        if (status := next(faults, "ok")) != "ok":
            failed(call.columns, status)

    fleet.script = script
    rows = sweep(GRID)
    assert len(rows) == 9 and Counter(rows.status)["ok"] == 6
    assert len(fleet.calls) == 10  # The probe leaves no row.
    assert "set aside" not in caplog.text


def test_a_campaign_with_no_working_card_says_so(fleet, sweep):
    fleet.script = lambda call: failed(call.columns, "crashed")
    with pytest.raises(TrtfleetError, match="No working T4 was left"):
        sweep(GRID)
    assert len(fleet.calls) == 6


def test_a_space_that_no_device_can_run_is_bad_input(sweep):
    with pytest.raises(InputError, match="fp8 needs compute capability"):
        sweep("[space]\nprecision = 'fp8'")


@pytest.mark.parametrize(
    ("error", "status"),
    [(TrialError("unsupported", "odd"), "unsupported"), (KeyError("odd"), "build_failed")],
)
def test_a_failed_rewrite_is_a_row(sweep, monkeypatch, out, error, status):
    def on_cpu(function, workload, recipe, *rest, is_brief):
        if recipe.precision == "int8":
            raise error
        return quantize.rewrite(workload, recipe, *rest)

    monkeypatch.setattr(cluster, "on_cpu", on_cpu)
    rows = sweep(GRID)
    assert_each_once(rows, 9)
    bad = rows[rows.precision == "int8"]
    assert set(bad.status) == {status} and bad.error.str.contains("odd").all()
    pruned = stored_studies(out)["T4"].get_trials(states=[TrialState.PRUNED])
    assert [trial.user_attrs["error"] for trial in pruned] == list(bad.error)


def test_a_full_disk_ends_the_run_and_costs_no_row(fleet, sweep, monkeypatch):
    def on_cpu(*_, is_brief):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(cluster, "on_cpu", on_cpu)
        with pytest.raises(TrtfleetError, match="No space left"):
            sweep(GRID)
    assert list(sweep(GRID).status) == ["ok"] * 9


def test_null_energy_drops_the_objective_for_that_study_alone(fleet, sweep, out, caplog):
    fleet.stations = [station("RTX4060"), station("T4")]
    fleet.script = lambda it: (
        it.card == "RTX4060-0" and it.columns.update(energy_mj_per_sample=None)
    )
    assert_each_once(sweep("[search]\ntrials = 6"), 12)
    studies = stored_studies(out)
    assert studies["RTX4060"].metric_names == ["latency_ms", "throughput_per_s", "accuracy"]
    assert studies["T4"].metric_names[-1] == "energy_mj_per_sample"
    assert [it.state for it in studies["RTX4060"].trials] == [TrialState.COMPLETE] * 6
    assert caplog.text.count("RTX4060: energy is not measured") == 1


def test_a_budget_in_minutes_counts_over_every_run(fleet, sweep):
    fleet.script = lambda call: time.sleep(0.2)
    tables = f"[space]\nprecision = 'fp32'\nbatch_size = {list(range(1, 200))}\n{GRID}"
    first = len(sweep(tables + "minutes = 0.02"))
    assert first <= 7
    assert len(sweep(tables + "minutes = 0.02")) == first
    assert len(sweep(tables + "minutes = 100\ntrials = 8")) == 8


def test_cards_keep_to_the_recipes_that_they_have_run(fleet, sweep):
    fleet.stations = [station("T4", "0"), station("T4", "1")]
    in_step = threading.Barrier(2, timeout=60)
    fleet.script = lambda call: (wait_for_rewrites(), in_step.wait())
    rows = sweep(
        GRID + "anchors = 0\n[space]\nprecision = 'fp32'\nbatch_size = [1, 2, 3, 4]", "abc"
    )
    assert_each_once(rows, 12)
    # In the grid's own order, each card would meet all three models.
    assert len(rows.drop_duplicates(["model", "device_uuid"])) == 4


def test_a_time_budget_keeps_the_grids_survey(fleet, sweep):
    fleet.script = lambda call: wait_for_rewrites()
    sweep(GRID + "anchors = 0\nminutes = 60\n[space]\nprecision = 'fp32'", "abc")
    assert {call.config.model for call in fleet.calls[:3]} == set("abc")


def test_each_run_says_where_its_time_went(fleet, sweep, out, caplog):
    def script(call):
        time.sleep(0.1)
        call.columns.update(build_s=0.05, evaluate_s=0.02, measure_s=0.01)

    fleet.script = script
    with caplog.at_level("INFO", "trtfleet"):
        for trials in (2, 2, 5):
            sweep(GRID + f"trials = {trials}")
    first, second = json.loads((out / "campaign.json").read_text())["time_use"]
    assert (first["trials"], second["trials"]) == (2, 3)
    parts = sum(second[key] for key in ("preparing_s", "starting_s", "trials_s"))
    assert parts == pytest.approx(second["wall_s"], abs=0.002)
    (card,) = second["cards"]
    assert (card["build_s"], card["evaluate_s"], card["measure_s"]) == (0.15, 0.06, 0.03)
    assert 0.24 + card["overhead_s"] + card["idle_s"] == pytest.approx(card["held_s"], abs=0.002)
    assert card["overhead_s"] >= 0.06 and card["held_s"] <= second["trials_s"]
    assert card["busy_share"] == pytest.approx(0.24 / card["held_s"], abs=0.002)
    assert card["wall_busy_share"] == pytest.approx(0.24 / second["wall_s"], abs=0.002)
    assert caplog.text.count("T4 on host-0: ") == 2


def test_ctrl_c_waits_until_a_finished_trial_is_stored(fleet, sweep, out, monkeypatch):
    put_engine = results.ResultStore.put_engine

    def interrupted(*arguments):
        monkeypatch.setattr(results.ResultStore, "put_engine", put_engine)
        signal.raise_signal(signal.SIGINT)
        put_engine(*arguments)

    monkeypatch.setattr(results.ResultStore, "put_engine", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sweep(GRID)
    assert fleet.calls[0].config.config_id in set(results.load_results(out).config_id)
    states = [trial.state for trial in stored_studies(out)["T4"].trials]
    assert states[0] == TrialState.COMPLETE and TrialState.RUNNING not in states
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(("shares", "screens"), [([0, 0.5, 1], 0), ([0.5, 1], 1)])
def test_mixed_precision_is_weighed_by_times_measured_first(fleet, sweep, shares, screens):
    tables = f"[space]\nprecision = 'int8'\nkeep_float_share = {shares}\n[search]\nanchors = 0\n"

    def times_given():
        return [it[4] for it in fleet.rewrites if it[1].keep_float_share]

    rows = sweep(tables + "confirm = 0\ntrials = 3")
    assert len(of(rows, "search")) == 3 and len(of(rows, "screen")) == screens
    assert fleet.calls[0].config.recipe.keep_float_share is None
    times_ms = times_given()[0]
    assert times_ms["first"] == pytest.approx(4 * times_ms["second"])
    rows = sweep(tables + "confirm = 0\ntrials = 9")
    assert times_given() and all(it == times_ms for it in times_given())
    assert len(of(rows, "screen")) == screens


def test_layers_are_costed_against_float_unless_the_campaign_began_without(fleet, sweep, out):
    tables = "[space]\nprecision = ['int8', 'fp16']\nbatch_size = 10\nkeep_float_share = [0, {}]\n"

    def times_given(share):
        rows = sweep(tables.format(share) + GRID + "anchors = 0")
        (times_ms,) = (it[4] for it in fleet.rewrites if it[1].keep_float_share)
        return rows, times_ms

    rows, times_ms = times_given(0.5)
    assert times_ms == pytest.approx({"first": 0.8 * (2.5 - 1.5), "second": 0.2 * (2.5 - 1.5)})
    notes = json.loads((out / "campaign.json").read_text())
    key = hash_json(["T4", "net", (), "trt"])[:16]
    notes["layer_time_trials"] = {key: rows[rows.precision == "fp16"].trial_id.item()}
    (out / "campaign.json").write_text(json.dumps(notes))
    assert times_given(0.4)[1] == pytest.approx({"first": 1.0, "relu": 1.0, "second": 0.5})


def test_the_accuracy_limit_yields_the_fastest_engine_that_meets_it(sweep, out):
    rows = sweep("""
        [space]
        keep_float_share = [0, 0.2, 0.4, 0.5]
        batch_size = 32
        [targets]
        max_accuracy_drop = 0.01
    """)
    (config,) = results.picks(rows, results.campaign_targets(out)).config
    assert json.loads(config)["keep_float_share"] == 0.4
    searched = set(rows.trial_id[rows.purpose == "search"])
    trials = [
        it for it in stored_studies(out)["T4"].trials if it.user_attrs["trial_id"] in searched
    ]
    infeasible = [it.params for it in trials if max(it.constraints.values()) > 0]
    assert sorted(it["keep_float_share"] for it in infeasible) == [0, 0.2]


def test_a_dynamic_dimension_is_swept_and_each_size_has_a_winner(fleet, tmp_path, out):
    model = write_model(tmp_path, shape=("n", "sequence", 32))
    space = {"dims": {"sequence": [4, 16]}, "precision": ["fp32", "fp16"], "batch_size": 2}
    rows = search.run(search.load_campaign(model, {"space": space}), out)
    shapes = {'{"x": [2, 4, 32]}': 2, '{"x": [2, 16, 32]}': 2}
    assert Counter(of(rows, "search").input_shapes) == shapes
    assert len(fleet.rounds) == 2


def test_a_watcher_sees_the_stage_the_best_and_the_time_left(fleet, sweep):
    seen = []

    def script(call):
        call.slot.stage = "building"
        time.sleep(0.6 if len(fleet.calls) == 3 else 0)

    fleet.script = script
    sweep(GRID, watch=seen.extend)
    assert any(it.cards and it.cards[0].stage == "building" and it.seconds_left for it in seen)
    assert (seen[-1].done, seen[-1].measured, seen[-1].planned) == (True, 9, 9)
    assert seen[-1].best.startswith("net trt int8 batch 32: 3.7 ms")
