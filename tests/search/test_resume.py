"""The rows are the truth: whatever else is lost, the same command goes on from them."""

import itertools
import json
import sqlite3
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from optuna.trial import TrialState

from testbed.campaigns import write_campaign, write_model
from testbed.scripted import station, stored_studies
from trtfleet import results, search
from trtfleet.records.errors import InputError
from trtfleet.results.locations import Location
from trtfleet.search.folder.studies import StoredStudy


def budget(trials):
    return f"[search]\ntrials = {trials}\nconfirm = 0\n"


class Killed(BaseException):
    pass


def test_a_driver_that_dies_at_any_write_loses_and_doubles_nothing(fleet, tmp_path, monkeypatch):
    tables = "[space]\nprecision = ['fp32', 'fp16']\nbatch_size = 8\n[search]\nconfirm = 2"
    campaign = write_campaign(tmp_path, tables)
    steps = [(Location, "write"), (Location, "delete"), (StoredStudy, "finish")]
    for fatal in itertools.count():
        out, count = tmp_path / f"out-{fatal}", itertools.count()

        def dying(method, count=count, fatal=fatal):
            def call(*arguments):
                if next(count) == fatal:
                    raise Killed
                return method(*arguments)

            return call

        with monkeypatch.context() as patch:
            for kind, name in steps:
                patch.setattr(kind, name, dying(getattr(kind, name)))
            patch.setattr(
                StoredStudy, "abandon", lambda *_: None
            )  # A killed driver tidies nothing.
            try:
                search.run(campaign, out)
                break
            except Killed:
                pass
        store = results.ResultStore(out)
        before = store.read()
        rows = search.run(campaign, out)
        assert set(before.trial_id) <= set(rows.trial_id)
        assert Counter(rows.purpose) == {"search": 2, "confirm": 2}
        assert rows.config_id.nunique() == 2
        trials = stored_studies(out)["T4"].trials
        told = [it.user_attrs["trial_id"] for it in trials if it.state != TrialState.FAIL]
        assert sorted(told) == sorted(rows[rows.purpose == "search"].trial_id)
        assert all(trial.state.is_finished() for trial in trials)
        (pick,) = results.picks(rows, results.campaign_targets(out)).engine_hash
        assert [store.engine_contents(it)["engine_hash"] for it in store.engine_trials()] == [pick]
    assert fatal > 12


def test_a_raised_budget_and_a_widened_space_continue(fleet, sweep, out):
    first = sweep(budget(3))
    assert len(sweep(budget(5))) == 5 and len(fleet.calls) == 2
    rows = sweep(budget(99) + "[space]\nbatch_size = [64, 32, 8, 1]")
    assert len(rows) == rows.config_id.nunique() == 12 and len(fleet.calls) == 7
    assert set(first.trial_id) <= set(rows.trial_id)
    trials = stored_studies(out)["T4"].trials
    assert sorted(it.user_attrs["trial_id"] for it in trials) == sorted(rows.trial_id)


def test_a_narrowed_space_keeps_the_other_rows(sweep, out):
    sweep(budget(9))
    rows = sweep("[space]\nprecision = 'fp32'")
    assert Counter(rows.purpose)["search"] == 9
    assert len(stored_studies(out)["T4"].trials) == 3


@pytest.mark.parametrize("lost", ["studies.db", "campaign.json"])
def test_everything_else_is_made_again_from_the_rows(fleet, sweep, out, lost):
    sweep(budget(3))
    (out / lost).unlink()
    assert len(sweep(budget(4))) == 4 and len(fleet.calls) == 1
    assert len(stored_studies(out)["T4"].trials) == 4


@pytest.mark.parametrize("intact_bytes", [0, 20_000])
def test_a_damaged_study_file_is_made_again(sweep, out, caplog, intact_bytes):
    sweep(budget(1))
    content = (out / "studies.db").read_bytes()
    (out / "studies.db").write_bytes(content[:intact_bytes].ljust(len(content), b"?"))
    sweep(budget(2))
    assert len(stored_studies(out)["T4"].trials) == 2 and "was damaged" in caplog.text


