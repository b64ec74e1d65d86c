"""What every runtime must do. `trtfleet doctor --full` and the tests both run these cases."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto
from onnx.helper import make_node

from trtfleet.actors.doctor.small_models import (
    linear_classifier,
    prepared,
    save_graph,
    trial_request,
    write_text_model,
)
from trtfleet.actors.doctor.subject import (
    CannotCheck,
    Subject,
    environment,
    expect,
    expect_equal,
    expect_near,
    row_of,
)
from trtfleet.actors.runner import DeviceRunner
from trtfleet.records.batching import INSTANCE_COUNTS, Batching, LoadTest
from trtfleet.records.capabilities import capabilities
from trtfleet.records.columns import COLUMNS
from trtfleet.records.files import hash_file
from trtfleet.records.runtimes import RuntimeSpec, why_gpu_cannot_run
from trtfleet.records.trial import ENGINE_FILE

# A case raises `Unmet` or `CannotCheck`, and may return what it measured.
Case = Callable[[Subject], str | None]
CASES: dict[Case, Callable[[str], bool]] = {}  # With the backends that each applies to.
_FLOAT = TensorProto.FLOAT


def _case(applies: Callable[[str], bool]) -> Callable[[Case], Case]:
    def listed(case: Case) -> Case:
        CASES[case] = applies
        return case

    return listed


def _is_tensorrt(backend: str) -> bool:
    return capabilities(backend).adapter == capabilities("tensorrt").adapter


def _runs_graphs(backend: str) -> bool:
    return not capabilities(backend).runs_module


_for_all, _for_graphs, _for_tensorrt = map(_case, (bool, _runs_graphs, _is_tensorrt))


def tiny_engine(subject: Subject) -> str:
    """The quick check. A trial is only `ok` if its outputs agree with the reference."""
    has_graphs = _runs_graphs(subject.spec.backend)
    workload = linear_classifier(subject.new_folder()) if has_graphs else subject.network
    precision = "fp16" if subject.device.is_gpu else None  # TensorRT-RTX refuses FP32 on Turing.
    row = subject.run_ok(subject.request(workload, precision, cuda_graph=True))
    expect(row["latency_ms"] > 0, "a latency", row["latency_ms"])
    return f"built, ran and timed an engine ({row['latency_ms']:.3g} ms)"


@_for_all
def fp32_scores_the_whole_set_and_is_timed(subject: Subject) -> None:
    for batch_size, cuda_graph in ((7, True), (64, False)):
        options: dict[str, Any] = {"workspace_mib": 256, "optimization_level": 2}
        request = subject.request(
            subject.network, None, batch_size, cuda_graph=cuda_graph, **options
        )
        row = subject.run_ok(request)
        expect_equal(row.keys() - COLUMNS.keys(), set(), "the unknown columns")
        scores = row["accuracy"], row["accuracy_drop"], row["evaluated_samples"]
        expect_equal(scores, (0.8, 0, 50), "the accuracy, its drop and the samples")
        # TF32 is off by 3e-4 here, so it cannot pass for FP32.
        most_error = {"fp32": 2e-5, "tf32": 2e-3}[row["precision"]]
        expect_near(row["output_error"], 0, most_error, "the output error")
        for kinds in (("_low", "", "_high"), ("", "_p90", "_p99")):
            times_ms = [row[f"latency{kind}_ms"] for kind in kinds]
            expect(times_ms[0] > 0 and times_ms == sorted(times_ms), "rising latencies", times_ms)
        rate_per_s = 1000 * batch_size / row["latency_ms"]
        expect_near(row["throughput_per_s"], rate_per_s, 1e-6 * rate_per_s, "the throughput")
        if not subject.device.is_gpu:
            found = row["device_type"], row.get("energy_mj_per_sample")
            expect_equal(found, ("CPU", None), "the device and its energy")
            continue
        expect_equal(
            row["cuda_binding"], subject.spec.cuda_binding or row["cuda_binding"], "the binding"
        )
        if "cuda_graph" in subject.runtime.options:
            found = row["timer"], row["cuda_graph"]
            expect_equal(found, ("cuda_events", cuda_graph), "the timer and the CUDA graph")
            expect(row["memory_mib"] > 0, "some memory", row["memory_mib"])


@_for_all
def power_and_energy_are_plausible(subject: Subject) -> str:
    if not subject.device.is_gpu:
        raise CannotCheck("a CPU has no meter")
    row = subject.run_ok(subject.request(subject.network, "fp16", cuda_graph=True))
    if row.get("power_w") is None:
        raise CannotCheck("this device reports no power")
    limit_w = row["power_limit_w"] or float("inf")
    expect(0 < row["power_w"] < 1.5 * limit_w, f"a power near {limit_w} W or below", row["power_w"])
    for name in ("energy_mj_per_sample", "sm_clock_mhz", "temperature_c"):
        expect(row.get(name), f"a reading of {name}", row.get(name))
    return f"{row['power_w']:.0f} W"


@_for_all
def each_precision_is_right_or_a_clear_failure(subject: Subject) -> str:
    runtime, outcomes = subject.runtime, []
    is_hopper = subject.device.compute_capability == (9, 0)
    for precision in ("fp32", "tf32", "fp16", "bf16", "int8"):
        capability = subject.device.compute_capability
        if capability and why_gpu_cannot_run(precision, False, capability):
            status, cause = "unsupported", "compute capability"
        elif precision not in runtime.precisions:
            status, cause = "unsupported", precision
        elif precision == "int8" and is_hopper and runtime.builds_on_cpu:
            status, cause = "build_failed", "[E]"  # Outside TensorRT-RTX's support matrix.
        else:
            status, cause = "ok", ""
        # A graph is rewritten only in a precision that can run; the refusal must not need one.
        rewritten_in = None if status == "unsupported" else precision
        request = subject.request(subject.network, rewritten_in, cuda_graph=True)
        recipe = replace(request.config.recipe, precision=precision)
        request = replace(request, config=replace(request.config, recipe=recipe))
        row = row_of(subject.runner.run(request), status)
        if status == "ok":
            expect_near(row["accuracy"], 0.8, 0.07, f"the accuracy in {precision}")
        else:
            expect(cause in row["error"], f"an error that says {cause!r}", row["error"])
        outcomes.append(f"{precision} {status}")
    return ", ".join(outcomes)


@_for_all
def confirming_measures_the_very_engine_for_longer(subject: Subject) -> None:
    request = subject.request(subject.network, batch_size=2, cuda_graph=True)
    # A busy machine must not run into the time limit, and look broken.
    patient = request.measurement.model_copy(update={"confirm_limit_s": 600})
    request = replace(request, measurement=patient)
    first = subject.runner.run(request)
    engine_hash = row_of(first).get("engine_hash")
    for row in map(row_of, subject.runner.confirm([replace(request, engine=first.engine)] * 2)):
        found = row["accuracy"], row.get("engine_hash")
        expect_equal(found, (0.8, engine_hash), "the accuracy and the engine")
        expect(row["run_count"] >= 1000, "1000 runs", row["run_count"])
        expect(row["latency_with_copies_ms"], "a time with copies", row["latency_with_copies_ms"])
    if _is_tensorrt(subject.spec.backend):
        expect_equal(hash_file(Path(first.engine or "", ENGINE_FILE)), engine_hash, "the hash")


@_for_graphs
def layers_are_timed_and_traced_to_their_nodes(subject: Subject) -> None:
    request = subject.request(subject.network, "fp16")
    result = subject.runner.run(request)
    shares = json.loads(row_of(result)["built_precisions"])
    expect(any(layer.time_ms for layer in result.layers), "timed layers", result.layers)
    nodes = {node for layer in result.layers for node in layer.onnx_nodes}
    expect(nodes & set(request.graph.requested_precisions), "the graph's nodes", nodes)
    expect_near(sum(shares.values()), 1, 0.02, "the sum of the precisions' shares")


@_for_graphs
def an_engine_that_computes_something_else_is_wrong_output(subject: Subject) -> None:
    request = subject.request(linear_classifier(subject.new_folder()))
    other = subject.request(linear_classifier(subject.new_folder(), sign=-1))
    result = subject.runner.run(replace(request, graph=other.graph))
    found = result.engine, row_of(result, "wrong_output").get("latency_ms")
    expect_equal(found, (None, None), "its engine and its latency")


@_for_graphs
def a_missing_operator_is_named(subject: Subject) -> None:
    folder = subject.new_folder()
    request = subject.request(linear_classifier(folder))
    nodes = [make_node("Frobnicate", ["x"], ["y"], domain="example")]
    save_graph(
        folder / "model.onnx",
        nodes,
        {"x": (_FLOAT, ["n", 32])},
        {"y": (_FLOAT, ["n", 16])},
        domains=["example"],
    )
    result = subject.runner.run(replace(request, graph=replace(request.graph, folder=folder)))
    error = row_of(result, "unsupported")["error"]
    expect("Frobnicate" in error, "the operator's name", error)


@_for_graphs
def integer_inputs_several_outputs_and_a_declared_range(subject: Subject) -> None:
    folder, random = subject.new_folder(), np.random.default_rng(0)
    path = save_graph(
        folder / "lookup.onnx",
        [
            make_node("Gather", ["table", "ids:0"], ["rows"]),
            make_node("Tanh", ["rows"], ["squashed"]),
        ],
        {"ids:0": (TensorProto.INT64, ["n", "length"])},
        {name: (_FLOAT, ["n", "length", 8]) for name in ("squashed", "rows")},
        {"table": random.normal(size=(100, 8)).astype(np.float32)},
    )
    shapes = {"ids:0": {"min": [1, 2], "opt": [4, 12], "max": [16, 40]}}
    workload = prepared(folder, path, {"ids:0": random.integers(100, size=(9, 12))}, shapes=shapes)
    first = subject.runner.run(subject.request(workload, batch_size=4))
    engine_hash = row_of(first).get("engine_hash")
    largest = replace(subject.request(workload, batch_size=16), engine=first.engine)
    expect_equal(subject.run_ok(largest).get("engine_hash"), engine_hash, "the engine")


@_case(lambda backend: backend in ("tensorrt", "onnxruntime"))
def an_output_whose_shape_depends_on_the_data(subject: Subject) -> None:
    folder = subject.new_folder()
    path = save_graph(
        folder / "positive.onnx",
        [make_node("Relu", ["x"], ["kept"]), make_node("NonZero", ["kept"], ["places"])],
        {"x": (_FLOAT, [1, 64])},
        {"kept": (_FLOAT, [1, 64]), "places": (TensorProto.INT64, [2, "found"])},
    )
    x = np.random.default_rng(0).normal(size=(9, 64)).astype(np.float32)
    request = subject.request(prepared(folder, path, {"x": x}), batch_size=1, cuda_graph=True)
    expect_equal(subject.run_ok(request)["cuda_graph"], False, "the use of a CUDA graph")


@_for_graphs
def a_written_out_layer_norm_fed_300_survives_fp16(subject: Subject) -> None:
    """Only a GPU can fail this: ONNX Runtime's CPU kernels hide the overflow."""
    folder, random = subject.new_folder(), np.random.default_rng(0)
    path = save_graph(
        folder / "norm.onnx",
        [
            make_node("ReduceMean", ["x"], ["mean"], axes=[-1]),
            make_node("Sub", ["x", "mean"], ["centred"]),
            make_node("Pow", ["centred", "two"], ["squares"]),
            make_node("ReduceMean", ["squares"], ["variance"], axes=[-1]),
            make_node("Add", ["variance", "epsilon"], ["padded"]),
            make_node("Sqrt", ["padded"], ["deviation"]),
            make_node("Div", ["centred", "deviation"], ["normal"]),
            make_node("MatMul", ["normal", "w"], ["y"]),
        ],
        {"x": (_FLOAT, ["n", 64])},
        {"y": (_FLOAT, ["n", 64])},
        {
            "two": np.array(2, np.float32),
            "epsilon": np.array(1e-5, np.float32),
            "w": random.normal(size=(64, 64)).astype(np.float32),
        },
    )
    x = random.choice([-300, 300], size=(16, 64)).astype(np.float32)
    row = subject.run_ok(subject.request(prepared(folder, path, {"x": x}), "fp16"))
    expect_near(row["output_error"], 0, 0.01, "the output error")


