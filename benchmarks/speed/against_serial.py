"""A grid campaign's wall time beside the serial script's, on one card and with cold caches.

    python benchmarks/speed/against_serial.py --out rtx.json
    python benchmarks/speed/against_serial.py --backend tensorrt --python trt8-python --out 8.json
    python benchmarks/speed/against_serial.py --plain 9 --out plain9.json

To run the sides in two commands, give the first `--side campaign`, and the second `--side serial`
and `--with` the first one's file. The exit status is 1 where a side fails or no ratio can be given.
"""

import json
import statistics
import sys
from pathlib import Path

import sides
from serial_trial import points_of
from sides import FIGURES, key_of

GRIDS = {
    "tensorrt-rtx": {
        "precision": ["tf32", "fp16"],
        "batch_size": [1, 2, 4, 8, 16, 32, 48, 64, 128],
        "cuda_graph": [False, True],
    },
    "tensorrt": {
        "precision": ["fp32", "fp16", "int8"],
        "batch_size": [1, 32],
        "cuda_graph": [False, True],
    },
    "onnxruntime": {"precision": ["fp32", "int8"], "batch_size": [1]},
}
# No two trials share a build. They are in FP16, since on an H100 TensorRT-RTX 1.6 builds no INT8
# convolution, and its TF32 engines now and then give wrong outputs, which would end trials early.
PLAIN_BATCH_SIZES = {
    9: [1, 2, 4, 8, 16, 32, 48, 64, 128],
    27: [1, 2, 3, *(size << power for power in range(6) for size in (4, 5, 6, 7))],
}
# Two builds of one graph can choose different kernels, so these are wider than a timer's error.
GAP_LIMITS = {"latency_percent": 5, "p99_percent": 10, "energy_percent": 10, "accuracy_points": 0.5}


def run_campaign(job):
    return sides.run_campaign(job, sides.grid_search())


def run_serial(job):
    process, written = sides.run_script("serial_script.py", job)
    if written is None:
        return process | {"rows": []}
    return {
        **process,
        **sides.card_of(**written["device"]),
        "stages_s": sides.with_rest(written["stages_s"], process),
        "rows": written["rows"],
    }


SIDES = {"campaign": run_campaign, "serial": run_serial}


def completed(side):
    return {key_of(row): row for row in side["rows"] if row["status"] == "ok"}


def failures(side, grid):
    rows = {key_of(row): row for row in side["rows"]}
    outcomes = ((it, rows.get(key_of(it), {"status": "not run"})) for it in points_of(grid))
    return [
        point | {"status": row["status"], "error": row.get("error")}
        for point, row in outcomes
        if row["status"] != "ok"
    ]


def faults(side):
    """Its failures but for wrong outputs, which only the campaign looks for."""
    return [it for it in side["failures"] if it["status"] != "wrong_output"]


def agreement(point, ours, theirs):
    """How far the campaign's figures lie above the script's."""
    gaps, differing = dict.fromkeys(GAP_LIMITS), []
    for (name, limit), column in zip(GAP_LIMITS.items(), FIGURES, strict=True):
        our, their = ours[column], theirs[column]
        if our is not None and their is not None:
            gaps[name] = round(100 * (our - their) / (1 if column == "accuracy" else their), 3)
        # A figure that only one side has is a difference too.
        if (our is None) != (their is None) or abs(gaps[name] or 0) > limit:
            differing.append(name)
    # Each side quantizes in its own way, so their INT8 engines are not expected to agree.
    return point | gaps | {"same_recipe": point["precision"] != "int8", "differs_in": differing}


def why_no_ratio(ours, theirs):
    for name, side in zip(SIDES, (ours, theirs), strict=True):
        if side["exit_status"] != 0:
            return f"The {name} side ended with status {side['exit_status']}."
    if lopsided := sorted(completed(ours).keys() - completed(theirs).keys()):
        return f"Only the campaign completed {lopsided}."
    if found := faults(ours):
        return f"The campaign failed on {found}."
    if not completed(ours):
        return "The campaign completed no configuration."
    if ours["card"] != theirs["card"]:
        return "The sides ran on different cards."
    return None


