"""Rewrites on a real cluster: the driver's node, and one with a GPU and a core to spare."""

import fcntl
import os
import threading
from concurrent.futures import wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import ray

from testbed.ray_cluster import LocalCluster
from testbed.servers import wait_until
from tests.support.small_graphs import STRONG, resnet, workload_of
from trtfleet import cluster, quantize
from trtfleet.cluster import cpu_tasks, spare_nodes
from trtfleet.cluster.artifacts import Manifest, bring_folder
from trtfleet.cluster.ray_compat import free_resources
from trtfleet.cluster.rewrite_host import measurements_used
from trtfleet.cluster.scratch import lock_folder
from trtfleet.graphs.offloading import GpuAccess
from trtfleet.records.files import cache_root, hash_folder
from trtfleet.records.quantization import QuantizationSettings
from trtfleet.search.loop import rewrites as module
from trtfleet.search.loop.fallbacks import Fallback
from trtfleet.search.loop.remote_rewrites import Rewrite

pytestmark = pytest.mark.timeout(300)

SETTINGS = QuantizationSettings()
CORES = 5


@pytest.fixture(scope="module")
def running():
    with LocalCluster() as local:
        node = local._start({"gcs_address": local.address, "num_cpus": CORES, "num_gpus": 1}, {})
        node.wait_until_ready()
        with local.connected():
            yield node


@pytest.fixture
def node(running):
    await_free_cores(running, CORES)
    return running


@pytest.fixture(scope="module")
def workload(tmp_path_factory):
    net = resnet()
    return workload_of(tmp_path_factory.mktemp("model"), net.model(), net.samples(16))