@_for_tensorrt
def the_kernel_cache_is_reused_and_a_damaged_one_is_dropped(subject: Subject) -> None:
    request = subject.request(linear_classifier(subject.new_folder()), "fp16")
    cache = subject.new_folder()

    def cache_state() -> object:
        with closing(DeviceRunner([subject.spec], subject.use_gpu)) as fresh:
            return row_of(fresh.run(request))["build_cache"]

    with environment(TRTFLEET_CACHE=str(cache)):
        expect_equal([cache_state(), cache_state()], ["cold", "warm"], "the cache")
        (path,) = (cache / "kernels").rglob("*.cache")
        path.write_bytes(path.read_bytes()[:-5])
        expect_equal(cache_state(), "cold", "a damaged cache")


@_case(lambda backend: backend == "tensorrt")
def two_workers_merge_their_timing_caches(subject: Subject) -> str:
    linear = subject.request(linear_classifier(subject.new_folder()), "fp16")
    convolutions = subject.request(subject.network, "fp16")
    cache, sizes = subject.new_folder(), []
    with (
        environment(TRTFLEET_CACHE=str(cache)),
        closing(DeviceRunner([subject.spec], subject.use_gpu)) as first,
        closing(DeviceRunner([subject.spec], subject.use_gpu)) as second,
    ):
        for runner, request in ((first, linear), (second, convolutions), (first, linear)):
            row_of(runner.run(request))
            (path,) = (cache / "kernels").rglob("*.cache")
            sizes.append(path.stat().st_size)
    # Had the first worker overwritten the second's timings, the file would be as small as before.
    expect(sizes[2] - sizes[0] > (sizes[1] - sizes[0]) / 2 > 0, "a cache that grows", sizes)
    return "{}, {} and {} bytes".format(*sizes)


