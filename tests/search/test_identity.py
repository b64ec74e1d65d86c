"""A figure belongs to all that produced it. The devices are scripted, and the rest is real."""

import json
import shutil
import sys
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import helper

from testbed.campaigns import QUICK, model_table, write_campaign, write_model
from testbed.scripted import failed, station, stored_studies
from trtfleet import recommender, report, results, search
from trtfleet.cli.main import main
from trtfleet.records.errors import InputError

SPACE = "[space]\nprecision = ['fp16', 'int8']\nbatch_size = 8\n"
METRIC = """
import scoring

def hits(outputs, labels):
    return scoring.is_right(outputs["y"], labels)
"""
SCORING = "def is_right(scores, labels):\n    return scores.argmax(1) == labels\n"


@pytest.fixture
def run(fleet, tmp_path, out):
    """Runs a campaign whose model has these further keys."""
    write_model(tmp_path)

    def with_keys(keys="", tables=SPACE, to=out, **options):
        (tmp_path / "sweep.toml").write_text(f"{model_table()}{keys}\n{tables}\n{QUICK}")
        return search.run(tmp_path / "sweep.toml", to, **options)

    return with_keys


def pick(out):
    """The one row that the ranking, the report, recommend and export all choose."""
    (row,) = results.to_rows(
        results.picks(results.load_results(out), results.campaign_targets(out))
    )
    assert f'data-trial="{row["trial_id"]}"' in report.write_report(out).read_text()
    assert recommender.recommend(out, method="measured").trial_id[0] == row["trial_id"]
    shutil.rmtree(out.parent / "shipped", ignore_errors=True)
    assert report.export(out, out.parent / "shipped")["row"]["trial_id"] == row["trial_id"]
    return row


def measured(fleet):
    return sorted(it.config.recipe.precision for it in fleet.calls if not it.confirming)


@pytest.mark.parametrize("edited", ["mine.py", "scoring.py", "elsewhere/scoring.py"])
def test_an_edit_to_a_metric_or_what_it_imports_is_refused(run, tmp_path, monkeypatch, edited):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")
    monkeypatch.delitem(sys.modules, "scoring", raising=False)
    (tmp_path / "mine.py").write_text(METRIC)
    (tmp_path / (edited if "/" in edited else "scoring.py")).write_text(SCORING)
    rows = run('metric = "mine:hits"')
    source = (tmp_path / edited).read_text()
    (tmp_path / edited).write_text(source.replace("return ", "return 0.5 * (").rstrip() + ")\n")
    with pytest.raises(InputError, match=f"source of the metric .*{edited.split('/')[-1]} was"):
        run('metric = "mine:hits"')
    (tmp_path / edited).write_bytes(source.replace("\n", "\r\n").encode())
    assert len(run('metric = "mine:hits"')) == len(rows)


def test_another_output_is_refused_but_not_the_same_one_by_name(run, tmp_path):
    model = onnx.load(tmp_path / "net.onnx")
    model.graph.node.append(helper.make_node("Neg", ["y"], ["other"]))
    model.graph.output.append(helper.make_tensor_value_info("other", 1, ["n", 16]))
    onnx.save(model, tmp_path / "net.onnx")
    rows = run()
    assert len(run('output = "y"')) == len(rows)
    with pytest.raises(InputError, match='output was "y", and is "other"'):
        run('output = "other"')


@pytest.mark.parametrize("notes_are_lost", [False, True])
def test_another_class_order_is_refused(run, tmp_path, out, notes_are_lost):
    names, data = list("abcdefghijklmnop"), np.load(tmp_path / "net.npz")
    np.savez(tmp_path / "net.npz", x=data["x"], labels=np.array(names)[data["labels"]])
    (tmp_path / "classes.txt").write_text("\n".join(names))
    run('classes = "classes.txt"')
    (tmp_path / "classes.txt").write_text("\n".join(reversed(names)))
    if notes_are_lost:
        (out / "campaign.json").unlink()
    with pytest.raises(InputError, match="class order"):
        run('classes = "classes.txt"')


def test_another_range_of_shapes_is_refused(run):
    run()
    with pytest.raises(InputError, match="range of shapes"):
        run("shapes.x = { min = [1, 32], opt = [8, 32], max = [64, 32] }")


def test_rows_of_other_rules_stay_but_cannot_win(fleet, run, out, caplog):
    run()
    first = pick(out)
    fleet.script = lambda call: call.columns.update(throughput_per_s=1.0)
    rules = "[quantization]\nrules = [{ name = 'first', precision = 'fp16' }]"
    rows = run(tables=SPACE + rules)
    assert first["trial_id"] in set(rows.trial_id) and "[quantization]" in caplog.text
    assert pick(out)["config_id"] != first["config_id"]
    run()
    assert not measured(fleet) and pick(out)["trial_id"] == first["trial_id"]


