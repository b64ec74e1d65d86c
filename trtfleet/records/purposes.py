"""Why a trial is run, and what follows from that."""

from __future__ import annotations

from typing import Literal, get_args

Purpose = Literal["search", "placement", "anchor", "screen", "confirm", "probe", "baseline"]

# A probe only tests a card, and leaves no row.
STORED: tuple[Purpose, ...] = tuple(it for it in get_args(Purpose) if it != "probe")
# The first measurement of a configuration that may win.
CANDIDATE: tuple[Purpose, ...] = ("search", "placement")
NEVER_RANKED: tuple[Purpose, ...] = ("anchor", "screen", "baseline")
# These use up `minutes`, and a build that fails is tried again with more in float.
EXPLORING: tuple[Purpose, ...] = (*CANDIDATE, "screen")
# The others repeat a measurement that one of these has made.
FIRST_MEASUREMENT: tuple[Purpose, ...] = (*EXPLORING, "baseline")
# These may be built beside another trial, or share its engine.
BUILT_TOGETHER: tuple[Purpose, ...] = (*EXPLORING, "anchor")
TIMED_AT_LENGTH: tuple[Purpose, ...] = ("confirm", "baseline")
NOT_FOR_A_SLOW_CARD: tuple[Purpose, ...] = (*TIMED_AT_LENGTH, "placement")
