"""A GPU, its clock and its energy counter, all in simulated time, under the real timer and meter.

NVML's counter moves every 100 ms, a read takes 3.5 ms, and an H100's sensor looks for a quarter of
the time. How often it samples within that quarter is not published, so that is a parameter.
"""

import bisect
import math
from types import SimpleNamespace

import numpy as np

from trtfleet.actors.worker import measuring, meter, phase_shifts
from trtfleet.engines import timers

BUSY_W, IDLE_W = 550.0, 120.0
READ_S, POLL_S, LAUNCH_S = 0.0035, 0.002, 1e-4


class SimulatedGpu:
    """Engine, CUDA binding, sensors and clock in one. Power swings by `ripple` within each run."""

    def __init__(self, monkeypatch, run_s, ripple=0.0, sample_s=0.005, tick_s=0.1, seed=0):
        self.run_s, self.ripple, self.sample_s, self.tick_s = run_s, ripple, sample_s, tick_s
        self.random = np.random.default_rng(seed)
        self.now_s = self.free_at_s = self.poll_at_s = self.random.uniform(1, 1.1)
        self.starts_s, self.ticks, self.total_j, self.meter = [], 0, 1000.0, None
        self.blind_s = (0.0, 0.0)  # While the meter's thread gets no core.
        for module in (measuring, meter, phase_shifts, timers):
            monkeypatch.setattr(module, "time", self)
        monkeypatch.setattr(meter.Meter, "__enter__", lambda it: setattr(self, "meter", it))
        monkeypatch.setattr(meter.Meter, "__exit__", lambda *_: setattr(self, "meter", None))

    def perf_counter(self):
        self.now_s += 5e-6
        return self.now_s

    def run_times(self, with_copies):
        return timers.event_times(self, self.enqueue)

    def enqueue(self):
        is_idle = self.free_at_s <= self.now_s
        self.starts_s.append(self.now_s + LAUNCH_S if is_idle else self.free_at_s)
        self.free_at_s = self.starts_s[-1] + self.run_s

    def new_event(self):
        return SimpleNamespace(at_s=None)

    def record(self, event):
        event.at_s = max(self.now_s, self.free_at_s)

    def elapsed_ms(self, start, end):
        return 1000 * (end.at_s - start.at_s)

    def synchronize(self):
        self.wait_for(SimpleNamespace(at_s=self.free_at_s))

    def wait_for(self, event):
        until_s = max(self.now_s, event.at_s)
        while self.meter and self.poll_at_s < until_s:
            self.now_s = self.poll_at_s
            if not self.blind_s[0] <= self.now_s < self.blind_s[1]:
                self.meter.read()
            self.poll_at_s = self.now_s + POLL_S * self.random.uniform(1, 1.2)
        self.now_s = until_s

    def energy_j(self):
        while (end_s := (self.ticks + 1) * self.tick_s) <= self.now_s:
            times_s = np.arange(end_s - self.tick_s / 4, end_s, self.sample_s)
            self.total_j += self.tick_s * sum(map(self.power_w, times_s)) / len(times_s)
            self.ticks += 1
        self.now_s += READ_S
        return self.total_j

    def power_w(self, time_s):
        run = bisect.bisect(self.starts_s, time_s) - 1
        if run < 0 or (phase := (time_s - self.starts_s[run]) / self.run_s) > 1:
            return IDLE_W
        return BUSY_W * (1 + self.ripple * math.sin(2 * math.pi * phase))

    def __getattr__(self, other_reading):
        return lambda: None