@pytest.mark.parametrize(
    ("narrower", "column", "value"),
    [
        ("precision = 'fp16'\nbatch_size = [8, 32]", "precision", "fp16"),
        ("precision = ['fp16', 'int8']\nbatch_size = 8", "batch_size", 8),
        ("precision = 'int8'\nbatch_size = 32\nworkspace_mib = 64", "config", "workspace_mib"),
    ],
)
def test_the_pick_lies_in_the_present_space_and_has_an_engine(run, out, narrower, column, value):
    run(tables="[space]\nprecision = ['fp16', 'int8']\nbatch_size = [8, 32]")
    run(tables=f"[space]\n{narrower}")
    assert str(value) in str(pick(out)[column])


def test_rows_are_outdated_on_a_device_that_is_absent_too(fleet, run, out):
    run()
    fleet.stations = [station("A100")]
    rows = run(tables="[space]\nprecision = 'fp16'\nbatch_size = 8")
    picks = results.picks(rows, results.campaign_targets(out))
    assert dict(zip(picks.device_type, picks.precision, strict=True)) == dict.fromkeys(
        ["T4", "A100"], "fp16"
    )


def test_a_model_that_has_left_cannot_win(fleet, sweep, tmp_path, out):
    write_model(tmp_path)
    for suffix in (".onnx", ".npz", "-calibration.npz"):
        shutil.copy(tmp_path / f"net{suffix}", tmp_path / f"fast{suffix}")
    fleet.script = lambda it: it.config.model == "fast" and it.columns.update(throughput_per_s=1e9)
    sweep(SPACE, models=("net", "fast"))
    assert pick(out)["model"] == "fast"
    sweep(SPACE)
    assert pick(out)["model"] == "net"


def strict_engines(call):
    if call.config.recipe.precision == "int8" and call.request.tolerances.int8 < 0.5:
        failed(call.columns, "wrong_output", "too far")


def test_a_tighter_tolerance_checks_its_own_precision_again(fleet, run, out):
    fleet.script = strict_engines
    run()
    run(tables=SPACE + "[tolerances]\nint8 = 0.9")
    assert not fleet.calls and pick(out)["precision"] == "int8"
    run(tables=SPACE + "[tolerances]\nint8 = 0.1")
    assert measured(fleet) == ["int8"] and pick(out)["precision"] == "fp16"
    run(tables=SPACE + "[tolerances]\nint8 = 0.1")
    assert not fleet.calls


@pytest.mark.parametrize("budget", ["", "trials = 2", "minutes = 1"])
def test_retry_failed_supersedes_the_failed_row(fleet, run, out, tmp_path, caplog, budget):
    caplog.set_level("INFO")
    fleet.script = strict_engines
    tables = f"[search]\n{budget}\n{SPACE}"
    (lost,) = run(tables=tables + "[tolerances]\nint8 = 0.1").query("status != 'ok'").trial_id
    notes = json.loads((out / "campaign.json").read_text())
    (out / "campaign.json").write_text(json.dumps(notes | {"spent_s": {"T4": 60}}))
    run(tables=tables)
    assert not fleet.calls and "--retry-failed" in caplog.text
    assert search.plan(tmp_path / "sweep.toml", out, retry_failed=True)[0].trials == 1
    run(tables=tables, retry_failed=True)
    assert measured(fleet) == ["int8"] and pick(out)["precision"] == "int8"
    rows = run(tables=tables)
    assert not fleet.calls and lost in set(rows.trial_id)
    assert Counter(results.current_rows(rows).status) == {"ok": 2}
    assert [it.state.name for it in stored_studies(out)["T4"].trials] == ["COMPLETE"] * 2
    assert "too far" not in report.write_report(out).read_text()


def test_retry_failed_takes_in_a_failed_confirmation(fleet, run, out):
    fleet.script = lambda call: call.confirming and failed(call.columns, "crashed")
    run()
    fleet.script = lambda call: None
    run(retry_failed=True)
    assert measured(fleet) == ["fp16", "int8"] and pick(out)["purpose"] == "confirm"


def test_a_partial_accuracy_is_completed_once_it_rules_nothing_out(fleet, run):
    def script(call):
        if call.config.recipe.precision == "int8" and call.request.targets.max_accuracy_drop < 0.02:
            interval = {"accuracy_drop_low": 0.04, "accuracy_drop_high": 0.06}
            call.columns.update(interval, accuracy_partial=True)

    fleet.script = script
    for limit, expected in ((0.01, ["fp16", "int8"]), (0.01, []), (0.055, ["int8"])):
        run(
            tables=f"{SPACE}[targets]\nmax_accuracy_drop = {limit}\n[search]\nplacement_minutes = 0"
        )
        assert measured(fleet) == expected