@_for_tensorrt
def engines_built_ahead_or_shared_are_right(subject: Subject) -> None:
    first, *upcoming = (
        subject.request(subject.network, "fp16", batch_size, cuda_graph=cuda_graph)
        for batch_size, cuda_graph in ((3, True), (3, False), (5, True))
    )
    first = replace(first, measurement=first.measurement.model_copy(update={"parallel_builds": 2}))
    runner, compiles = subject.runner, subject.runtime.builds_on_cpu
    results = [runner.run(first, upcoming=upcoming), *map(runner.run, upcoming)]
    rows = list(map(row_of, results))
    for row in rows:
        expect_near(row["accuracy"], 0.8, 0.05, "the accuracy")
    expect_equal([row["cuda_graph"] for row in rows], [True, False, True], "the CUDA graphs")
    hashes = [row["engine_hash"] for row in rows]
    expect(hashes[0] == hashes[1] != hashes[2], "one engine for each batch size", hashes)
    expect_equal(results[2].card_build_s is not None, compiles, "building ahead")
    # Neither builder has overwritten the other's kernels.
    requests = zip((first, *upcoming), results, strict=True)
    for again in runner.confirm([replace(it, engine=done.engine) for it, done in requests]):
        expect_equal(row_of(again)["build_cache"], "warm" if compiles else None, "the cache")


