import json
import tracemalloc

import numpy as np
import pytest

from tests.support.small_graphs import WEAK, Net, load, resnet, rewritten, run, workload_of
from trtfleet.quantize.calibrators import Histogram, clipping_range, count_magnitudes
from trtfleet.records.errors import InputError, TrialError
from trtfleet.records.files import cache_root
from trtfleet.records.offloads import BINS

CALIBRATORS = ["max", "percentile", "entropy", "mse"]


def range_of(values, calibrator, percentile=99.9):
    values = values.astype(np.float32)
    return clipping_range(
        count_magnitudes(values), float(np.abs(values).max()), calibrator, percentile
    )


def scales_of(graph):
    tensors = json.loads((graph.folder / "plan.json").read_text())["tensors"]
    return {name: entry["scale"] for name, entry in tensors.items()}


def passes_made(caplog):
    return sum(message.startswith("Calibrating") for message in caplog.messages)


@pytest.mark.parametrize("magnitude", [1e-6, 1, 1e6])
@pytest.mark.parametrize("seed", range(3))
def test_percentile_and_mse_agree_with_the_samples_themselves(seed, magnitude):
    values = np.random.default_rng(seed).laplace(size=200_000) * magnitude
    assert range_of(values, "percentile") == pytest.approx(
        np.percentile(np.abs(values), 99.9), rel=0.01
    )

    def error(limit):
        return np.mean(
            (np.clip(np.rint(values / limit * 127), -127, 127) * limit / 127 - values) ** 2
        )

    best = min(map(error, np.abs(values).max() * np.linspace(0.3, 1, 30)))
    assert error(range_of(values, "mse")) < 1.02 * best


def test_entropy_clips_a_far_outlier_but_not_a_uniform_tensor():
    random = np.random.default_rng(0)
    assert 3 < range_of(np.append(random.normal(size=500_000), 60), "entropy") < 10
    assert range_of(random.uniform(-1, 1, 500_000), "entropy") > 0.95


@pytest.mark.parametrize("calibrator", CALIBRATORS)
def test_zeros_do_not_move_a_range_and_a_constant_is_not_clipped(calibrator):
    values = np.random.default_rng(0).normal(size=10_000)
    assert range_of(np.append(values, np.zeros(10**6)), calibrator) == range_of(values, calibrator)
    assert range_of(np.full(1000, 3.0), calibrator) == pytest.approx(3, rel=0.01)
    assert range_of(np.zeros(10), calibrator) == 0


def test_a_histogram_that_widens_either_way_keeps_every_count():
    normal = np.random.default_rng(0).normal(size=300_000)
    parts = [[], [0, -0.0], [1, 0, -1.5], [1e-3], [-1e3], normal, [0], [1e-40, np.inf, np.nan]]
    histogram, expected = Histogram(), np.zeros(BINS, np.int64)
    for part in parts:
        values = np.array(part, np.float32)
        histogram.add(values)
        magnitudes = np.abs(values[np.isfinite(values)])
        expected += np.bincount(magnitudes.view(np.uint32) >> 16, minlength=BINS)
        np.testing.assert_array_equal(histogram.counts(), expected)
        np.testing.assert_array_equal(Histogram.of_counts(expected).counts(), expected)


@pytest.mark.parametrize("calibrator", CALIBRATORS)
def test_scales_do_not_depend_on_the_batch_size(tmp_path, calibrator):
    net = resnet()
    workload = workload_of(tmp_path, net.model(), net.samples(23))
    one, seven, all_at_once = (
        scales_of(
            rewritten(
                workload,
                "int8",
                WEAK,
                {"calibration_batch_size": size, "fresh_statistics": True},
                calibrator=calibrator,
            )
        )
        for size in (1, 7, 64)
    )
    assert seven == pytest.approx(one, rel=1e-5)
    assert all_at_once == pytest.approx(one, rel=1e-5)


def test_memory_does_not_grow_with_the_samples(tmp_path):
    net, peaks = resnet(seed=1), []
    for count in (64, 64, 640):  # The first also pays for imports.
        workload = workload_of(tmp_path, net.model(), net.samples(count))
        tracemalloc.start()
        rewritten(workload, "int8", WEAK, {"calibration_samples": count})
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # The check of FP16's errors holds a small model's inputs. Activations are many times those.
    assert peaks[2] - peaks[1] < net.samples(640).nbytes