def test_a_study_deleted_in_the_dashboard_does_not_stop_the_campaign(fleet, sweep, out, caplog):
    import optuna

    def script(call):
        if len(fleet.calls) == 2:
            name = stored_studies(out)["T4"].study_name
            optuna.delete_study(study_name=name, storage=f"sqlite:///{out}/studies.db")

    fleet.script = script
    assert len(sweep(budget(4))) == 4
    assert caplog.text.count("can no longer be written") == 1
    sweep(budget(4))
    assert len(stored_studies(out)["T4"].trials) == 4


@pytest.mark.parametrize("gone", [["studies"], ["studies", "trials"]], ids="+".join)
def test_what_a_deleted_study_left_behind_is_not_inherited(sweep, out, caplog, gone):
    """As where the dashboard deletes a study between two of the driver's writes."""
    sweep(budget(2))
    with closing(sqlite3.connect(out / "studies.db")) as database, database:
        database.execute("UPDATE trial_values SET value = -1")
        for table in (*gone, "study_directions", "study_user_attributes"):
            database.execute(f"DELETE FROM {table}")
    rows = sweep(budget(2))
    assert "can no longer be written" not in caplog.text
    assert {it.values[0] for it in stored_studies(out)["T4"].trials} == set(rows.latency_ms)


def test_a_changed_model_is_refused(sweep, tmp_path, out):
    (old_hash,) = sweep(budget(1)).model_hash
    write_model(tmp_path, seed=5)
    with pytest.raises(InputError, match=f"the model 'net' has changed .*{old_hash[:12]}"):
        sweep(budget(2))
    assert len(results.load_results(out)) == 1


def test_changed_data_is_refused_with_the_difference(sweep, tmp_path, out):
    sweep(budget(1))
    data = dict(np.load(tmp_path / "net.npz"))
    np.savez(tmp_path / "other.npz", x=data["x"][:40], labels=data["labels"][:40])
    overrides = {"models": {"evaluation": "other.npz"}}
    with pytest.raises(InputError, match=r"the data of .*evaluation.* was .*net\.npz.*other\.npz"):
        search.run(search.load_campaign(tmp_path / "sweep.toml", overrides), out)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"name": "other"}, "holds the campaign 'sweep', not 'other'"),
        ({"measurement": {"include_copies": True}}, "include_copies has changed"),
        ({"runtimes": [{"name": "trt", "backend": "torch"}]}, "it was tensorrt, and is torch"),
        ({"models": {"metric": "top5"}}, "top1.*top5|metric"),
    ],
)
def test_rows_that_would_not_compare_are_refused(sweep, tmp_path, out, overrides, message):
    sweep(budget(1))
    with pytest.raises(InputError, match=message):
        search.run(search.load_campaign(tmp_path / "sweep.toml", overrides), out)


def test_a_newer_format_is_refused(sweep, out):
    sweep(budget(1))
    (out / "campaign.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match="Upgrade trtfleet"):
        sweep(budget(2))


def test_a_second_driver_is_refused(fleet, sweep):
    def script(call):
        with pytest.raises(InputError, match=r"in use by another driver \(process \d+"):
            sweep(budget(1))

    fleet.script = script
    assert len(sweep(budget(1))) == 1


def test_a_dry_run_counts_what_is_left_and_writes_nothing(fleet, sweep, tmp_path, out):
    fleet.stations = [station("T4", "0"), station("T4", "1")]
    tables = "[space]\nprecision = ['fp16', 'bf16', 'int8']\n"
    (plan,) = search.plan(write_campaign(tmp_path, tables + budget(4)), out)
    assert (plan.cards, plan.configurations, plan.measured, plan.trials) == (2, 6, 0, 4)
    assert plan.left_out == ("trt: bf16 needs compute capability 8.0 or later",)
    assert not out.exists()
    sweep(tables + budget(4))
    (plan,) = search.plan(write_campaign(tmp_path, tables + budget(40)), out)
    assert (plan.measured, plan.trials) == (4, 2)
    with pytest.raises(InputError, match=r"no free A100\. It has T4"):
        search.plan(write_campaign(tmp_path, "[hardware]\ndevices = 'A100'"), out)
