"""A campaign's writes, made in order on one thread, so that no card waits for a disk."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from contextlib import nullcontext

from trtfleet.records.interrupts import deferred_interrupt

# About eight trials' worth. Each holds an engine in scratch space, and is lost if the driver dies.
_MOST_WAITING = 40


class WriteQueue:
    """A context manager, which ends when all is written.

    A write may rely on those before it. So after one has failed, the later ones are dropped, and
    the folder is as if the driver had died there.
    """

    def __init__(self) -> None:
        self._waiting: queue.Queue[tuple[Callable[[], None], bool] | None]
        self._waiting = queue.Queue(_MOST_WAITING)
        self._failure: BaseException | None = None
        self._is_open = False

    def __enter__(self) -> WriteQueue:
        self._is_open = True
        threading.Thread(target=self._work, name="writes", daemon=True).start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._is_open = False
        try:
            # After one Ctrl-C, the next is not held back.
            with nullcontext() if kind else deferred_interrupt():
                self._waiting.put(None)
                self._waiting.join()
        except KeyboardInterrupt as interrupt:
            self._failure = interrupt
            raise
        if kind is None or issubclass(kind, KeyboardInterrupt):
            self.check()

    def add(self, write: Callable[[], None], despite_failure: bool = False) -> None:
        """It waits only where the storage has fallen far behind."""
        self._waiting.put((write, despite_failure))

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self._failure:
            raise self._failure

    def mark(self) -> Callable[[], None]:
        """A function by which any thread can wait until all that was added so far is durable."""
        is_reached = threading.Event()
        self.add(is_reached.set, despite_failure=True)

        def wait() -> None:
            is_reached.wait()
            self.check()
            if not self._is_open:
                raise InterruptedError("The run is ending.")

        return wait

    def _work(self) -> None:
        while job := self._waiting.get():
            write, despite_failure = job
            try:
                if despite_failure or not self._failure:
                    write()
            except BaseException as error:
                self._failure = self._failure or error
            self._waiting.task_done()
        self._waiting.task_done()
