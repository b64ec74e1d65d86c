"""The simulator against queueing theory, and against the batcher that the load test runs."""

import math
from decimal import Decimal, localcontext
from itertools import combinations

import numpy as np
import pytest
from scipy.optimize import brentq

from trtfleet.actors.worker.server import Server
from trtfleet.engines import BuildRequest
from trtfleet.records.batching import Batching, Profile
from trtfleet.serving.batcher import Setup, best_plan
from trtfleet.serving.lengths import choose_buckets
from trtfleet.serving.simulator import simulate
from trtfleet.serving.timings import Timings
from trtfleet.serving.traffic import Bursts, Poisson, Trace

COUNT = 2_000_000
THEORY = 0.03


def simulated(rate, batch_ms, delay_ms=0.0, exponential=False, arrivals_ms=None):
    """Each request's time, for `rate` in each millisecond. `batch_ms` is by size, then crowd."""
    random = np.random.default_rng(5)
    if arrivals_ms is None:
        arrivals_ms = np.cumsum(random.exponential(1 / rate, COUNT))
    count = len(arrivals_ms)
    spreads, noise = (
        np.full(len(batch_ms), float(exponential)),
        np.log(random.exponential(size=count)),
    )
    table = np.array([batch_ms], dtype=float)
    return simulate(arrivals_ms, np.array([0, count]), table, spreads, noise, delay_ms)


def md1_wait_cdf(load, wait):
    """Erlang's formula, for a service time of 1. Its terms cancel, so it needs many digits."""
    with localcontext(prec=80):
        steps = [Decimal(load) * (k - Decimal(wait)) for k in range(math.floor(wait) + 1)]
        terms = (
            it**k / math.factorial(k) * (-it).exp() if k else (-it).exp()
            for k, it in enumerate(steps)
        )
        return float((1 - Decimal(load)) * sum(terms))


def engine(times_ms, **row):
    """By batch size, one instance's time or the times by instances."""
    times = {Profile(n): it if isinstance(it, dict) else {1: it} for n, it in times_ms.items()}
    return Timings(times, {n: {"latency_ms": times[Profile(n)][1], **row} for n in times_ms})


@pytest.mark.parametrize("load", [0.3, 0.6, 0.8])
def test_md1(load):
    found = simulated(load, [[1]])
    assert found.mean() == pytest.approx(1 + load / (2 * (1 - load)), rel=THEORY)
    p99 = 1 + brentq(lambda wait: md1_wait_cdf(load, wait) - 0.99, 0, 50)
    assert np.percentile(found, 99) == pytest.approx(p99, rel=THEORY)


@pytest.mark.parametrize("load", [0.3, 0.7])
def test_mm1(load):
    found = simulated(load, [[1]], exponential=True)
    assert found.mean() == pytest.approx(1 / (1 - load), rel=THEORY)
    assert np.percentile(found, 99) == pytest.approx(math.log(100) / (1 - load), rel=THEORY)


def test_mm4_has_erlang_cs_mean_wait():
    offered = 3.0
    busy = offered**4 / math.factorial(4) / (1 - offered / 4)
    waits = busy / (busy + sum(offered**k / math.factorial(k) for k in range(4)))
    found = simulated(offered, [[1, 1, 1, 1]], exponential=True)
    assert found.mean() == pytest.approx(1 + waits / (4 - offered), rel=THEORY)


def test_instances_that_gain_nothing_are_processor_sharing():
    found = simulated(0.5, [list(range(1, 33))])
    assert found.mean() == pytest.approx(1 / (1 - 0.5), rel=THEORY)


def test_baileys_bulk_queue():
    """M/M(1,b)/1: those who wait are geometric in the root r of r + r² + ... + r^b = load."""
    load, largest = 2.5, 4
    root = brentq(lambda r: sum(r**k for k in range(1, largest + 1)) - load, 0, 1)
    busy = load / (load + 1 - root)
    wait = busy * root / (1 - root) / load
    found = simulated(load, [[1]] * largest, exponential=True)
    assert found.mean() == pytest.approx(1 + wait, rel=THEORY)


