"""CPU time at a usual size and at ten times that: layers, samples, models and rows.

    python benchmarks/driver/growth.py [--only WORD] [--out FILE] [--same-graphs-as FILE]

Layers are narrow, so that arithmetic hides no overhead. Caches are cold. The exit status is 1 if
a ratio reaches 13, or if a rewritten graph is not byte for byte that of an earlier result.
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
from trtfleet.records.files import hash_file, hash_json
from trtfleet.records.quantization import QuantizationSettings
from trtfleet.records.workload import GRAPH_FILE, PLAN_FILE

ALLOWED_RATIO = 13


def quantizing(make, size, folder, timed, target=STRONG, samples=16, **choices):
    """What `trtfleet quantize` does. Gives the hash of the graph and its plan."""
    net = make(size)
    onnx.save(net.model(), folder / "net.onnx")
    settings = QuantizationSettings(calibration_samples=samples)
    recipe, data = quantize.make_recipe(settings, **choices), {"x": net.samples(samples)}
    with timed():
        workload = prepared(folder, "net.onnx", data)
        quantize.check([workload], settings, [target.backend])
        graph = quantize.rewrite(workload, recipe, target, settings)
        quantize.verify(workload, graph, recipe, target, settings)
    return hash_json([hash_file(graph.folder / name) for name in (GRAPH_FILE, PLAN_FILE)])[:16]


def with_samples(count, folder, timed):
    return quantizing(resnet, 20, folder, timed, samples=count, precision="int8")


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
    """The CPU seconds of the case's timed part, and the hash of its graph if it makes one."""
    spent_s = []

    @contextmanager
    def timed():
        began_s = time.process_time()
        yield
        spent_s.append(time.process_time() - began_s)

    with tempfile.TemporaryDirectory() as name:
        os.environ["TRTFLEET_CACHE"] = f"{name}/cache"
        graph = case(size, Path(name), timed)
    return round(spent_s[0], 3), graph


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    parser.add_argument("--same-graphs-as", type=Path, help="an earlier --out of this machine")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    earlier = json.loads(arguments.same_graphs_as.read_text()) if arguments.same_graphs_as else {}
    found, has_failed = {}, False
    for name, (size, case) in CASES.items():
        if arguments.only not in name:
            continue
        # The first run of the process pays for imports, and the quicker of two is the less noisy.
        usual, tenfold = min(measure(case, size), measure(case, size)), measure(case, 10 * size)
        ratio, graphs = round(tenfold[0] / usual[0], 1), [usual[1], tenfold[1]]
        found[name] = {"size": size, "cpu_s": [usual[0], tenfold[0]], "ratio": ratio}
        found[name]["graphs"] = graphs
        differs = name in earlier and earlier[name]["graphs"] != graphs
        has_failed |= differs or ratio >= ALLOWED_RATIO
        note = ", ANOTHER GRAPH" * differs
        print(f"{name}: {usual[0]} s at {size}, {tenfold[0]} s, {ratio} times{note}", flush=True)
        if arguments.out:
            arguments.out.write_text(json.dumps(found, indent=1) + "\n")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
