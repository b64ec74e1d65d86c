"""A whole campaign: the search, and the report that ends it."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import pandas as pd

from trtfleet import report, search
from trtfleet.cluster.builder_logs import showing_builder_logs
from trtfleet.records.cache_limit import using_cache
from trtfleet.records.errors import InputError, LogFormatter, TrtfleetError, did_you_mean
from trtfleet.records.faults import machine_faults
from trtfleet.records.interrupts import interrupted_by_sigterm
from trtfleet.records.model_spec import ModelSpec, default_name
from trtfleet.records.settings import FILLED_IN_KEYS, validate

logger = logging.getLogger(__name__)

REPORT_FILE = "report.html"


def run(
    campaign: search.Campaign | str | Path,
    out: str | Path | None = None,
    address: str | None = None,
    *,
    watch: search.Watcher | None = None,
    retry_failed: bool = False,
    verbose: bool = False,
) -> pd.DataFrame:
    """Run or resume a campaign, write `report.html` into its folder, and return all its rows.

    Progress goes to the `trtfleet` logger, or to standard error where logging is not set up.

    Args:
        campaign: A campaign's TOML file, an ONNX file, or what `search.load_campaign` returns.
        out: The campaign's folder, or an `s3://` address. By default `runs/NAME`.
        address: A Ray head as `HOST:PORT`. By default the Ray that this process has joined, else
            `RAY_ADDRESS`, else a private Ray that ends with the call.
        watch: Called about twice a second with each device type's `search.Progress`.
        retry_failed: Measure the configurations again that failed in earlier runs.
        verbose: Also log the builder's own lines, as each engine is built.

    Raises:
        InputError: The campaign, a model or its data is wrong; nothing was built.
        TrtfleetError: The work could not go on. The rows so far are stored.
        KeyboardInterrupt: After Ctrl-C, or after SIGTERM in a program with no handler for it.
    """
    if not isinstance(campaign, search.Campaign):
        campaign = search.load_campaign(campaign)
    place = search.locate(campaign, out)
    with (
        interrupted_by_sigterm(),
        machine_faults(trust_ours=True),
        _shown_progress(),
        showing_builder_logs() if verbose else nullcontext(),
    ):
        rows = search.run(campaign, out, address, watch=watch, retry_failed=retry_failed)
        if not rows.empty:
            try:
                file = report.write_report([place.results], place.folder / REPORT_FILE)
            except TrtfleetError as error:
                raise TrtfleetError(
                    f"The campaign is done and its rows are stored, but it has no report. {error}"
                ) from None
            logger.info("Wrote %s.", file)
    return rows


@using_cache()
def sweep(
    model: Any,
    data: Any = None,
    *,
    metric: str | Callable[..., Any] | None = None,
    calibration: Any = None,
    example: Any = None,
    name: str | None = None,
    out: str | Path | None = None,
    address: str | None = None,
    retry_failed: bool = False,
    verbose: bool = False,
    **keys: Any,
) -> pd.DataFrame:
    """Run a campaign on a model and data that are in memory, and return all its rows.

    The same call resumes it. `out`, `address`, `retry_failed`, `verbose` and the errors are as
    for `run`.

    Args:
        model: A `torch.nn.Module`, which is left unchanged; or any `source` of a campaign.
        data: The samples to measure accuracy on: an array or tensor; a tuple of them, the inputs
            and then the labels; a dict of them by input name, with `labels`; a `Dataset`; a
            `DataLoader`; or a path.
        metric: A metric's name, or a function of `(outputs, labels)` as numpy arrays that returns
            a share from 0 to 1, or one for each sample. `outputs` is one array, or for several
            outputs a dict by name. By default the metric follows from the model and the data.
        calibration: The samples to calibrate on, in the same forms. By default a part of `data`.
        example: Inputs for a module, batch first, where there is no data to show their shapes.
        name: Of the campaign and its model. By default the module's class, or the file's name.
        **keys: Any key of `[space]`, `[targets]`, `[search]`, `[hardware]` or `[[models]]`, such
            as `precision=["fp16", "int8"]`; or a whole table, such as `measurement={...}`.
    """
    from trtfleet.workloads.in_memory import model_table  # It loads PyTorch.

    tables = _tables_of(keys)
    samples = {"evaluation": data, "calibration": calibration}
    with model_table(model, samples, metric, example) as named:
        table = named | tables.pop("models", {})
        table["name"] = name or table.get("name") or default_name(str(model))
        tables |= {"name": table["name"], "models": [table]}
        campaign = validate(search.Campaign, tables, "sweep")
        return run(campaign, out, address, retry_failed=retry_failed, verbose=verbose)


def _tables_of(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Each of `sweep`'s keys in the table that it belongs to."""
    fields = search.Campaign.model_fields
    homes = dict.fromkeys(ModelSpec.model_fields.keys() - {"source", *FILLED_IN_KEYS}, "models")
    for table in ("hardware", "search", "targets", "space"):
        homes |= dict.fromkeys(getattr(fields[table].annotation, "model_fields", ()), table)
    whole = fields.keys() - {"name", "models"}
    tables = {key: value for key, value in keys.items() if key in whole}
    for key in (key for key in keys if key not in whole):
        if key not in homes:
            remedy = did_you_mean(key, [*homes, *whole]) or " Give a key of a campaign."
            raise InputError(f"sweep: unknown key {key}.{remedy}")
        tables[homes[key]] = {**tables.get(homes[key], {}), key: keys[key]}
    return tables


@contextmanager
def _shown_progress() -> Iterator[None]:
    """A notebook would otherwise be silent for as long as the campaign runs."""
    package = logging.getLogger("trtfleet")
    if package.hasHandlers() or package.level != logging.NOTSET:
        yield
        return
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(LogFormatter())
    package.addHandler(handler)
    package.setLevel(logging.INFO)
    try:
        yield
    finally:
        package.removeHandler(handler)
        package.setLevel(logging.NOTSET)
