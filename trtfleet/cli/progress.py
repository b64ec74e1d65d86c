"""The live display of a campaign. Where standard error is no terminal, its log lines suffice."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from trtfleet.records import activities
from trtfleet.records.errors import printable

if TYPE_CHECKING:
    from trtfleet.search import Progress, Watcher

_SHOWN_AFTER_S = 2.0


@contextmanager
def live_display() -> Iterator[Watcher | None]:
    """A watcher that redraws each device type's state below the log; None where that is piped."""
    terminal = sys.stderr
    console = Console(file=terminal)
    if not terminal.isatty() or console.is_dumb_terminal:
        yield None
        return
    handlers = logging.getLogger("trtfleet").handlers
    streams = [it for it in handlers if isinstance(it, logging.StreamHandler)]
    latest: Sequence[Progress] = ()

    def watch(studies: Sequence[Progress]) -> None:
        nonlocal latest
        latest = studies

    with Live(
        console=console,
        get_renderable=lambda: render(latest),
        refresh_per_second=2,
        transient=True,
        redirect_stdout=False,
    ):
        # `sys.stderr` is now rich's stand-in, which prints above the display.
        for handler in streams:
            handler.setStream(sys.stderr)
        activities.IS_DISPLAYED.set()
        try:
            yield watch
        finally:
            activities.IS_DISPLAYED.clear()
            for handler in streams:
                handler.setStream(terminal)


def render(studies: Sequence[Progress]) -> Group:
    """For each device type: a bar with the time left, each card's stage, and the best so far.

    Below them is the driver's own long work, such as a calibration.
    """
    lines: list[Table | Text] = [Text()]
    for study in studies:
        failed = f", {study.failed} failed" if study.failed else ""
        heading = Table.grid(padding=(0, 2))
        heading.add_row(
            _line(study.device_type, "bold"),
            ProgressBar(study.planned, study.planned if study.done else study.measured, width=24),
            _line(f"{study.measured}/{study.planned}{failed}"),
            _line(_time_left(study)),
        )
        lines.append(heading)
        for card in study.cards:
            lines.append(_line(f"  {card.host}  {card.stage:<12} {card.configuration or ''}"))
        best = study.best or ("none meets the targets" if study.measured else "none yet")
        lines.append(_line(f"  best: {best}", "green" if study.best else "dim"))
    for begun in list(activities.UNDER_WAY):
        if time.monotonic() - begun.began_s > _SHOWN_AFTER_S:
            lines.append(_line(begun.describe(), "cyan"))
    return Group(*lines)


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style, no_wrap=True, overflow="ellipsis")


def _time_left(study: Progress) -> str:
    if study.done:
        return "done"
    if not study.cards:
        return "no card"
    if study.seconds_left is None:
        return ""
    if study.seconds_left == 0:
        return "finishing"
    minutes, seconds = divmod(round(study.seconds_left), 60)
    if minutes >= 60:
        return f"about {minutes // 60} h {minutes % 60} min left"
    return f"about {minutes} min left" if minutes >= 2 else f"about {60 * minutes + seconds} s left"
