"""Turns readings of the allocator's counters into bounds on what a layer, or the program around it, needs."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

# A measurement of the program's own tensors covers micro-batches up to this many times as long.
LARGEST_GROWTH = 9 / 8


@dataclass(frozen=True)
class Measurement:
    """Bounds on the bytes that a layer needed in one call."""

    tokens: int
    least: float
    most: float = math.inf
    fixed: int = 0  # how much of that may not grow with the tokens

    def merged(self, other: "Measurement") -> "Measurement":
        """Return the longer call's bounds, or for calls of one length the tighter of each."""
        if self.tokens != other.tokens:
            return self if self.tokens > other.tokens else other
        least = max(self.least, other.least)
        return replace(self, least=least, most=max(min(self.most, other.most), least))

    def correct(self, estimate: int, tokens: int) -> float:
        """Return the estimate within these bounds. A longer call's can only rise, since it may hold unseen terms."""
        scale = tokens / self.tokens
        if scale > 1:
            return max(estimate, self.least + max(self.least - self.fixed, 0) * (scale - 1))
        return min(max(estimate, self.least * scale), self.most * scale if scale else 0)


class Counters(NamedTuple):
    """The allocator's counters at one moment."""

    live: int = 0
    peak: int = 0  # the high-water mark, which the program may reset
    ever: int = 0  # the sum of all allocations so far, or 0 if the allocator does not keep it


@dataclass(frozen=True)
class ProgramNeed:
    """How far code outside the model raises live memory, while a micro-batch waits for its backward pass."""

    tokens: int
    most: float = 0  # an upper bound
    floor: float = 0  # the part of it that the program itself has shown, and no later measurement takes back

    def room(self, tokens: int) -> float:
        """Return the bound for a micro-batch of this length. The need may be fixed, or grow as the length's square."""
        growth = max(tokens / max(self.tokens, 1), 1)
        return self.most * growth**2 if growth <= LARGEST_GROWTH else math.inf

    def with_interval(self, start: Counters, end: Counters) -> "ProgramNeed":
        """Return the need that also covers what the program did between two readings.

        A high-water mark that rose gives the rise exactly. One that stood still may be the loading's or a longer
        micro-batch's, and is only a bound. One that fell was reset. The sum of the allocations is a second bound.
        """
        under_peak = end.peak - start.live if end.peak >= start.peak else math.inf
        allocated = end.ever - start.ever if end.ever >= start.ever > 0 else math.inf
        rise = min(under_peak, allocated)
        is_own = end.peak > start.peak or allocated < under_peak
        return replace(self, most=max(self.most, rise), floor=max(self.floor, rise if is_own else 0))

    def with_floor(self, need: float) -> "ProgramNeed":
        return replace(self, most=max(self.most, need), floor=max(self.floor, need))

    def merged(self, later: "ProgramNeed") -> "ProgramNeed":
        """Return the tighter bound for the longer micro-batch. A much shorter one teaches nothing."""
        if later.tokens * LARGEST_GROWTH < self.tokens:
            return self
        tokens, floor = max(self.tokens, later.tokens), max(self.floor, later.floor)
        return ProgramNeed(tokens, max(min(self.room(tokens), later.room(tokens)), floor), floor)
