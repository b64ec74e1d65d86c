"""What the serving benchmarks have in common: one engine, built and timed as `[serving]` does."""

import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "quantization"))

from shared import prepare, rewritten

from trtfleet.records.files import cached_folder
from trtfleet.serving.lengths import bucket_shares

TEXT_MODEL = "hf:dslim/bert-base-NER"
QUANTIZATION = {"calibration_samples": 16}  # Enough for an engine that is only timed.


def sentences(source, data, limit=None):
    """SST-2's sentences without their labels. The engine is as long as the longest."""

    def fill(folder):
        lines = (data / "sst2/evaluation.tsv").read_text().splitlines()
        column = lines[0].split("\t").index("sentence")
        (folder / "texts.tsv").write_text("".join(it.split("\t")[column] + "\n" for it in lines))

    texts = cached_folder("benchmarks", ["texts", str(data.resolve())], fill) / "texts.tsv"
    return prepare(source, data / "sst2/calibration.tsv", texts, limit)


def served(bench, workload, batch_sizes, serving):
    """An FP16 engine's row, and the request that measures it again."""
    graph = rewritten(workload, bench.runtime.target, "fp16", QUANTIZATION)
    request = bench.request(workload, *graph)
    sizes = {
        "batch_size": max(batch_sizes),
        "batch_sizes": tuple(batch_sizes),
        "buckets": tuple(filter(None, bucket_shares(workload, serving))),
    }
    result, again = bench.build(replace(request, config=replace(request.config, **sizes)))
    row = result.columns
    if row["status"] != "ok":
        sys.exit(f"{workload.name}: {row['status']}: {row['error']}")
    return row, again
