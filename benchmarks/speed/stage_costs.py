"""What a search costs on each side, from the stage times of a grid beside the serial script.

Every doubt goes Ray Tune's way. It pays for the script's function, and nothing for Ray or for its
own work. The campaign pays for each trial's build in full, as if none were shared or overlapped.
"""

import statistics
import sys

from search_replays import kernels_of
from sides import timed_trials


def tune_costs(serial):
    durations_s, cached = {"trial_s": [], "cached_trial_s": []}, set()
    for row in serial["rows"]:
        kind = "cached_trial_s" if kernels_of(row) in cached else "trial_s"
        durations_s[kind].append(sum(row["stages_s"].values()))
        cached.add(kernels_of(row))
    if not all(durations_s.values()):
        sys.exit(
            "No build of the serial script was cached. Use a grid with both cuda_graph values."
        )
    return {
        "fixed_s": serial["wall_s"] - sum(map(sum, durations_s.values())),
        **{kind: statistics.median(values) for kind, values in durations_s.items()},
        "device": serial["device"],
    }


def campaign_costs(campaign):
    time_use, trials = campaign["time_use"], campaign["trials"]
    timed = timed_trials(campaign)
    # Tune confirms no winners, so neither side pays for that.
    confirmed = (it for it in trials if it["purpose"] == "confirm")
    searching_s = time_use["trials_s"] - sum(it["evaluate_s"] + it["measure_s"] for it in confirmed)
    return {
        # A search asks for few trials ahead, so it may wait for each graph.
        "fixed_s": campaign["wall_s"] - time_use["trials_s"] + time_use["rewriting_s"],
        "trial_s": searching_s / len(timed) + statistics.fmean(it["build_s"] for it in timed),
        "device": campaign["device"],
    }


def costs_from_stages(results, grid):
    """The costs of a search over `grid`, from what against_serial.py wrote."""
    if refusal := results["summary"]["no_ratio_because"]:
        sys.exit(f"Those stage times cannot be compared. {refusal}")
    return {
        "setting": results["setting"] | {"grid": grid},
        "favour_tune": True,
        "tune": tune_costs(results["serial"]),
        "campaign": campaign_costs(results["campaign"]),
    }
