"""On the head: keeping the chunks that were sent, and putting files together from them."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trtfleet.cluster.artifacts import cache_limit_bytes
from trtfleet.cluster.jobs.protocol import Tree
from trtfleet.records.errors import TrtfleetError
from trtfleet.records.files import cache_root, hash_file, paths_matching

# As a campaign writes them: "/data/x", "~/x", "hf:/models/x", "/code/x.py:build".
_ABSOLUTE_PATH = re.compile(r"(hf:)?((?:/|~/).*?)(:[\w.]+)?", re.DOTALL)
_ON_NODES = ("python", "plugins")


def _chunk_folder() -> Path:
    folder = cache_root() / "chunks"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def keep_chunks(parcels: Iterable[Path]) -> None:
    folder = _chunk_folder()
    for parcel in parcels:
        for path in parcel.iterdir():
            if re.fullmatch("[0-9a-f]{64}", path.name):
                draft = folder / f".{path.name}.{os.getpid()}"
                shutil.move(path, draft)
                draft.replace(folder / path.name)


def missing_chunks(trees: Iterable[Tree]) -> list[str]:
    """Those that are absent or damaged. Others are evicted, oldest first, down to the limit."""
    folder = _chunk_folder()
    needed = {digest for tree in trees for file in tree["files"].values() for digest in file}
    missing = []
    for digest in sorted(needed):
        if (folder / digest).is_file() and hash_file(folder / digest) == digest:
            os.utime(folder / digest)
        else:
            missing.append(digest)
    kept = []
    for path in paths_matching(folder, f"*{'[0-9a-f]' * 64}*"):  # With a killed job's drafts.
        with suppress(FileNotFoundError):  # Another job has evicted or renamed it.
            status = path.stat()
            kept.append((status.st_mtime, status.st_size, path))
    excess = sum(size for _, size, _ in kept) - cache_limit_bytes()
    for _, size, path in sorted(kept):
        if excess > 0 and path.name not in needed:
            path.unlink(missing_ok=True)
            excess -= size
    return missing


def assemble(tree: Tree, root: Path) -> None:
    """Make `root` hold the tree and nothing else."""
    chunks = _chunk_folder()
    shutil.rmtree(root, ignore_errors=True)
    for name in ["", *tree["folders"]]:
        (root / name).mkdir(parents=True, exist_ok=True)
    for name, digests in tree["files"].items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        with (root / name).open("wb") as file:
            for digest in digests:
                content = (chunks / digest).read_bytes() if (chunks / digest).exists() else b""
                if hashlib.sha256(content).hexdigest() != digest:
                    raise TrtfleetError(f"The head has lost a part of /{name}. Submit again.")
                file.write(content)


def point_at_copies(campaign_file: Path, root: Path, home: str) -> None:
    """Rewrite a campaign's absolute paths to those of the copies under `root`."""
    # Not before the versions have been checked.
    import tomlkit

    from trtfleet.records.settings import read_toml

    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: moved(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [moved(inner) for inner in value]
        match = _ABSOLUTE_PATH.fullmatch(value) if isinstance(value, str) else None
        if match is None:
            return value
        prefix, path, function = (part or "" for part in match.groups())
        copy = root / os.path.abspath(home + path[1:] if path[0] == "~" else path).lstrip("/")
        was_sent = os.path.exists(copy) or os.path.exists(f"{copy}{function}")
        return f"{prefix}{copy}{function}" if was_sent and copy != root else value

    def on_nodes(path: Any) -> Any:
        if isinstance(path, list):
            return [on_nodes(inner) for inner in path]
        is_anchored = "/" not in path or path.startswith("~")
        return path if is_anchored else str("/" / campaign_file.parent.relative_to(root) / path)

    tables = read_toml(campaign_file)
    rewritten = moved(tables)
    # Interpreters and plugins are not sent. They mean what they would on the submitting machine.
    for runtime, original in zip(
        *(it.get("runtimes", []) for it in (rewritten, tables)), strict=True
    ):
        runtime.update({key: on_nodes(original[key]) for key in _ON_NODES if key in original})
    if rewritten != tables:
        campaign_file.write_text(tomlkit.dumps(rewritten), encoding="utf-8")
