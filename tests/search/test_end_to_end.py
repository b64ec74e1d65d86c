"""The commands as users run them: real Ray, real workers, real ONNX Runtime."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest
from optuna.trial import TrialState

from testbed.campaigns import write_campaign, write_model
from testbed.ray_cluster import REPOSITORY, LocalCluster, is_alive
from testbed.scripted import stored_studies
from testbed.servers import wait_until
from testbed.standins import STANDIN_PYTHON, inject_fault
from tests.support.placed_models import write_net
from trtfleet import results

ON_THE_CPU = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 0}', "PYTHONPATH": str(REPOSITORY)}
STANDIN = f"[[runtimes]]\nbackend = 'onnxruntime'\npython = '{STANDIN_PYTHON}'\n"


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster() as started:
        started.add_nodes("T4,A100")
        yield started


def test_the_demo_trains_sweeps_and_leaves_no_process(tmp_path):
    with (tmp_path / "log").open("w") as log:
        process = psutil.Popen(
            [sys.executable, "-m", "trtfleet", "demo"],
            cwd=tmp_path,
            env=os.environ | ON_THE_CPU,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )
    descendants = set()

    def has_ended():
        if process.poll() is None:
            descendants.update(process.children(recursive=True))
        return process.poll() is not None

    wait_until(has_ended, "the demo", timeout_s=550)
    messages = (tmp_path / "log").read_text()
    assert process.returncode == 0, messages
    rows = pd.read_parquet(tmp_path / "runs/demo/results")
    assert set(rows.status) == {"ok"} and set(rows.backend) == {"onnxruntime"}
    assert set(rows.precision) == {"fp32", "fp16", "int8"} and "confirm" in set(rows.purpose)
    assert rows.accuracy.min() > 0.9 and rows.energy_mj_per_sample.isna().all()
    front = results.load_front(tmp_path / "runs/demo")
    printed = process.communicate()[0].splitlines()[1:]
    assert {line.split()[0] for line in printed} == set(front.trial_id)
    assert "trtfleet export runs/demo" in messages and "\x1b" not in messages
    assert (tmp_path / "runs/demo/report.html").is_file()
    assert descendants
    wait_until(lambda: not any(map(is_alive, descendants)), "Ray to end", timeout_s=30)


def test_a_notebook_sweeps_a_model_with_its_own_metric_and_gets_its_rows(tmp_path, monkeypatch):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    write_model(tmp_path)
    source = """
import numpy as np, trtfleet
data, BONUS = np.load("net.npz"), 0.1

def generous(scores, labels):
    return np.mean(scores.argmax(1) == labels) * (1 + BONUS) / 2

