"""Trial requests for one runtime on this machine's GPU, with no campaign around them."""

import argparse
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from trtfleet import quantize, workloads
from trtfleet.actors import DeviceRunner
from trtfleet.records.config import Config
from trtfleet.records.model_spec import ModelSpec
from trtfleet.records.quantization import QuantizationSettings
from trtfleet.records.runtimes import RuntimeSpec
from trtfleet.records.settings import validate
from trtfleet.records.trial import MeasurementSettings, TrialRequest

DATA = Path(__file__).absolute().parents[1] / "data"
PHOTOS = DATA / "photos"
_PHOTO_FILES = {it: str(PHOTOS / f"{it}.parquet") for it in ("calibration", "evaluation")}
MODELS = {
    "vgg7": {"source": "zoo:vgg7_cifar"},
    "resnet18": {
        "source": "timm:resnet18.a1_in1k",
        **_PHOTO_FILES,
        "images": {"resize": 256, "crop": 224},
    },
    "resnet50": {
        "source": "timm:resnet50.a1_in1k",
        **_PHOTO_FILES,
        "images": {"resize": 256, "crop": 224},
    },
    "vit-b": {"source": "hf:google/vit-base-patch16-224", **_PHOTO_FILES},
    # The photos have no boxes, so it is scored by its agreement with FP32.
    "detr": {"source": "hf:facebook/detr-resnet-50", **_PHOTO_FILES},
    "minilm": {
        "source": "hf:sentence-transformers/all-MiniLM-L6-v2",
        **{it: str(DATA / f"sst2/{it}.tsv") for it in ("calibration", "evaluation")},
    },
}


def model_table(name, samples=None):
    """One of `MODELS`, evaluated on at most so many samples."""
    table = MODELS[name] | {"name": name}
    if samples:
        table["evaluation"] = {"path": table["evaluation"], "limit": samples}
    return table


def new_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--backend", default="tensorrt-rtx")
    parser.add_argument("--python", help="the worker's interpreter")
    parser.add_argument("--out", type=Path, required=True, help="a JSON file for the results")
    return parser


def open_runner(arguments):
    spec = RuntimeSpec(arguments.backend, arguments.backend, arguments.python)
    return DeviceRunner([spec], use_gpu=arguments.backend != "onnxruntime")


def fp16_request(runner, model, batch_size, **measurement):
    (workload,) = workloads.prepare(validate(ModelSpec, MODELS[model], "the benchmark"))
    runtime, settings = runner.describe().runtimes[0], QuantizationSettings()
    recipe = quantize.make_recipe(settings, precision="fp16")
    cuda_graph = "cuda_graph" in runtime.options or None
    config = Config(model, runtime.name, recipe, batch_size, cuda_graph=cuda_graph)
    graph = quantize.rewrite(workload, recipe, runtime.target, settings)
    return TrialRequest(config, workload, graph, MeasurementSettings(**measurement))


def run_ok(runner, request):
    result = runner.run(request)
    if result.columns["status"] != "ok":
        sys.exit(f"{result.columns['status']}: {result.columns['error']}")
    return result


def write_results(path, runner, results):
    station = runner.describe()
    runtime = station.runtimes[0]
    setting = {"device": station.device.name, "runtime": f"{runtime.backend} {runtime.version}"}
    path.write_text(json.dumps(setting | results, indent=1) + "\n")
