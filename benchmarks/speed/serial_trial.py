"""The serial script's function: build one configuration, evaluate it, time it, and meter it.

It borrows trtfleet's thin layer over CUDA, NVML and the builder, so that both sides build with the
same settings and time with the same CUDA events and graphs. That layer keeps the builder and the
timing cache (the runtime cache under TensorRT-RTX) from one build to the next. The order of work
and the length of each window are the script's own.

It needs only Python 3.10 and numpy beside the runtime. As a command, it runs a job's whole grid.
"""

import contextlib
import itertools
import json
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from trtfleet.actors.worker.hardware import open_hardware
from trtfleet.engines import BuildRequest, open_backend
from trtfleet.records.runtimes import RuntimeSpec

INPUT = "input"
WARMUP_S, TIMING_S, MIN_RUNS = 0.2, 3.0, 10  # trtexec's defaults.
ENERGY_S = 5.0  # As Zeus advises, since the counter moves only every 100 ms.


@contextlib.contextmanager
def timed(stages_s, name):
    began_s = time.perf_counter()
    try:
        yield
    finally:
        stages_s[name] = stages_s.get(name, 0.0) + time.perf_counter() - began_s


def points_of(grid):
    """Each combination of a grid's choices."""
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def run_for(runs, duration_s):
    """The times, in milliseconds, of the runs that fill `duration_s`."""
    times_ms, end_s = [], time.perf_counter() + duration_s
    while len(times_ms) < MIN_RUNS or time.perf_counter() < end_s:
        times_ms += next(runs)
    return times_ms


class Bench:
    """One runtime on one device, with the graphs and photos that `serial_inputs.prepare` wrote."""

    def __init__(self, backend, files, cuda_binding=None):
        hardware = open_hardware(backend != "onnxruntime", cuda_binding)
        self.device, self._sensors = hardware.device, hardware.sensors
        self._backend = open_backend(RuntimeSpec(backend, backend), self.device, hardware.cuda)
        if backend == "tensorrt" and self._backend.info.target.strongly_typed:
            raise ValueError("The graphs for `tensorrt` are TensorRT 8's. Name its --python.")
        self._files = files
        self._photos, self._labels = np.load(files["photos"]), np.load(files["labels"])

    def run(self, point, stages_s):
        """The point with its figures, or with the reason why it has none."""
        try:
            return {**point, "status": "ok", **self._figures(stages_s, **point)}
        except Exception as error:  # Each runtime raises its own, and the grid goes on.
            return {**point, "status": "failed", "error": f"{type(error).__name__}: {error}"}

    def _figures(self, stages_s, precision, batch_size, cuda_graph):
        shapes = {INPUT: (batch_size, *self._photos.shape[1:])}
        request = BuildRequest(self._files[precision], shapes, precision, cuda_graph=cuda_graph)
        with timed(stages_s, "build_s"):
            engine = self._backend.build(request)
        with contextlib.closing(engine):
            with timed(stages_s, "evaluate_s"):
                accuracy = self._top1(engine, batch_size)
            with contextlib.closing(engine.run_times(with_copies=False)) as runs:
                with timed(stages_s, "timing_s"):
                    run_for(runs, WARMUP_S)
                    times_ms = run_for(runs, TIMING_S)
                with timed(stages_s, "metering_s"):
                    energy_mj = self._energy_mj_per_sample(runs, batch_size)
        latency_ms = statistics.median(times_ms)
        return {
            "latency_ms": latency_ms,
            "latency_p99_ms": float(np.percentile(times_ms, 99, method="higher")),
            "throughput_per_s": 1000 * batch_size / latency_ms,
            "accuracy": accuracy,
            "energy_mj_per_sample": energy_mj,
        }

    def _top1(self, engine, batch_size):
        count, classes = len(self._photos), []
        for start in range(0, count, batch_size):
            batch = self._photos[start : start + batch_size]
            if len(batch) < batch_size:
                # Filled with photos, since this batch is then timed, and zeros draw less power.
                batch = self._photos[np.arange(start, start + batch_size) % count]
            (logits,) = engine.infer({INPUT: batch}).values()
            classes.append(logits.argmax(axis=1))
        return float(np.mean(np.concatenate(classes)[:count] == self._labels))

    def _energy_mj_per_sample(self, runs, batch_size):
        next(runs)  # Both readings then follow the end of a chunk of runs.
        before_j = self._sensors.energy_j() if self._sensors else None
        if before_j is None:
            return None
        samples = batch_size * len(run_for(runs, ENERGY_S))
        return 1000 * (self._sensors.energy_j() - before_j) / samples or None  # Zero: it is stuck.


def run_grid(job):
    stages_s, rows = job["stages_s"], []
    with timed(stages_s, "opening_s"):
        bench = Bench(job["backend"], job["files"])
    device = {"name": bench.device.name, "uuid": bench.device.uuid}
    for point in points_of(job["grid"]):
        own_s = {}
        rows.append(bench.run(point, own_s) | {"stages_s": own_s})
        stages_s |= {name: stages_s.get(name, 0.0) + spent_s for name, spent_s in own_s.items()}
        print(rows[-1], flush=True)
        # After each, since a builder can abort the process.
        results = {"device": device, "stages_s": stages_s, "rows": rows}
        Path(job["out"]).write_text(json.dumps(results))
    os._exit(0)  # pycuda aborts a process that ends with its context still pushed.


if __name__ == "__main__":
    run_grid(json.loads(Path(sys.argv[1]).read_text()))
