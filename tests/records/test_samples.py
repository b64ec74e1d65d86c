import numpy as np
import pytest

from trtfleet.records import samples
from trtfleet.records.workload import BATCH, TensorSpec


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("rows", [None, [1, 2, 3, 6, 5, 4, 9]])
def test_batches_hold_their_rows_whether_copied_or_viewed(tmp_path, monkeypatch, read_only, rows):
    monkeypatch.setattr(samples, "_MOST_MAPPED_BYTES", 100)
    values = np.arange(20, dtype=np.float32).reshape(10, 2)
    inputs = [
        TensorSpec("first", "float32", (BATCH, 2), 0),
        TensorSpec("last", "float16", (2, BATCH), 1),
        TensorSpec("none", "float32", (2,), None),
    ]
    for number in range(len(inputs)):
        np.save(samples.input_path(tmp_path, number), values)
    batches = list(
        samples.read_batches(tmp_path, inputs, 3, pad=True, rows=rows, read_only=read_only)
    )
    groups = [[1, 2, 3], [6, 5, 4]] if rows else [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    for batch, group in zip(batches, [*groups, [9, 9, 9]], strict=True):
        assert batch.size == len(set(group))
        assert np.array_equal(batch.tensors["first"], values[group])
        assert np.array_equal(batch.tensors["last"], values[group].T)
        assert np.array_equal(batch.tensors["none"], values[group[0]])
        assert all(tensor.flags.c_contiguous for tensor in batch.tensors.values())
    assert batches[0].tensors["first"].flags.writeable is not read_only
