"""A campaign of three precisions beside the same one under an earlier commit, with the idle share.

    git worktree add /tmp/earlier 0d1cabb
    python benchmarks/speed/against_release.py --earlier /tmp/earlier --model vit-b --out vit-b.json

Each side has its own defaults, cold caches, and is timed from start to exit on one card. The exit
status is 1 where no ratio can be given.
"""

import argparse
import json
import sys
from pathlib import Path

import sides
from common import model_table

# On an H100, TensorRT-RTX 1.6 builds none of DETR's convolutions in INT8.
CASES = {
    "vit-b": (["fp16", "int8", "fp8"], 32, 800, 200),
    "detr": (["fp16", "bf16", "fp8"], 4, 200, 64),
    "minilm": (["fp16", "int8", "fp8"], 32, 872, 512),
}


def job_of(arguments):
    precisions, batch_size, samples, calibration_samples = CASES[arguments.model]
    return {
        "backend": arguments.backend,
        "python": arguments.python,
        "model": model_table(arguments.model, arguments.samples or samples),
        "grid": {
            "precision": arguments.precisions or precisions,
            "batch_size": [arguments.batch_size or batch_size],
        },
        "space": {},
        "tables": {
            "quantization": {
                "calibration_samples": arguments.calibration_samples or calibration_samples
            }
        },
    }


def compare(now, earlier):
    refusal = sides.why_not_alike(now, earlier)
    statuses = [{it["precision"]: it["status"] for it in side["rows"]} for side in (now, earlier)]
    failed = [name for name, it in statuses[1].items() if it == "ok" != statuses[0].get(name)]
    if failed and not refusal:  # A failed trial ends early.
        refusal = f"Only the earlier commit completed {failed}."
    return {
        "wall_s": now["wall_s"],
        "earlier_wall_s": earlier["wall_s"],
        "share_of_earlier": None if refusal else round(now["wall_s"] / earlier["wall_s"], 3),
        "no_ratio_because": refusal,
        "idle_share": now.get("idle_share"),
        "earlier_idle_share": earlier.get("idle_share"),
        "statuses": statuses[0],
        "earlier_statuses": statuses[1],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--earlier", type=Path, required=True, help="a checkout of that commit")
    parser.add_argument("--model", choices=CASES, required=True)
    parser.add_argument("--out", type=Path, required=True, help="a JSON file for the results")
    parser.add_argument("--backend", choices=sides.BACKENDS, default=sides.BACKENDS[0])
    parser.add_argument("--python", help="the path of the interpreter that has the runtime")
    parser.add_argument("--precisions", nargs="+")
    for flag in ("--batch-size", "--samples", "--calibration-samples"):
        parser.add_argument(flag, type=int)
    parser.add_argument("--confirm", type=int, help="how many leaders; 0 for a dry run")
    arguments = parser.parse_args()
    search = sides.grid_search(arguments.confirm)
    if not (arguments.earlier / "trtfleet/__main__.py").is_file():
        parser.error(f"{arguments.earlier} is not a checkout of trtfleet")
    job = job_of(arguments)
    samples = job["model"]["evaluation"]["limit"]
    setting = {key: job[key] for key in ("backend", "grid", "tables")}
    results = {
        "setting": {"model": job["model"]["source"], "samples": samples, **setting, **search}
    }
    for name, source in (("now", sides.ROOT), ("earlier", arguments.earlier.resolve())):
        sides.warm_up(job, source)
        side = results[name] = sides.run_campaign(job, search, source=source)
        sides.write_json(arguments.out, results)
        print(f"{name}: {side['wall_s']:.1f} s {side.get('stages_s')}", flush=True)
        if side["exit_status"] != 0:
            sys.exit(f"That campaign ended with status {side['exit_status']}.")
    summary = compare(results["now"], results["earlier"])
    sides.write_json(arguments.out, {"summary": summary} | results)
    print(json.dumps(summary, indent=1))
    sys.exit(summary["no_ratio_because"])


if __name__ == "__main__":
    main()
