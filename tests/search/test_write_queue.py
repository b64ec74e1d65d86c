"""Writes leave the driver's thread, and keep their order."""

import logging
import math
import threading
import time
from datetime import datetime

import optuna
import pytest
from optuna.distributions import CategoricalDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from testbed.scripted import station, stored_studies
from trtfleet import results
from trtfleet.records.errors import TrtfleetError
from trtfleet.records.trial import TrialResult
from trtfleet.search.folder import study_tables
from trtfleet.search.folder.campaign_folder import CampaignFolder
from trtfleet.search.folder.studies import open_sqlite
from trtfleet.search.folder.write_queue import WriteQueue
from trtfleet.search.loop import scheduler
from trtfleet.search.loop.winners import Winners

GRID = "[space]\nprecision = 'fp32'\nbatch_size = [1, 2, 4, 8]\n[search]\nsampler = 'grid'\n"


def test_cards_go_on_while_an_engine_is_stored_and_its_row_waits(fleet, sweep, out, monkeypatch):
    put_engine, last_began, seen = results.ResultStore.put_engine, threading.Event(), []

    def slow(*arguments):
        if not seen:
            seen.append(last_began.wait(60))
            states = {trial.state for trial in stored_studies(out)["T4"].trials}
            seen.append((len(results.open_store(out).read()), states))
        put_engine(*arguments)

    fleet.script = lambda _: len(fleet.calls) == 4 and last_began.set()
    monkeypatch.setattr(results.ResultStore, "put_engine", slow)
    rows = sweep(GRID + "confirm = 1")

    assert seen == [True, (0, {TrialState.RUNNING})]
    assert list(rows.purpose) == ["search"] * 4 + ["confirm"]
    assert fleet.calls[-1].request.engine  # The very engine, and no new build.
    assert {it.state for it in stored_studies(out)["T4"].trials} == {TrialState.COMPLETE}


def test_after_a_failed_write_no_later_one_is_made(fleet, sweep, out, monkeypatch):
    last_began = threading.Event()

    def refuse(*_):
        last_began.wait(60)
        raise TrtfleetError("The bucket is gone.")

    fleet.script = lambda _: len(fleet.calls) == 4 and last_began.set()
    monkeypatch.setattr(results.ResultStore, "put_engine", refuse)
    with pytest.raises(TrtfleetError, match="The bucket is gone"):
        sweep(GRID)

    assert results.open_store(out).read().empty
    assert {it.state for it in stored_studies(out)["T4"].trials} == {TrialState.FAIL}


def test_ctrl_c_stores_every_row_that_is_waiting(fleet, sweep, out, monkeypatch):
    put_engine, leave = results.ResultStore.put_engine, WriteQueue.__exit__
    is_leaving = threading.Event()

    def script(_):
        if len(fleet.calls) == 4:
            raise KeyboardInterrupt

    fleet.script = script
    monkeypatch.setattr(WriteQueue, "__exit__", lambda *it: is_leaving.set() or leave(*it))
    monkeypatch.setattr(
        results.ResultStore, "put_engine", lambda *it: is_leaving.wait(60) and put_engine(*it)
    )
    with pytest.raises(KeyboardInterrupt):
        sweep(GRID)

    finished = [call.config.config_id for call in fleet.calls[:3]]
    assert list(results.open_store(out).read().config_id) == finished
    states = [it.state for it in stored_studies(out)["T4"].trials]
    assert states == [TrialState.COMPLETE] * 3 + [TrialState.FAIL]


def test_a_driver_that_has_lost_its_lease_writes_no_log_and_no_row(fleet, sweep, out, monkeypatch):
    def taken_over(_):
        raise TrtfleetError("Another driver has taken over.")

    def crash(slot, request, *_):
        monkeypatch.setattr(CampaignFolder, "check_still_ours", taken_over)
        columns = run(slot, request).columns | {"status": "crashed", "error": "It aborted."}
        return TrialResult(columns, log="The builder's last words.")

    run, fleet.run = fleet.run, crash
    with pytest.raises(TrtfleetError, match="taken over"):
        sweep(GRID)

    assert results.open_store(out).read().empty
    assert not (out / "logs").exists()


def test_a_winner_that_is_not_profiled_again_keeps_what_its_profile_showed(fleet, sweep):
    def script(call):
        if call.confirming:
            call.layers = ()
        else:
            call.columns["built_precisions"] = '{"fp32": 1.0}'

    fleet.script = script
    assert list(sweep(GRID + "confirm = 1").built_precisions) == ['{"fp32": 1.0}'] * 5