def compare(ours, theirs, grid):
    refusal = why_no_ratio(ours, theirs)
    first, second = sorted((ours, theirs), key=lambda it: it["started_at_s"])
    our_rows, their_rows = completed(ours), completed(theirs)
    entries = [
        agreement(point, our_rows[key], their_rows[key])
        for point in points_of(grid)
        if (key := key_of(point)) in our_rows and key in their_rows
    ]
    # The script checks no outputs, so it times engines that the campaign refuses. The campaign
    # is charged for those windows too, or a faulty runtime would flatter it.
    windows_s = [it["measure_s"] for it in sides.timed_trials(ours)]
    refused_count = len(their_rows.keys() - our_rows.keys())
    charged_s = refused_count * statistics.median(windows_s or [0])
    summary = {
        "campaign_wall_s": ours["wall_s"],
        "serial_wall_s": theirs["wall_s"],
        "campaign_charged_s": round(charged_s, 3),
        "ratio": None if refusal else round(theirs["wall_s"] / (ours["wall_s"] + charged_s), 3),
        "no_ratio_because": refusal,
        "busy_share": ours.get("busy_share"),
        "idle_share": ours.get("idle_share"),
        "driver_ms_per_trial": ours.get("driver_ms_per_trial"),
        "pause_s": round(second["started_at_s"] - first["started_at_s"] - first["wall_s"], 1),
        "configurations_compared": len(entries),
        "configurations_that_differ": [entry for entry in entries if entry["differs_in"]],
    }
    return {"summary": summary, "gap_limits": GAP_LIMITS, "agreement": entries}


def earlier_side(file, setting, name):
    earlier = json.loads(file.read_text()) if file.is_file() else {}
    if name not in earlier:
        sys.exit(f"{file} holds no {name} side. Give the --out of a run with --side {name}.")
    if earlier["setting"] != setting:
        sys.exit(f"{file} is of {earlier['setting']}, not {setting}. Give both the same flags.")
    return {name: earlier[name]}


def main():
    parser = sides.new_parser(__doc__)
    parser.add_argument("--python", help="the interpreter that has the runtime")
    parser.add_argument("--out", type=Path, required=True, help="a JSON file for the results")
    parser.add_argument("--side", choices=SIDES, help="run only this one")
    parser.add_argument("--with", dest="other", type=Path, help="the other side's results")
    parser.add_argument(
        "--plain", type=int, choices=PLAIN_BATCH_SIZES, help="a grid in which no build is shared"
    )
    arguments = parser.parse_args()
    if arguments.other and not arguments.side:
        parser.error("--with needs --side")
    grid = GRIDS[arguments.backend]
    if arguments.plain:
        sizes = PLAIN_BATCH_SIZES[arguments.plain]
        grid = {"precision": ["fp16"], "batch_size": sizes, "cuda_graph": [True]}
    job = sides.new_job(arguments, grid, arguments.python)
    results = {"setting": sides.setting_of(job)}
    if arguments.other:
        (name,) = SIDES.keys() - {arguments.side}
        results |= earlier_side(arguments.other, results["setting"], name)
    sides.warm_up(job)
    for name in [arguments.side] if arguments.side else SIDES:
        side = results[name] = SIDES[name](job)
        side["failures"] = failures(side, job["grid"])
        sides.write_json(arguments.out, results)
        print(f"{name}: {side['wall_s']:.1f} s {side.get('stages_s')}", flush=True)
        for failure in side["failures"]:
            print(f"{name} failed: {failure}", flush=True)
        if not SIDES.keys() <= results.keys() and (faults(side) or side["exit_status"]):
            # The other side would spend minutes of the GPU on a ratio that is then refused.
            sys.exit(
                f"The {name} side did not complete the grid (exit status {side['exit_status']}). "
                f"Change the grid, or run the other --side anyway, --with {arguments.out}."
            )
    if SIDES.keys() <= results.keys():
        comparison = compare(results["campaign"], results["serial"], job["grid"])
        sides.write_json(arguments.out, comparison | results)
        print(json.dumps(comparison["summary"], indent=1))
        sys.exit(comparison["summary"]["no_ratio_because"])


if __name__ == "__main__":
    main()
