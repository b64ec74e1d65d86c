"""Runs one side of a comparison in a process of its own, with cold caches, and times all of it."""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow.parquet
import tomlkit
from common import MODELS, PHOTOS

from trtfleet.results import current_rows, load_results, to_rows

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BACKENDS = ("tensorrt-rtx", "tensorrt", "onnxruntime")
TIME_LIMIT_S = 1200  # Of a side, unless its job has a `limit_s`.
FIGURES = ("latency_ms", "latency_p99_ms", "energy_mj_per_sample", "accuracy")
# Those for which the serial script has a graph.
_PRECISIONS = ("fp32", "tf32", "fp16", "int8")
_CARD_STAGES = ("build_s", "evaluate_s", "measure_s", "overhead_s", "idle_s")
_BUSY_STAGES = ("prepare_s", *_CARD_STAGES[:3])
_CONDITIONS = ("accuracy_inherited", "energy_window_s", "gpu_shared")
_WARM_UP = """
import sys, timm, torchvision, onnxruntime.quantization, pandas, ray
import trtfleet.report, trtfleet.search.driver
kind, name = sys.argv[1].split(":")
if kind == "timm":
    timm.create_model(name, pretrained=True)
else:
    import transformers
    transformers.AutoModel.from_pretrained(name)
"""


def new_parser(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backend", choices=BACKENDS, default=BACKENDS[0])
    parser.add_argument("--precisions", nargs="+", choices=_PRECISIONS)
    parser.add_argument("--batch-sizes", nargs="+", type=int)
    parser.add_argument(
        "--photos", type=Path, default=PHOTOS, help="holds calibration and evaluation.parquet"
    )
    return parser


def grid_of(arguments, default_grid):
    return {
        "precision": list(dict.fromkeys(arguments.precisions or default_grid["precision"])),
        "batch_size": sorted(set(arguments.batch_sizes or default_grid["batch_size"])),
        "cuda_graph": [False] if arguments.backend == "onnxruntime" else default_grid["cuda_graph"],
    }


def new_job(arguments, default_grid, python=None):
    """What both sides are given: ResNet-18, its photos, a runtime and a grid."""
    parts = ("calibration", "evaluation")
    photos = {it: str(arguments.photos.absolute() / f"{it}.parquet") for it in parts}
    for file in photos.values():
        if not Path(file).is_file():
            sys.exit(f"{file} is missing. docs/benchmarks.md says what the data must be.")
    if python and not shutil.which(python):
        sys.exit(f"--python {python} was not found. Give a path, or a name on PATH.")
    return {
        "backend": arguments.backend,
        "python": python and os.path.abspath(shutil.which(python)),
        "grid": grid_of(arguments, default_grid),
        "model": MODELS["resnet18"] | photos,
    }


def grid_search(confirm=None):
    return {"sampler": "grid"} | ({} if confirm is None else {"confirm": confirm})


def setting_of(job):
    """What the runs that are compared must share."""
    photo_count = pyarrow.parquet.read_metadata(job["model"]["evaluation"]).num_rows
    model = job["model"]["source"]
    return {"model": model, "photos": photo_count, "backend": job["backend"], "grid": job["grid"]}


def warm_up(job, source=ROOT):
    """Fetch the weights and load the libraries, so that the side that goes first pays no more."""
    subprocess.run([sys.executable, "-c", _WARM_UP, job["model"]["source"]], cwd=source, check=True)
    runtime = f"import {job['backend'].replace('-', '_')}"
    subprocess.run([job["python"] or sys.executable, "-c", runtime], check=True)


def key_of(point):
    return point["precision"], point["batch_size"], bool(point.get("cuda_graph"))


def card_of(name, uuid):
    """Enough to tell one card from another, and fit to publish."""
    return {"device": name, "card": hashlib.sha256(uuid.encode()).hexdigest()[:8]}


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1) + "\n")


def run_script(name, job, watch=None, **settings):
    """How the process of one of the scripts beside this file went, and what it wrote, if any."""
    with _scratch() as scratch:
        job_file, out = scratch / "job.json", scratch / "out.json"
        write_json(job_file, {**job, **settings, "out": str(out)})
        process = _run_cold(job, [HERE / name, job_file], scratch, watch=watch)
        return process, json.loads(out.read_text()) if out.exists() else None