def test_a_queue_delay_on_an_idle_server():
    """The first of a batch waits the whole delay, and the others half of it on average."""
    rate, delay_ms = 2.0, 3.0
    found = simulated(rate, [[1e-6]] * 64, delay_ms=delay_ms)
    others = rate * delay_ms
    assert found.mean() == pytest.approx(delay_ms * (1 + others / 2) / (1 + others), rel=THEORY)


@pytest.mark.parametrize("limit_ms", [3, 5, 10, 30])
def test_the_highest_rate_of_md1(limit_ms):
    load = brentq(lambda it: md1_wait_cdf(it, limit_ms - 1) - 0.99, 0.01, 0.99)
    plan = best_plan([engine({1: 1.0})], Poisson(), limit_ms)
    assert plan.rate_per_s == pytest.approx(1000 * load, rel=THEORY)
    assert plan.p99_ms <= limit_ms


class Clocked:
    """A backend whose batches take a set time on a clock that each reading advances."""

    def __init__(self, times_s):
        self.times_s, self.now_s = times_s, 0.0

    def clock(self):
        self.now_s += 1e-6
        return self.now_s

    def instance(self, request, profiles):
        backend = self

        class Engine:
            def __init__(self, profile):
                self.time_s = backend.times_s[profile.batch_size]

            def infer(self, batch):
                return batch

            def launch(self):
                self.ends_s = backend.now_s + self.time_s

            def is_done(self):
                return backend.clock() >= self.ends_s

        return list(map(Engine, profiles))


@pytest.mark.parametrize("batching", [Batching(8, 1, 0.0), Batching(8, 2, 0.4), Batching(4, 2, 0)])
def test_the_load_tests_batcher_is_the_one_that_is_simulated(batching):
    times_ms = {1: 0.5, 4: 0.7, 8: 1.0}
    backend = Clocked({size: it / 1000 for size, it in times_ms.items()})
    request = BuildRequest("", {}, "fp16", profiles={Profile(n): ({}, {}, {}) for n in times_ms})
    arrivals_ms = np.cumsum(np.random.default_rng(0).exponential(0.2, 2500))
    server = Server(backend, request, [None], batching.instances, lambda profile: {})
    served_ms = np.zeros(len(arrivals_ms))
    for _, requests, at_s in server.serve([(arrivals_ms / 1000).data], batching, backend.clock):
        served_ms[requests] = 1000 * at_s - arrivals_ms[requests]
    padded = [times_ms[min(it for it in times_ms if it > n)] for n in range(batching[0])]
    table = [[it] * batching.instances for it in padded]
    expected = simulated(0, table, batching.queue_delay_ms, arrivals_ms=arrivals_ms)
    assert served_ms.min() >= 0.5
    assert served_ms.mean() == pytest.approx(expected.mean(), rel=THEORY)


def test_a_partial_batch_takes_as_long_as_the_next_measured_size():
    table = engine({1: 1.0, 4: {1: 2.0, 2: 3.0}}).table_ms(4, 3)
    assert table[0].tolist() == [[1, 2, 3], *[[2, 3, 4.5]] * 3]


def test_more_instances_are_chosen_only_where_they_gain():
    overlapping, serial = (engine({8: {1: 1.0, 2: it}}) for it in (1.1, 2.0))
    assert best_plan([overlapping], Poisson(), 10).batching.instances == 2
    assert best_plan([serial], Poisson(), 10).batching.instances == 1
    assert best_plan([serial, overlapping], Poisson(), 10).timings is overlapping


def test_a_tight_limit_takes_a_smaller_batch():
    sizes = engine({1: 1.0, 8: 1.5, 64: 6.0})
    loose, tight = (best_plan([sizes], Poisson(), limit_ms) for limit_ms in (100, 5))
    assert (loose.batching.max_batch_size, tight.batching.max_batch_size) == (64, 8)
    assert 0.9 * 64_000 / 6 < loose.rate_per_s < 64_000 / 6


def test_a_rows_own_tail_counts():
    steady, jittery = (engine({1: 5.0}, latency_p99_ms=it) for it in (5.0, 9.0))
    assert best_plan([steady], Poisson(), 8).rate_per_s
    miss = best_plan([jittery], Poisson(), 8)
    assert miss.rate_per_s is None and miss.p99_ms == pytest.approx(9, rel=THEORY)


