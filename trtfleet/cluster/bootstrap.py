"""The first code to run in a Ray process, where trtfleet may not be installed.

It is sent by value, with the two modules that it uses. Everything else travels as pickled bytes,
which are opened only once the driver's own version of trtfleet can be imported.
"""

from __future__ import annotations

import hashlib
import importlib
import io
import operator
import os
import pickle
import pkgutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

import ray
from ray import cloudpickle

from trtfleet.cluster import versions
from trtfleet.records import files

_DEVICE_HOST = "trtfleet.cluster.devices.device_host:DeviceHost"

for _module in (sys.modules[__name__], versions, files):
    cloudpickle.register_pickle_by_value(_module)  # type: ignore[no-untyped-call]


def _outcome(function: Callable[[], Any]) -> bytes:
    """Our own errors and the system's are returned: Ray would wrap them in a traceback."""
    from trtfleet.records.errors import TrtfleetError
    from trtfleet.records.faults import machine_faults

    try:
        with machine_faults(trust_ours=True):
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


def use_temporary_folder(folder: str) -> None:
    """For this process and those that it starts."""
    os.environ["TMPDIR"] = tempfile.tempdir = folder


def call_as_driver(
    import_paths: list[str], cache: str, call: bytes, threads: str = "1", temporary: str = ""
) -> bytes:
    """Make a call on the driver's machine, with the driver's modules and cache."""
    _prefer(import_paths)
    os.environ["TRTFLEET_CACHE"] = cache
    os.environ["OMP_NUM_THREADS"] = threads
    os.environ["TRTFLEET_CPU_ONLY"] = "1"  # Work on a GPU would disturb what is timed there.
    earlier = tempfile.gettempdir()
    use_temporary_folder(temporary or earlier)
    try:
        function, arguments = pickle.loads(call)
        return _outcome(lambda: function(*arguments))
    finally:
        use_temporary_folder(earlier)  # Ray keeps this process for other tasks.


def do_nothing() -> None:
    """A task whose wait for a place to run is its whole purpose."""


def _device_key() -> str:
    return ",".join(map(str, ray.get_gpu_ids())) or "cpu"


class DeviceActor:
    """Holds a device or a spare core while it lives. It imports trtfleet, then serves a host."""

    def __init__(self) -> None:
        self._host: Any = None

    def call(self, method: str, arguments: bytes) -> bytes:
        """Call `arrive` or `load`; after that, a method of the host, such as "cache.write"."""
        if self._host is not None:
            function = operator.attrgetter(method)(self._host)
            return _outcome(lambda: function(*pickle.loads(arguments)))
        try:
            return pickle.dumps((getattr(self, method)(*pickle.loads(arguments)), None))
        except OSError as error:  # As it unpacks the source.
            return pickle.dumps((None, error))

    def arrive(self, names: Iterable[str] = versions.ACTOR_NEEDS) -> tuple[str, dict[str, str]]:
        """Which of its node's devices Ray gave this actor, and what is installed there."""
        return _device_key(), versions.installed_versions(names)

    def load(self, source: bytes | list[str], host: str = _DEVICE_HOST) -> None:
        """Import trtfleet from an archive or, on the driver's node, from the driver's paths."""
        if isinstance(source, bytes):
            archive = zipfile.ZipFile(io.BytesIO(source))
            key = hashlib.sha256(source).hexdigest()
            source = [str(files.cached_folder("source", key, archive.extractall))]
        _prefer(source)
        self._host = pkgutil.resolve_name(host)()

    def badge(self) -> dict[str, Any] | None:
        """Which device this is. Campaigns of any release ask, so the name and the keys stay."""
        if self._host is None or self._host.device is None:
            return None
        node = ray.get_runtime_context().get_node_id()
        return {"node": node, "device_key": _device_key(), "device": asdict(self._host.device)}
