"""The first code to run in a Ray process, where trtfleet may not be installed.

It is sent by value, with the two modules that it uses. Everything else travels as pickled bytes,
which are opened only once the driver's own version of trtfleet can be imported.
"""

from __future__ import annotations

import hashlib
import importlib
import io
import os
import pickle
import sys
import zipfile
from collections.abc import Callable
from typing import Any

import ray
from ray import cloudpickle

from trtfleet.cluster import versions
from trtfleet.records import files

for _module in (sys.modules[__name__], versions, files):
    cloudpickle.register_pickle_by_value(_module)  # type: ignore[no-untyped-call]


def _outcome(function: Callable[[], Any]) -> bytes:
    """Our own errors and the system's are returned: Ray would wrap them in a traceback."""
    from trtfleet.records.errors import TrtfleetError

    try:
        return pickle.dumps((function(), None))
    except (TrtfleetError, OSError) as error:
        return pickle.dumps((None, error))


def unwrap(outcome: bytes) -> Any:
    """On the driver: what the remote call returned, or the error that it raised."""
    value, error = pickle.loads(outcome)
    if error is not None:
        raise error
    return value


def _prefer(import_paths: list[str]) -> None:
    sys.path[:] = import_paths + [path for path in sys.path if path not in import_paths]
    importlib.invalidate_caches()


def call_as_driver(import_paths: list[str], cache: str, call: bytes, threads: str = "1") -> bytes:
    """Make a call on the driver's machine, with the driver's modules and cache."""
    _prefer(import_paths)
    os.environ["TRTFLEET_CACHE"] = cache
    os.environ["OMP_NUM_THREADS"] = threads
    function, arguments = pickle.loads(call)
    return _outcome(lambda: function(*arguments))


def do_nothing() -> None:
    """A task whose wait for a place to run is its whole purpose."""


class DeviceActor:
    """Holds one device for as long as it lives, and passes calls on to a `DeviceHost`."""

    def __init__(self) -> None:
        self._host: Any = None
        self._badge: dict[str, Any] | None = None

    def arrive(self) -> tuple[str, dict[str, str]]:
        """Which of its node's devices Ray gave this actor, and what is installed there."""
        device_key = ",".join(map(str, ray.get_gpu_ids())) or "cpu"
        return device_key, versions.installed_versions(versions.ACTOR_NEEDS)

    def load(self, source: bytes | list[str]) -> None:
        """Import trtfleet from an archive or, on the driver's node, from the driver's paths."""
        if isinstance(source, bytes):
            archive = zipfile.ZipFile(io.BytesIO(source))
            key = hashlib.sha256(source).hexdigest()
            source = [str(files.cached_folder("source", key, archive.extractall))]
        _prefer(source)
        self._host = importlib.import_module("trtfleet.cluster.device_host").DeviceHost()

    def call(self, method: str, arguments: bytes) -> bytes:
        return _outcome(lambda: getattr(self._host, method)(*pickle.loads(arguments)))

    def set_badge(self, badge: dict[str, Any]) -> None:
        self._badge = badge

    def badge(self) -> dict[str, Any] | None:
        """What other campaigns, of any version, may know of the device: plain values only."""
        return self._badge