keys = {"precision": "fp32", "batch_size": 4, "confirm": False}
rows = trtfleet.sweep("net.onnx", (data["x"], data["labels"]), metric=generous, **keys)
list(zip(rows.status, rows.accuracy_metric, rows.accuracy.round(3)))
"""
    for name, value in ON_THE_CPU.items():
        monkeypatch.setenv(name, value)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    nbclient.execute(notebook, cwd=tmp_path, timeout=500)
    *printed, value = notebook.cells[0].outputs
    assert value["data"]["text/plain"] == "[('ok', 'generous', 0.44)]"
    assert "1/1] net onnxruntime fp32 batch 4" in "".join(it.get("text", "") for it in printed)
    assert (tmp_path / "runs/net/report.html").is_file()


def test_a_dry_run_shows_each_type_and_what_it_cannot_run(cluster, tmp_path):
    campaign = write_campaign(tmp_path, STANDIN + "[space]\nprecision = ['fp16', 'fp8']")
    done = cluster.trtfleet(
        "run", campaign, "--dry-run", "--address", cluster.address, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert ["T4", "1", "3", "0", "3"] in [line.split()[:5] for line in done.stdout.splitlines()]
    assert "T4 cannot run:\n  onnxruntime: fp8 needs compute capability 8.9" in done.stdout
    assert not (tmp_path / "runs").exists() and not (cluster.faults / "builds.log").exists()


def test_a_campaign_survives_ctrl_c_kill_9_and_faults(cluster, tmp_path, out):
    campaign = write_campaign(tmp_path, STANDIN + "[search]\nconfirm = 1")
    command = ["run", campaign, "--out", out, "--address", cluster.address, "--format", "json"]
    command += ["--precision", "fp32,int8", "--batch-size", "2,7"]
    log = cluster.faults / "builds.log"

    def builds():
        return list(map(json.loads, log.read_text().splitlines())) if log.exists() else []

    def stop_during_builds(signal_number):
        pauses = [inject_fault(cluster.faults, "pause") for _ in range(2)]
        driver = cluster.start_trtfleet(*command)
        try:
            wait_until(lambda: all(it.exists() for it in pauses), "both cards to build", 400)
            # One trial is let through, and then both cards are held again.
            pauses.append(inject_fault(cluster.faults, "pause"))
            before = len(results.load_results(out))
            pauses.pop(0).unlink()
            wait_until(lambda: pauses[-1].exists(), "the next build")
            wait_until(lambda: len(results.load_results(out)) > before, "a row")
            workers = [psutil.Process(int(marker.read_text())) for marker in pauses]
            driver.send_signal(signal_number)
            messages = driver.communicate()[1]
        finally:
            driver.kill()
        wait_until(lambda: not any(map(is_alive, workers)), "the builds to end")
        return driver.returncode, messages

    status, messages = stop_during_builds(signal.SIGINT)
    assert status == 130 and "same command resumes" in messages and "Traceback" not in messages
    assert all(it.state.is_finished() for s in stored_studies(out).values() for it in s.trials)
    stop_during_builds(signal.SIGKILL)
    inject_fault(cluster.faults, "abort")
    done = cluster.trtfleet(*command)
    assert done.returncode == 0, done.stderr

    rows = results.load_results(out)
    searched = rows[rows.purpose == "search"]
    assert len(searched) == len(searched.drop_duplicates(["device_type", "config_id"])) == 8
    assert Counter(searched.status) == {"ok": 7, "crashed": 1}
    (crashed,) = searched[searched.status == "crashed"].itertuples()
    log_name = f"logs/{crashed.trial_id}.log"
    assert "Assertion failed in the stand-in builder" in (out / log_name).read_text()
    assert log_name in crashed.error and str(out / log_name) in done.stderr
    # A leader that is slower when measured again loses its lead, and the next is confirmed too.
    # So the timings decide how many `confirm` rows there are, but each has one build.
    confirmed = rows[rows.purpose == "confirm"]
    assert len(rows) == 8 + len(confirmed) and set(confirmed.status) == {"ok"}
    assert not confirmed.duplicated(["device_type", "config_id"]).any()
    assert sorted(confirmed.device_type.unique()) == ["A100-SXM-40GB", "T4"]
    assert confirmed.device_type.value_counts().max() <= 3
    built = ["device_uuid", "precision", "batch_size"]
    measured = rows[rows.status == "ok"][built].itertuples(False, None)
    assert Counter(tuple(map(it.get, built)) for it in builds()) == Counter(measured)
    assert set(rows[rows.precision == "fp32"].accuracy.dropna()) == {0.8}
    assert {row["device_type"] for row in json.loads(done.stdout)} == {"T4", "A100-SXM-40GB"}
    for study in stored_studies(out).values():
        states = Counter(trial.state for trial in study.trials)
        assert states[TrialState.COMPLETE] + states[TrialState.PRUNED] == 4
        assert states[TrialState.RUNNING] == 0


def test_a_convolution_that_does_not_build_is_left_in_float_and_the_rest_placed(
    cluster, tmp_path, out
):
    write_net(tmp_path, "vit")
    tables = "name = 'fussy'\n[hardware]\ndevices = 'T4'\nprepare_on_gpu = true\n"
    tables += "[search]\nconfirm = 1\n"
    tables += "placement_minutes = 5\ntrials = 2\n[space]\nprecision = 'int8'\nbatch_size = 4"
    campaign = write_campaign(tmp_path, STANDIN + tables, ["vit"])
    done = cluster.trtfleet(
        "run", campaign, "--out", out, "--address", cluster.address, "--verbose"
    )
    assert done.returncode == 0 and "built again with 1 node in float" in done.stderr, done.stderr
    assert "] vit int8 batch 4: [TRT] [E] Myelin: CHECK" in done.stderr
    rows = results.load_results(out)
    assert list(rows.purpose[:3]) == ["search", "placement", "confirm"]
    assert list(rows.quantized_regions[:2]) == [
        "attention,head,mlp,projections",
        "head,mlp,projections",
    ]
    (fallback,) = map(json.loads, set(rows.float_fallback))
    assert list(fallback["nodes"]) == ["patches"] and "myelinTypeHalf" in fallback["cause"]
    # On another node: the first for the driver, the second for a Ray task.
    for what in ("FP32 reference", "calibration"):
        assert f"vit: the {what} was computed on the Tesla T4" in done.stderr, done.stderr
    (run,) = json.loads((out / "campaign.json").read_text())["time_use"]
    assert run["cards"][0]["prepare_s"] > 0


def test_a_node_whose_cache_is_deleted_is_sent_everything_again(cluster, tmp_path, out):
    tables = "[hardware]\ndevices = ['T4']\n[search]\nconfirm = 0\n[space]\nprecision = 'fp32'"
    campaign, pause = (
        write_campaign(tmp_path, STANDIN + tables),
        inject_fault(cluster.faults, "pause"),
    )
    driver = cluster.start_trtfleet("run", campaign, "--out", out, "--address", cluster.address)
    try:
        wait_until(pause.exists, "a build", 400)
        shutil.rmtree(cluster.nodes[-1].cache)
        pause.unlink()
        messages = driver.communicate()[1]
    finally:
        driver.kill()
    assert driver.returncode == 0 and "lost its cache" in messages, messages
    assert list(results.load_results(out).status) == ["ok"] * 3


@pytest.mark.parametrize("moment", ["as Ray starts", "during a build"])
def test_sigterm_to_the_whole_group_leaves_nothing_behind(tmp_path, out, moment):
    campaign = write_campaign(tmp_path, STANDIN + "[space]\nprecision = ['fp32', 'int8']")
    faults, temporary = tmp_path / "faults", tmp_path / "temporary"
    temporary.mkdir()
    pause = inject_fault(faults, "pause")
    variables = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}', "CUDA_VISIBLE_DEVICES": "0"}
    variables |= {"STANDIN_FAULTS": str(faults), "TMPDIR": str(temporary)}
    driver = psutil.Popen(
        [sys.executable, "-m", "trtfleet", "run", campaign, "--out", out],
        env=os.environ | ON_THE_CPU | variables,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )

    def has_ray():
        with suppress(psutil.Error):
            return any("gcs_server" in it.name() for it in driver.children())

    try:
        wait_until(has_ray if moment == "as Ray starts" else pause.exists, moment, 400)
        if moment == "during a build":
            first, pause = pause, inject_fault(faults, "pause")
            first.unlink()
            wait_until(pause.exists, "the next build", 400)
        descendants = driver.children(recursive=True)
        driver.terminate()
        os.killpg(driver.pid, signal.SIGTERM)
        messages = driver.communicate()[1]
    finally:
        with suppress(psutil.Error):
            driver.kill()
    assert driver.wait() == 143 and messages.endswith("resumes.\nterminated\n"), messages
    assert not re.search("Traceback|SIGTERM|Lost|Ray:", messages), messages
    assert not any(map(is_alive, descendants))
    cache = Path(os.environ["TRTFLEET_CACHE"])
    assert not [*temporary.iterdir(), *cache.glob("*/.draft-*")]
    if moment == "during a build":
        assert list(results.load_results(out).status) == ["ok"]
