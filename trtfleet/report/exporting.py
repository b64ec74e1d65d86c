"""Handing over the very engine that was timed, with what it takes to run and serve it."""

from __future__ import annotations

import json
import logging
import shutil
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trtfleet import results
from trtfleet.records.capabilities import baseline_backends, capabilities
from trtfleet.records.columns import COLUMNS, Cells
from trtfleet.records.devices import one_device_type
from trtfleet.records.errors import InputError, TrtfleetError
from trtfleet.records.files import hash_file
from trtfleet.records.samples import input_path
from trtfleet.records.targets import Targets
from trtfleet.records.trial import ENGINE_FILE
from trtfleet.records.workload import GRAPH_FILE
from trtfleet.report import triton
from trtfleet.report.answers import accuracy_warning, cautions
from trtfleet.report.labels import describe, labelled, marks
from trtfleet.report.tensors import described_tensors
from trtfleet.report.trials import find_trial, trials_of_engine
from trtfleet.results import ResultStore
from trtfleet.results.schema import is_one_of
from trtfleet.workloads.scoring.evaluation import exported_arrays

logger = logging.getLogger(__name__)

MANIFEST_VERSION = 1
SAMPLES_FILE = "evaluation.npz"
_SCRIPT = Path(__file__).with_name("standalone.py")
# The plan and the calibration cache describe a graph; its other files are the graph itself.
_NOTES = (".json", ".cache")


