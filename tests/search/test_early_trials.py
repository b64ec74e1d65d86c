"""GPUs measure the first models while later ones are prepared."""

import json
import os
import threading
from collections import Counter

import pytest
from optuna.trial import TrialState

from testbed.campaigns import write_campaign
from testbed.ray_cluster import LocalCluster
from testbed.scripted import failed, station, stored_studies
from testbed.servers import wait_until
from testbed.standins import STANDIN_PYTHON
from trtfleet import InputError, search
from trtfleet.records.cores import cpu_threads
from trtfleet.results import ResultStore
from trtfleet.search.early_trials import EarlyTrials
from trtfleet.search.head_start import HeadStart
from trtfleet.workloads.scoring import reference

SPACE = "[space]\nprecision = 'fp32'\nbatch_size = [1, 2, 4]\n"
GRID = SPACE + "[search]\nsampler = 'grid'\nconfirm = 1\n"


@pytest.fixture
def meanwhile(monkeypatch, tmp_path):
    """By model, what to do in the midst of its preparation. The cache begins empty."""
    monkeypatch.setenv("TRTFLEET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(HeadStart, "begin", HeadStart._claim)  # As for models that load slowly.
    hooks, fill = {}, reference._fill

    def hooked(folder, setup, *rest):
        hooks.get(setup.spec.name, lambda: None)()
        fill(folder, setup, *rest)

    monkeypatch.setattr(reference, "_fill", hooked)
    return hooks


@pytest.fixture
def gpus(fleet):
    fleet.is_ready_early = True
    return fleet


def await_rows(out, count):
    wait_until(lambda: len(ResultStore(out).rows()) >= count, f"{count} rows")


def notes_of(out):
    return json.loads((out / "campaign.json").read_text())


def test_one_actor_measures_each_model_while_the_next_is_prepared(meanwhile, tmp_path, out, caplog):
    runtime = f"[[runtimes]]\nbackend = 'onnxruntime'\npython = '{STANDIN_PYTHON}'\n"
    campaign = write_campaign(tmp_path, runtime + GRID, "abc")
    seen, workers = [], []
    with LocalCluster() as cluster, caplog.at_level("INFO", "trtfleet"):
        (node,) = cluster.add_nodes("T4")

        def note_actors():
            workers.append({it.pid for it in node.processes("DeviceActor")})

        meanwhile["b"] = lambda: await_rows(out, 3) or note_actors()
        meanwhile["c"] = lambda: await_rows(out, 6) or note_actors()

        def watch(studies):
            seen.extend(studies)
            if studies and studies[0].planned == 9 and len(workers) == 2:
                note_actors()

        with cluster.connected():
            rows = search.run(campaign, out, watch=watch)
    assert list(rows.model[:9]) == list("aaabbbccc") and set(rows.status) == {"ok"}
    assert list(rows.purpose[:9]) == ["search"] * 9 and set(rows.purpose[9:]) == {"confirm"}
    assert workers[0] and workers == [workers[0]] * 3
    assert {it.planned for it in seen} == {3, 6, 9}
    assert {it.planned for it in seen if it.done} == {9}
    trials = stored_studies(out)["T4"].trials
    assert [it.user_attrs["trial_id"] for it in trials] == list(rows.trial_id[:9])
    notes = notes_of(out)
    assert list(notes["models"]) == list(notes["references"]) == list("abc")
    (run,) = notes["time_use"]
    assert run["trials"] == len(rows) and run["starting_s"] >= 0
    parts_s = run["preparing_s"] + run["starting_s"] + run["trials_s"]
    assert parts_s == pytest.approx(run["wall_s"], abs=0.003)
    (card,) = run["cards"]
    assert card["measure_s"] == pytest.approx(rows.measure_s.sum(), abs=0.01)
    before, after = caplog.text.split("Took ")
    assert before.count("[T4 ") == len(rows) and "[T4 " not in after


@pytest.mark.parametrize("fault", [InputError("b has no weights."), KeyboardInterrupt()])
def test_a_fault_in_a_later_model_waits_for_no_trial_and_loses_no_row(
    gpus, meanwhile, sweep, out, fault
):
    has_ended = threading.Event()
    gpus.script = lambda call: len(gpus.calls) == 2 and has_ended.wait()

    def fail():
        wait_until(lambda: len(gpus.calls) == 2, "the second trial")
        raise fault

    meanwhile["b"] = fail
    with pytest.raises(type(fault)) as raised:
        sweep(GRID, "ab")
    has_ended.set()
    assert raised.value is fault
    (first,) = ResultStore(out).rows()
    states = Counter(it.state for it in stored_studies(out)["T4"].trials)
    assert states == {TrialState.COMPLETE: 1, TrialState.FAIL: 1}
    # Were it listed, its reference would have to come from the CPU.
    assert "b" not in notes_of(out)["models"]

    meanwhile["b"] = lambda: None
    rows = sweep(GRID, "ab")
    assert rows.trial_id[0] == first["trial_id"] and rows.outdated.isna().all()
    assert (rows.purpose == "search").sum() == rows.config_id.nunique() == 6


def test_a_sampler_keeps_its_budget_and_a_cpu_waits(gpus, meanwhile, sweep, out):
    gpus.stations = [station("CPU"), station()]
    early, seen = [], []

    def look():
        await_rows(out, 1)
        early.extend((call.card, call.config.batch_size) for call in gpus.calls)
        assert not gpus.released
        assert [(it.device_type, it.planned) for it in seen[-1]] == [("T4", 1)]

    meanwhile["b"] = look
    rows = sweep(SPACE + "[search]\ntrials = 4\nconfirm = 0\n", "ab", seen.append)
    assert early == [("T4-0", 2)]  # The anchor.
    assert Counter(rows.device_type) == {"T4": 4, "CPU": 4}


@pytest.mark.skipif(cpu_threads() < 2, reason="There is no core to leave.")
def test_preparing_leaves_cores_to_early_trials_and_then_has_them_back(gpus, meanwhile, sweep, out):
    def cores():
        return {
            frozenset(os.sched_getaffinity(it.native_id))
            for it in (bystander, threading.main_thread())
        }

    is_over, seen = threading.Event(), []
    (bystander := threading.Thread(target=is_over.wait, daemon=True)).start()
    (before,) = cores()
    meanwhile["a"] = meanwhile["b"] = lambda: seen.extend(cores())
    sweep(GRID, "ab")
    assert seen[0] == before > seen[1] and len(seen) == 2 and cores() == {before}
    is_over.set()


def test_a_card_on_which_only_the_first_model_crashes_is_kept(gpus, meanwhile, sweep, out):
    gpus.script = lambda call: call.config.model == "a" and failed(call.columns, "crashed")
    meanwhile["b"] = lambda: await_rows(out, 2)
    tables = GRID.replace("[1, 2, 4]", "[1, 2]") + "[hardware]\nmax_failures = 1\n"
    rows = sweep(tables, "ab").query("purpose == 'search'")
    assert list(rows.status) == ["crashed"] * 2 + ["ok"] * 2


def test_a_fault_of_the_early_trials_ends_the_run(gpus, meanwhile, sweep):
    gpus.script = lambda call: 1 / 0
    meanwhile["b"] = lambda: wait_until(lambda: gpus.calls, "a trial")
    with pytest.raises(ZeroDivisionError):
        sweep(GRID, "ab")
    assert len(gpus.calls) == 1


def test_a_fleet_that_cannot_open_is_the_error_that_is_given(
    gpus, meanwhile, sweep, tmp_path, monkeypatch
):
    def refuse(_):
        raise InputError("The cluster has no H100.")

    monkeypatch.setattr(type(gpus), "__enter__", refuse)
    # With the first model in the cache, the first miss is in the midst of the second.
    search.plan(write_campaign(tmp_path, GRID, "a"), tmp_path / "planned")
    with pytest.raises(InputError, match="no H100"):
        sweep(GRID, "abc")


@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit])
def test_a_watcher_can_stop_the_early_trials(gpus, meanwhile, sweep, stop):
    stops = [stop]

    def watch(_):
        if stops:
            raise stops.pop()

    meanwhile["b"] = lambda: wait_until(lambda: not stops, "the watcher")
    with pytest.raises(stop):
        sweep(GRID, "ab", watch)


