"""The shipped recommender's picks, over a recorded grid of 26 batch sizes."""

from pathlib import Path

import pytest

from trtfleet.recommender import warm_start
from trtfleet.recommender.features.rows import load_kernels
from trtfleet.records.devices import Device
from trtfleet.records.targets import DEFAULT_OBJECTIVES, Targets
from trtfleet.results import current_rows, load_results, to_rows

RECORDED = Path(__file__).parents[2] / "benchmarks/speed/results/recorded"
H100 = Device("H100-80GB", "NVIDIA H100 80GB HBM3", "card", "host", (9, 0))


@pytest.fixture(scope="module")
def pick():
    """Batch sizes in FP16, given those that are measured and those that are pending."""
    stored = current_rows(load_results(RECORDED))
    graphs = load_kernels(stored, [RECORDED])
    chosen = stored[(stored.precision == "fp16") & stored.cuda_graph]
    rows = {row["batch_size"]: row for row in to_rows(chosen)}

    def batch_sizes(count, measured, pending=(), targets=None):
        left = [row for size, row in rows.items() if size not in (*measured, *pending)]
        indices = warm_start(
            *(None, H100, left, [rows[it] for it in measured], targets or Targets()),
            *(DEFAULT_OBJECTIVES, count),
            graphs=graphs,
            pending=[rows[it] for it in pending],
        )
        return [left[index]["batch_size"] for index in indices]

    return batch_sizes


def test_both_ends_of_the_front_come_first(pick):
    assert pick(2, measured=[20, 24]) == [192, 1]


def test_the_ends_are_those_within_the_targets(pick):
    fastest, quickest = pick(2, measured=[20, 24], targets=Targets(min_throughput=20_000))
    assert fastest == 192 and 4 <= quickest <= 10  # Measured, batch 5 is the first to reach it.


def test_an_end_that_is_pending_is_not_picked_again_by_its_neighbour(pick):
    assert all(2 < size < 128 for size in pick(3, measured=[20, 24], pending=[1, 192]))


def test_only_what_is_left_is_picked(pick):
    every = pick(99, measured=[])
    assert len(set(every)) == 26
    assert pick(2, measured=every[:2], pending=every[2:-1]) == every[-1:]
    assert pick(2, measured=every[:2], pending=every[2:]) == []


def test_an_accuracy_that_all_share_does_not_draw_picks_to_the_measured_middle(pick):
    picks = pick(2, measured=[1, 5, 8, 10, 12, 16, 24, 32, 48, 192])
    assert all(size < 5 or size > 48 for size in picks)  # The two wide gaps.