def test_trials_stored_at_once_are_those_that_optuna_would_store(tmp_path):
    spaces = {
        "size": IntDistribution(1, 64, log=True),
        "kind": CategoricalDistribution([None, "é"]),
    }
    trials = [
        create_trial(
            state=state,
            values=values,
            params={"size": 8, "kind": kind},
            distributions=spaces,
            user_attrs={"trial_id": state.name, "host": None},
            system_attrs={"constraints": [-0.5, 1.0]} if values else {},
        )
        for state, values, kind in [
            (TrialState.COMPLETE, [1.5, -math.inf], "é"),
            (TrialState.PRUNED, None, None),
            (TrialState.RUNNING, None, "é"),
        ]
    ]
    trials[0].datetime_start = datetime(2020, 7, 1, 12)
    storage = open_sqlite(tmp_path / "studies.db")
    theirs, ours = (storage.create_new_study([optuna.study.StudyDirection(1)] * 2) for _ in "ab")

    def stored(study_id):
        return [vars(it) | {"_trial_id": 0} for it in storage.get_all_trials(study_id)]

    for trial in trials:
        storage.create_new_trial(theirs, trial)
    ids = [
        it
        for part in (trials[:1], trials[1:])
        for it in study_tables.add_trials(storage, ours, part)
    ]

    assert stored(ours) == stored(theirs)
    listed = [(id_, it.state, it.state.name) for id_, it in zip(ids, trials, strict=True)]
    assert study_tables.list_trials(storage, ours, "trial_id") == listed
    study_tables.delete_study(storage, ours)
    assert (
        len(stored(theirs))
        == storage.engine.connect()
        .exec_driver_sql("SELECT count(DISTINCT trial_id) FROM trial_params")
        .scalar()
        == 3
    )
    with pytest.raises(KeyError):
        study_tables.add_trials(storage, ours, trials)


def test_a_row_is_shown_only_once_it_is_stored(sweep, monkeypatch, caplog):
    extend, shown = results.ResultStore.extend, []

    def slow(*arguments):
        time.sleep(0.2)  # The driver's thread goes on meanwhile.
        shown.append(caplog.text.count("[T4 "))
        extend(*arguments)

    caplog.set_level(logging.INFO, "trtfleet")
    monkeypatch.setattr(results.ResultStore, "extend", slow)
    sweep("[search]\ntrials = 3\nconfirm = 0")
    assert shown == [0, 1, 2] and caplog.text.count("[T4 ") == 3


def test_one_type_goes_on_while_the_winner_of_another_is_stored(fleet, sweep, monkeypatch):
    fleet.stations = [station("T4"), station("A100")]
    put_engine, confirming, seen = results.ResultStore.put_engine, threading.Event(), []
    to_confirm, second_began = Winners.to_confirm, threading.Event()

    def script(call):
        if call.card == "A100-0" and sum(it.card == "A100-0" for it in fleet.calls) == 1:
            confirming.wait(60)
        elif call.card == "A100-0":
            second_began.set()

    def slow(*arguments):
        seen.append(second_began.wait(10))
        put_engine(*arguments)

    fleet.script = script
    monkeypatch.setattr(results.ResultStore, "put_engine", slow)
    monkeypatch.setattr(Winners, "to_confirm", lambda it: confirming.set() or to_confirm(it))
    rows = sweep(GRID + "confirm = 1")

    assert all(seen) and list(rows.purpose).count("confirm") == 2
    assert all(call.request.engine for call in fleet.calls if call.confirming)


def test_cards_go_on_while_the_notes_are_stored(fleet, sweep, out, monkeypatch):
    write_json, last_began, seen = results.ResultStore.write_json, threading.Event(), []

    def slow(*arguments):
        if fleet.calls and not seen:
            seen.append(last_began.wait(10))
        write_json(*arguments)

    def script(_):
        if len(fleet.calls) == 1:
            monkeypatch.setattr(scheduler, "_SAVE_INTERVAL_S", -1)
        elif len(fleet.calls) == 2:
            monkeypatch.setattr(scheduler, "_SAVE_INTERVAL_S", 60)
        else:
            last_began.set()

    fleet.script = script
    monkeypatch.setattr(results.ResultStore, "write_json", slow)
    sweep(GRID + "confirm = 1")

    assert seen == [True]
    # No older notes came last.
    assert results.open_store(out).read_notes().time_use[-1].trials == 5


def test_a_card_that_waits_for_its_engine_to_be_stored_is_idle(sweep, out, monkeypatch):
    put_engine, mark = results.ResultStore.put_engine, WriteQueue.mark
    is_waiting = threading.Event()

    def marked(writes):
        threading.Timer(1, is_waiting.set).start()
        return mark(writes)

    monkeypatch.setattr(WriteQueue, "mark", marked)
    monkeypatch.setattr(
        results.ResultStore, "put_engine", lambda *it: is_waiting.wait(60) and put_engine(*it)
    )
    sweep(GRID + "confirm = 1")
    (card,) = results.open_store(out).read_notes().time_use[-1].cards
    assert card.idle_s > 0.9


def test_no_card_begins_on_a_mark_that_is_reached_as_the_run_ends():
    with WriteQueue() as writes:
        wait = writes.mark()
        wait()
    with pytest.raises(InterruptedError):
        wait()
