"""Fleets on a real cluster: one node with a T4, and one with an A100 and an RTX 4060."""

import json
import logging
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import ray

from testbed.fleet_campaign import STANDIN_TYPES
from testbed.graphs import QUICK, linear_classifier, trial_request
from testbed.ray_cluster import LocalCluster, is_alive
from testbed.servers import wait_until
from testbed.standins import inject_fault, standin_runtime
from trtfleet.cluster import Fleet, Slot, SlotLost, examine_cluster, list_devices, survey
from trtfleet.records.errors import InputError, TrtfleetError

pytestmark = pytest.mark.timeout(1200)

RUNTIMES = [standin_runtime()]
A100 = STANDIN_TYPES["A100"]


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster() as cluster:
        cluster.single, cluster.mixed = cluster.add_nodes("T4", "A100,RTX4060")
        with cluster.connected():
            yield cluster


@pytest.fixture(scope="module")
def workload(tmp_path_factory):
    return linear_classifier(tmp_path_factory.mktemp("model"))


def request_for(slot, workload):
    return trial_request(SimpleNamespace(describe=lambda: slot.station), workload)


def by_type(fleet):
    return {slot.station.device.device_type: slot for slot in fleet.slots()}


def paused_worker(cluster, pool, fleet, slot, workload):
    marker = inject_fault(cluster.faults, "pause")
    trial = pool.submit(fleet.run, slot, request_for(slot, workload))
    wait_until(marker.exists, "a build to pause")
    return trial, psutil.Process(int(marker.read_text()))


def test_every_gpu_works_and_files_reach_a_node_once(cluster, workload):
    with Fleet(RUNTIMES) as fleet, ThreadPoolExecutor() as pool:
        slots = by_type(fleet)
        assert set(slots) == {"T4", A100, "RTX4060"}
        request = request_for(slots["T4"], workload)

        results = list(pool.map(lambda slot: fleet.run(slot, request), slots.values()))

        outcomes = [(it.columns["device_type"], it.columns["accuracy"]) for it in results]
        assert outcomes == [(name, 0.8) for name in slots]
        (graph,) = cluster.mixed.cache.glob("artifacts/*/model.onnx")
        arrived = graph.stat().st_ctime_ns
        assert [it.columns["status"] for it in fleet.confirm(slots[A100], [request] * 2)] == [
            "ok"
        ] * 2
        assert graph.stat().st_ctime_ns == arrived

        intact = graph.read_bytes()
        graph.write_bytes(bytes(len(intact)))
        assert fleet.run(slots["RTX4060"], request).columns["accuracy"] == 0.8
        assert graph.read_bytes() == intact

        # An engine's folder travels like any other, and one that a node made comes back whole.
        made_there = cluster.folder / "engine"
        made_there.mkdir()
        (made_there / "engine.plan").write_bytes(content := os.urandom(20 << 20))
        brought = slots["T4"]._bring_engine(replace(results[0], engine=made_there), fleet._inbox)
        assert (brought.engine / "engine.plan").read_bytes() == content
        assert not made_there.exists()

        # The worker was started from the source that was sent, not from this checkout.
        (worker,) = cluster.single.processes("standin_worker")
        assert any(word.startswith(str(cluster.single.cache)) for word in worker.cmdline())

        trial, building = paused_worker(cluster, pool, fleet, slots["T4"], workload)
        wait_until(lambda: "build" in (slots["T4"].stage or ""), "the stage to show")
        fleet.release(slots["T4"])
        # A trial that was cut short is not reported as a crash.
        assert isinstance(trial.exception(), SlotLost)
        assert not is_alive(building)
        assert set(by_type(fleet)) == {A100, "RTX4060"}
    assert not cluster.mixed.processes("standin_worker")


