"""Engines that are built side by side, shared, or found again after a crash."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from testbed.graphs import QUICK, linear_classifier, trial_request
from testbed.ray_cluster import is_alive
from testbed.servers import wait_until
from testbed.standins import inject_fault, standin_runtime
from trtfleet.actors import DeviceRunner, node_room, parallel_builds, trial
from trtfleet.actors.supervisor import Worker
from trtfleet.records.config import Recipe
from trtfleet.records.devices import Device
from trtfleet.records.errors import TrialError
from trtfleet.records.runtimes import RuntimeSpec
from trtfleet.records.trial import ENGINE_FILE
from trtfleet.workloads.scoring.verdict import QUALITY_COLUMNS

TWO_AT_ONCE = QUICK.model_copy(update={"parallel_builds": 2})


@pytest.fixture(scope="module")
def workload(tmp_path_factory):
    return linear_classifier(tmp_path_factory.mktemp("model"))


@pytest.fixture
def faults(tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_FAULTS", str(tmp_path / "faults"))
    monkeypatch.setenv("TRTFLEET_CACHE", str(tmp_path / "cache"))
    return tmp_path / "faults"


@pytest.fixture
def start(faults):
    runners = []

    def start(name):
        runners.append(DeviceRunner([standin_runtime(name)], use_gpu=True))
        return runners[-1]

    yield start
    for runner in runners:
        runner.close()


def requests_for(runner, workload, *batch_sizes, **options):
    requests = [trial_request(runner, workload, batch_size=it, **options) for it in batch_sizes]
    return [replace(request, measurement=TWO_AT_ONCE) for request in requests]


def run_in_turn(runner, requests, on_stage=lambda _: None):
    return [runner.run(it, on_stage, requests[place + 1 :]) for place, it in enumerate(requests)]


def builds(faults):
    return [json.loads(line) for line in (faults / "builds.log").read_text().splitlines()]


def made(faults, what="engine"):
    return sorted(it["batch_size"] for it in builds(faults) if what in it["made"])


def waiting(faults):
    return list(faults.parent.glob("cache/builds/*/*"))


def is_ready(faults):
    return any((folder / "receipt.json").exists() for folder in waiting(faults))


def workers():
    found = psutil.process_iter(["ppid", "cmdline"], ad_value=())
    children = (it for it in found if it.info["ppid"] == os.getpid())
    return [it for it in children if "standin" in " ".join(it.info["cmdline"] or ())]


def test_engines_are_built_side_by_side_and_winners_meet_no_builder(start, workload, faults):
    runner = start("compiler")
    requests = requests_for(runner, workload, 1, 2, 3)
    present = {it.pid for it in workers()}
    pauses = [inject_fault(faults, "pause") for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_in_turn, runner, requests)
        wait_until(lambda: all(it.exists() for it in pauses), "two builds at once")
        for pause in pauses:
            pause.unlink()
        results = running.result()
    assert len(workers()) == 3
    assert [it.columns["accuracy"] for it in results] == [0.8] * 3
    assert made(faults) == made(faults, "kernels") == [1, 2, 3]
    assert {it["pid"] for it in builds(faults) if it["given_kernels"]} == present
    assert len(present) == 1 and not waiting(faults)
    assert [[path.name for path in it.engine.iterdir()] for it in results] == [[ENGINE_FILE]] * 3
    # The first trial's card waited for the builders to start, too.
    assert results[0].card_build_s > results[0].columns["build_s"] > 0

    winners = [replace(it, engine=done.engine) for it, done in zip(requests, results, strict=True)]
    for first, again in zip(results, runner.confirm(winners[:2]), strict=False):
        assert again.columns["engine_hash"] == first.columns["engine_hash"]
        assert again.columns["build_s"] is None
    assert (made(faults), made(faults, "kernels")) == ([1, 2, 3], [1, 2, 3])
    assert {it.pid for it in workers()} == present and not waiting(faults)


def test_a_graph_that_comes_late_is_built_beside_the_trial_but_not_once_that_is_built(
    start, workload, faults, monkeypatch
):
    counted = []
    monkeypatch.setattr(trial, "condition_columns", lambda _, own: counted.append(own) or {})
    runner = start("compiler")
    first, second, third = requests_for(runner, workload, 1, 2, 3)

    def on_stage(stage):
        if stage != "building":
            runner.build_ahead(first, [second, third])

    pause = inject_fault(faults, "pause")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(runner.run, first, on_stage)
        wait_until(pause.exists, "the first build")
        runner.build_ahead(first, [second])
        wait_until(lambda: is_ready(faults), "the second engine")
        pause.unlink()
        assert running.result().columns["status"] == "ok"
    assert runner.run(second).columns["status"] == "ok"
    assert made(faults) == [1, 2] and counted == [2, 2] == [len(workers())] * 2


def test_builders_stand_still_while_an_engine_is_timed(start, workload, faults):
    runner = start("compiler")
    first, second, third = requests_for(runner, workload, 1, 2, 3)
    runner.run(first, upcoming=[second])
    wait_until(lambda: is_ready(faults), "the second engine")
    expected = {"evaluating": 0, "measuring": 2, "profiling": 2}

    def stopped():
        return [it.status() for it in workers()].count("stopped")

    def on_stage(stage):
        if stage == "evaluating":  # This trial's own engine is loaded by now.
            hang = inject_fault(faults, "hang")
            runner._parallel.order(standin_runtime("compiler"), {"next": third})
            wait_until(hang.exists, "a build to be under way")
        if (count := expected.pop(stage, None)) is not None:
            wait_until(lambda: stopped() == count, f"{count} builders to stand still")

    assert runner.run(second, on_stage).columns["status"] == "ok" and not expected
    wait_until(lambda: not stopped(), "the builders to go on")


def test_a_cards_own_builders_do_not_mark_its_gpu_as_shared(start, workload, monkeypatch):
    counted = []
    monkeypatch.setattr(trial, "condition_columns", lambda _, own: counted.append(own) or {})
    runner = start("compiler")
    run_in_turn(runner, requests_for(runner, workload, 1, 2))
    assert counted == [len(workers())] * 2 == [3, 3]


def test_a_larger_model_gets_only_the_builders_that_it_has_room_for(start, workload, faults):
    runner = start("compiler")
    requests = requests_for(runner, workload, *range(1, 8))
    roomy = TWO_AT_ONCE.model_copy(update={"parallel_builds": 3})
    run_in_turn(runner, [replace(it, measurement=roomy) for it in requests[:3]])
    assert len(workers()) == 4
    pauses = [inject_fault(faults, "pause") for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_in_turn, runner, requests[3:])
        wait_until(lambda: all(it.exists() for it in pauses), "two builds at once")
        seen = len(runner._parallel._under_way), made(faults)
        for pause in pauses:
            pause.unlink()
        assert [it.columns["status"] for it in running.result()] == ["ok"] * 4
    assert seen == (2, [1, 2, 3])


def test_builders_that_cannot_start_cost_no_row_and_are_not_tried_again(
    start, workload, monkeypatch
):
    runner, spawned, spawn = start("compiler"), [], Worker._spawn
    requests = requests_for(runner, workload, 1, 2, 3)
    monkeypatch.setenv("STANDIN_NO_START", "1")
    monkeypatch.setattr(Worker, "_spawn", lambda worker: spawned.append(spawn(worker)))
    assert [it.columns["status"] for it in run_in_turn(runner, requests)] == ["ok"] * 3
    assert len(spawned) == 2


def test_an_existing_engine_is_loaded_scored_and_timed_but_not_built(start, workload, tmp_path):
    runner = start("compiler")
    (request,) = requests_for(runner, workload, 2)
    (tmp_path / "engine.plan").write_bytes(b"in production")
    config = replace(request.config, recipe=Recipe("unknown"), baseline="its hash")
    (result,) = runner.confirm([replace(request, config=config, engine=tmp_path)])
    row = result.columns
    assert (row["status"], row["precision"], row["build_s"]) == ("ok", "unknown", None)
    assert row["accuracy"] == workload.reference_accuracy and row["run_count"] >= 1000
    assert (result.engine / "engine.plan").read_bytes() == b"in production"


def test_a_slow_winner_keeps_the_score_that_its_search_gave_it(start, workload):
    runner = start("compiler")
    (request,) = requests_for(runner, workload, 2)
    first = runner.run(request)
    slow = {**first.columns, "latency_ms": 9000.0, "accuracy": 0.5}
    again = replace(request, engine=first.engine)
    kept, scored = runner.confirm([replace(again, first_row=it) for it in (slow, first.columns)])
    assert (kept.columns["accuracy"], scored.columns["accuracy"]) == (0.5, 0.8)
    differing = {name for name in QUALITY_COLUMNS if kept.columns[name] != scored.columns[name]}
    assert differing == {"accuracy"} and kept.columns["status"] == "ok"


def test_a_suspended_workers_clock_and_timeout_stand_still(faults):
    with closing(Worker(standin_runtime(), True, in_background=True)) as worker:
        worker.start()
        worker.suspend()
        stopped_at_s = worker.clock_s()
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(worker._answers_within, 0.05)
            time.sleep(0.5)
            seen = answer.done(), worker.clock_s()
            worker.resume()
        assert seen == (False, stopped_at_s)
        assert stopped_at_s < worker.clock_s() < time.perf_counter() - 0.5


@pytest.fixture(params=[("", 2), ("timeout 600", 3)], ids=["shell", "a group of its own"])
def wrapped(request, tmp_path):
    """A wrapper of Python, and how many processes a worker behind it has."""
    prefix, process_count = request.param
    wrapper = tmp_path / "python"
    wrapper.write_text(f'#!/bin/sh\n{prefix} {sys.executable} "$@"\nexit\n')
    wrapper.chmod(0o755)
    return wrapper, process_count


def test_a_builder_behind_a_wrapper_is_suspended_with_no_search_of_all_processes(
    wrapped, monkeypatch
):
    wrapper, process_count = wrapped
    spec = RuntimeSpec("cpu", "onnxruntime", str(wrapper))
    with closing(Worker(spec, False, in_background=True)) as worker:
        worker.start()
        head = psutil.Process(worker._process.pid)
        builder = [head, *head.children(recursive=True)]
        assert len(builder) == process_count
        with monkeypatch.context() as patch:
            patch.delattr(psutil.Process, "children")
            worker.suspend()
            wait_until(lambda: all(it.status() == "stopped" for it in builder), "the pause")
            worker.resume()
        wait_until(lambda: all(it.status() != "stopped" for it in builder), "its end")


def test_a_suspended_builder_behind_a_wrapper_dies_with_its_supervisor(wrapped):
    wrapper, process_count = wrapped
    script = f"""
