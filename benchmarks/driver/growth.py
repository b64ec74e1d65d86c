"""CPU time at a usual size and at ten times that: layers, samples, models and rows.

    python benchmarks/driver/growth.py [--only WORD] [--out FILE]

Layers are narrow, so that arithmetic hides no overhead. Caches are cold. The exit status is 1 if
a ratio reaches 13.
"""

import argparse
import json
import logging
import os
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean

import onnx
import pytest
from cost_per_trial import fill_store
from replay import campaign_in

from testbed.campaigns import write_campaign
from testbed.graphs import prepared
from testbed.scripted import ScriptedFleet
from tests.support.deep_models import resnet, transformer
from tests.support.small_graphs import CPU, STRONG, WEAK
from trtfleet import quantize, search
from trtfleet.records.quantization import QuantizationSettings

ALLOWED_RATIO = 13


def quantizing(make, size, folder, timed, target=STRONG, samples=16, **choices):
    """What `trtfleet quantize` does."""
    net = make(size)
    onnx.save(net.model(), folder / "net.onnx")
    settings = QuantizationSettings(calibration_samples=samples)
    recipe, data = quantize.make_recipe(settings, **choices), {"x": net.samples(samples)}
    with timed():
        workload = prepared(folder, "net.onnx", data)
        quantize.check([workload], settings, [target.backend])
        graph = quantize.rewrite(workload, recipe, target, settings)
        quantize.verify(workload, graph, recipe, target, settings)


def with_samples(count, folder, timed):
    quantizing(resnet, 20, folder, timed, samples=count, precision="int8")


def with_models(count, folder, timed):
    tables = "[space]\nbatch_size = [1, 8]\n[search]\nsampler = 'grid'\n"
    campaign = write_campaign(folder, tables, [f"net{it}" for it in range(count)])
    with pytest.MonkeyPatch.context() as patch, timed():
        ScriptedFleet(patch, folder)
        search.run(campaign, folder / "out")


def with_rows(count, folder, timed):
    """Resuming under a new target, which deletes the study and fills it again."""

    def campaign(trials, drop):
        space = {"batch_size": list(range(1, count // 50 + 1))}
        space |= {"workspace_mib": [64, 256, 1024, 4096], "optimization_level": [1, 2, 3, 4, 5]}
        targets, budget = {"max_accuracy_drop": drop}, {"trials": trials, "confirm": 0}
        return campaign_in(folder, trials, space=space, targets=targets, search=budget)

    with pytest.MonkeyPatch.context() as patch:
        fleet, out = ScriptedFleet(patch, folder), folder / "out"
        search.run(campaign(1, 0.01), out)
        fill_store(campaign(count, 0.01), out, fleet.stations[0], count - 1)
        search.run(campaign(count, 0.01), out)
        with timed():
            search.run(campaign(count, 0.02), out)


def convolutions(count=50, **choices):
    return count, partial(quantizing, resnet, **choices)


def blocks(**choices):
    return 12, partial(quantizing, transformer, **choices)


CASES = {
    "convolutions, int8": convolutions(precision="int8"),
    "convolutions, fp16": convolutions(precision="fp16"),
    "convolutions, sparse fp8": convolutions(precision="fp8", sparsity=True),
    "convolutions, int8 for a CPU": convolutions(precision="int8", target=CPU),
    "convolutions, int8 with fitted biases": convolutions(20, precision="int8", bias_fitting=True),
    "transformer blocks, fp16": blocks(precision="fp16"),
    "transformer blocks, smoothed int8": blocks(precision="int8", smoothquant_alpha=0.5),
    "transformer blocks, int8 for TensorRT 8": blocks(precision="int8", target=WEAK),
    "transformer blocks, int4 weights": blocks(precision="int4_weights"),
    "samples": (400, with_samples),
    "models": (3, with_models),
    "rows": (500, with_rows),
}


def measure(case, size):
    """The CPU seconds of the case's timed part."""
    spent_s = []

    @contextmanager
    def timed():
        began_s = time.process_time()
        yield
        spent_s.append(time.process_time() - began_s)

    with tempfile.TemporaryDirectory() as name:
        os.environ["TRTFLEET_CACHE"] = f"{name}/cache"
        case(size, Path(name), timed)
    return round(spent_s[0], 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    parser.add_argument("--out", type=Path, help="a JSON file; with --only, other cases stay")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    has_others = arguments.only and arguments.out and arguments.out.exists()
    found = json.loads(arguments.out.read_text()) if has_others else {}
    for name, (size, case) in CASES.items():
        if arguments.only not in name:
            continue
        measure(case, size)  # Pays for imports.
        # A shared machine's speed drifts, so both sizes get as long, around the same moment.
        runs = [measure(case, times * size) for times in (*[1] * 5, 10, *[1] * 5)]
        tenfold, usual = runs.pop(5), round(fmean(runs), 3)
        ratio = round(tenfold / usual, 1)
        found[name] = {"size": size, "cpu_s": [usual, tenfold], "ratio": ratio}
        print(f"{name}: {usual} s at {size}, {tenfold} s, {ratio} times", flush=True)
        if arguments.out:
            arguments.out.write_text(json.dumps(found, indent=1) + "\n")
    sys.exit(any(it["ratio"] >= ALLOWED_RATIO for it in found.values()))


if __name__ == "__main__":
    main()
