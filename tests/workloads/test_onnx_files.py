"""ONNX that others made."""

import numpy as np
import onnx
import pytest

from tests.workloads.making import (
    FLOAT,
    HALF,
    INT64,
    graph,
    node,
    normal,
    prepare,
    prepare_all,
    run_graph,
    samples,
    scored,
    write_model,
)
from trtfleet.records.errors import InputError
from trtfleet.records.workload import GRAPH_FILE

WEIGHT = normal(64, 32)
PRODUCT = [node("MatMul", ["x", "w"], ["y"])], {"x": ["n", 64]}, {"y": ["n", 32]}, {"w": WEIGHT}


def test_external_weights_are_read_and_are_part_of_the_hash(tmp_path):
    write_model(tmp_path, *PRODUCT, save_as_external_data=True, location="w.bin")
    before, x = prepare(tmp_path), normal(3, 64)
    np.testing.assert_allclose(run_graph(before, {"x": x})["y"], x @ WEIGHT, atol=1e-4)
    (tmp_path / "w.bin").write_bytes((2 * WEIGHT).tobytes())
    after = prepare(tmp_path)
    assert after.model_hash != before.model_hash
    np.testing.assert_allclose(run_graph(after, {"x": x})["y"], 2 * x @ WEIGHT, atol=1e-4)
    (tmp_path / "w.bin").write_bytes(b"short")
    with pytest.raises(InputError, match=r"w\.bin, which is missing or cut short"):
        prepare(tmp_path)


def test_a_reference_that_is_kept_for_scoring_keeps_the_weights_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr("trtfleet.records.onnx_files.SCRATCH_INLINE_BYTES", 0)
    nodes = [node("MatMul", ["x", "w"], ["y"]), node("ReduceSum", ["y"], ["sum"], keepdims=0)]
    write_model(tmp_path, nodes, PRODUCT[1], {"y": ["n", 99], "sum": []}, {"w": normal(64, 99)})
    workload = prepare(tmp_path)
    assert (workload.evaluation / "reference/weights.bin").stat().st_size == 4 * 64 * 99
    assert workload.features["model_flops_per_sample"] == 2 * 64 * 99
    assert scored(workload).problem is None