def test_what_only_a_later_model_can_settle_is_waited_for(gpus, meanwhile, sweep, tmp_path, out):
    with pytest.raises(InputError, match=r"dims\.length: no model has"):
        sweep(SPACE + "dims = { length = [4] }\n", "ab")
    assert not out.exists()

    path = write_campaign(tmp_path, GRID + "[targets]\nmin_accuracy = 0.5\n", "cd")
    path.write_text(path.read_text().replace('evaluation = "c.npz"\n', ""))
    assert set(search.run(path, out).model) == {"c", "d"}


def test_there_are_no_early_trials_for_one_model_earlier_rows_or_a_full_cache(
    gpus, meanwhile, sweep, tmp_path, monkeypatch
):
    early, measure = [], EarlyTrials._measure
    monkeypatch.setattr(EarlyTrials, "_measure", lambda *it: early.append(it[2]) or measure(*it))
    tables = GRID.replace("confirm = 1", "confirm = 0") + "trials = 1\n"
    sweep(tables, "a")
    sweep(tables, "ab")  # It has rows.
    search.run(write_campaign(tmp_path, tables, "ab"), tmp_path / "cached")
    assert not early
    search.run(write_campaign(tmp_path, tables, "abc"), tmp_path / "wider")
    assert [len(it.models) for it in early] == [2]
