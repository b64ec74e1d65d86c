"""Whether the GPU's reference, calibration and sensitivity are the CPU's, and what each costs.

    python benchmarks/speed/gpu_preparation.py --model resnet18 --out preparation.json

Each is made on the GPU, as a campaign makes it, and then in full on the CPU. The exit status is 1
if the GPU was not used for all three, or if the two differ by more than rounding.
"""

import argparse
import json
import logging
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import model_table
from sides import card_of, write_json

from trtfleet import cluster, quantize, workloads
from trtfleet.records.model_spec import ModelSpec
from trtfleet.records.quantization import QuantizationSettings
from trtfleet.records.runtimes import GraphTarget, RuntimeSpec
from trtfleet.records.settings import validate
from trtfleet.records.workload import PLAN_FILE
from trtfleet.search.lending import Lender
from trtfleet.search.loop.time_use import TimeUse
from trtfleet.workloads.scoring.distances import sample_errors
from trtfleet.workloads.scoring.evaluation import Manifest

# The worst sample's error, the worst scale's share, and the worst layer's share of the largest.
LIMITS = {"reference": 5e-4, "scales": 0.01, "sensitivity": 0.05}


class Messages(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


def prepare(arguments, times_s):
    def timed(name, function, *values, **keys):
        began_s = time.perf_counter()
        result = function(*values, **keys)
        times_s[name] = round(time.perf_counter() - began_s, 2)
        return result

    spec = validate(ModelSpec, model_table(arguments.model, arguments.samples), "the benchmark")
    settings = QuantizationSettings(
        calibration_samples=arguments.calibration_samples,
        sensitivity_samples=arguments.sensitivity_samples or 1,
    )
    count = settings.calibration_samples
    (workload,) = timed("preparing_s", workloads.prepare, spec, calibration_samples=count)
    graphs = []
    for share in (0, 0.1) if arguments.sensitivity_samples else (0,):
        recipe = quantize.make_recipe(settings, "int8", calibrator="max", keep_float_share=share)
        name = "rewriting_with_sensitivity_s" if share else "rewriting_s"
        graphs.append(timed(name, quantize.rewrite, workload, recipe, GraphTarget(), settings))
    tensors = json.loads((graphs[0].folder / PLAN_FILE).read_text())["tensors"]
    return workload, {name: it["scale"] for name, it in tensors.items()}, graphs[-1].sensitivity


def differences(on_gpu, on_cpu):
    (theirs, their_scales, their_layers), (ours, scales, layers) = on_gpu, on_cpu
    manifest = Manifest.load(ours.evaluation)
    rows = np.arange(manifest.count)
    errors = (
        sample_errors(*(manifest.reference(it.evaluation, name, rows) for it in (theirs, ours)), n)
        for name, n in manifest.spreads.items()
    )
    gaps = [abs(their_layers[name] - it) / max(layers.values()) for name, it in layers.items()]
    return {
        "reference": float(max(it.max() for it in errors)),
        "scales": max(abs(their_scales[name] / scale - 1) for name, scale in scales.items()),
        "sensitivity": max(gaps, default=0),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--calibration-samples", type=int, default=16)
    parser.add_argument("--sensitivity-samples", type=int, default=2, help="0 leaves it out")
    parser.add_argument("--backend", default="tensorrt-rtx")
    parser.add_argument("--python", help="the runtime's interpreter")
    parser.add_argument("--out", type=Path, required=True, help="a JSON file for the results")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(relativeCreated)6d ms %(message)s")
    logging.getLogger("trtfleet").setLevel(logging.INFO)
    logging.getLogger("trtfleet.search.lending").addHandler(messages := Messages())
    fleet = cluster.Fleet([RuntimeSpec(arguments.backend, arguments.backend, arguments.python)])
    time_use, found, times_s = TimeUse(), {}, {"gpu": {}, "cpu": {}}
    with tempfile.TemporaryDirectory(prefix="speed-") as cache:
        os.environ["TRTFLEET_CACHE"] = cache
        with cluster.connect(), fleet.claiming(expects_offloads=True):
            for side in times_s:
                lender = Lender(fleet, time_use)
                with lender.serving(side == "gpu", frozenset()) as access:  # noqa: SIM117
                    with access.granted(lambda: bool(fleet.await_gpus())):
                        found[side] = prepare(arguments, times_s[side])
        gaps = differences(found["gpu"], found["cpu"])
    cards = time_use.summary(0).cards
    on_gpu = [line for line in messages.lines if "agrees with the CPU" in line]
    was_used = len(on_gpu) == len(messages.lines) >= 2 + bool(arguments.sensitivity_samples)
    results = {
        "setting": {key: it for key, it in vars(arguments).items() if key not in ("out", "python")},
        "passed": was_used and all(gaps[name] <= limit for name, limit in LIMITS.items()),
        "differences": gaps,
        "limits": LIMITS,
        "times_s": times_s,  # The GPU's side is first, and so also pays for the export.
        "cards": [card_of(it.device_type, it.device_uuid) | {"s": it.prepare_s} for it in cards],
        "messages": messages.lines,
    }
    write_json(arguments.out, results)
    print(json.dumps(results, indent=1))
    sys.exit(not results["passed"])


if __name__ == "__main__":
    main()