def run_campaign(job, search, folder=None, source=ROOT, watch=None):
    """A real `trtfleet run`, whose settings are the defaults but for the table `search`.

    `source` is the checkout that runs it.
    """
    with _scratch() as scratch:
        file, folder = scratch / "campaign.toml", (folder or scratch / "run").absolute()
        file.write_text(_campaign_text(job, search))
        process = _run_cold(
            job, ["-m", "trtfleet", "run", file, "--out", folder], scratch, source, watch
        )
        notes = folder / "campaign.json"
        runs = json.loads(notes.read_text()).get("time_use") if notes.exists() else None
        stored = load_results(folder) if runs else None
    if stored is None or stored.empty:
        return process | {"rows": []}
    rows, in_order = to_rows(current_rows(stored)), to_rows(stored.sort_values("started_at"))
    time_use = runs[-1]
    if len(time_use["cards"]) != 1:
        sys.exit("The campaign used several cards. Leave it one, with CUDA_VISIBLE_DEVICES.")
    card = {k: v for k, v in time_use["cards"][0].items() if k not in ("device_uuid", "host")}
    stages_s = {key: time_use[key] for key in ("preparing_s", "starting_s")}
    # The rest of the card's `prepare_s` lies within those two.
    stages_s["offloads_s"] = max(card["held_s"] - sum(card[key] for key in _CARD_STAGES), 0)
    return {
        **process,
        **card_of(rows[0]["device_name"], rows[0]["device_uuid"]),
        "runtime_version": rows[0]["runtime_version"],
        "stages_s": with_rest(stages_s | {key: card[key] for key in _CARD_STAGES}, process),
        "busy_share": card["busy_share"],
        # From the start of the process to its exit, which no campaign can see of itself.
        "idle_share": round(1 - sum(card.get(it, 0) for it in _BUSY_STAGES) / process["wall_s"], 3),
        "driver_ms_per_trial": round(1000 * time_use["driver_s"] / time_use["trials"], 1),
        "time_use": time_use | {"cards": [card]},
        "rows": [_brief(row, "status", "error", *FIGURES, *_CONDITIONS) for row in rows],
        "trials": [_brief(row, *_CARD_STAGES[:3]) for row in in_order],
    }


def why_not_alike(first, second):
    """Why two campaigns' wall times give no ratio, if they do not."""
    if statuses := [it["exit_status"] for it in (first, second) if it["exit_status"] != 0]:
        return f"A campaign ended with status {statuses[0]}."
    if first["card"] != second["card"]:
        return "The campaigns ran on different cards."
    if set(map(key_of, first["rows"])) != set(map(key_of, second["rows"])):
        return "The campaigns tried different configurations."
    return None


def timed_trials(campaign):
    """The search trials of `run_campaign`'s result that reached their window."""
    trials = campaign.get("trials", [])
    return [it for it in trials if it["purpose"] == "search" and it["measure_s"]]


def with_rest(stages_s, process):
    """The stages, and as `other_s` what they leave of the wall time: imports, reports, exits."""
    stages_s = stages_s | {"other_s": process["wall_s"] - sum(stages_s.values())}
    return {name: round(seconds, 3) for name, seconds in stages_s.items()}


def _brief(row, *columns):
    precision, batch_size, cuda_graph = key_of(json.loads(row["config"]))
    point = {"precision": precision, "batch_size": batch_size, "cuda_graph": cuda_graph}
    return point | {name: row.get(name) for name in ("purpose", *columns)}


def _campaign_text(job, search):
    # As the serial script calibrates, unless the job has its own `space`.
    space = job["grid"] | job.get("space", {"calibrator": "max"})
    return tomlkit.dumps(
        {
            "name": "speed",
            "models": [{"name": "resnet18"} | job["model"]],
            "space": space,
            "search": search,
            "runtimes": [{key: job[key] for key in ("backend", "python") if job[key]}],
            **job.get("tables", {}),
        }
    )


@contextmanager
def _scratch():
    with tempfile.TemporaryDirectory(prefix="speed-") as name:
        yield Path(name)


def _run_cold(job, arguments, scratch, source=ROOT, watch=None):
    """`watch` is called with the process and the seconds so far, four times a second."""
    # TensorRT keeps nothing by itself: on both sides its caches are files under TRTFLEET_CACHE.
    environment = os.environ | {
        "TRTFLEET_CACHE": str(scratch / "trtfleet-cache"),
        "CUDA_CACHE_PATH": str(scratch / "cuda-cache"),
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(source), os.environ.get("PYTHONPATH")])),
    }
    environment.pop("RAY_ADDRESS", None)
    limit_s = job.get("limit_s", TIME_LIMIT_S)
    started_at_s, began_s = time.time(), time.perf_counter()
    command, exit_status = [sys.executable, *map(str, arguments)], None
    with subprocess.Popen(command, cwd=source, env=environment, stdout=sys.stderr) as process:
        try:
            while exit_status is None and time.perf_counter() - began_s < limit_s:
                if watch:
                    watch(process, time.perf_counter() - began_s)
                with suppress(subprocess.TimeoutExpired):
                    exit_status = process.wait(0.25)
            wall_s = round(time.perf_counter() - began_s, 3)
        finally:
            process.kill()
    exit_status = "timeout" if exit_status is None else exit_status
    return {"started_at_s": started_at_s, "wall_s": wall_s, "exit_status": exit_status}