def test_a_device_released_without_waiting_is_empty_on_leaving_even_at_ctrl_c(
    cluster, monkeypatch, request
):
    close, stop_keeping, is_leaving = Slot.close, Fleet._stop_keeping, threading.Event()

    def slowly(slot):
        assert is_leaving.wait(60)
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.5)
        close(slot)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    monkeypatch.setattr(Fleet, "_stop_keeping", lambda *it: stop_keeping(*it) or is_leaving.set())
    with pytest.raises(KeyboardInterrupt), Fleet(RUNTIMES, ["T4"]) as fleet:
        (slot,), (worker,) = fleet.slots(), cluster.single.processes("standin_worker")
        monkeypatch.setattr(slot, "close", lambda: slowly(slot))
        fleet.release(slot, wait=False)
        assert is_alive(worker) and not fleet.slots()
    assert not is_alive(worker)


def test_a_node_builds_the_upcoming_trials_from_their_graphs_alone(cluster, workload):
    def made():
        builds = map(json.loads, (cluster.faults / "builds.log").read_text().splitlines())
        return sorted(it["precision"] for it in builds if it.get("made"))

    with Fleet([standin_runtime("compiler")], ["T4"]) as fleet, ThreadPoolExecutor() as pool:
        (slot,) = fleet.slots()
        station = SimpleNamespace(describe=lambda: slot.station)
        two = QUICK.model_copy(update={"parallel_builds": 2})
        first, second, third, late = (
            replace(trial_request(station, workload, *it), measurement=two)
            for it in (("fp32", 3), ("fp16", 3), ("fp32", 4), ("int8", 3))
        )
        results = [fleet.run(slot, first, second), fleet.run(slot, second)]
        pause = inject_fault(cluster.faults, "pause")
        running = pool.submit(fleet.run, slot, third)
        wait_until(pause.exists, "the third build")
        slot.build_ahead([third, late])
        wait_until(lambda: "int8" in made(), "the build that was added")
        pause.unlink()
        results += [running.result(), fleet.run(slot, late)]
    assert [it.columns["status"] for it in results] == ["ok"] * 4
    assert all((it.columns["engine_hash"] and it.card_build_s) for it in results)
    assert made() == ["fp16", "fp32", "fp32", "int8"]


def test_a_lost_actor_returns_on_its_own_gpu_of_a_mixed_node(cluster, workload):
    with Fleet(RUNTIMES, ["rtx 4060"]) as fleet, ThreadPoolExecutor() as pool:
        (slot,) = fleet.slots()
        trial, worker = paused_worker(cluster, pool, fleet, slot, workload)

        worker.parent().send_signal(signal.SIGKILL)

        assert isinstance(trial.exception(), SlotLost)
        assert slot not in fleet.slots()
        fleet.release(slot)
        (successor,) = wait_until(fleet.slots, "another actor")
        assert not is_alive(worker)
        assert successor.id != slot.id
        assert successor.station.device == slot.station.device
        assert fleet.run(successor, request_for(slot, workload)).columns["status"] == "ok"
        wait_until(lambda: ray.available_resources().get("GPU") == 2, "the others to be free")


def test_two_campaigns_never_share_a_gpu(cluster, caplog):
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        first = stack.enter_context(Fleet(RUNTIMES, ["T4", "A100"]))
        wait_until(lambda: ray.available_resources().get("GPU") == 1, "the RTX 4060 to be free")
        second = stack.enter_context(Fleet(RUNTIMES, ["A100", "RTX4060"]))
        assert (set(by_type(second)), second.awaited()) == ({"RTX4060"}, [A100])

        assert [(it.device_type, it.state) for it in survey(None, RUNTIMES)] == [
            (A100, "busy"),
            ("RTX4060", "busy"),
            ("T4", "busy"),
        ]
        entering = pool.submit(stack.enter_context, Fleet(RUNTIMES, ["T4"]))
        wait_until(lambda: "another campaign or Ray job holds T4" in caplog.text, "the message")
        assert not entering.done()

        for slot in first.slots():
            first.release(slot)
        assert set(by_type(entering.result())) == {"T4"}
        wait_until(lambda: A100 in by_type(second), "the A100 to change hands")
        assert (first.slots(), second.awaited()) == ([], [])


