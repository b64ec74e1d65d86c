"""A few trials of Ray Tune with OptunaSearch around the serial script's function, with their times.

    python benchmarks/speed/tune_script.py JOB.json

One actor serves every trial, so CUDA, the builder, its cache and the photos are opened once. Ray
starts as it does for a campaign, with no dashboard, which is quicker than `ray.init()`.

A job with a `journal` is a race: each trial adds its point to that file, a repeated point is
answered from a cache, and the search ends once the file `stop` exists.
"""

import json
import os
import sys
import time
from pathlib import Path

import ray
from ray import tune
from serial_script import prepared
from serial_trial import Bench
from tune_searcher import new_searcher, point_of

from trtfleet.cluster.connection.private_ray import private_ray
from trtfleet.records.targets import DEFAULT_OBJECTIVES


class Trial(tune.Trainable):
    """A class, since Tune runs a function in a new thread each time, with no CUDA context."""

    def setup(self, config, job):
        self._grid, self._journal, self._rows = job["grid"], job.get("journal"), {}
        # Under pycuda the actor would abort as it ends, with its context still pushed.
        self._bench = Bench(job["backend"], job["files"], "cuda-bindings")

    def reset_config(self, new_config):
        return True

    def step(self):
        began_at_s, stages_s = time.time(), {}
        point = point_of(self.config, self._grid)
        if (key := json.dumps(point, sort_keys=True)) not in self._rows or not self._journal:
            self._rows[key] = self._bench.run(point, stages_s)
        row = self._rows[key]
        if self._journal:
            with open(self._journal, "a") as journal:
                journal.write(f"{key}\n")
        device = {"name": self._bench.device.name, "uuid": self._bench.device.uuid}
        moments = {"began_at_s": began_at_s, "ended_at_s": time.time(), "pid": os.getpid()}
        # As text, which Tune does not take apart.
        record = json.dumps({**row, **moments, "stages_s": stages_s, "device": device})
        return {**row, "record": record, "done": True}


class StopFile(tune.Stopper):
    def __init__(self, file):
        self._file = Path(file)

    def __call__(self, trial_id, result):
        return False

    def stop_all(self):
        return self._file.exists()


def search(job, folder):
    grid, has_gpu = job["grid"], job["backend"] != "onnxruntime"
    objectives = [it for it in DEFAULT_OBJECTIVES if has_gpu or it != "energy"]
    # The first configuration runs twice, to show what a trial costs when its kernels are cached.
    twice = {key: choices[-1] for key, choices in grid.items()}
    twice["batch_size"] = len(grid["batch_size"]) // 2
    first = None if "journal" in job else [twice, dict(twice)]
    resources = {"cpu": ray.cluster_resources()["CPU"], "gpu": int(has_gpu)}
    tuner = tune.Tuner(
        tune.with_resources(tune.with_parameters(Trial, job=job), resources),
        tune_config=tune.TuneConfig(
            search_alg=new_searcher(grid, objectives, job.get("seed", 0), first),
            num_samples=job["trials"],
            max_concurrent_trials=1,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            storage_path=str(folder / "tune"),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
            stop=StopFile(job["stop"]) if "stop" in job else None,
        ),
    )
    results = tuner.fit()
    if results.errors:
        raise results.errors[0]
    ended = (result.metrics for result in results if "record" in (result.metrics or {}))
    trials = (json.loads(metrics["record"]) for metrics in ended)
    return sorted(trials, key=lambda it: it["began_at_s"])


def main():
    job_file = Path(sys.argv[1])
    job = prepared(job_file)
    with private_ray():
        trials = search(job, job_file.parent)
    Path(job["out"]).write_text(json.dumps({"stages_s": job["stages_s"], "trials": trials}))


if __name__ == "__main__":
    main()