import time
from trtfleet.actors.supervisor import RuntimeSpec, Worker
worker = Worker(RuntimeSpec("cpu", "onnxruntime", "{wrapper}"), False, in_background=True)
worker.start()
worker.suspend()
print(flush=True)
time.sleep(600)
"""
    command = [sys.executable, "-c", script]
    with psutil.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as supervisor:
        supervisor.stdout.readline()
        builder = supervisor.children(recursive=True)
        wait_until(lambda: all(it.status() == "stopped" for it in builder), "the pause")
        supervisor.kill()
    assert len(builder) == process_count
    wait_until(lambda: not any(map(is_alive, builder)), "the builder to end")


def test_builders_give_way_to_a_trial_that_lacks_memory(start, workload, faults):
    runner = start("compiler")
    first, second = requests_for(runner, workload, 1, 2)
    runner.run(first, upcoming=[second])
    wait_until(lambda: is_ready(faults), "the second engine")
    inject_fault(faults, "out_of_memory")
    assert runner.run(second).columns["status"] == "ok" and len(workers()) == 1


def test_builders_leave_before_a_runtime_that_times_kernels(workload, faults):
    runtimes = [standin_runtime("compiler"), standin_runtime("builder")]
    with closing(DeviceRunner(runtimes, use_gpu=True)) as runner:
        first, second = requests_for(runner, workload, 1, 2)
        runner.run(first, upcoming=[second])
        assert len(workers()) == 4
        counts, other = set(), replace(first, config=replace(first.config, runtime="builder"))
        pause = inject_fault(faults, "pause")
        with ThreadPoolExecutor() as pool:
            running = pool.submit(runner.run, other, lambda _: counts.add(len(workers())))
            wait_until(pause.exists, "its build")
            # A list for the trial before, whose graphs took long to send.
            runner.build_ahead(first, requests_for(runner, workload, 3, 4))
            pause.unlink()
            assert running.result().columns["status"] == "ok"
        assert counts == {2}


def test_a_trial_that_lacked_room_is_built_again_with_no_late_builder(
    start, workload, faults, monkeypatch
):
    runner, counts, build = start("compiler"), [], trial.Trial.build
    first, *later = requests_for(runner, workload, 1, 2, 3)

    def build_with_a_late_list(self, waiting):
        runner.build_ahead(first, [later.pop()])
        counts.append(runner._parallel.process_count)
        if len(counts) == 1:
            raise TrialError("out_of_memory", "The GPU is full.")
        build(self, waiting)

    monkeypatch.setattr(trial.Trial, "build", build_with_a_late_list)
    assert runner.run(first).columns["status"] == "ok"
    assert counts == [1, 0]


def test_a_build_that_fails_beside_others_is_tried_alone_and_costs_no_row(start, workload, faults):
    runner = start("compiler")
    requests = requests_for(runner, workload, 1, 2, 3)
    inject_fault(faults, "abort")
    assert [it.columns["status"] for it in run_in_turn(runner, requests)] == ["ok"] * 3
    assert made(faults) == [1, 2, 3] and len(made(faults, "kernels")) == 2


def test_closing_ends_builders_that_hang(start, workload, faults):
    runner = start("compiler")
    requests = requests_for(runner, workload, 1, 2)
    hangs = [inject_fault(faults, "hang") for _ in requests]
    with ThreadPoolExecutor() as pool:
        pool.submit(runner.run, requests[0], upcoming=requests[1:])
        wait_until(lambda: all(it.exists() for it in hangs), "both builds to hang")
        runner.close()
    assert not workers()


def test_a_runtime_that_times_kernels_builds_alone_and_shares_an_engine(start, workload, faults):
    runner = start("builder")
    requests = requests_for(runner, workload, 1, 2, cuda_graph=True)
    requests += requests_for(runner, workload, 1, cuda_graph=False)
    first, other, twin = (it.columns for it in run_in_turn(runner, requests))
    assert made(faults) == [1, 2] and len({it["pid"] for it in builds(faults)}) == 1
    assert first["engine_hash"] == twin["engine_hash"] != other["engine_hash"]
    assert first["build_s"] == twin["build_s"] and not waiting(faults)
    assert runner.run(requests[0]).columns["engine_hash"] != first["engine_hash"]


@pytest.mark.parametrize(("is_damaged", "built"), [(False, [1]), (True, [1, 1])])
def test_a_trial_cut_short_finds_its_engine_again(start, workload, faults, is_damaged, built):
    def cut_short(stage):
        if stage == "measuring":
            raise KeyboardInterrupt

    runner = start("builder")
    (request,) = requests_for(runner, workload, 1)
    with pytest.raises(KeyboardInterrupt):
        runner.run(request, cut_short)
    (folder,) = waiting(faults)
    if is_damaged:
        (folder / ENGINE_FILE).write_bytes(b"other")
    assert start("builder").run(request).columns["status"] == "ok"
    assert made(faults) == built and not waiting(faults)


def test_an_engine_that_nobody_came_for_is_deleted(start, faults):
    names = f"{'a' * 16}/{'0' * 32}", f"{'a' * 16}/{'1' * 32}", "release/v1"
    old, new, not_ours = (faults.parent / "cache/builds" / name for name in names)
    for folder in (old, new, not_ours):
        folder.mkdir(parents=True)
    for folder in (old, not_ours):
        os.utime(folder, (0, 0))
    start("builder").describe()
    assert set(waiting(faults)) == {new, not_ours}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "600000 100000", "memory.max": "5000", "memory.current": "1000"}, 3),
        (
            {
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "5000",
                "memory/memory.usage_in_bytes": "1000",
            },
            32,
        ),
        ({"cpu.max": "max 100000", "memory.max": "4000", "memory.current": "0"}, 32),
    ],
)
def test_cards_share_what_their_container_may_use(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"dev/nvidia0": "", "dev/nvidia1": "", "dev/nvidiactl": ""}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert node_room.room_of_a_card(tmp_path) == (cores, 2000)


@pytest.mark.parametrize(
    ("cores", "host_gib", "card_gib", "count"),
    [(1, 99, 80, 1), (4, 99, 80, 2), (16, 99, 80, 8), (16, 5, 80, 2), (16, 99, 8, 3)],
)
def test_builders_are_limited_by_cores_and_both_memories(
    start, workload, monkeypatch, cores, host_gib, card_gib, count
):
    monkeypatch.setattr(parallel_builds, "room_of_a_card", lambda: (cores, host_gib << 30))
    device = Device("T4", "T4", "card", "host", (7, 5), memory_mib=card_gib << 10)
    request = trial_request(start("compiler"), workload)
    assert parallel_builds.builder_count(request, device) == count