def test_each_size_has_the_tail_of_its_own_row():
    sizes = engine({1: 1.0, 8: 2.0})
    sizes.rows[1]["latency_p99_ms"] = 5.0
    assert best_plan([sizes], Poisson(), 4.5).rate_per_s is None


def test_the_nearest_miss_has_the_least_p99():
    jittery, steady = engine({1: 1.0}, latency_p99_ms=9.0), engine({1: 1.2})
    assert best_plan([jittery, steady], Poisson(), 1.1).p99_ms == pytest.approx(1.2)


def test_queues_of_several_lengths_share_the_gpu():
    times = {Profile(1, 8): {1: 1.0}, Profile(1, 64): {1: 4.0}}
    mixed = Timings(times, {1: {"latency_ms": 4.0}}, {8: 0.75, 64: 0.25})
    setup = Setup(mixed, Batching(1, 1, 0.0), Poisson())
    assert setup.saturation_per_s == pytest.approx(1000 / 1.75, rel=0.02)
    assert setup.request_ms(0.01).mean() == pytest.approx(1.75, rel=THEORY)


def test_bursts_keep_the_mean_rate():
    arrivals_s = Bursts(4, 0.5, 5).arrivals_ms(2000, 100_000) / 1000
    assert len(arrivals_s) / arrivals_s[-1] == pytest.approx(2000, rel=THEORY)
    assert (arrivals_s % 5 < 0.5).mean() == pytest.approx(0.4, rel=THEORY)


def test_long_bursts_leave_what_their_height_does():
    steady, bursty = (best_plan([engine({1: 1.0})], it, 20) for it in (Poisson(), Bursts(4, 5, 20)))
    assert bursty.rate_per_s == pytest.approx(steady.rate_per_s / 4, rel=0.05)


@pytest.mark.parametrize("rate_per_s", [10, 100, 400])
def test_a_trace_is_split_at_random_or_played_faster(rate_per_s):
    times_s = np.cumsum(np.random.default_rng(1).exponential(0.01, 50_000))
    gaps_ms = np.diff(Trace(times_s - times_s[0]).arrivals_ms(rate_per_s, 100_000))
    assert gaps_ms.min() >= 0
    assert [gaps_ms.mean(), gaps_ms.std()] == pytest.approx([1000 / rate_per_s] * 2, rel=THEORY)


@pytest.mark.parametrize("seed", range(5))
def test_buckets_leave_the_fewest_tokens(seed):
    lengths = range(8, 97, 8)
    shares = dict(zip(lengths, np.random.default_rng(seed).dirichlet([0.5] * 12), strict=True))

    def tokens(buckets):
        return sum(share * min(it for it in buckets if it >= n) for n, share in shares.items())

    found = choose_buckets(shares, 4)
    others = combinations(lengths[:-1], len(found) - 1)
    assert 1 < len(found) <= 4
    assert tokens(found) == pytest.approx(min(tokens((*it, 96)) for it in others))


def test_a_bucket_that_saves_little_is_not_made():
    assert choose_buckets({120: 0.5, 128: 0.5}, 4) == (128,)


def test_a_small_batch_beside_a_large_one_keeps_step_with_it():
    """ResNet-50's times on an H100, where such a pair ended together after 3.1 to 3.2 ms."""
    table = [[1.64, 2.29]] * 16 + [[2.58, 3.97]] * 16
    found = simulated(0, table, arrivals_ms=np.zeros(32 + 12))
    assert found == pytest.approx(3.13)


@pytest.mark.parametrize(
    ("shared_ms", "gap_ms", "expected_ms"),
    [(2, 0.1, [2.0, 1.9]), (2, 0.5, [1.5, 1.5]), (1, 0.1, [1, 1])],
    ids=["close together", "far apart", "no contention"],
)
def test_batches_that_contend_and_start_close_together_end_together(shared_ms, gap_ms, expected_ms):
    found = simulated(0, [[1, shared_ms]], arrivals_ms=np.array([0, gap_ms]))
    assert found == pytest.approx(expected_ms)
