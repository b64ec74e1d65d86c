"""An existing engine is measured beside a campaign's own, and never taken for one of them."""

import hashlib
import json

import pytest

from testbed.campaigns import write_campaign
from testbed.scripted import failed, slowed, station
from trtfleet import results
from trtfleet.cli.main import main
from trtfleet.records.trial import TrialResult
from trtfleet.search.loop.baseline_trials import warn_of_another_gpu

ENGINE = b"ftrt, as it runs in production"
SPACE = "[space]\nprecision = 'fp16'\nbatch_size = [1, 8]\n[search]\nconfirm = 1\ntrials = 2\n"


@pytest.fixture(autouse=True)
def engine(tmp_path):
    (tmp_path / "prod.engine").write_bytes(ENGINE)
    return tmp_path / "prod.engine"


def baselines(rows):
    return rows[(rows.purpose == "baseline") & rows.outdated.isna()]


def test_a_faster_baseline_is_compared_with_but_never_picked(fleet, engine, out, capsys):
    def script(call):
        if call.config.baseline:
            assert call.confirming
            call.columns |= {"latency_ms": 2.1, "throughput_per_s": 8000 / 2.1, "accuracy": 0.75}
            slowed(call.columns, 0.5 if call.config.batch_size == 8 else 100)

    fleet.script = script
    campaign = write_campaign(engine.parent, SPACE)
    assert main(["run", str(campaign), "--out", str(out), "--baseline", str(engine)]) == 0
    said, rows = capsys.readouterr().err, results.load_results(out)
    given = baselines(rows)
    assert list(given.batch_size) == [1, 8] and (rows.purpose == "search").sum() == 2
    assert set(given.engine_hash) == {hashlib.sha256(ENGINE).hexdigest()}
    for text in (said, (out / "report.html").read_text()):
        assert "0.50×" in text and "the baseline, trt · existing engine · batch 8" in text
        assert "top1 75.0%" in text
    assert set(results.load_front(out).precision) == {"fp16"}
    assert not results.open_store(out).engine_trials() & set(given.trial_id)

    export = ["export", str(out), "--to", str(out / "shipped")]
    assert main([*export, "--trial", given.trial_id.iloc[1]]) == 2
    assert "trtfleet did not build" in capsys.readouterr().err
    assert main(export) == 0 and (out / "shipped/engine.plan").read_bytes() != ENGINE


def test_a_resume_measures_only_a_new_or_changed_baseline(fleet, sweep, engine):
    sweep(SPACE)
    tables = "baseline = 'prod.engine'\n" + SPACE
    sweep(tables)
    assert [bool(it.config.baseline) for it in fleet.calls] == [True, True]
    sweep(tables)
    assert not fleet.calls
    metadata = json.dumps({"task": "classify"}).encode()
    engine.write_bytes(len(metadata).to_bytes(4, "little") + metadata + b"newer")
    rows = sweep(tables)
    assert list(baselines(rows).engine_hash) == [hashlib.sha256(b"newer").hexdigest()] * 2
    rows = sweep(tables.replace("[space]", "[space]\ncuda_graph = false"))
    assert [json.loads(it)["cuda_graph"] for it in baselines(rows).config] == [False] * 2
    assert baselines(sweep(SPACE)).empty and not fleet.calls


def test_each_gpu_gets_its_own_engine_and_one_that_does_not_load_is_named(fleet, engine, capsys):
    (engine.parent / "a100.engine").write_bytes(b"another")
    fleet.stations = [station("T4"), station("A100"), station("RTX4060")]

    def script(call):
        if call.config.baseline and call.card == "A100-0":
            failed(call.columns, "unsupported", "It is for another version.")

    fleet.script = script
    tables = "baseline = { t4 = 'prod.engine', A100 = 'a100.engine' }\n"
    tables += "[space]\nprecision = 'fp16'\nbatch_size = 1\n[search]\nconfirm = 0\n"
    out = engine.parent / "out"
    assert main(["run", str(write_campaign(engine.parent, tables)), "--out", str(out)]) == 1
    assert "a100.engine was not measured. It is for another version." in capsys.readouterr().err
    rows = results.load_results(out)
    outcomes = set(baselines(rows)[["device_type", "status"]].itertuples(False, None))
    assert outcomes == {("T4", "ok"), ("A100", "unsupported")}
    assert results.load_front(out).device_type.nunique() == 3


def test_an_engine_that_loads_on_another_model_of_gpu_is_warned_of(caplog):
    columns = {"model": "net", "device_type": "A10"}
    warn_of_another_gpu(TrialResult(columns, log="[TRT] [I] Loaded engine size: 1 MiB"))
    assert not caplog.text
    log = "[TRT] [W] Using an engine plan file across different models of devices is not supported"
    warn_of_another_gpu(TrialResult(columns, log=log))
    assert "built on another model of GPU than this A10" in caplog.text