def test_calibration_belongs_to_the_recipe_and_not_to_the_accuracy(fleet, run, tmp_path, out):
    tables = "[space]\nprecision = ['fp32', 'int8']\nbatch_size = 8"
    before = run(tables=tables, to=tmp_path / "before")
    run(tables=tables)
    np.savez(tmp_path / "net-calibration.npz", x=2 * np.load(tmp_path / "net-calibration.npz")["x"])
    fleet.script = lambda call: call.columns.update(accuracy=0.5)
    rows = run(tables=tables)
    assert measured(fleet) == ["int8"] and set(rows.data_hash) == set(before.data_hash)
    changes = report.compare(tmp_path / "before", out).query("quantity == 'accuracy'")
    assert dict(zip(changes.precision, changes.verdict, strict=True)) == {
        "fp32": "same",
        "int8": "regression",
    }


def test_a_trained_recommender_gives_up_the_rows_that_were_outdated_since(run, out, tmp_path):
    run(tables="[space]\nprecision = ['fp16', 'int8']")
    recommender.train(out, out=tmp_path / "trained", epochs=0)
    run(tables="[space]\nprecision = 'fp16'")
    answer = recommender.recommend(tmp_path / "trained", out, method="measured", everything=True)
    assert list(answer.precision) == ["fp16"] * 3


def test_one_row_with_no_energy_costs_the_study_nothing(fleet, sweep, out):
    fleet.script = lambda it: (
        len(fleet.calls) in (1, 5) and it.columns.update(energy_mj_per_sample=None)
    )
    for _ in ("the first run", "a resume"):
        sweep("[search]\nconfirm = 0")
        study = stored_studies(out)["T4"]
        assert study.metric_names[-1] == "energy_mj_per_sample" and len(study.trials) == 9


def test_run_says_what_its_pick_costs_and_where_there_is_none(fleet, tmp_path, out, capsys):
    fleet.stations = [station("T4"), station("A100")]

    def script(call):
        if (call.config.model, call.card) == ("other", "T4-0"):
            call.columns["latency_ms"] *= 100
        call.columns["gpu_shared"] = call.card == "T4-0"

    fleet.script = script
    campaign = write_campaign(tmp_path, SPACE + "[targets]\nmax_latency_ms = 10", ("net", "other"))
    assert main(["run", str(campaign), "--out", str(out)]) == 0
    said = capsys.readouterr().err
    assert said.count("warning: This pick loses 5.0 points") == 3
    assert "The best within one point is net · trt · fp16 · batch 8" in said
    assert said.count("Another process was on the GPU") == 1
    assert said.count("Nothing meets") == 1 and "the targets for other on T4" in said


def test_a_confirmation_stays_with_the_calibration_that_it_measured(fleet, run, tmp_path, out):
    file = tmp_path / "net-calibration.npz"
    samples = np.load(file)["x"]

    def with_calibration(factor, accuracy, confirm):
        np.savez(file, x=factor * samples)
        fleet.script = lambda it: (
            it.config.recipe.calibrator and it.columns.update(accuracy=accuracy)
        )
        run(tables=f"{SPACE}[targets]\nmin_accuracy = 0.7\n[search]\nconfirm = {confirm}")
        return pick(out)["precision"]

    assert with_calibration(1, 0.79, confirm=0) == "int8"
    assert with_calibration(2, 0.3, confirm=0) == "fp16"
    for calls in (1, 0):
        assert with_calibration(1, 0.79, confirm=1) == "int8" and len(fleet.calls) == calls
    assert with_calibration(2, 0.3, confirm=1) == "fp16"


def test_two_metrics_of_one_name_each_get_a_confirmed_engine(fleet, tmp_path, out):
    write_model(tmp_path)
    tables = ""
    for name in ("first", "second"):
        (tmp_path / f"{name}.py").write_text(
            f"def hits(outputs, labels):\n    return {len(name)} / 9"
        )
        tables += f"{model_table()}name = '{name}'\nmetric = '{name}:hits'\n"
    (tmp_path / "sweep.toml").write_text(f"{tables}{SPACE}[search]\nconfirm = 1")
    picks = results.picks(search.run(tmp_path / "sweep.toml", out), results.campaign_targets(out))
    assert list(picks.purpose) == ["confirm"] * 2


def test_another_campaigns_notes_cost_no_engine(run, tmp_path, out):
    run(to=tmp_path / "other")
    run()
    kept = results.ResultStore(out).engine_trials()
    shutil.copytree(tmp_path / "other", out, dirs_exist_ok=True)
    run()
    assert kept and kept <= results.ResultStore(out).engine_trials()
