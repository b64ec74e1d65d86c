"""A local folder that follows a campaign's folder on the head."""

from __future__ import annotations

import base64
import json
import logging
import shutil
import uuid
import zipfile
from pathlib import Path

from trtfleet.cluster.jobs.api import JobsApi
from trtfleet.cluster.scratch import scratch_folder
from trtfleet.records.errors import InputError, TrtfleetError
from trtfleet.records.files import hash_file, write_atomically

logger = logging.getLogger(__name__)

_NOTE_FILE = ".submitted.json"
_FORMAT_VERSION = 1
# What a campaign continues from. Its studies are rebuilt from the rows.
_STORE_ENTRIES = ("results", "layers", "engines", "graphs", "logs", "campaign.json")
_ROWS = "results/"


class Mirror:
    """`folder`, with a note of which folder on the head it follows and what came from there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.folder_id: str | None = None
        self._known: dict[str, list[str]] = {}  # By name, hashes that the head has had.
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Change --out.")
        path = folder / _NOTE_FILE
        if not path.exists():
            return
        try:
            note = json.loads(path.read_bytes())
            if note["format_version"] > _FORMAT_VERSION:
                raise TrtfleetError(f"{path} is from a newer trtfleet. Upgrade this one.")
            self.folder_id = uuid.UUID(note["folder_id"]).hex
            self._known = {name: list(hashes) for name, hashes in note["files"].items()}
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise InputError(
                f"{path} is damaged. Delete it, and submitting continues from the rows here."
            ) from None

    def store_entries(self) -> dict[str, Path]:
        paths = {name: self.folder / name for name in _STORE_ENTRIES}
        return {name: path for name, path in paths.items() if path.exists()}

    def _present(self) -> dict[str, str]:
        entries = self.store_entries().values()
        paths = [path for entry in entries for path in (entry, *entry.rglob("[!.]*"))]
        return {p.relative_to(self.folder).as_posix(): hash_file(p) for p in paths if p.is_file()}

    def _has_own_rows(self, present: dict[str, str]) -> bool:
        return any(
            name.startswith(_ROWS) and digest not in self._known.get(name, ())
            for name, digest in present.items()
        )

    def _save(self, known: dict[str, list[str]]) -> None:
        self._known = known
        note = {"format_version": _FORMAT_VERSION, "folder_id": self.folder_id, "files": known}
        write_atomically(self.folder / _NOTE_FILE, json.dumps(note).encode())

    def tie(self) -> str:
        """The id of the folder to continue on the head: a new one if rows were added here."""
        try:
            present = self._present()
            if self.folder_id is None or self._has_own_rows(present):
                self.folder_id = uuid.uuid4().hex
                self._save({name: [digest] for name, digest in present.items()})
        except OSError as error:
            raise InputError(f"Cannot use {self.folder}: {error.strerror}. Change --out.") from None
        return self.folder_id

    def fetch(self, api: JobsApi, folder_id: str) -> None:
        """Bring what has changed. Rows that came from elsewhere are never overwritten."""
        if folder_id != self.folder_id:
            self.folder_id, self._known = folder_id, {}
        try:
            present = self._present()
            if self._has_own_rows(present):
                raise InputError(
                    f"{self.folder} holds rows that this job does not have. "
                    "Fetch into another folder with --out."
                )
            with scratch_folder(self.folder, ".fetching-") as scratch:
                theirs = _download(api, folder_id, present, scratch / "changes.zip")
                # Noted first, so that an interrupted fetch leaves no rows of unknown origin.
                both = {name: [*self._known.get(name, ()), theirs[name]] for name in theirs}
                dropped = self._known.keys() & present.keys() - theirs.keys()
                self._save(self._known | both)
                self._unpack(scratch / "changes.zip", scratch / "draft")
            for name in dropped:  # Engines that have left the front.
                if not name.startswith(_ROWS):
                    self._remove(self.folder / name)
            kept = {name: [present[name]] for name in dropped if name.startswith(_ROWS)}
            self._save(kept | {name: [digest] for name, digest in theirs.items()})
        except OSError as error:
            raise TrtfleetError(
                f"Cannot write to {self.folder}: {error.strerror}. The results are still on the "
                "head; mend that, and use `trtfleet jobs fetch`."
            ) from None

    def _remove(self, path: Path) -> None:
        path.unlink()
        if not any(path.parent.iterdir()):
            path.parent.rmdir()

    def _unpack(self, archive_path: Path, draft: Path) -> None:
        with zipfile.ZipFile(archive_path) as archive:
            for name in archive.namelist():
                if any(part == "" or part.startswith(".") for part in name.split("/")):
                    raise TrtfleetError(f"The head sent a file named {name!r}, which is refused.")
                with archive.open(name) as source, draft.open("wb") as copy:
                    shutil.copyfileobj(source, copy)
                path = self.folder / name
                path.parent.mkdir(parents=True, exist_ok=True)
                for suffix in ("-wal", "-shm"):  # SQLite would apply them to the new database.
                    path.with_name(path.name + suffix).unlink(missing_ok=True)
                draft.replace(path)


def _download(api: JobsApi, folder_id: str, present: dict[str, str], to: Path) -> dict[str, str]:
    """Write a zip file of what differs from `present`. Returns the hash of each file there."""
    job_id, first = api.ask_head("pack", {"folder_id": folder_id, "present": present})
    with to.open("wb") as file:
        file.write(base64.b64decode(first["page"]))
        while first["archive"]:
            if remaining := first["size"] - file.tell():
                logger.info("Fetching: %.0f MiB to go.", remaining / 2**20)
            request = {"archive": first["archive"], "offset": file.tell(), "spent_job": job_id}
            job_id, page = api.ask_head("page", request)
            if not page:
                break
            file.write(base64.b64decode(page))
    if hash_file(to) != first["sha256"]:
        raise TrtfleetError("The results arrived damaged. Use `trtfleet jobs fetch` again.")
    return dict(first["files"])
