"""A head and three nodes that stand for three device types, reached over HTTP."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from onnx import helper, numpy_helper

from testbed.fleet_campaign import (
    STANDIN_TYPES,
    finished_builds,
    stored_rows,
    write_campaign,
    write_model,
)
from testbed.ray_cluster import REPOSITORY, LocalCluster, is_alive
from testbed.servers import free_ports, wait_until
from testbed.standins import inject_fault
from tests.support.manual import quoted
from trtfleet import cluster as trtfleet_cluster
from trtfleet.cli.main import main
from trtfleet.records.errors import InputError
from trtfleet.records.files import hash_file

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def running():
    with LocalCluster(jobs=True) as cluster:
        cluster.gpu_nodes = dict(zip(STANDIN_TYPES, cluster.add_nodes(*STANDIN_TYPES), strict=True))
        yield cluster


@pytest.fixture
def cluster(running, monkeypatch, tmp_path):
    for name, value in running.client_variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(running.faults)
    running.faults.mkdir()
    return running


@pytest.fixture
def command(cluster, capsys):
    def run(*words):
        status = main([*map(str, words), "--address", cluster.url])
        printed = capsys.readouterr()
        assert cluster.token not in printed.out + printed.err
        return subprocess.CompletedProcess(words, status, printed.out, printed.err)

    return run


def how_to(cluster, start, job_id=None):
    """A command as the manual has it."""
    return quoted("how-to/run-on-a-cluster.md", start, CLUSTER=cluster.url, JOB=job_id)


def paused_worker(cluster, marker, job_id):
    job = trtfleet_cluster.Job(job_id, cluster.url)
    wait_until(lambda: marker.exists() or job.status().ended_at, "a build to pause", 600)
    assert marker.exists(), "".join(job.log())
    return psutil.Process(int(marker.read_text()))


def rows_on_head(cluster, out):
    folder_id = json.loads((out / ".submitted.json").read_text())["folder_id"]
    return stored_rows(cluster.folder / "jobs" / folder_id / "out")


def test_a_campaign_outlives_a_worker_a_node_and_its_driver(cluster, command, tmp_path):
    batch_sizes = range(1, 7)
    campaign = write_campaign(tmp_path / "laptop", batch_sizes, search="anchors = 0")
    out = tmp_path / "out"
    pauses = [inject_fault(cluster.faults, "pause") for _ in range(3)]
    submitted = command("submit", campaign, "--out", out, "--no-wait")
    assert submitted.returncode == 0, submitted.stderr
    job_id = submitted.stdout.strip()
    paused = {paused_worker(cluster, marker, job_id): marker for marker in pauses}
    workers = {
        name: node.processes("standin_worker")[0] for name, node in cluster.gpu_nodes.items()
    }
    assert set(workers.values()) == set(paused)

    refused = command("submit", campaign, "--out", out)
    assert (refused.returncode, f"already running, as the job {job_id}" in refused.stderr) == (
        2,
        True,
    )

    # The T4 loses its worker and finishes. The A100 loses its node, and another takes over.
    workers["T4"].kill()
    lost_node = cluster.gpu_nodes["A100"]
    lost_node.kill()
    (cluster.gpu_nodes["A100"],) = cluster.add_nodes("A100")
    wait_until(lambda: len(rows_on_head(cluster, out)) == 12, "the T4 and the A100", 600)
    status = json.loads(command(*how_to(cluster, "jobs status", job_id), "--format", "json").stdout)
    assert [(it["job"], it["campaign"], it["state"]) for it in status] == [
        (job_id, "fleet", "running")
    ]
    assert command(*how_to(cluster, "jobs fetch", job_id)).stdout.strip() == str(out)
    first_ids = set(stored_rows(out)["trial_id"])
    assert len(first_ids) == 12

    # The driver dies while the RTX 4060 is building.
    (driver,) = cluster.head.processes("-m trtfleet run")
    driver.kill()
    wait_until(lambda: not is_alive(workers["RTX4060"]), "the orphaned build to end")
    log = command(*how_to(cluster, "jobs logs", job_id)).stdout
    assert "ended by signal 9. Submit again to resume" in log
    assert "has left the cluster" in log

    resumed = command("submit", campaign, "--out", out)
    assert resumed.returncode == 0, resumed.stderr
    assert "6 measured already" in resumed.stderr
    assert f"trtfleet results {out} " in resumed.stderr
    assert str(cluster.folder / "jobs") not in resumed.stderr
    rows = stored_rows(out)
    assert set(rows["purpose"]) == {"search"}
    assert first_ids < set(rows["trial_id"])
    assert sorted(zip(rows["device_type"], rows["batch_size"], strict=True)) == sorted(
        (device_type, size) for device_type in STANDIN_TYPES.values() for size in batch_sizes
    )
    assert list(rows[rows["status"] != "ok"][["device_type", "status"]].itertuples(False)) == [
        ("T4", "crashed")
    ]
    # What the workers themselves saw: each ok row was built once, on the card that it names.
    ok = rows[rows["status"] == "ok"]
    card = ["device_type", "device_uuid", "batch_size"]
    assert Counter(ok[card].itertuples(False, None)) == Counter(
        tuple(build[key] for key in card) for build in finished_builds(cluster)
    )
    assert set(ok["accuracy"]) == {1.0}
    assert (out / "report.html").is_file()
    for node in cluster.gpu_nodes.values():
        assert len(list(node.cache.glob("artifacts/*/model.onnx"))) == 1
        assert len(list(node.cache.glob("source/*/trtfleet/__init__.py"))) == 1

    import optuna

    storage = f"sqlite:///{out / 'studies.db'}"
    studies = [
        optuna.load_study(study_name=n, storage=storage)
        for n in optuna.get_all_study_names(storage)
    ]
    assert len(studies) == 3
    assert all(trial.state.is_finished() for study in studies for trial in study.trials)


def test_a_stopped_job_resumes_from_fetched_rows_on_a_head_that_lost_them(
    cluster, command, tmp_path
):
    # Inputs outside the campaign's folder, by relative and absolute path, and ignored by git.
    write_model(tmp_path / "ignored")
    laptop = tmp_path / "my campaign"
    laptop.mkdir()
    (tmp_path / ".gitignore").write_text("ignored/\n")
    (laptop / "constants.py").write_text("SCORE = 0.625\n")
    (laptop / "search.py").write_text(
        "from constants import SCORE\ndef score(*_):\n    return SCORE\n"
    )
    keys = {
        "source": "../ignored/model.onnx",
        "evaluation": tmp_path / "ignored/data.npz",
        "metric": "search:score",
    }
    settings = {"search": "anchors = 0", "hardware": 'devices = ["tesla t4"]'}
    campaign = write_campaign(laptop, [1, 2, 3], keys, **settings)
    first, second = sorted(inject_fault(cluster.faults, "pause") for _ in range(2))
    job_id = command("submit", campaign, "--no-wait").stdout.strip()
    paused_worker(cluster, first, job_id)
    first.unlink()
    worker = paused_worker(cluster, second, job_id)
    out = Path("runs/fleet")
    wait_until(lambda: len(rows_on_head(cluster, out)) == 1, "the first row")

    assert "has stopped" in command("jobs", "stop", job_id).stderr
    assert not is_alive(worker)
    assert "the same command resumes" in command("jobs", "logs", job_id).stdout
    assert command("jobs", "fetch", job_id).returncode == 0
    assert list(stored_rows(out)["status"]) == ["ok"]

    shutil.rmtree(cluster.folder / "jobs")
    assert "The head no longer has" in command("jobs", "fetch", job_id).stderr
    resumed = command("submit", campaign)
    assert resumed.returncode == 0, resumed.stderr
    rows = stored_rows(out)
    assert sorted(rows["batch_size"]) == [1, 2, 3]
    assert set(zip(rows["device_type"], rows["accuracy"], strict=True)) == {("T4", 0.625)}
    assert len(finished_builds(cluster)) == 3


def test_a_model_over_rays_100_mib_goes_up_and_large_results_come_back(cluster, command, tmp_path):
    write_model(tmp_path)
    model = onnx.load(tmp_path / "model.onnx")
    # Noise, so that nothing on the way can shrink it, in a table that the output depends on.
    table = np.random.default_rng(0).random((110_000_000 // 16, 4), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(table, "table"))
    model.graph.node[0].output[0] = "scores"
    model.graph.node.extend(
        [
            helper.make_node("ArgMax", ["scores"], ["row"], name="pick", axis=1, keepdims=0),
            helper.make_node("Gather", ["table", "row"], ["y"], name="look_up"),
        ]
    )
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    del model, table
    keys = {"source": "model.onnx"}
    write_campaign(tmp_path, [1], keys, "anchors = 0", 'devices = ["RTX 4060"]')

    done = command(*how_to(cluster, "submit"))

    assert done.returncode == 0, done.stderr
    assert "Sending 10" in done.stderr
    assert list(stored_rows("runs/fleet")["status"]) == ["ok"]
    (on_head,) = (p for p in cluster.folder.glob("jobs/*/out/graphs/*/*") if p.stat().st_size > 1e8)
    here = Path("runs/fleet", *on_head.parts[-3:])
    assert hash_file(here) == hash_file(on_head)
    logs = cluster.folder.glob("ray/session_latest/logs/job-driver-*.log")
    assert 0 < sum(path.stat().st_size for path in logs) < 5e6
    for path in (here, tmp_path / "weights"):
        path.unlink()


def test_plain_ray_job_submit_runs_a_campaign(cluster, tmp_path):
    write_campaign(tmp_path / "job", [1], hardware='devices = ["T4"]')
    source = REPOSITORY / "trtfleet"
    shutil.copytree(source, tmp_path / "job/trtfleet", ignore=shutil.ignore_patterns("__pycache__"))
    ray = [sys.executable, "-m", "ray.scripts.scripts"]
    run = [sys.executable, "-m", "trtfleet", "run", "campaign.toml", "--out", tmp_path / "out"]

    done = subprocess.run(
        [*ray, "job", "submit", "--address", cluster.url, "--working-dir", "job", "--", *run],
        env=cluster.environment,
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stdout + done.stderr
    rows = stored_rows(tmp_path / "out")
    assert list(rows[["device_type", "status"]].itertuples(False)) == [("T4", "ok")]


def test_devices_are_listed_through_the_jobs_api(cluster, command):
    # No runtime is named, so each node tries its real TensorRT on a GPU that it does not have.
    listed = command(*how_to(cluster, "devices"), "--format", "json")

    rows = json.loads(listed.stdout)
    assert len(rows) == 3
    for row in rows:
        assert row["state"] == ("unusable" if row["error"] else "free")
        assert not row["error"] or "No runtime can use the GPU" in row["error"]
        assert row["device_type"] != "CPU"
    assert listed.returncode == int(any(row["error"] for row in rows))


def test_the_doctor_visits_the_nodes_through_the_jobs_api(cluster, command):
    doctor = how_to(cluster, "doctor")
    examined = command(*doctor, "--runtime", "tensorrt=/no/such/python", "--format", "json")

    findings = json.loads(examined.stdout)
    broken = [it["detail"] for it in findings if it["status"] == "broken"]
    assert examined.returncode == 1
    assert broken and all("/no/such/python is not a program on" in it for it in broken)
    assert any("timed an engine" in it["detail"] for it in findings)  # On the head's CPU.


@pytest.mark.parametrize(
    ("token", "message"),
    [
        ("not-the-token", "refused the token in RAY_AUTH_TOKEN"),
        ("two\nlines", "refused the token in RAY_AUTH_TOKEN"),
        ("", "needs a token, and none was given"),
    ],
)
def test_a_wrong_token_is_refused(command, tmp_path, monkeypatch, token, message):
    monkeypatch.setenv("RAY_AUTH_TOKEN", token)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_AUTH_TOKEN_PATH", raising=False)

    refused = command("submit", write_campaign(tmp_path, [1]))

    assert refused.returncode == 2
    assert message in refused.stderr
    assert "ray get-auth-token" in refused.stderr
    assert not token or token not in refused.stderr
    assert not os.path.exists("runs")


def test_the_token_may_be_in_a_file(cluster, command, tmp_path, monkeypatch):
    (tmp_path / "token").write_text(f"{cluster.token}\r\n")
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "token"))

    answer = command("jobs", "status", "no/such job")

    assert answer.returncode == 2
    assert "has no job 'no/such job'. Its latest campaigns:" in answer.stderr


def test_a_wrong_address_names_the_right_one(cluster):
    (closed_port,) = free_ports(1)
    for address in (f"127.0.0.1:{closed_port}", cluster.address, f"ray://{cluster.address}"):
        with pytest.raises(InputError, match="http://HOST:8265"):
            trtfleet_cluster.Job("any", address)
    with pytest.raises(InputError, match="Take the credentials out") as refusal:
        trtfleet_cluster.Job("any", f"http://me:secret@127.0.0.1:{closed_port}")
    assert "secret" not in str(refusal.value)
