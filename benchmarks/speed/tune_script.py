"""Ray Tune with OptunaSearch around the serial script's function.

    python benchmarks/speed/tune_script.py JOB.json

One actor serves every trial, so CUDA, the builder, its cache and the photos are opened once. Ray
starts as it does for a campaign, with no dashboard, which is quicker than `ray.init()`.

Each trial adds its point to the job's `journal`, a repeated point is answered from a cache, and the
search ends once the file `stop` exists.
"""

import json
import sys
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
        self._job, self._rows = job, {}
        # Under pycuda the actor would abort as it ends, with its context still pushed.
        self._bench = Bench(job["backend"], job["files"], "cuda-bindings")

    def reset_config(self, new_config):
        return True

    def step(self):
        job, point = self._job, point_of(self.config, self._job["grid"])
        if (key := json.dumps(point, sort_keys=True)) not in self._rows:
            self._rows[key] = self._bench.run(point, job["stages_s"])
        with open(job["journal"], "a") as journal:
            journal.write(f"{key}\n")
        # After each, since the search is cut short.
        device = {"name": self._bench.device.name, "uuid": self._bench.device.uuid}
        Path(job["out"]).write_text(json.dumps({"device": device, "stages_s": job["stages_s"]}))
        return {**self._rows[key], "done": True}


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
    resources = {"cpu": ray.cluster_resources()["CPU"], "gpu": int(has_gpu)}
    tuner = tune.Tuner(
        tune.with_resources(tune.with_parameters(Trial, job=job), resources),
        tune_config=tune.TuneConfig(
            search_alg=new_searcher(grid, objectives, job["seed"]),
            num_samples=job["trials"],
            max_concurrent_trials=1,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            storage_path=str(folder / "tune"),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
            stop=StopFile(job["stop"]),
        ),
    )
    if errors := tuner.fit().errors:
        raise errors[0]


def main():
    job_file = Path(sys.argv[1])
    job = prepared(job_file)
    with private_ray():
        search(job, job_file.parent)


if __name__ == "__main__":
    main()
