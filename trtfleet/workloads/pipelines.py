"""Writing what an export serves from: a copy of `pipeline`, with a model's settings and decoder."""

from __future__ import annotations

import functools
import inspect
import json
import logging
import re
import shutil
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from trtfleet.records import errors
from trtfleet.records.data_spec import ImageSettings
from trtfleet.records.files import hash_file, hash_json
from trtfleet.records.workload import PIPELINE_FOLDER
from trtfleet.workloads import pipeline, tasks
from trtfleet.workloads.data.encoding import Encoder, encoder_for
from trtfleet.workloads.data.images import merged
from trtfleet.workloads.pipeline.decoder import Decoder
from trtfleet.workloads.pipeline.serving import RAW_SAMPLES_FILE, SETTINGS_FILE, TOKENIZER_FOLDER
from trtfleet.workloads.pipeline.storage import fact_path, save_labels
from trtfleet.workloads.pipeline.tokens import TextEncoder
from trtfleet.workloads.tasks import EvaluationSetup, Task

_log = logging.getLogger(__name__)
_SOURCES = (*sorted(Path(pipeline.__file__).parent.glob("*.py")), Path(errors.__file__))
_OWN_IMPORT = re.compile(r"from trtfleet\.(?:records|workloads\.pipeline)\.(\w+) import")
_TASK_HEAD = '''"""What this model's outputs mean."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .decoder import *
'''


@functools.cache
def source_hash() -> str:
    """Of the code that a pipeline is copied from."""
    files = (*_SOURCES, *sorted(Path(tasks.__file__).parent.glob("*.py")))
    return hash_json([hash_file(file) for file in files])


def decoder_source(kind: type[Decoder]) -> str:
    """A module with that class alone, as `DECODER`."""
    classes = [inspect.getsource(it) for it in kind.__mro__[::-1] if Decoder in it.__mro__[1:]]
    return "\n\n".join([_TASK_HEAD, *classes, f"DECODER = {kind.__name__}\n"])


def write_pipeline(setup: EvaluationSetup, task: Task) -> None:
    """Add the pipeline to an evaluation folder, with the list of its raw samples beside it."""
    folder, manifest = task.folder / PIPELINE_FOLDER, task.manifest
    folder.mkdir()
    texts = {file.name: file.read_text("utf-8") for file in _SOURCES}
    texts["task.py"] = decoder_source(task.decoder_class)
    for name, text in texts.items():
        (folder / name).write_text(_OWN_IMPORT.sub(r"from .\1 import", text), "utf-8")
    if (task.folder / "postprocess").is_dir():
        shutil.copytree(task.folder / "postprocess", folder / "postprocess")
    kind, encoder = _encoder(setup)
    encoding = {it.name: getattr(encoder, it.name) for it in fields(encoder)} if encoder else {}
    if tokenizer := encoding.pop("tokenizer", None):
        tokenizer.save_pretrained(folder / TOKENIZER_FOLDER)
    settings = {
        "task": manifest.task,
        "metric": manifest.metric_name if manifest.metric in task.metrics else None,
        "takes": kind,
        "encoding": encoding,
        "output": manifest.output or task.main_output(setup),
        "decoding": task.served_settings(setup),
    }
    text = json.dumps(settings, indent=1, default=ImageSettings.model_dump)
    (folder / SETTINGS_FILE).write_text(text + "\n")
    if encoder and (listing := _raw_samples(setup, encoder)):
        (task.folder / RAW_SAMPLES_FILE).write_text(json.dumps(listing))


def _encoder(setup: EvaluationSetup) -> tuple[str | None, Encoder | None]:
    """None for a model that was fed tensors, and does not say how they are made."""
    spec, defaults, dataset = setup.spec, setup.defaults, setup.dataset
    is_tensors = dataset and not dataset.pixels
    images = defaults.images if is_tensors else merged(defaults.images, spec.images)
    if dataset and dataset.kind != "arrays":
        kind: str = dataset.kind
    elif defaults.audio or spec.tokenizer or defaults.tokenizer:
        kind = "clips" if defaults.audio else "texts"
    elif images != ImageSettings() or (defaults.takes_unit_pixels and not dataset):
        kind = "images"
    else:
        return None, None
    try:
        return kind, encoder_for(kind, dataset, spec, defaults, setup.inputs, setup.dims)
    except errors.InputError:  # It has other inputs too, which only arrays can fill.
        return None, None


def _raw_samples(setup: EvaluationSetup, encoder: Encoder) -> list[Any]:
    """Empty where they are neither texts nor files of their own."""
    if setup.dataset is None or setup.dataset.kind == "arrays":
        return []
    listing: list[Any] = []
    for sample in setup.dataset.read(setup.rows):
        if isinstance(encoder, TextEncoder):
            listing.append(list(encoder.prompted(sample)))
        elif isinstance(sample.content, Path):
            listing.append(str(sample.content.absolute()))
        else:
            return []
    return listing


def write_evaluation(evaluation: Path, to: Path) -> None:
    """What `Pipeline.figure` reads: the raw samples, and what their predictions are held to."""
    task = tasks.load_task(evaluation)
    name = str(task.manifest.metric)
    if name not in task.decoder.figures:
        return
    to.mkdir()
    for fact, values in task.facts.items():
        np.save(fact_path(to, fact), values)
    expected = task.labels
    if task.metrics[name].is_label_free:
        expected = task.reference_predictions(np.arange(task.manifest.count))
    save_labels(to, expected if isinstance(expected, np.ndarray | list) else iter(expected))
    if not (evaluation / RAW_SAMPLES_FILE).exists():
        return
    listing = json.loads((evaluation / RAW_SAMPLES_FILE).read_text())
    files = {row: Path(each) for row, each in enumerate(listing) if isinstance(each, str)}
    if lost := [file for file in files.values() if not file.is_file()]:
        _log.warning(f"{lost[0]} is gone, so the export has the samples only as tensors.")
        return
    for row, file in files.items():
        listing[row] = f"{row}{file.suffix}"
        shutil.copyfile(file, to / listing[row])
    (to / RAW_SAMPLES_FILE).write_text(json.dumps(listing))