@pytest.fixture
def rewrites(monkeypatch, tmp_path):
    monkeypatch.setenv("TRTFLEET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(module, "_PATIENCE_S", 0.05)
    with closing(module.Rewrites(SETTINGS, GpuAccess(None, b""))) as made:
        yield made


def await_free_cores(node, count):
    wait_until(lambda: free_resources().get(node.id, {}).get("CPU", 0) == count, "Ray's count")


def claimed(spare):
    """Ray's count of free cores may still show an actor that has ended."""
    return wait_until(lambda: spare.claim(0), "a spare core")


def int8(**choices):
    return quantize.make_recipe(SETTINGS, "int8", **choices)


def start(rewrites, workload, **choices):
    return rewrites.start(workload, int8(**choices), STRONG, None, Fallback())


@contextmanager
def busy_driver():
    """Every turn is taken within the block."""
    with mock.patch.object(cpu_tasks, "_turns", turns := threading.Semaphore(0)):
        try:
            yield
        finally:
            turns.release(8)


@contextmanager
def stuck_on_node(rewrites, workload, node):
    """A rewrite that has left for the node, and cannot get at its model there."""
    start(rewrites, workload).result()
    (there := node.cache / "artifacts" / Manifest.of(workload.graph).key).mkdir(0o777, True, True)
    with ExitStack() as stack:
        stack.callback(os.close, lock_folder(there, fcntl.LOCK_EX))
        spare = rewrites._remote.nodes
        with mock.patch.object(spare, "claim", return_value=claimed(spare)), busy_driver():
            graph = start(rewrites, workload, calibrator="max")
            wait_until(spare._sending[node.id].locked, "the sending")
        yield graph


def test_a_waiting_rewrite_is_made_elsewhere_as_the_driver_would(
    node, rewrites, workload, monkeypatch, tmp_path
):
    start(rewrites, workload, keep_float_share=0.25).result()
    with busy_driver():
        # It holds the lane, and stays: its sensitivity is not measured yet.
        held = start(rewrites, workload, keep_float_share=0.25, calibrator="max")
        with mock.patch.object(spare_nodes, "bring_folder", wraps=bring_folder) as bring:
            brought = start(rewrites, workload, keep_float_share=0.5).result()
        there = bring.call_args.args[3]
        assert there.is_relative_to(node.cache) and there.name == brought.folder.name
        assert rewrites.busy() and not held.done()
    assert held.result().sensitivity and brought.folder.parent == cache_root() / "graphs"
    assert not list(node.cache.glob("in-transit/*"))

    monkeypatch.setenv("TRTFLEET_CACHE", str(tmp_path / "alone"))
    own = cluster.on_cpu(quantize.rewrite, workload, int8(keep_float_share=0.5), STRONG, SETTINGS)
    assert own.folder != brought.folder and own.folder.name == brought.folder.name
    assert hash_folder(own.folder) == hash_folder(brought.folder)


@pytest.mark.parametrize(("lacking", "may_use_gpu"), [("statistics", True), ("fp32_nodes", False)])
def test_nothing_that_a_node_would_measure_is_used(node, rewrites, workload, lacking, may_use_gpu):
    with GpuAccess(None, b"", may_use_gpu).granted(lambda: False):
        first = quantize.rewrite(workload, int8(), STRONG, SETTINGS)
    given = [it for it in measurements_used(0) if lacking not in str(it.relative_to(cache_root()))]
    spare, arguments = rewrites._remote.nodes, (workload, int8(calibrator="max"), STRONG, SETTINGS)
    assert not spare.rewrite(claimed(spare), given, may_use_gpu, *arguments)
    assert list(cache_root().glob("graphs/*")) == [first.folder]
    assert spare.rewrite(claimed(spare), measurements_used(0), may_use_gpu, *arguments)
    assert len(list(cache_root().glob("graphs/*"))) == 2
    found = GpuAccess(None, b"", may_use_gpu).call(quantize.rewrite, *arguments)
    assert set(cache_root().glob("graphs/*")) == {first.folder, found.folder}


def test_only_the_measurements_in_use_are_sent(rewrites, workload):
    quantize.rewrite(workload, int8(keep_float_share=0.25), STRONG, SETTINGS)
    everything = measurements_used(0)
    for path in [*cache_root().glob("stamps/*"), *cache_root().glob("statistics/*")]:
        os.utime(path, (1, 1))
    assert not measurements_used(2)
    quantize.rewrite(workload, int8(keep_float_share=0.5), STRONG, SETTINGS)
    assert {it.name for it in everything & measurements_used(2)} >= {"sensitivity.json"}
    assert any(it.suffix == ".npz" for it in measurements_used(2))


def test_the_users_code_and_files_stay_with_the_driver(workload, tmp_path):
    assert Rewrite(workload, int8(), STRONG, SETTINGS).may_travel()
    with_plan = SETTINGS.model_copy(update={"plan": tmp_path / "plan.json"})
    assert not Rewrite(workload, int8(), STRONG, with_plan).may_travel()
    for recipe in (replace(int8(), passes=("mine:fuse",)), int8(bias_fitting=True)):
        assert not Rewrite(workload, recipe, STRONG, SETTINGS).may_travel()


def test_a_family_shares_its_measurements_and_its_float_layers(workload):
    def family(*in_float, **choices):
        settings = Fallback(in_float).applied_to(SETTINGS)
        return Rewrite(workload, int8(**choices), STRONG, settings).family()

    assert family() == family(calibrator="max") != family(("conv", "fp16"))
    assert family(keep_float_share=0.25) == family(keep_float_share=0.5)
    assert family(keep_float_share=0.25) != family(keep_float_share=0.25, calibrator="max")


def test_a_node_keeps_room_for_its_devices(node, rewrites):
    spare = rewrites._remote.nodes
    assert spare.claim(1 << 50) is None
    # As a CPU that is measured is held.
    whole = ray.remote(num_cpus=CORES)(type("Measured", (), {})).remote()
    await_free_cores(node, 0)
    assert spare.claim(0) is None
    ray.kill(whole)
    claim = claimed(spare)
    assert claim.node.id == node.id
    assert spare.claim(0) is None  # The other four cores are the GPU's.
    ray.kill(claim.actor)
    spare._claims.clear()


def test_a_node_with_other_versions_is_passed_over(node, rewrites, workload, monkeypatch):
    installed = spare_nodes.installed_versions
    monkeypatch.setattr(spare_nodes, "installed_versions", lambda it: installed(it) | {"onnx": "0"})
    spare = rewrites._remote.nodes
    baseline = workload, quantize.make_recipe(SETTINGS, "fp32"), STRONG, SETTINGS
    assert not spare.rewrite(claimed(spare), [], True, *baseline)
    await_free_cores(node, CORES)
    assert spare.claim(0) is None


def test_closing_ends_a_rewrite_on_a_node(node, rewrites, workload, caplog):
    with stuck_on_node(rewrites, workload, node) as graph:
        rewrites.close()
        assert isinstance(graph.exception(), InterruptedError)
        await_free_cores(node, CORES)
    assert "No more graphs" not in caplog.text


def test_a_rewrite_that_outlasts_closing_stays_away_from_ray(node, rewrites, workload, monkeypatch):
    """Ray may have shut down by then, and any call would start a new one."""
    monkeypatch.setattr(spare_nodes, "_CLOSE_TIMEOUT_S", 0)
    spare = rewrites._remote.nodes
    claim = claimed(spare)
    spare.close()
    spare._claims[:] = [late := claim._replace(actor=mock.Mock())]
    with mock.patch.object(ray, "kill") as kill:
        assert not spare.rewrite(late, [], True, workload, int8(), STRONG, SETTINGS)
        spare.close()
    assert not (late.actor.mock_calls or kill.called)


def test_the_driver_takes_over_from_a_lost_node(node, rewrites, workload, caplog):
    """Last, since the node is gone afterwards."""
    with stuck_on_node(rewrites, workload, node) as graph:
        node.kill()
        wait([graph])
    assert graph.result() == quantize.rewrite(workload, int8(calibrator="max"), STRONG, SETTINGS)
    assert "No more graphs are rewritten on" in caplog.text