def test_bf16_cannot_overflow_and_so_takes_no_pass(tmp_path, caplog):
    caplog.set_level("INFO")
    net = resnet(seed=3)
    workload = workload_of(tmp_path, net.model(), net.samples())
    rewritten(workload, "bf16")
    assert passes_made(caplog) == 0
    rewritten(workload, "fp16")
    assert passes_made(caplog) == 1


def test_one_pass_serves_every_recipe_until_a_fresh_one_is_asked_for(tmp_path, caplog):
    caplog.set_level("INFO")
    net = resnet(seed=2)
    samples = net.samples()
    for calibrator in CALIBRATORS:  # Each time from another folder: the cache goes by content.
        workload = workload_of(tmp_path, net.model(), samples)
        rewritten(workload, "int8", WEAK, calibrator=calibrator, equalization=False)
    rewritten(workload, "fp16")
    rewritten(workload, "fp8")
    assert passes_made(caplog) == 1
    rewritten(workload, "int8", WEAK, {"fresh_statistics": True}, equalization=False)
    assert passes_made(caplog) == 2
    for file in (cache_root() / "statistics").glob("*.npz"):
        file.write_bytes(file.read_bytes()[:100])
    rewritten(workload, "int8", WEAK, bias_correction=False, equalization=False)
    assert passes_made(caplog) == 3
    for calibrator in CALIBRATORS:  # The equalized graph needs one more.
        rewritten(workload, "int8", WEAK, calibrator=calibrator)
    assert passes_made(caplog) == 4


def test_the_count_and_the_seed_choose_the_samples(tmp_path):
    net = resnet()
    samples = np.arange(1, 9, dtype=np.float32).reshape(8, 1, 1, 1) * np.ones(
        (3, 16, 16), np.float32
    )
    workload = workload_of(tmp_path, net.model(), samples)

    def input_range(**settings):
        return round(
            127 * scales_of(rewritten(workload, "int8", WEAK, settings, calibrator="max"))["x"]
        )

    assert input_range() == 8
    assert len({input_range(calibration_samples=1, seed=seed) for seed in range(5)}) > 1


def test_without_data_int8_runs_but_is_marked_uncalibrated(tmp_path):
    net = resnet()
    workload = workload_of(tmp_path, net.model(), net.samples(), calibrated=False)
    graph = rewritten(workload, "int8")
    assert graph.calibrated is False
    assert np.isfinite(run(load(graph), net.samples(2))).all()
    assert rewritten(workload, "fp16").calibrated is None
    for choices in ({"calibrator": "tensorrt"}, {"keep_float_share": 0.5}):
        with pytest.raises(TrialError, match="calibration data"):
            rewritten(workload, "int8", **choices)


def test_nan_in_the_data_is_bad_input(tmp_path):
    net = resnet()
    samples = net.samples()
    samples[3, 0, 0, 0] = np.nan
    with pytest.raises(InputError, match="NaN or infinity to node stem"):
        rewritten(workload_of(tmp_path, net.model(), samples), "int8")


def test_the_search_spares_the_layer_that_hurts_and_weighs_its_time(tmp_path):
    from trtfleet.quantize import make_recipe, rewrite
    from trtfleet.records.quantization import QuantizationSettings

    net = Net(32)
    source = "x"
    for name in "abcd":
        source = net.linear(name, source, 32, 32)
    # One of c's input channels is 100 times as large as the rest, which then get few levels.
    net.weights["b.1"][:, 0] *= 100
    net.weights["c.1"][0] /= 100
    samples, settings = net.samples(64), QuantizationSettings()
    workload, exact = workload_of(tmp_path, net.model(), samples), run(net.model(), samples)
    # Sensitivity must not look at the evaluation set.
    workload = type(workload)(**{**vars(workload), "evaluation": tmp_path / "absent"})
    recipe = make_recipe(settings, "int8", keep_float_share=0.25, equalization=False)

    def spared(graph):
        return [name for name in "abcd" if graph.requested_precisions[name] != "int8"]

    graph = rewrite(workload, recipe, WEAK, settings)
    assert spared(graph) == ["c"]
    plain_error, spared_error = (
        np.linalg.norm(run(load(g), samples) - exact) / np.linalg.norm(exact)
        for g in (rewritten(workload, "int8", WEAK, equalization=False), graph)
    )
    assert spared_error < plain_error / 5
    assert graph.sensitivity["c"] == pytest.approx(plain_error, rel=0.3)
    slow_c = {"a": 1e-6, "b": 1.0, "c": 1e3, "d": 1.0}
    assert spared(rewrite(workload, recipe, WEAK, settings, slow_c)) == ["a"]
