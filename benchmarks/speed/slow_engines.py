"""How long a campaign with default settings takes to confirm an engine of up to seconds a run.

    python benchmarks/speed/slow_engines.py --out slow.json
    python benchmarks/speed/slow_engines.py --out cpu.json --backend onnxruntime --layers 16 \\
        --batch-sizes 1 4 16 64

The model is a chain of convolutions, and each batch size is a campaign of its own. Confirming is
timed from its start to the campaign's end, loading included. The exit status is 1 where it took
45 s and more than three timed runs.
"""

import argparse
import json
import sys
import tempfile
from datetime import datetime
from pathlib import Path

import numpy as np
import onnx
import sides

from trtfleet.results import load_results, to_rows

_LIMIT_S, _FEWEST_RUNS = 45, 3
_CHANNELS = 256


def write_model(file, layers):
    """Each layer damps its input and adds a bias, so that FP16's rounding does not compound."""
    random = np.random.default_rng(0)
    weights = {
        "first": random.normal(size=(_CHANNELS, 3, 1, 1)),
        "each": random.normal(scale=(9 * _CHANNELS) ** -0.5, size=(_CHANNELS, _CHANNELS, 3, 3)),
        "bias": random.normal(size=_CHANNELS),
    }
    chain = (
        f"c{it} = Conv<pads=[1,1,1,1]>(t{it}, each, bias) t{it + 1} = Relu(c{it})"
        for it in range(layers)
    )
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> chain (float[n,3,32,32] x) => '
        f"(float[n,{_CHANNELS},1,1] y) {{ t0 = Conv(x, first) {' '.join(chain)} "
        f"both = Add(t0, t{layers}) y = GlobalAveragePool(both) }}"
    )
    for name, values in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype("float32"), name))
    onnx.save(model, file)


def confirmed(job, folder):
    side = sides.run_campaign(job, sides.grid_search(), folder)
    if [(it["purpose"], it["status"]) for it in side["rows"]] != [("confirm", "ok")]:
        sys.exit(f"The campaign confirmed nothing: {side['rows'] or side['exit_status']}")
    row, run = to_rows(load_results(folder).sort_values("started_at"))[-1], side["time_use"]
    began_s = (row["started_at"] - datetime.fromisoformat(run["started_at"])).total_seconds()
    figures = ("batch_size", "latency_ms", "latency_low_ms", "latency_high_ms", "run_count")
    return {
        "device": side["device"],
        "confirm_s": round(run["wall_s"] - began_s, 1),
        **{name: row[name] for name in figures},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, required=True, help="a JSON file for the results")
    parser.add_argument("--backend", choices=sides.BACKENDS, default=sides.BACKENDS[0])
    parser.add_argument("--python", help="the path of the interpreter that has the runtime")
    parser.add_argument("--layers", type=int, default=200)
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[256, 4000])
    arguments = parser.parse_args()
    precision = "fp32" if arguments.backend == "onnxruntime" else "fp16"
    setting = {"backend": arguments.backend, "layers": arguments.layers, "precision": precision}
    engines = []
    with tempfile.TemporaryDirectory(prefix="speed-") as name:
        write_model(file := Path(name, "chain.onnx"), arguments.layers)
        job = {"backend": arguments.backend, "python": arguments.python, "space": {}}
        job["model"] = {"name": "chain", "source": str(file)}
        for size in arguments.batch_sizes:
            job["grid"] = {"precision": [precision], "batch_size": [size], "cuda_graph": [False]}
            engines.append(confirmed(job, Path(name, str(size))))
            sides.write_json(arguments.out, {"setting": setting, "engines": engines})
            print(json.dumps(engines[-1]), flush=True)
    sys.exit(any(it["confirm_s"] >= _LIMIT_S and it["run_count"] > _FEWEST_RUNS for it in engines))


if __name__ == "__main__":
    main()
