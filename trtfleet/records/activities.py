"""Long work that has no trial yet, such as a calibration, and how far it has come.

The work may go on in another process of this machine, so it writes its stage to a file.
"""

from __future__ import annotations

import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

_LOG_INTERVAL_S = 30.0
_NOTE_INTERVAL_S = 0.2
_NOTE_BYTES = 256
UNDER_WAY: list[Activity] = []
IS_DISPLAYED = threading.Event()  # A live display shows them, so the log need not.


@dataclass(frozen=True, eq=False)
class Activity:
    title: str
    began_s: float
    file: str

    def describe(self) -> str:
        """Such as "Rewriting net in int8, 45 s: sample 128 of 512"."""
        stage = ""
        with suppress(OSError):
            stage = Path(self.file).read_text("utf-8", errors="replace").strip()
        elapsed = f"{self.title}, {time.monotonic() - self.began_s:.0f} s"
        return f"{elapsed}: {stage}" if stage else elapsed


class _Notes(logging.Handler):
    """Writes the samples that were read and, as a handler, the step that was last logged."""

    def __init__(self, file: str) -> None:
        super().__init__()
        self.file, self._stage, self._written_s = file, "", 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.INFO:
            self._stage = record.getMessage().partition("\n")[0].rstrip(".")[:150]
            self._write(self._stage)

    def count(self, done: int, total: int) -> None:
        if done >= total or time.monotonic() - self._written_s > _NOTE_INTERVAL_S:
            counted = f"sample {done:,} of {total:,}" if done < total else ""
            self._write(", ".join(filter(None, [self._stage, counted])))

    def _write(self, text: str) -> None:
        self._written_s = time.monotonic()
        with suppress(OSError), open(self.file, "r+b") as file:
            file.write(text.encode(errors="replace")[:_NOTE_BYTES].ljust(_NOTE_BYTES))


_current: ContextVar[_Notes | None] = ContextVar("notes", default=None)


@contextmanager
def activity(title: str) -> Iterator[None]:
    """List the block in `UNDER_WAY`, and log how far it has come if it takes long."""
    ended = threading.Event()

    def tell() -> None:
        while not ended.wait(_LOG_INTERVAL_S):
            if not IS_DISPLAYED.is_set():
                logger.info("%s.", begun.describe())

    with ExitStack() as stack:
        file = os.devnull
        with suppress(OSError):  # On a full disk, the work itself says what is wrong.
            file = stack.enter_context(tempfile.NamedTemporaryFile(prefix="trtfleet-stage-")).name
        begun = Activity(title, time.monotonic(), file)
        UNDER_WAY.append(begun)
        stack.callback(UNDER_WAY.remove, begun)
        stack.callback(ended.set)
        threading.Thread(target=tell, name="trtfleet-activity", daemon=True).start()
        stack.callback(_current.reset, _current.set(_Notes(file)))
        yield


def carried(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, to be called in a task of its own as a part of this thread's activity."""
    notes = _current.get()
    return partial(_call_in_task, notes.file, function) if notes else function


def _call_in_task(file: str, function: Callable[..., Any], *arguments: Any) -> Any:
    notes, package = _Notes(file), logging.getLogger("trtfleet")
    token = _current.set(notes)
    package.setLevel(logging.INFO)  # No one else reads a task's log.
    package.addHandler(notes)
    try:
        return function(*arguments)
    finally:
        package.removeHandler(notes)
        _current.reset(token)


def count_samples(done: int, total: int) -> None:
    """Note how far a pass over samples has come, if this thread's work is an activity."""
    if notes := _current.get():
        notes.count(done, total)
