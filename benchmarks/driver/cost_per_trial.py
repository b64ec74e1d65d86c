"""The driver's time for each trial in a long study, with the default sampler and SQLite.

    python benchmarks/driver/cost_per_trial.py [--trials 5000] [--timed 300] [--from-the-start]
    python benchmarks/driver/cost_per_trial.py --sweep --trials 27 --engine-mib 23 --card-s 0.3

The card answers from a formula, in this process. The driver proposes, keeps the front and the
study, and stores each row, its layers, and its engine if that is on the front. `driver_working` is
the time for which its thread could serve no other card, and `driver_cpu` that thread's CPU time.
The last --timed trials are timed. Those before are random configurations that are written straight
to the store, and resumed from; --from-the-start runs them too. A --sweep is a grid of batch sizes,
whose rows take the lead most often, and so cost the most ranking.
"""

import argparse
import json
import os
import random
import tempfile
import threading
import time
import uuid
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

import pytest
from replay import campaign_in, figures

from testbed.scripted import ScriptedFleet
from trtfleet import results, search
from trtfleet.records.layers import Layer
from trtfleet.records.trial import ENGINE_FILE
from trtfleet.search.folder.resuming import provenance
from trtfleet.search.loop.time_use import TimeUse
from trtfleet.search.preparing import prepare
from trtfleet.search.space.configurations import device_space


def fill_store(campaign, out, station, count):
    """Add rows like the one that is there."""
    store = results.ResultStore(out)
    (first,) = store.rows()
    workloads = prepare(campaign)
    space = list(device_space(campaign, workloads, station))
    others = [config for config in space if config.config_id != first["config_id"]]
    store.extend(
        first
        | config.columns()
        | provenance(config, workloads[config.model, config.dims], campaign.tolerances)
        | figures(config)
        | {"trial_id": uuid.uuid4().hex[:12], "started_at": datetime.now(timezone.utc)}
        | {"input_shapes": f'{{"x": [{config.batch_size}, 32]}}'}
        for config in random.Random(0).sample(others, count)
    )


class TimedFleet(ScriptedFleet):
    """Reads the clocks as each trial starts. Its engines and layers are of a real model's size."""

    def __init__(self, patch, folder, arguments):
        super().__init__(patch, folder)
        self.clocks, self.working_s, self._arguments = [], 0.0, arguments
        self._driver_clock = time.pthread_getcpuclockid(threading.get_ident())
        self.script = self._answer
        layer = Layer("conv", precision="fp16", onnx_nodes=("first", "relu"), time_ms=0.01)
        self._layers = tuple(replace(layer, name=f"conv{it}") for it in range(arguments.layers))
        working = TimeUse.driver_working

        @contextmanager
        def timed(time_use):
            began = time.perf_counter()
            with working(time_use):
                yield
            self.working_s += time.perf_counter() - began

        patch.setattr(TimeUse, "driver_working", timed)

    def read_clocks(self):
        return {
            "wall": time.perf_counter(),
            "driver_working": self.working_s,
            "driver_cpu": time.clock_gettime(self._driver_clock),
            "process_cpu": time.process_time(),
        }

    def run(self, slot, request, *upcoming):
        result = super().run(slot, request, *upcoming)
        os.truncate(result.engine / ENGINE_FILE, max(self._arguments.engine_mib << 20, 16))
        return result

    def _answer(self, call):
        self.clocks.append(self.read_clocks())
        call.columns.update(figures(call.config))
        call.layers = self._layers
        time.sleep(self._arguments.card_s)


def between(first, last, trials=1):
    return {f"{key}_ms": round(1000 * (last[key] - first[key]) / trials, 1) for key in first}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=5000)
    parser.add_argument("--timed", type=int, default=300)
    parser.add_argument("--from-the-start", action="store_true")
    parser.add_argument("--sweep", action="store_true", help="implies --from-the-start")
    parser.add_argument("--engine-mib", type=int, default=100)
    parser.add_argument("--layers", type=int, default=100)
    parser.add_argument("--card-s", type=float, default=0.0, help="how long a trial takes")
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        folder, out = Path(name), Path(name) / "out"
        os.environ["TRTFLEET_CACHE"] = str(folder / "cache")
        fleet = TimedFleet(patch, folder, arguments)
        sizes = list(range(1, arguments.trials + 1))
        sweep = {
            "space": {"precision": ["fp16"], "batch_size": sizes},
            "search": {"sampler": "grid"},
        }
        campaign = campaign_in(folder, arguments.trials, **(sweep if arguments.sweep else {}))
        if not (arguments.from_the_start or arguments.sweep):
            search.run(campaign_in(folder, 1), out)
            fill_store(campaign, out, fleet.stations[0], arguments.trials - arguments.timed - 2)
        fleet.clocks.clear()
        began = fleet.read_clocks()
        rows = search.run(campaign, out)
    assert rows.config_id.nunique() == sum(rows.purpose == "search") == arguments.trials
    clocks, count = fleet.clocks, min(arguments.timed, len(fleet.clocks) - 1)
    found = {
        "settings": {key: it for key, it in vars(arguments).items() if key != "out"},
        "rows_on_the_front": len(results.pareto_front(rows)),
        "until_the_first_trial": between(began, clocks[0]),
        "each_timed_trial": between(clocks[-count - 1], clocks[-1], count),
    }
    if arguments.from_the_start:
        picks = min(campaign.search.recommended_trials, len(clocks) - 1)
        found["each_recommended_trial"] = between(clocks[0], clocks[picks], picks)
    print(text := json.dumps(found, indent=1))
    if arguments.out:
        arguments.out.write_text(text + "\n")


if __name__ == "__main__":
    main()
