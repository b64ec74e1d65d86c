"""Decoding a data set once, into the sample folders that everything else memory-maps."""

from __future__ import annotations

import hashlib
import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from trtfleet.records.cores import cpu_threads
from trtfleet.records.errors import InputError
from trtfleet.records.files import cached_folder, hash_json
from trtfleet.records.model_spec import ModelSource
from trtfleet.records.samples import Array, input_path
from trtfleet.records.workload import CACHE_VERSION, TensorSpec
from trtfleet.workloads.data.dataset import Dataset
from trtfleet.workloads.data.disk import append_rows, file_stamp
from trtfleet.workloads.data.encoding import encoder_for, image_transform
from trtfleet.workloads.data.shapes import sized_shape
from trtfleet.workloads.data.texts import tokenizer_stamp
from trtfleet.workloads.model_defaults import ModelDefaults
from trtfleet.workloads.pipeline.storage import Encoded, fact_path
from trtfleet.workloads.pipeline.tokens import TextEncoder

_log = logging.getLogger(__name__)
_HASH_FILE = "content.sha256"
_CHUNK_VALUES, _MOST_CHUNK_SAMPLES = 1 << 20, 64
_ANNOUNCED_SAMPLES = 2000
_THREADED_VALUES = 30_000  # Below this, threads only fight over the interpreter's lock.
_Chunk = tuple[list[Array], dict[str, Array]]  # Some samples: each input's values, and the facts.


def decode(
    dataset: Dataset,
    rows: Sequence[int],
    spec: ModelSource,
    defaults: ModelDefaults,
    inputs: Sequence[TensorSpec],
    dims: Mapping[str, int],
) -> Path:
    """The cached folder of samples for `rows`, which ascend."""
    shapes = {each.name: sized_shape(each, dims) for each in inputs}
    encode, recipe, threads = _encoder(dataset, spec, defaults, inputs, dims)
    sample_values = sum(map(math.prod, shapes.values()))
    chunk_samples = min(max(_CHUNK_VALUES // max(sample_values, 1), 1), _MOST_CHUNK_SAMPLES)

    def decoded(chunk: list[Any]) -> _Chunk:
        samples, facts = zip(*map(encode, chunk), strict=True)
        columns = [
            _stacked([it[each.name] for it in samples], each, shapes[each.name], dataset.origin)
            for each in inputs
        ]
        return columns, {name: np.stack([each[name] for each in facts]) for name in facts[0]}

    def fill(folder: Path) -> None:
        if len(rows) >= _ANNOUNCED_SAMPLES:
            _log.info(f"{spec.name}: decoding {len(rows):,} samples of {dataset.origin}")
        items = iter(dataset.read(rows))
        chunks = iter(lambda: list(islice(items, chunk_samples)), [])
        digests = [hashlib.sha256(repr(shapes[each.name]).encode()) for each in inputs]
        with ThreadPoolExecutor(threads) as pool, ThreadPoolExecutor(1) as hasher:
            made = _ahead(pool, decoded, chunks, threads) if threads > 1 else map(decoded, chunks)
            for columns, facts in made:
                for number, values in enumerate(columns):
                    hashed = hasher.submit(digests[number].update, values.reshape(-1).data)
                    append_rows(input_path(folder, number), values, len(rows), dataset.origin)
                    hashed.result()
                for name, values in facts.items():
                    append_rows(fact_path(folder, name), values, len(rows), dataset.origin)
        (folder / _HASH_FILE).write_text(hash_json([digest.hexdigest() for digest in digests]))

    try:
        content = dataset.content_hash or hash_json([file_stamp(file) for file in dataset.files])
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Restore or remove it.") from None
    layout = [(each.name, each.dtype, shapes[each.name]) for each in inputs]
    key = [CACHE_VERSION, content, dataset.reading, hash_json(list(rows)), layout, recipe]
    return cached_folder("samples", key, fill)


def _ahead(
    pool: ThreadPoolExecutor,
    decoded: Callable[[list[Any]], _Chunk],
    chunks: Iterable[list[Any]],
    count: int,
) -> Iterator[_Chunk]:
    """As `pool.map`, but only `count` ahead of the reader, so that memory stays flat."""
    pending: deque[Future[_Chunk]] = deque()
    for chunk in chunks:
        pending.append(pool.submit(decoded, chunk))
        if len(pending) > count:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def content_hash(samples: Path) -> str:
    """Of the decoded values, so the same wherever and however the files were stored."""
    return (samples / _HASH_FILE).read_text()


def _encoder(
    dataset: Dataset,
    spec: ModelSource,
    defaults: ModelDefaults,
    inputs: Sequence[TensorSpec],
    dims: Mapping[str, int],
) -> tuple[Callable[[Any], Encoded], object, int]:
    """How to encode a sample, what that depends on, and how many threads may do it."""
    if dataset.kind == "arrays":
        takers = (each for each in inputs if each.name in dataset.pixels)
        transforms = [image_transform(each, dataset, spec, defaults, dims) for each in takers]

        def encode_arrays(sample: Any) -> Encoded:
            made = [make(sample[make.input]) for make in transforms]
            tensors = {name: values for each, _ in made for name, values in each.items()}
            return sample | tensors, made[0][1] if made else {}

        return encode_arrays, repr(transforms) if transforms else None, 1
    encode = encoder_for(dataset.kind, dataset, spec, defaults, inputs, dims)
    if isinstance(encode, TextEncoder):
        return encode, [repr(encode), tokenizer_stamp(spec.tokenizer or defaults.tokenizer)], 1
    is_large = math.prod(sized_shape(inputs[0], dims)) >= _THREADED_VALUES
    return encode, repr(encode), min(cpu_threads(), 16) if is_large else 1


def _stacked(
    samples: Sequence[Array], spec: TensorSpec, shape: tuple[int, ...], origin: str
) -> Array:
    for sample in samples:
        if sample.shape != shape:
            raise InputError(
                f"{origin}: a sample of {spec.name!r} has the shape {list(sample.shape)}, and the "
                f"model takes {list(shape)}. Save arrays of the shape {['samples', *shape]}."
            )
    values = np.ascontiguousarray(np.stack(samples))  # Once: it is both written and hashed.
    if values.dtype.kind not in "biuf":
        raise InputError(f"{origin}: {spec.name!r} holds {values.dtype}. Save it as {spec.dtype}.")
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(spec.dtype, copy=False)
    if cast.dtype.kind == "f" and np.isnan(cast).any():
        raise InputError(f"{origin}: {spec.name!r} holds NaN. Remove those samples.")
    if cast is values:
        return cast
    fits = np.isinf(cast) == np.isinf(values) if cast.dtype.kind == "f" else cast == values
    if not fits.all():
        raise InputError(
            f"{origin}: {spec.name!r} holds values that are not {spec.dtype}, which the model "
            "takes. Convert them."
        )
    return cast
