"""The energy of 100 short windows, each beside a long window of the same engine.

The long window has no pauses, so it also shows what they cost, and its own stretches show what a
short window reads without them. A second file gets every reading of the counter.
"""

import gzip
import json
import math
import statistics
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path

from common import fp16_request, new_parser, open_runner, write_results

from trtfleet.actors.builds import build_request
from trtfleet.actors.figures import energy_columns
from trtfleet.actors.runner import _search_plan
from trtfleet.actors.worker.meter import PowerLog

# Batches 32 and 56 are those that read 11% and 4% low in the recorded grid.
ENGINES = (("vgg7", 8), *(("resnet18", size) for size in (32, 56, 1, 128, 448)))
SETTINGS = ("energy_window_s", "min_runs")
ALLOWED_ERROR = 0.05
TIMEOUT_S = 600


def measure(worker, request, count, arguments):
    """The short windows and the long one. One loaded engine serves for all."""
    plan, long_s = _search_plan(request.measurement), arguments.reference_s
    with tempfile.TemporaryDirectory() as folder:
        worker.call("build", 0, build_request(request, Path(folder)), timeout_s=TIMEOUT_S)
        samples = str(request.workload.evaluation)
        worker.call("evaluate", 0, samples, f"{folder}/outputs", [0], timeout_s=TIMEOUT_S)
    shorts = []
    for _ in range(count):
        time.sleep(arguments.idle_s)  # A trial meets a GPU that has idled, as in a campaign.
        shorts.append(worker.call("measure", 0, plan, timeout_s=TIMEOUT_S))
    plan = replace(plan, max_time_s=long_s, energy_window_s=long_s, shifts_phase=False)
    long = worker.call("measure", 0, plan, timeout_s=TIMEOUT_S + long_s)
    worker.unload()
    return shorts, long


def figures(window, batch_size):
    return {
        "latency_ms": statistics.median(window.times_ms),
        "slowest_ms": max(window.times_ms),
        "duration_s": window.duration_s,
        "pauses": len(window.pauses),
        "paused_share": sum(seconds for _, seconds in window.pauses) / window.duration_s,
        **energy_columns([window], batch_size),
    }


def error(ours, truth, name):
    return ours[name] / truth[name] - 1 if ours.get(name) and truth.get(name) else None


def plain_errors(long, window_s):
    """Of the long window's stretches, each read with no pause and never made longer."""
    logs = {}
    for time_s, energy_j in long.counts:
        place = (time_s - long.counts[0][0]) // window_s
        logs.setdefault(place, PowerLog(time_s, window_s, None)).add_count(time_s, energy_j)
    powers = (log.power() for log in list(logs.values())[:-1])
    return [it.mean_w / long.power.mean_w - 1 for it in powers if it and long.power]


def compare(shorts, long, request):
    batch_size = request.config.batch_size
    reference, windows = figures(long, batch_size), [figures(it, batch_size) for it in shorts]
    for window in windows:
        window["latency_error"] = error(window, reference, "latency_ms")
        window["energy_error"] = error(window, reference, "energy_mj_per_sample")
    return {
        "model": request.config.model,
        "batch_size": batch_size,
        "reference": reference,
        "plain_energy_errors": plain_errors(long, request.measurement.energy_window_s),
        "windows": windows,
    }


def summarize(entries):
    windows = [window for entry in entries for window in entry["windows"]]
    errors = [it["energy_error"] for it in windows if it["energy_error"] is not None]
    plain = [it for entry in entries for it in entry["plain_energy_errors"]]
    return {
        "windows": len(windows),
        "windows_within_5_percent": sum(abs(it) <= ALLOWED_ERROR for it in errors),
        "worst_energy_error": max(errors, key=abs, default=None),
        "median_energy_error": statistics.median(errors) if errors else None,
        "worst_plain_energy_error": max(plain, key=abs, default=None),
        "worst_latency_error": max((it["latency_error"] for it in windows), key=abs),
        "mean_duration_s": statistics.fmean(it["duration_s"] for it in windows),
    }


def main():
    parser = new_parser(__doc__)
    parser.add_argument("--windows", type=int, default=100, help="shared among the engines")
    parser.add_argument("--reference-s", type=float, default=5.0)
    parser.add_argument("--idle-s", type=float, default=0.1, help="before each short window")
    parser.add_argument("--engines", type=int, default=len(ENGINES), help="the first few")
    parser.add_argument("--energy-window-s", type=float, help="of the trial; default: a campaign's")
    parser.add_argument("--min-runs", type=int, help="of the trial; default: a campaign's")
    arguments = parser.parse_args()
    settings = {name: value for name in SETTINGS if (value := getattr(arguments, name))}
    engines, runner, entries = ENGINES[: arguments.engines], open_runner(arguments), []
    count = math.ceil(arguments.windows / len(engines))
    try:
        with gzip.open(arguments.out.with_suffix(".readings.jsonl.gz"), "wt") as readings:
            for model, batch_size in engines:
                request = fp16_request(runner, model, batch_size, **settings)
                worker = runner._workers[request.config.runtime]
                shorts, long = measure(worker, request, count, arguments)
                for window in (*shorts, long):
                    line = {"model": model, "batch_size": batch_size, "is_long": window is long}
                    print(json.dumps(line | asdict(window), default=sorted), file=readings)
                readings.flush()
                entries.append(compare(shorts, long, request))
                print(model, batch_size, summarize(entries[-1:]), flush=True)
                results = {"summary": summarize(entries), "settings": settings, "engines": entries}
                write_results(arguments.out, runner, results)
    finally:
        runner.close()
    print(summary := summarize(entries))
    sys.exit(summary["windows_within_5_percent"] < summary["windows"])


if __name__ == "__main__":
    main()
