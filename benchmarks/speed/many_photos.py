"""A ResNet-50 campaign on 8,000 evaluation photos beside one on 400: wall time and peak memory.

    python benchmarks/speed/many_photos.py --out many_photos.json

The photos are seeded crops of the 800, so no two are alike. Each side has cold caches and is timed
from start to exit. The larger needs 5 GiB in the temporary folder.
"""

import io
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow
import pyarrow.parquet
import sides
from common import model_table
from PIL import Image

GRID = {"precision": ["fp16", "bf16"], "batch_size": [1, 32], "cuda_graph": [True]}
_LARGEST_MARGIN = 0.1  # Of each side.


def write_crops(source, target, count):
    photos = pyarrow.parquet.read_table(source, columns=["image", "label"]).to_pylist()
    margins = np.random.default_rng(0).uniform(0, _LARGEST_MARGIN, (count, 4))

    def cropped(number):
        photo, content = photos[number % len(photos)], io.BytesIO()
        image = Image.open(io.BytesIO(photo["image"]["bytes"])).convert("RGB")
        box = abs(margins[number] - [0, 0, 1, 1]) * (2 * image.size)
        image.resize(image.size, box=tuple(box)).save(content, "JPEG", quality=90)
        return {"image": {"bytes": content.getvalue()}, "label": photo["label"]}

    with ThreadPoolExecutor() as pool:
        table = pyarrow.Table.from_pylist(list(pool.map(cropped, range(count))))
    pyarrow.parquet.write_table(table, target, row_group_size=256)


class PeakMemory:
    """Of a process and all that descend from it. Resident memory counts mapped files too."""

    def __init__(self):
        self.peaks_mib = {"all_processes": 0, "largest_process": 0}

    def __call__(self, process, _):
        sizes = [0]
        with suppress(psutil.Error):
            parent = psutil.Process(process.pid)
            for each in (parent, *parent.children(recursive=True)):
                with suppress(psutil.Error):
                    sizes.append(each.memory_info().rss >> 20)
        now = zip(self.peaks_mib.items(), (sum(sizes), max(sizes)), strict=True)
        self.peaks_mib = {name: max(peak, size) for (name, peak), size in now}


def main():
    parser = sides.new_parser(__doc__)
    parser.add_argument("--python", help="the interpreter that has the runtime")
    parser.add_argument("--counts", nargs=2, type=int, default=[400, 8000])
    parser.add_argument("--out", type=Path, required=True, help="a JSON file for the results")
    parser.add_argument("--confirm", type=int, help="how many leaders; 0 for a dry run")
    arguments = parser.parse_args()
    search = sides.grid_search(arguments.confirm)
    job = sides.new_job(arguments, GRID, arguments.python)
    photos = {it: job["model"][it] for it in ("calibration", "evaluation")}
    job["model"] = model_table("resnet50") | photos
    setting = {"model": job["model"]["source"], "backend": job["backend"], "grid": job["grid"]}
    results = {"setting": setting | search, "sides": []}
    sides.warm_up(job)
    for count in arguments.counts:
        with tempfile.TemporaryDirectory(prefix="speed-") as folder:
            job["model"]["evaluation"] = f"{folder}/evaluation.parquet"
            write_crops(photos["evaluation"], job["model"]["evaluation"], count)
            side = sides.run_campaign(job, search, watch=(memory := PeakMemory()))
        results["sides"].append({"photos": count, "peak_mib": memory.peaks_mib, **side})
        sides.write_json(arguments.out, results)
        print(f"{count} photos: {side['wall_s']:.1f} s {side.get('stages_s')}", flush=True)
    few, many = results["sides"]
    failed = [row for it in (few, many) for row in it["rows"] if row["status"] != "ok"]
    refusal = sides.why_not_alike(few, many) or (f"Trials failed: {failed}" if failed else None)
    summary = {
        "wall_s": [few["wall_s"], many["wall_s"]],
        "ratio": None if refusal else round(many["wall_s"] / few["wall_s"], 3),
        "no_ratio_because": refusal,
        "peak_mib": [few["peak_mib"], many["peak_mib"]],
    }
    sides.write_json(arguments.out, {"summary": summary} | results)
    print(json.dumps(summary, indent=1))
    sys.exit(refusal)


if __name__ == "__main__":
    main()