@_case(lambda backend: backend == "tensorrt")
def tensorrts_own_calibrator(subject: Subject) -> None:
    if not subject.runtime.has_own_calibrator:
        raise CannotCheck("this version has none")
    request = subject.request(subject.network, "int8", recipe={"calibrator": "tensorrt"})
    expect_near(subject.run_ok(request)["accuracy"], 0.8, 0.15, "the accuracy")


@_for_tensorrt
def a_sparse_engine_counts_its_sparse_layers(subject: Subject) -> None:
    if reason := why_gpu_cannot_run("fp16", True, subject.device.compute_capability or (0, 0)):
        raise CannotCheck(reason)
    request = subject.request(subject.network, "fp16", recipe={"sparsity": True})
    result = subject.runner.run(request)
    sparse, dense = row_of(result), subject.run_ok(subject.request(subject.network, "fp16"))
    expect_equal((sparse["sparsity"], dense["sparsity"]), (True, False), "their sparsity")

    # Whichever kernels it chose, the engine computes with the pruned weights.
    with closing(DeviceRunner([RuntimeSpec("cpu", "onnxruntime")], False)) as cpu:
        on_cpu = replace(trial_request(cpu, subject.network, "fp16"), graph=request.graph)
        pruned_error = cpu.run(on_cpu).columns["output_error"] or 0.0
    errors = sparse["output_error"], dense["output_error"]
    expect_near(errors[0], pruned_error, 0.2 * pruned_error, "the output error")
    expect(errors[0] > 10 * errors[1], "pruning to add to the error", errors)

    kernels = [layer.kernel for layer in result.layers if layer.kernel]
    counts = sparse["sparse_layers"], dense["sparse_layers"]
    expect(kernels, "kernels with names", result.layers)
    if subject.runtime.builds_on_cpu:
        # TensorRT-RTX hides its kernels' names, so a count, even of 0, would be made up.
        expect(any("CASK_STUB" in it for it in kernels), "hidden names", kernels)
        expect(counts == (None, None), "no count", (counts, kernels))
    else:
        # The stem has three input channels, which leaves the block and the head.
        expect(counts in ((0, 0), (1, 0), (2, 0)), "two sparse layers at most", (counts, kernels))


