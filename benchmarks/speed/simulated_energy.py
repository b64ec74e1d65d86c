"""Short windows' energy against the truth, under a simulated sensor that a run can beat with.

The sensor's rate and the 12% swing of power within a run are assumed, so this compares methods and
says nothing of a real card. It needs no GPU.
"""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from testbed.power_sensor import BUSY_W, SimulatedGpu
from trtfleet.actors.figures import energy_columns
from trtfleet.actors.runner import _search_plan
from trtfleet.actors.worker.measuring import measure_window
from trtfleet.records.trial import MeasurementSettings

RUNS_S = {
    "any period": (0.0005, 0.009),
    "within 1% of a beat": (0.99 * 0.005 / 6, 1.01 * 0.005 / 6),
    "in step": (0.9995 * 0.005 / 6, 1.0005 * 0.005 / 6),
}
PLAN = _search_plan(MeasurementSettings())
PLANS = {"plain": replace(PLAN, shifts_phase=False, max_time_s=PLAN.energy_window_s), "ours": PLAN}


def sweep(plan, runs_s, count):
    errors, durations_s = [], []
    for seed, run_s in enumerate(np.random.default_rng(1).uniform(*runs_s, count)):
        with pytest.MonkeyPatch.context() as patches:
            gpu = SimulatedGpu(patches, run_s, ripple=0.12, seed=seed)
            window = measure_window(gpu, gpu, plan)
        energy_j = energy_columns([window], 1)["energy_mj_per_sample"] / 1000
        errors.append(abs(energy_j / (BUSY_W * run_s) - 1))
        durations_s.append(window.duration_s)
    return {
        "windows": count,
        "beyond_5_percent": int(np.sum(np.array(errors) > 0.05)),
        "median_error": round(float(np.median(errors)), 4),
        "worst_error": round(float(max(errors)), 4),
        "mean_duration_s": round(float(np.mean(durations_s)), 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--windows", type=int, default=200, help="for each case")
    parser.add_argument("--out", type=Path, required=True, help="a JSON file for the results")
    arguments = parser.parse_args()
    results = {
        case: {name: sweep(plan, runs_s, arguments.windows) for name, plan in PLANS.items()}
        for case, runs_s in RUNS_S.items()
    }
    arguments.out.write_text(json.dumps(results, indent=1) + "\n")
    print(results)


if __name__ == "__main__":
    main()
