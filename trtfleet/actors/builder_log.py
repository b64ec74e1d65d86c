"""What the runtimes log in this actor's workers, on its way to a driver that asks for it."""

from __future__ import annotations

import threading
from collections import deque

_WAIT_S = 30
_MOST_LINES = 10_000  # A driver that has stopped asking must not fill the node's memory.


class LogFeed:
    """It keeps nothing until it is first asked."""

    def __init__(self) -> None:
        self.is_followed = False
        self._lines: deque[str] = deque(maxlen=_MOST_LINES)
        self._changed = threading.Condition()

    def add(self, label: str, text: str) -> None:
        if self.is_followed and text:
            with self._changed:
                self._lines += (f"{label}: {line}" for line in text.splitlines() if line.strip())
                self._changed.notify_all()

    def next_lines(self) -> list[str]:
        """Those since the last call. It waits a while for one."""
        with self._changed:
            self.is_followed = True
            self._changed.wait_for(lambda: self._lines, _WAIT_S)
            return [self._lines.popleft() for _ in range(len(self._lines))]


FEED = LogFeed()
