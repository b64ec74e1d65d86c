"""Find the TensorRT engine to ship on each kind of GPU that you own."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from trtfleet.records.lazy import lazy_attributes

__version__ = "0.1.0"
__all__ = ["InputError", "TrtfleetError", "check", "load_results", "recommend", "run", "sweep"]

# ONNX Runtime reads this once, as it loads. Every process of ours imports this package first.
os.environ["ORT_DISABLE_TELEMETRY"] = os.environ.get("ORT_DISABLE_TELEMETRY") or "1"

if TYPE_CHECKING:
    from trtfleet.api import run, sweep
    from trtfleet.checking import check
    from trtfleet.recommender import recommend
    from trtfleet.records.errors import InputError, TrtfleetError
    from trtfleet.results import load_results

# Resolved on first use: the worker and `--help` import this package and must stay light.
_HOMES = {
    "InputError": "records.errors",
    "TrtfleetError": "records.errors",
    "check": "checking",
    "load_results": "results",
    "recommend": "recommender",
    "run": "api",
    "sweep": "api",
}
__getattr__ = lazy_attributes(__name__, _HOMES)