@_for_graphs
def one_engine_serves_every_profile_and_holds_a_load(subject: Subject) -> None:
    folder, most = subject.new_folder(), subject.runtime.max_instances
    shares: dict[int | None, float]
    if subject.runtime.target.strongly_typed:
        write_text_model(folder)
        samples = dict(np.load(folder / "text.npz"))
        workload, shares = prepared(folder, folder / "text.onnx", samples), {8: 0.7, 64: 0.3}
    else:  # TensorRT 8.5 has no kernel for that model's mean.
        workload, shares = linear_classifier(folder), {None: 1.0}
    buckets = tuple(filter(None, shares))
    request = subject.request(
        workload, "fp16", 8, batch_sizes=(2, 8), buckets=buckets, cuda_graph=True
    )
    test = LoadTest(Batching(8, 2, 0.1), 2000, 2000, shares, duration_s=0.05)
    row = subject.run_ok(replace(request, load_test=test))
    counts = [str(it) for it in INSTANCE_COUNTS if it <= most]
    timed = [list(it["times_ms"]) for it in json.loads(row["profile_times"])]
    expect_equal(timed, [counts] * 2 * len(shares), "the instances timed for each profile")
    found = row["rate_per_gpu_per_s"], row["instances"]
    expect_equal(found, (2000, min(most, 2)), "the rate and the instances")


@_for_graphs
def inputs_and_outputs_in_fp16(subject: Subject) -> None:
    types = {"input_type": "fp16", "output_type": "fp16"}
    request = subject.request(linear_classifier(subject.new_folder()), "fp16", recipe=types)
    (row,) = map(row_of, subject.runner.confirm([request]))
    expect_equal(row["accuracy"], 0.8, "the accuracy")
    has_instances = subject.runtime.max_instances > 1
    expect_equal("throughput_4_instances_per_s" in row, has_instances, "timing four instances")
