"""Full TensorRT: one engine with a profile for each batch size, beside one engine for each.

    trt8-python benchmarks/speed/several_profiles.py model.onnx --out profiles.json

The graph has one input, whose only dynamic dimension is the batch. Each way builds in a new
process, with an empty timing cache and an empty CUDA cache.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from trtfleet.engines import BuildRequest
from trtfleet.engines.tensorrt_builder import Build
from trtfleet.engines.tensorrt_dialects import dialect_of


def build_times_s(arguments, engines):
    """`engines` holds the batch sizes of each."""
    import tensorrt as trt

    logger = trt.Logger(trt.Logger.WARNING)
    builder, dialect = trt.Builder(logger), dialect_of("tensorrt", trt.__version__)
    cache, times_s = builder.create_builder_config().create_timing_cache(b""), []
    for batch_sizes in engines:
        first, *others = ((size, *arguments.sample_shape) for size in batch_sizes)
        began_s = time.perf_counter()
        request = BuildRequest(arguments.graph, {arguments.input: first}, arguments.precision)
        build = Build(trt, dialect, builder, logger, request)
        build.config.set_timing_cache(cache, False)
        for shape in others:
            profile = builder.create_optimization_profile()
            profile.set_shape(arguments.input, shape, shape, shape)
            build.config.add_optimization_profile(profile)
        build.serialize()
        times_s.append(round(time.perf_counter() - began_s, 2))
    return times_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph")
    parser.add_argument("--input", default="input", help="its name")
    parser.add_argument("--sample-shape", nargs="+", type=int, default=[3, 224, 224])
    parser.add_argument("--precision", choices=["fp32", "tf32", "fp16"], default="fp32")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--out", type=Path, required=True, help="a JSON file for the results")
    arguments = parser.parse_args()
    sizes = arguments.batch_sizes
    results = {"precision": arguments.precision, "batch_sizes": sizes}
    for name, engines in (("one_engine_s", [sizes]), ("engine_each_s", [[it] for it in sizes])):
        with (
            tempfile.TemporaryDirectory() as os.environ["CUDA_CACHE_PATH"],
            ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool,
        ):
            results[name] = pool.submit(build_times_s, arguments, engines).result()
        print(results, flush=True)
    arguments.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