def test_a_model_past_two_gigabytes(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTFLEET_CACHE", str(tmp_path / "cache"))
    rows, width = 2**19 + 8, 1024
    with (tmp_path / "table.bin").open("wb") as file:  # Sparse, but for its last row.
        file.seek((rows - 1) * width * 4)
        file.write(normal(width).tobytes())
    ends = {"id": (INT64, ["n"])}, {"y": ["n", width]}
    write_model(tmp_path, [node("Gather", ["table", "id"], ["y"])], *ends)
    model = onnx.load(tmp_path / "model.onnx")
    table = model.graph.initializer.add(name="table", data_type=FLOAT, dims=[rows, width])
    table.data_location = table.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    onnx.save(model, tmp_path / "model.onnx")
    try:
        workload = prepare(tmp_path)
        found = run_graph(workload, {"id": np.array([rows - 1])})["y"]
    finally:
        for file in tmp_path.rglob("*.bin"):
            file.unlink()
    assert workload.features["model_parameters"] * 4 > 2**31
    np.testing.assert_array_equal(found[0], normal(width))


@pytest.mark.parametrize("opset", [6, 8, 11, 21])
def test_other_opsets_become_one_that_every_runtime_parses(tmp_path, opset):
    write_model(tmp_path, *PRODUCT, opset=opset)
    workload, x = prepare(tmp_path), normal(3, 64)
    assert onnx.load(workload.graph / GRAPH_FILE).opset_import[0].version == 17
    np.testing.assert_allclose(run_graph(workload, {"x": x})["y"], x @ WEIGHT, atol=1e-4)


def test_an_fp16_file_is_held_to_an_fp32_reference(tmp_path):
    ends = {"x": (HALF, ["n", 64])}, {"y": (HALF, ["n", 32])}
    write_model(tmp_path, PRODUCT[0], *ends, {"w": WEIGHT.astype(np.float16)})
    score = scored(prepare(tmp_path))
    assert score.problem is None and 0 < score.columns["output_error"] < 0.01


def test_several_inputs_and_outputs_with_integers_and_odd_names(tmp_path):
    nodes = [
        node("Gather", ["table", "ids:0"], ["rows"]),
        node("Add", ["rows", "../a b/ü"], ["out/1:0"]),
        node("ArgMax", ["out/1:0"], ["7"], axis=1, keepdims=0),
    ]
    inputs = {"ids:0": (INT64, ["n"]), "../a b/ü": ["n", 32]}
    write_model(
        tmp_path, nodes, inputs, {"out/1:0": ["n", 32], "7": (INT64, ["n"])}, {"table": WEIGHT}
    )
    ids, shifts = np.arange(10), normal(10, 32, seed=1)
    labels = (WEIGHT[ids] + shifts).argmax(1)
    np.savez(tmp_path / "data.npz", **{"ids:0": ids, "../a b/ü": shifts, "labels": labels})
    workload = prepare(tmp_path, evaluation="data.npz")
    assert workload.reference_accuracy == 1 and scored(workload).problem is None
    assert "'7'" in scored(workload, lambda found: found | {"7": found["7"] + 1}).problem


def test_control_flow_reads_weights_of_the_outer_graph(tmp_path):
    then = graph([node("MatMul", ["x", "w"], ["a"])], {}, {"a": ["n", 32]})
    otherwise = graph([node("MatMul", ["x", "v"], ["b"])], {}, {"b": ["n", 32]})
    nodes = [node("If", ["flag"], ["y"], then_branch=then, else_branch=otherwise)]
    inputs = {"x": ["n", 64], "flag": (onnx.TensorProto.BOOL, [])}
    write_model(tmp_path, nodes, inputs, {"y": ["n", 32]}, {"w": WEIGHT, "v": -WEIGHT})
    x = normal(6, 64)
    np.savez(tmp_path / "data.npz", x=x, flag=np.array(False), labels=(x @ WEIGHT).argmin(1))
    workload = prepare(tmp_path, evaluation="data.npz")
    assert scored(workload).columns["accuracy"] == 1


def test_the_batch_need_not_be_axis_0(tmp_path):
    nodes = [node("ReduceSum", ["x", "axes"], ["y"], keepdims=0)]
    write_model(
        tmp_path, nodes, {"x": [5, "batch_size", 3]}, {"y": ["batch_size", 3]}, {"axes": [0]}
    )
    x = normal(5, 9, 3)
    np.savez(tmp_path / "data.npz", x=x, labels=x.sum(0).argmax(1))
    workload = prepare(tmp_path, evaluation="data.npz")
    assert workload.input_shapes(4) == {"x": (5, 4, 3)}
    assert scored(workload).columns["accuracy"] == 1


def test_a_batch_fixed_at_1_is_freed(tmp_path):
    nodes = [node("Reshape", ["x", "flat"], ["row"]), node("MatMul", ["row", "w"], ["y"])]
    write_model(tmp_path, nodes, {"x": [1, 8, 8]}, {"y": [1, 32]}, {"flat": [1, 64], "w": WEIGHT})
    workload, x = prepare(tmp_path), normal(7, 8, 8)
    assert workload.fixed_batch_size is None
    expected = x.reshape(7, 64) @ WEIGHT
    np.testing.assert_allclose(run_graph(workload, {"x": x})["y"], expected, atol=1e-4)


def test_a_batch_whose_samples_would_mix_stays_at_1_and_the_user_is_told(tmp_path, caplog):
    nodes = [node("ReduceMean", ["x"], ["mean"]), node("Sub", ["x", "mean"], ["y"])]
    write_model(tmp_path, nodes, {"x": [1, 8]}, {"y": [1, 8]})
    for _ in ("made", "cached"):
        caplog.clear()
        assert prepare(tmp_path).fixed_batch_size == 1
        assert "changes when samples share a batch" in caplog.text
        assert "only batch 1 is swept" in caplog.text


def test_mnist_8_gives_the_files_own_outputs_in_a_batch(tmp_path, test_data):
    import onnxruntime

    file = test_data / "onnx/onnx-zoo-mnist/mnist-8.onnx"
    workload, x = prepare(tmp_path, source=str(file)), normal(9, 1, 28, 28)
    original = onnxruntime.InferenceSession(file)
    apart = np.concatenate([original.run(None, {"Input3": each[None]})[0] for each in x])
    (together,) = run_graph(workload, {"Input3": x}).values()
    np.testing.assert_allclose(together, apart, atol=1e-4)


def write_sequence_model(folder):
    write_model(
        folder, [node("Relu", ["x"], ["y"])], {"x": ["n", "time", 4]}, {"y": ["n", "time", 4]}
    )


def test_other_dynamic_dimensions_are_swept(tmp_path):
    write_sequence_model(tmp_path)
    made = prepare_all(tmp_path, swept={"time": [3, 9], "of_another_model": [1, 2]})
    assert [each.input_shapes(2) for each in made] == [{"x": (2, 3, 4)}, {"x": (2, 9, 4)}]
    assert [scored(each).problem for each in made] == [None, None]


def test_shapes_declare_the_range_of_production(tmp_path):
    write_sequence_model(tmp_path)
    wanted = {"min": [1, 2, 4], "opt": [4, 10, 4], "max": [8, 50, 4]}
    workload = prepare(tmp_path, shapes={"x": wanted})
    assert workload.dims == {"time": 10}
    assert workload.shape_ranges == {"x": ((1, 2, 4), (4, 10, 4), (8, 50, 4))}
    with pytest.raises(InputError, match="axis 2 is fixed at 4"):
        prepare(tmp_path, shapes={"x": wanted | {"max": [8, 50, 5]}})
    with pytest.raises(InputError, match=r"no dynamic dimension 'tine'. Did you mean 'time'"):
        prepare(tmp_path, dims={"tine": 3})


def test_a_plugin_operator_is_checked_against_a_twin_without_it(tmp_path, caplog):
    ends = {"x": ["n", 4]}, {"y": ["n", 4]}
    write_model(tmp_path, [node("MyRelu", ["x"], ["y"], domain="acme")], *ends)
    write_model(tmp_path, [node("Relu", ["x"], ["y"])], *ends, name="twin.onnx")
    np.savez(tmp_path / "data.npz", x=np.eye(4), labels=[0, 1, 2, 0])
    assert prepare(tmp_path, evaluation="data.npz").reference_accuracy is None
    assert "no FP32 reference" in caplog.text
    workload = prepare(tmp_path, evaluation="data.npz", reference="twin.onnx")
    assert workload.reference_accuracy == 0.75 and samples(workload.evaluation).shape == (4, 4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04 a zip file", "not an ONNX model"),
    ],
)
def test_what_is_no_model_is_refused(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(InputError, match=message):
        prepare(tmp_path)
