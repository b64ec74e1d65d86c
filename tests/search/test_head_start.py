"""On a private Ray, the workers start while a hub's model is prepared."""

import psutil
import pytest
import ray

from testbed.campaigns import model_table, write_model
from testbed.ray_cluster import is_alive
from testbed.scripted import station
from testbed.servers import wait_until
from trtfleet import InputError, quantize, search
from trtfleet.records.files import hash_folder
from trtfleet.search import driver, head_start
from trtfleet.search.folder.locks import lock_folder
from trtfleet.workloads.scoring import reference

CAMPAIGN = """
[space]
precision = "fp32"
batch_size = 1
[search]
confirm = 0
[measurement]
max_time_s = 0.05
"""
HUB_MODEL = "[[models]]\nsource = 'zoo:vgg7_cifar'\n"


@pytest.fixture
def run(tmp_path, out, monkeypatch):
    """Runs the campaign, and calls `meanwhile` as its preparation begins."""
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 0}')
    prepare = driver.prepare

    def run(meanwhile, keys="", address=None, first=HUB_MODEL):
        monkeypatch.setattr(driver, "prepare", lambda *it: meanwhile() or prepare(*it))
        (tmp_path / "campaign.toml").write_text(CAMPAIGN + first + keys)
        return search.run(tmp_path / "campaign.toml", out, address)

    return run


def descendants():
    return set(psutil.Process().children(True))


def await_new_worker(earlier):
    def found():
        new = descendants() - earlier
        named = (it for it in psutil.process_iter(["cmdline"]) if it in new)
        return [it for it in named if "launch.py" in str(it.info["cmdline"])]

    wait_until(found, "a worker", 300)
    return found()[0]


def test_a_bad_model_ends_the_workers_that_had_started(run, out):
    earlier, started = descendants(), set()

    def fail():
        await_new_worker(earlier)
        started.update(descendants() - earlier)
        raise InputError("no weights")

    with pytest.raises(InputError, match="no weights"):
        run(fail)
    assert not ray.is_initialized() and not out.exists()
    wait_until(lambda: not any(map(is_alive, started)), "Ray and its workers to end")


def test_meanwhile_a_dead_actor_is_replaced_and_the_next_model_prepared(run, tmp_path, monkeypatch):
    monkeypatch.setattr(head_start, "cpu_threads", lambda: 8)
    monkeypatch.setattr(head_start, "_BYTES_OF_A_MODEL", 1)
    monkeypatch.setattr(head_start, "_loads_slowly", lambda _: True)  # It saves an export.
    monkeypatch.setattr(head_start, "_FIRST_REWRITES", 0)
    in_driver, fill = [], reference._fill
    monkeypatch.setattr(
        reference, "_fill", lambda *it: in_driver.append(it[1].spec.name) or fill(*it)
    )
    write_model(tmp_path, "first", seed=40)
    write_model(tmp_path, seed=41)
    earlier, fleets, new_fleet = descendants(), [], driver.cluster.Fleet
    monkeypatch.setattr(
        driver.cluster, "Fleet", lambda *it: fleets.append(new_fleet(*it)) or fleets[0]
    )

    def kill_actor():
        worker = await_new_worker(earlier)
        (node,) = fleets[0]._reservations._nodes
        wait_until(lambda: node.slots[0].is_ready, "the device to be known", 300)
        worker.parent().kill()
        wait_until(lambda: node.slots[0].has_ended, "the death to be seen", 300)

    assert list(run(kill_actor, model_table(), first=model_table("first")).status) == ["ok", "ok"]
    assert in_driver == ["first"]


def refuse():
    raise InputError(f"Ray has started: {ray.is_initialized()}")


def test_a_second_driver_starts_nothing(run, out):
    with lock_folder(out), pytest.raises(InputError, match="started: False"):
        run(refuse)


@pytest.mark.parametrize(
    ("keys", "address"),
    [
        ("", "127.0.0.1:1"),
        ("metric = 'own:code'", None),
        ("evaluation = 'own:code'", None),
        ("[[models]]\nsource = 'own:code'", None),
        ("[quantization]\npasses = ['own:code']", None),
    ],
)
def test_a_cluster_and_the_users_own_code_get_no_head_start(run, tmp_path, keys, address):
    (tmp_path / "own.py").write_text("def code(): ...")
    with pytest.raises(InputError, match="started: False"):
        run(refuse, keys, address)


def test_graphs_that_are_rewritten_beside_the_reference_are_those_of_the_trials(
    fleet, sweep, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRTFLEET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(head_start, "_has_room", lambda: True)
    monkeypatch.setattr(head_start.HeadStart, "begin", head_start.HeadStart._claim)
    fleet.is_ready_early, early, run_reference = True, [], reference._run_reference

    def after_the_rewrites(*arguments):
        wait_until(lambda: len(fleet.rewrites) == 3, "three rewrites")
        early.extend(recipe.precision for _, recipe, *_ in fleet.rewrites)
        run_reference(*arguments)

    monkeypatch.setattr(reference, "_run_reference", after_the_rewrites)
    space = "[space]\nprecision = ['bf16', 'fp32', 'fp16', 'int8']\nbatch_size = 1\n"
    fleet.stations = [station("A100")]
    assert set(sweep(space + "output_type = 'fp16'").status) == {"ok"}
    assert sorted(early) == ["fp16", "fp32", "int8"]
    assert [recipe.precision for _, recipe, *_ in fleet.rewrites] == ["bf16"]
    monkeypatch.setenv("TRTFLEET_CACHE", str(tmp_path / "another"))
    target, settings = station("A100").runtimes[0].target, fleet.rewrites[0][3]
    for request in (call.request for call in fleet.calls):
        anew = quantize.rewrite(request.workload, request.config.recipe, target, settings)
        assert hash_folder(anew.folder) == hash_folder(request.graph.folder)
