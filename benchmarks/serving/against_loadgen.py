"""The simulated rate within a p99, against MLPerf LoadGen's Server scenario on the same engine.

LoadGen runs here and the batcher in loadgen_server.py, so that neither waits for the other's
interpreter. A text model is run twice: in buckets, and with every text padded to the longest.
"""

import json
import pickle
import struct
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

import mlperf_loadgen as loadgen
import numpy as np
from served import QUANTIZATION, TEXT_MODEL, sentences, served
from shared import (
    RTX_ON_HOPPER,
    Bench,
    add_runtime_flags,
    figures,
    new_parser,
    photos,
    rewritten,
    runtime_for,
    write_results,
)

from trtfleet.actors.builds import build_request
from trtfleet.records.batching import Batching
from trtfleet.records.samples import sample_count, sample_lengths
from trtfleet.records.serving import ServingSettings
from trtfleet.serving.goal import goal_of, serving_columns
from trtfleet.serving.timings import of_served_row

# The source, the limits in milliseconds, and the batch sizes.
CASES = {
    "resnet50": ("timm:resnet50.a1_in1k", [8], (1, 4, 8, 16, 32)),
    "vit-b": ("hf:google/vit-base-patch16-224", [20], (1, 4, 8, 16, 32)),
    "bert": (TEXT_MODEL, [10, 20], (4, 16, 64)),
}
MOST_REQUESTS = 8_000_000  # For each queue, over all runs.
BATCH_DONE = struct.Struct("iii")  # As loadgen_server.py writes it: queue, first and end.
LEAST_STEP = 0.03
KEPT = ("serving_goal", "rate_per_gpu_per_s", "request_p99_ms", *Batching._fields)


class SystemUnderTest:
    """Hands LoadGen's queries to the batcher through a mapped file of arrival times."""

    def __init__(self, spec, request, row, folder):
        workload, lengths = request.workload, list(of_served_row(row).shares)
        own = sample_lengths(workload)
        count = sample_count(workload.evaluation)
        self.queue_of = [0] * count if own is None else np.searchsorted(lengths, own).tolist()
        shape = len(lengths), MOST_REQUESTS
        mapped = np.lib.format.open_memmap(folder / "arrivals.npy", "w+", float, shape)
        mapped[:] = np.inf
        self._arrivals, self._ids = [it.data for it in mapped], [[] for _ in lengths]
        order = spec, build_request(request, request.engine or folder), str(workload.evaluation)
        (folder / "order").write_bytes(pickle.dumps((*order, lengths, Batching.of_row(row))))
        script = Path(__file__).with_name("loadgen_server.py")
        command = [spec.python or sys.executable, script, folder]
        self._server = subprocess.Popen(command, stdout=subprocess.PIPE)
        if self._server.stdout.readline() != b"ready\n":
            sys.exit("The server did not start.")
        threading.Thread(target=self._complete, daemon=True).start()

    def issue(self, queries):
        for query in queries:
            queue = self.queue_of[query.index]
            ids = self._ids[queue]
            ids.append(query.id)
            self._arrivals[queue][len(ids) - 1] = time.monotonic()

    def _complete(self):
        while message := self._server.stdout.read(BATCH_DONE.size):
            queue, first, end = BATCH_DONE.unpack(message)
            ids = self._ids[queue][first:end]
            loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(it, 0, 0) for it in ids])

    def close(self):
        self._server.kill()


def p99_ms(system, rate_per_s, limit_ms, seconds, folder):
    """As LoadGen reports it. It counts from each query's scheduled time."""
    settings, log = loadgen.TestSettings(), loadgen.LogSettings()
    settings.scenario, settings.mode = loadgen.TestScenario.Server, loadgen.TestMode.PerformanceOnly
    settings.server_target_qps, settings.server_target_latency_ns = rate_per_s, int(limit_ms * 1e6)
    settings.min_duration_ms, settings.min_query_count = int(1000 * seconds), 500
    settings.server_coalesce_queries = True
    log.log_output.outdir, log.enable_trace = str(folder), False
    count = len(system.queue_of)
    sut = loadgen.ConstructSUT(system.issue, lambda: None)
    samples = loadgen.ConstructQSL(count, count, lambda _: None, lambda _: None)
    loadgen.StartTestWithLogSettings(sut, samples, settings, log, "")
    loadgen.DestroyQSL(samples)
    loadgen.DestroySUT(sut)
    lines = (folder / "mlperf_log_detail.txt").read_text().splitlines()
    wanted = next(it for it in lines if '"result_99.00_percentile_latency_ns"' in it)
    return json.loads(wanted.removeprefix(":::MLLOG"))["value"] / 1e6


def highest_rate(measure, guess_per_s, limit_ms):
    """Bisects between half of the guess and a quarter more. Gives the rate, and every run."""
    low, high, runs = 0.5 * guess_per_s, 1.25 * guess_per_s, {}
    while high - low > LEAST_STEP * guess_per_s:
        rate = round((low + high) / 2, 1)
        runs[rate] = measure(rate)
        print(f"{rate:.0f}/s: p99 {runs[rate]:.2f} ms", flush=True)
        low, high = (rate, high) if runs[rate] <= limit_ms else (low, rate)
    return max((rate for rate in runs if runs[rate] <= limit_ms), default=None), runs


def compare(spec, request, row, limit_ms, seconds):
    simulated_per_s, kept = row["rate_per_gpu_per_s"], {it: row[it] for it in KEPT}
    print(kept, flush=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(SystemUnderTest(spec, request, row, Path(scratch))) as system,
    ):
        rate_per_s, runs = highest_rate(
            lambda it: p99_ms(system, it, limit_ms, seconds, Path(scratch)),
            simulated_per_s,
            limit_ms,
        )
    print(f"Simulated {simulated_per_s:.0f}/s; LoadGen {rate_per_s}/s", flush=True)
    error = rate_per_s and round(simulated_per_s / rate_per_s - 1, 4)
    return {"simulated": kept, "loadgen_p99_ms": runs, "loadgen_per_s": rate_per_s, "error": error}


def main():
    parser = new_parser(__doc__)
    add_runtime_flags(parser)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--seconds", type=float, default=10, help="of each LoadGen run")
    parser.add_argument("--source", help="another model, to try the script")
    parser.add_argument("--max-p99-ms", type=float, nargs="+", help="other limits, likewise")
    arguments = parser.parse_args()
    source, limits_ms, sizes = CASES[arguments.case]
    limits_ms, is_text = arguments.max_p99_ms or limits_ms, source == TEXT_MODEL
    load = sentences if is_text else photos
    workload = load(arguments.source or source, arguments.data, arguments.limit)
    spec = runtime_for(arguments, is_transformer=True)
    if arguments.prepare:
        rewritten(workload, RTX_ON_HOPPER, "fp16", QUANTIZATION)
        return
    results = {"seconds": arguments.seconds}
    with closing(Bench(spec, max(sizes))) as bench:
        for name, buckets in ({"buckets": 4, "padded": 1} if is_text else {"engine": 1}).items():
            tables = [
                ServingSettings(rate_per_s=1, max_p99_ms=it, buckets=buckets) for it in limits_ms
            ]
            row, request = served(bench, workload, sizes, tables[0])
            own = results[name] = figures(name, row) | {"profile_times": row["profile_times"]}
            for limit_ms, serving in zip(limits_ms, tables, strict=True):
                rated = row | serving_columns(row, goal_of(workload, serving))
                own[f"{limit_ms:g} ms"] = compare(spec, request, rated, limit_ms, arguments.seconds)
                write_results(arguments.out, results)


if __name__ == "__main__":
    main()
