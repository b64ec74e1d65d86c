"""On a private Ray, the workers start while a PyTorch model is prepared."""

import json

import psutil
import pytest
import ray

from tests.support.ray_cluster import is_alive
from tests.support.servers import wait_until
from trtfleet import InputError, search
from trtfleet.search.locks import lock_folder

FACTORY = """
import contextlib, json, pathlib, psutil, ray
from tests.support.servers import wait_until

def has_worker():
    with contextlib.suppress(psutil.Error):
        return any("launch.py" in " ".join(it.cmdline()) for it in psutil.Process().children(True))

def model():
    if ray.is_initialized():
        wait_until(has_worker, "a worker", 300)
    pids = [it.pid for it in psutil.Process().children(True)]
    seen = {"has_ray": ray.is_initialized(), "pids": pids}
    pathlib.Path(__file__).with_name("seen.json").write_text(json.dumps(seen))
    raise ValueError("no weights")
"""


@pytest.fixture
def seen_by_a_failing_factory(tmp_path, out, monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 0}')
    (tmp_path / "failing.py").write_text(FACTORY)
    (tmp_path / "campaign.toml").write_text("[[models]]\nsource = 'failing:model'\n")

    def run(address=None):
        with pytest.raises(InputError, match="no weights"):
            search.run(tmp_path / "campaign.toml", out, address)
        return json.loads((tmp_path / "seen.json").read_text())

    return run


def test_a_bad_model_ends_the_workers_that_had_started(seen_by_a_failing_factory, out):
    earlier = {it.pid for it in psutil.Process().children(recursive=True)}
    seen = seen_by_a_failing_factory()
    assert seen["has_ray"] and not ray.is_initialized() and not out.exists()
    started = [it for it in psutil.process_iter() if it.pid in {*seen["pids"]} - earlier]
    wait_until(lambda: not any(map(is_alive, started)), "Ray and its workers to end")


def test_a_second_driver_starts_nothing(seen_by_a_failing_factory, out):
    with lock_folder(out):
        assert not seen_by_a_failing_factory()["has_ray"]


def test_a_cluster_is_not_joined_before_the_models_are_ready(seen_by_a_failing_factory):
    assert not seen_by_a_failing_factory("127.0.0.1:1")["has_ray"]
