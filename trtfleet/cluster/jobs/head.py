"""What jobs do on the head: take in a campaign, run it, and hand its results out."""

from __future__ import annotations

import base64
import fcntl
import hashlib
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
import uuid
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trtfleet.cluster.jobs import head_inputs
from trtfleet.cluster.jobs.protocol import PARCEL, REPLY_PREFIX, REQUEST_FILE, Submission
from trtfleet.cluster.scratch import lock_folder
from trtfleet.cluster.versions import DRIVER_NEEDS, installed_versions, why_unfit
from trtfleet.records.errors import InputError, TrtfleetError
from trtfleet.records.files import cache_root, hash_file, paths_matching, write_atomically

# Ray holds a log in memory, several times over, to answer a request for it.
PAGE_BYTES = 48 << 20
# A log this small is not worth another job to empty it.
_NEGLIGIBLE_BYTES = 2 << 20
_ARCHIVE_PREFIX = "trtfleet-"  # The cache may be a folder that holds other files too.
_ABANDONED_AFTER_S = 24 * 3600


def jobs_root() -> Path:
    """Where the head keeps campaigns. They cannot be made again, so it is not the cache."""
    if chosen := os.environ.get("TRTFLEET_JOBS"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "trtfleet/jobs"


def _parcels() -> list[Path]:
    return [parcel for path in dict.fromkeys(sys.path) if (parcel := Path(path, PARCEL)).is_dir()]


@contextmanager
def _sole_job(home: Path) -> Iterator[int]:
    home.mkdir(parents=True, exist_ok=True)
    descriptor = lock_folder(home, fcntl.LOCK_EX | fcntl.LOCK_NB)
    if descriptor is None:
        job_id = (home / "job").read_text() if (home / "job").exists() else "JOB"
        raise InputError(
            f"This campaign is already running, as the job {job_id}. Follow it with "
            f"`trtfleet jobs logs {job_id} --follow`, stop it with `trtfleet jobs stop {job_id}`, "
            "or choose another --out."
        )
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def receive(submission: Submission) -> dict[str, Any]:
    """Keep the chunks that came along, and say which are still missing."""
    versions = installed_versions(DRIVER_NEEDS)
    if reason := why_unfit("the cluster's head", versions, DRIVER_NEEDS):
        raise TrtfleetError(reason)
    home = jobs_root() / submission["folder_id"]
    with _sole_job(home):
        head_inputs.keep_chunks(_parcels())
        is_new = not (home / "out").exists()
        trees = [submission["inputs"], *([submission["earlier_results"]] if is_new else [])]
        missing = head_inputs.missing_chunks(trees)
        if not missing:
            if is_new:
                head_inputs.assemble(submission["earlier_results"], home / "draft")
                (home / "draft").rename(home / "out")
            write_atomically(home / f"{submission['job_id']}.json", json.dumps(submission).encode())
    return {"versions": versions, "missing": missing, "folder": str(home)}


def run(folder_id: str, job_id: str) -> int:
    """Run `trtfleet run` on what `receive` left."""
    home = jobs_root() / folder_id
    inputs, note = home / "inputs", home / f"{job_id}.json"
    submission: Submission = json.loads(note.read_bytes())
    note.unlink()
    with _sole_job(home) as lock:
        (home / "job").write_text(job_id)
        try:
            head_inputs.assemble(submission["inputs"], inputs)
            campaign_file = inputs / submission["campaign_file"].lstrip("/")
            if campaign_file.suffix.lower() != ".onnx":
                head_inputs.point_at_copies(campaign_file, inputs, submission["home"])
            # Ray signals every process of a job, and the driver must be left to stop by itself.
            signal.signal(signal.SIGINT, lambda *_: None)
            command = ["-m", "trtfleet", "run", str(campaign_file), "--out", str(home / "out")]
            status = subprocess.call([sys.executable, *command], pass_fds=[lock])
        finally:
            shutil.rmtree(inputs, ignore_errors=True)
    if status < 0:
        print(f"error: The driver was ended by signal {-status}. Submit again to resume.")
    return status if status >= 0 else 128 - status


def _outbox() -> Path:
    folder = cache_root() / "outbox"
    folder.mkdir(parents=True, exist_ok=True)
    for path in paths_matching(folder, f"{_ARCHIVE_PREFIX}*"):
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_S:
                path.unlink()
    return folder


def _snapshot(path: Path, spare: Path) -> Path:
    """`path`, or a consistent copy of it if it is a database, which a campaign changes in place."""
    with path.open("rb") as file:
        if file.read(16) != b"SQLite format 3\0":
            return path
    with closing(sqlite3.connect(path, 60)) as source, closing(sqlite3.connect(spare)) as copy:
        source.backup(copy)
    return spare


def pack(request: dict[str, Any]) -> dict[str, Any]:
    """Put the files that differ from the asker's in an archive, and give its first page."""
    out = jobs_root() / request["folder_id"] / "out"
    if not out.is_dir():
        raise TrtfleetError(
            f"The head no longer has {out}. Put TRTFLEET_JOBS on lasting storage there. "
            "Submitting again continues from the rows that were fetched."
        )
    archive_path = _outbox() / f"{_ARCHIVE_PREFIX}{uuid.uuid4().hex}"
    spare = archive_path.with_suffix(".database")
    files = {}
    with zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for path in sorted(out.rglob("*")):
            name = path.relative_to(out).as_posix()
            if "/." in f"/{name}" or name.endswith(("-wal", "-shm", "-journal")) or path.is_dir():
                continue
            # A running campaign replaces and removes files, so each is opened only once.
            with suppress(FileNotFoundError), _snapshot(path, spare).open("rb") as file:
                files[name] = hashlib.file_digest(file, "sha256").hexdigest()
                if files[name] != request["present"].get(name):
                    file.seek(0)
                    with archive.open(name, "w", force_zip64=True) as entry:
                        shutil.copyfileobj(file, entry)
            spare.unlink(missing_ok=True)
    size = archive_path.stat().st_size
    reply = {"files": files, "size": size, "sha256": hash_file(archive_path)}
    reply |= {"page": _read_page(archive_path, 0), "archive": archive_path.name}
    if size <= _NEGLIGIBLE_BYTES:
        archive_path.unlink()
        reply["archive"] = None
    return reply


def _read_page(archive_path: Path, offset: int) -> str:
    with archive_path.open("rb") as file:
        file.seek(offset)
        return base64.b64encode(file.read(PAGE_BYTES)).decode()


def page(request: dict[str, Any]) -> str:
    """The archive's next page; empty at its end. Empties the log that carried the last one."""
    with suppress(OSError):
        logs = Path(os.readlink("/proc/self/fd/1")).parent
        os.truncate(logs / f"job-driver-{request['spent_job']}.log", 0)
    archive_path = _outbox() / request["archive"]
    text = _read_page(archive_path, request["offset"])
    if not text:
        archive_path.unlink()
    return text


def survey(_: object) -> list[dict[str, Any]]:
    from trtfleet.cluster.devices import inventory

    return [asdict(status) for status in inventory.survey()]


def examine(request: dict[str, Any]) -> list[dict[str, Any]]:
    from trtfleet.cluster.devices.examination import examine_cluster
    from trtfleet.records.runtimes import RuntimeSpec

    runtimes = [RuntimeSpec(**it) for it in request["runtimes"]]
    return [asdict(finding) for finding in examine_cluster(None, runtimes, request["full"])]


_OPERATIONS: dict[str, Callable[[Any], Any]] = {
    "examine": examine,
    "receive": receive,
    "pack": pack,
    "page": page,
    "survey": survey,
}


@contextmanager
def _explaining_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrtfleetError(
            f"On the head: {error}. Check the space left for {jobs_root()} and {cache_root()}."
        ) from None


def _answer(operation: str) -> dict[str, Any]:
    try:
        with _explaining_disk_errors():
            requests = (parcel / REQUEST_FILE for parcel in _parcels())
            request = json.loads(next(path for path in requests if path.exists()).read_bytes())
            return {"value": _OPERATIONS[operation](request)}
    except TrtfleetError as error:
        return {"error": str(error), "is_input": isinstance(error, InputError)}
    finally:
        for parcel in _parcels():
            shutil.rmtree(parcel, ignore_errors=True)


def main(operation: str, *words: str) -> int:
    if operation != "run":
        print(f"\n{REPLY_PREFIX}{json.dumps(_answer(operation))}")
        return 0
    try:
        with _explaining_disk_errors():
            return run(*words)
    except TrtfleetError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
