"""Time to 99% of the hypervolume: a TPE campaign and Ray Tune with OptunaSearch, both really run.

    python benchmarks/speed/against_ray_tune.py --side campaign --out race.json
    python benchmarks/speed/against_ray_tune.py --side tune --out race.json

With no --side, both run. Each has cold caches and steers by its own measurements, and Tune's
repeated proposals are answered from a cache. One judge serves both: a side has arrived when the
configurations that it has tried hold 99% of the hypervolume of the recorded --rows, which
record_grid.py makes. It is timed from its start until then, and stopped. Its `stages_s` run on
until it exits.
"""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import sides
from record_grid import GRID, ROWS, load_recorded
from sides import key_of
from tune_searcher import TRIALS_PER_CONFIGURATION

from trtfleet.records.errors import TrtfleetError
from trtfleet.results import load_results

_LOOK_INTERVAL_S = 1.0
_TIME_TO_END_S = 30


class Judge:
    """Follows what a side has `tried`, and has it `stop` as it arrives or its time runs out."""

    def __init__(self, recorded, tried, stop, limit_s):
        self._recorded, self._tried, self._stop, self._limit_s = recorded, tried, stop, limit_s
        self._configs = {key_of(config.to_dict()): config for config in recorded.rows}
        self.outcome = {"arrived": False, "time_s": 0.0, "trials": 0, "distinct_trials": 0}
        self._whole, self._share_at_s = recorded.hypervolume(recorded.rows), {}
        self._has_stopped = False

    def __call__(self, process, elapsed_s):
        if not self._has_stopped and elapsed_s - self.outcome["time_s"] >= _LOOK_INTERVAL_S:
            self.look(elapsed_s)
            if self.outcome["arrived"] or elapsed_s > self._limit_s - _TIME_TO_END_S:
                self._has_stopped = True
                self._stop(process)

    def look(self, elapsed_s):
        if not self._has_stopped:
            configs = [self._configs[key_of(point)] for point in self._tried()]
            hypervolume, time_s = self._recorded.hypervolume(set(configs)), round(elapsed_s, 1)
            self._share_at_s.setdefault(f"{hypervolume / self._whole:.4f}", time_s)
            self.outcome = {
                "arrived": bool(hypervolume >= self._recorded.goal),
                "time_s": time_s,
                "trials": len(configs),
                "distinct_trials": len(set(configs)),
                "share_reached_at_s": self._share_at_s,
            }
        return self.outcome


def run_campaign(job, recorded, seed, scratch):
    def tried():
        with suppress(TrtfleetError):  # It has no rows yet.
            rows = load_results(scratch / "run")
            return list(map(json.loads, rows[rows["purpose"] == "search"]["config"]))
        return []

    # Not SIGINT, which a shell's background job ignores.
    judge = Judge(recorded, tried, lambda process: process.terminate(), job["limit_s"])
    search = {"sampler": "tpe", "seed": seed, "trials": len(recorded.rows), "confirm": 0}
    side = sides.run_campaign(job, search, scratch / "run", watch=judge)
    return judge.look(side["wall_s"]) | {
        key: side.get(key) for key in ("device", "card", "stages_s")
    }


def run_tune(job, recorded, seed, scratch):
    journal, stop = scratch / "journal", scratch / "stop"
    journal.touch()

    def tried():
        return list(map(json.loads, journal.read_text().split("\n")[:-1]))

    judge = Judge(recorded, tried, lambda _: stop.touch(), job["limit_s"])
    most = TRIALS_PER_CONFIGURATION * len(recorded.rows)
    settings = {"trials": most, "seed": seed, "journal": str(journal), "stop": str(stop)}
    process, written = sides.run_script("tune_script.py", job, judge, **settings)
    if written is None or process["exit_status"] not in (0, "timeout"):
        sys.exit(f"Ray Tune's script ended with status {process['exit_status']}.")
    stages_s = {"stages_s": sides.with_rest(written["stages_s"], process)}
    return judge.look(process["wall_s"]) | sides.card_of(**written["device"]) | stages_s


SIDES = {"campaign": run_campaign, "tune": run_tune}


def compare(ours, theirs):
    refusal = None if ours["arrived"] else "The campaign did not arrive."
    if ours["card"] != theirs["card"]:
        refusal = "The sides ran on different cards."
    return {
        "ratio": None if refusal else round(theirs["time_s"] / ours["time_s"], 3),
        "ratio_is_a_lower_bound": not theirs["arrived"],
        "no_ratio_because": refusal,
    }


def main():
    parser = sides.new_parser(__doc__)
    parser.add_argument("--rows", type=Path, default=ROWS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--limit-s", type=int, default=sides.TIME_LIMIT_S, help="the most that a side may take"
    )
    parser.add_argument("--side", choices=SIDES, help="run only this one, and add it to --out")
    parser.add_argument("--out", type=Path, required=True, help="a JSON file for the results")
    arguments = parser.parse_args()
    if arguments.backend == "tensorrt":
        parser.error("Tune's actor runs in this Python, so use tensorrt-rtx")
    job = sides.new_job(arguments, GRID) | {"limit_s": arguments.limit_s}
    recorded = load_recorded(arguments.rows, job["backend"], job["grid"])
    judged_on = next(iter(recorded.rows.values()))["device_name"]
    results = {"setting": sides.setting_of(job) | {"seed": arguments.seed, "rows_of": judged_on}}
    if arguments.side and arguments.out.is_file():
        earlier = json.loads(arguments.out.read_text())
        if earlier["setting"] != results["setting"]:
            sys.exit(f"{arguments.out} is of {earlier['setting']}. Give both sides the same flags.")
        results = earlier
    sides.warm_up(job)
    for name in [arguments.side] if arguments.side else SIDES:
        with tempfile.TemporaryDirectory(prefix="speed-") as scratch:
            results[name] = SIDES[name](job, recorded, arguments.seed, Path(scratch))
        sides.write_json(arguments.out, results)
        print(f"{name}: {results[name]}", flush=True)
    if SIDES.keys() <= results.keys():
        results["summary"] = compare(results["campaign"], results["tune"])
        sides.write_json(arguments.out, results)
        print(json.dumps(results["summary"], indent=1))
        sys.exit(results["summary"]["no_ratio_because"])


if __name__ == "__main__":
    main()