def test_the_doctor_tries_every_free_gpu_of_every_node_and_leaves_a_busy_one(cluster):
    with Fleet(RUNTIMES, ["T4"]):
        wait_until(lambda: ray.available_resources().get("GPU") == 2, "the others to be free")
        findings = examine_cluster(None, RUNTIMES)
    assert [it for it in findings if it.status == "broken"] == []
    timed = [it.detail for it in findings if it.check == "standin" and "timed an" in it.detail]
    assert sorted("A100" in it for it in timed) == [False, True]
    assert sum("RTX 4060" in it for it in timed) == 1
    assert [it.detail for it in findings if it.check == "GPUs"] == [
        "other work holds 1 of 1, which went unchecked"
    ]
    wait_until(lambda: ray.available_resources().get("GPU") == 3, "the GPUs to be given back")


def test_an_absent_type_is_an_error_that_lists_what_is_there(cluster):
    with pytest.raises(InputError) as refusal, Fleet(RUNTIMES, ["T4", "H100"]):
        pass
    assert f"has no H100. It has 1 × {A100}, 1 × RTX4060, 1 × T4." in str(refusal.value)
    wait_until(lambda: ray.available_resources().get("GPU") == 3, "the GPUs to be given back")


def test_a_runtime_that_cannot_start_is_an_error_and_not_a_fall_back(cluster):
    missing = replace(RUNTIMES[0], python="/no/such/python")
    with pytest.raises(TrtfleetError, match="/no/such/python is not a program on"):
        list_devices(None, [missing])


def autoscaler_demand():
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    state = get_cluster_resource_state(ray._private.worker.global_worker.gcs_client)
    return [
        (dict(it.request.resources_bundle), set(constraint.label_values))
        for it in state.pending_resource_requests
        for selector in it.request.label_selectors
        for constraint in selector.label_constraints
        if constraint.label_key == "ray.io/accelerator-type"
    ]


def test_an_absent_type_is_asked_of_the_autoscaler(caplog, cluster, workload, tmp_path):
    caplog.set_level(logging.INFO, "trtfleet")
    cluster.mixed.kill()
    wait_until(lambda: ray.cluster_resources().get("GPU") == 1, "Ray to miss the node")
    with (
        pytest.raises(InputError, match=r"None joined within 0\.5 s"),
        Fleet(RUNTIMES, ["A100"], 0.5),
    ):
        pass

    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        entering = pool.submit(stack.enter_context, Fleet(RUNTIMES, ["RTX4060"], wait_s=600))
        ((resources, labels),) = wait_until(
            lambda: [it for it in autoscaler_demand() if "A100" not in it[1]], "the request"
        )
        assert resources == {"GPU": 1}
        assert "GeForce-RTX-4060" in labels
        (doomed,) = cluster.add_nodes("RTX4060", label="GeForce-RTX-4060")
        fleet = entering.result()
        assert "Asked the autoscaler for RTX4060" in caplog.text
        wait_until(lambda: not autoscaler_demand(), "the request to be withdrawn")

        doomed.kill()
        assert wait_until(autoscaler_demand, "a request to replace it") == [(resources, labels)]
        cluster.add_nodes("RTX4060", label="GeForce-RTX-4060")
        (slot,) = wait_until(fleet.slots, "the replacement")

        # A node that joins with another version of the runtime would mix its rows with the first's.
        older = tmp_path / "sitecustomize.py"
        older.write_text(
            "import sys\n"
            "if 'standin_worker' in ' '.join(sys.orig_argv):\n"
            "    import onnxruntime\n"
            "    onnxruntime.__version__ = '1.22.0'\n"
        )
        python = tmp_path / "python"
        python.write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path} exec {sys.executable} "$@"\n')
        python.chmod(0o755)
        cluster.add_nodes("RTX4060", STANDIN_REAL_PYTHON=python)
        wait_until(lambda: "has onnxruntime 1.22.0" in caplog.text, "the warning")
        assert fleet.slots() == [slot]

    wait_until(lambda: ray.available_resources().get("GPU") == 3, "the GPUs to be given back")
    with pytest.raises(TrtfleetError, match="Version mismatch: the RTX4060 on"), Fleet(RUNTIMES):
        pass