def export(
    location: str | Path,
    to: str | Path,
    *,
    device: str | None = None,
    model: str | None = None,
    trial: str | None = None,
    targets: Targets | None = None,
    with_data: bool = False,
) -> dict[str, Any]:
    """Put a measured engine in the new or empty folder `to`, and return its manifest.

    The engine is `trial`'s, or else the best under `targets` (by default the campaign's) among
    the rows of `device` and `model`. With it come its ONNX graph, its quantization plan,
    `manifest.json`, `run.py`, its preprocessing and decoding, and a Triton model repository;
    `with_data` adds the evaluation set.
    """
    store, to = results.open_store(location), Path(to)
    if to.exists() and (not to.is_dir() or any(to.iterdir())):
        raise InputError(f"{to} already holds something. Give --to a new or empty folder.")
    frame = store.read()
    targets = targets or results.campaign_targets(location)
    if device is not None:
        wanted = one_device_type(device, frame["device_type"])
        frame = frame[is_one_of(frame, "device_type", wanted)]
    frame = results.select_rows(frame, model=model)
    results.check_targets(frame, targets, location)
    row = _best(frame, targets) if trial is None else _named(frame, trial)
    holder, contents = _kept_engine(store, frame, row)
    existed = to.exists()
    try:
        to.mkdir(parents=True, exist_ok=True)
        store.fetch_engine(holder, to)
        manifest = _manifest(row, contents, to)
        (to / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
        backend = capabilities(row["backend"])
        if backend.exported_script_runs_it:
            shutil.copyfile(_SCRIPT, to / "run.py")
        if backend.triton_platform:
            triton.write_repository(to, manifest)
        else:
            logger.warning("No Triton repository: it cannot load %s engines.", backend.title)
        if with_data:
            _write_samples(Path(contents["evaluation"]), manifest, to / SAMPLES_FILE)
            if contents.get("pipeline_files"):
                from trtfleet.workloads.pipelines import write_evaluation

                write_evaluation(Path(contents["evaluation"]), (to / SAMPLES_FILE).with_suffix(""))
    except BaseException as error:
        # The folder was empty, and half an export could pass for a whole one.
        for path in list(to.iterdir()) if to.is_dir() else ():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        if to.is_dir() and not existed:
            to.rmdir()
        if isinstance(error, OSError):
            raise InputError(f"Cannot write to {to}: {error.strerror}. Choose another.") from None
        raise
    for caution in filter(None, [_accuracy_warning(frame, row, targets), *cautions(row, targets)]):
        logger.warning("%s", caution)
    return manifest


def _accuracy_warning(frame: pd.DataFrame, row: Cells, targets: Targets) -> str | None:
    groups = results.comparable_groups(frame)
    is_chosen = is_one_of(frame, "trial_id", row["trial_id"])
    rivals = results.rank(frame[groups == groups[is_chosen][0]], targets)
    return accuracy_warning(pd.concat([frame[is_chosen], rivals]), targets)


def _best(frame: pd.DataFrame, targets: Targets) -> Cells:
    measured = frame[~is_one_of(frame, "origin", "imported")]
    if measured.empty:
        raise InputError("These rows were imported, so they have no engines. Run a campaign.")
    best = labelled(results.picks(measured, targets), among=measured)
    if not best:
        limits = ", ".join(map(str, targets.limits()))
        raise TrtfleetError(
            f"No engine meets the targets ({limits}). Loosen them, or name one with --trial."
            if limits
            else "No trial has succeeded, so there is no engine to export."
        )
    if len(best) > 1:
        listed = (f"  {row['trial_id']}  {row['device_type']}: {describe(row)}" for row in best)
        raise InputError(
            "There is a best engine for each device, data set and shape. "
            "Choose one with --device, --model or --trial:\n" + "\n".join(listed)
        )
    if capabilities(best[0]["backend"]).runs_module:
        engines = measured[~is_one_of(measured, "backend", *baseline_backends())]
        others = results.picks(engines, targets)["trial_id"]
        remedy = f" The best engine is --trial {others.iloc[0]}." if len(others) else ""
        raise TrtfleetError(
            f"The best within the targets is PyTorch itself ({describe(best[0])}).{remedy}"
        )
    return best[0]


def _named(frame: pd.DataFrame, trial: str) -> Cells:
    row = find_trial(frame, trial)
    # Where this engine was measured again, the later figures are the ones to hand over.
    same_engine = frame[is_one_of(frame, "trial_id", *trials_of_engine(frame, row))]
    latest = results.current_rows(same_engine)
    if len(latest) == 1:
        row = find_trial(frame, latest["trial_id"].iloc[0])
    if row["status"] != "ok":
        problem = f"ended as {row['status']}"
    elif row["purpose"] == "baseline":
        problem = "measured an existing engine that trtfleet did not build"
    elif row["origin"] == "imported":
        problem = "was imported"
    elif capabilities(row["backend"]).runs_module:
        problem = "ran in PyTorch"
    else:
        return row
    raise InputError(
        f"Trial {row['trial_id']} {problem}, so it has no engine to ship. "
        "`trtfleet results --front` lists those worth exporting."
    )


def _kept_engine(store: ResultStore, frame: pd.DataFrame, row: Cells) -> tuple[str, dict[str, Any]]:
    for trial_id in trials_of_engine(frame, row):
        contents = store.engine_contents(trial_id)
        if contents is None:
            continue
        if contents["engine_hash"] != row["engine_hash"]:
            raise TrtfleetError(
                f"The engine kept for trial {trial_id} is not the one that was timed: its hash "
                "differs from the row's. Measure this configuration again in a new folder."
            )
        return trial_id, contents
    kept = sorted(store.engine_trials() & set(frame["trial_id"]))
    others = f"export one that was kept ({', '.join(kept[:10])}), or " if kept else ""
    raise InputError(
        f"The engine of trial {row['trial_id']} ({describe(row)}) was not kept; by default only "
        f"those on a front are. You can {others}run the campaign in a new folder with "
        '[storage] keep_engines = "all".'
    )


def _manifest(row: Cells, contents: dict[str, Any], folder: Path) -> dict[str, Any]:
    graph_files = [name for name in contents["graph_files"] if not name.endswith(_NOTES)]
    serialized = [ENGINE_FILE] if contents["engine_hash"] else []
    hashed = [*serialized, *contents["graph_files"]]
    return {
        "format_version": MANIFEST_VERSION,
        "description": f"{describe(row)} on {row['device_type']}",
        "marks": marks(row),
        "engine": ENGINE_FILE if serialized else GRAPH_FILE,
        "runs_from": serialized or graph_files,
        "sha256": {name: hash_file(folder / name) for name in hashed},
        **described_tensors(row, contents, folder / GRAPH_FILE),
        "row": {
            name: row[name].isoformat() if isinstance(row[name], datetime) else row[name]
            for name in COLUMNS
            if name != "correct_samples"
        },
    }


def _write_samples(evaluation: Path, manifest: dict[str, Any], path: Path) -> None:
    files = {spec["name"]: input_path(evaluation, n) for n, spec in enumerate(manifest["inputs"])}
    if not all(file.exists() for file in files.values()):
        raise InputError(
            f"The prepared evaluation set is not in this machine's cache ({evaluation}). "
            "Leave out --with-data, and give run.py an .npz of your own."
        )
    files |= exported_arrays(evaluation)
    np.savez(path, **{name: np.load(file, mmap_mode="r") for name, file in files.items()})
