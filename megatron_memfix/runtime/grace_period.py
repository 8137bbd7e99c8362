"""Waits until the calls that other threads are in have ended, as a grace period does in read-copy-update.

A method such as `weight.abs()` only borrows its tensor, so no use count shows it, and it releases the GIL. Only a
thread's frames show that it may be in one. A torch function mode would see the call, but it changes results: it turns
off attention's fast path, and torch drops some arguments on the way to it.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from traceback import walk_stack
from types import CodeType, FrameType
from typing import NamedTuple

import psutil

from megatron_memfix.runtime.session import session

# A thread that sleeps this long at one instruction is taken to wait there for something other than a tensor's method.
ROUND_SECONDS, POLL_SECONDS, MOST_ROUNDS = 1.0, 0.002, 10
SLEEPERS_CPU_SHARE = 0.05  # A loop that polls is at one instruction too, and takes a little.


class _Call(NamedTuple):
    thread: threading.Thread
    frame: FrameType
    instruction: int

    @property
    def place(self) -> tuple[int | None, CodeType, int]:
        return self.thread.native_id, self.frame.f_code, self.instruction

    @property
    def is_a_pools_task(self) -> bool:
        """Return whether this is where a pool calls any function, so that the next call may be of another kind."""
        return (self.frame.f_globals.get("__name__"), self.frame.f_code.co_name) == ("concurrent.futures.thread", "run")

    def is_running(self) -> bool:
        top = sys._current_frames().get(self.thread.ident or 0)
        is_there = top is not None and self.frame.f_lasti == self.instruction
        return is_there and any(frame is self.frame for frame, _ in walk_stack(top))

    def is_asleep(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(self.thread.native_id).status() == psutil.STATUS_SLEEPING
        return True


@dataclass
class _Places:
    """What earlier periods have found, so that each place costs one wait."""

    sleeping: set[tuple] = field(default_factory=set)
    busy: set[tuple] = field(default_factory=set)


def wait() -> list[str]:
    """Wait until each other thread has left its call or sleeps in it. Return the names of those that do neither."""
    places, tops = session.state(_Places), sys._current_frames()
    del tops[threading.get_ident()]  # This frame must not hold itself, and through that its callers' tensors.
    others = (each for each in threading.enumerate() if each.ident in tops)
    calls = [_Call(each, top := tops[each.ident or 0], top.f_lasti) for each in others]
    calls = [call for call in calls if call.place not in places.sleeping]
    for _ in range(MOST_ROUNDS):
        if calls and places.busy.isdisjoint(call.place for call in calls):
            calls = _busy_for_a_round(calls, places.sleeping)
    places.busy.update(call.place for call in calls)
    return [call.thread.name for call in calls]


def _busy_for_a_round(calls: list[_Call], sleeping: set[tuple]) -> list[_Call]:
    before, end = _cpu_seconds(), time.monotonic() + ROUND_SECONDS
    while calls and time.monotonic() < end:
        time.sleep(POLL_SECONDS)
        calls = [call for call in calls if call.is_running()]
    used = _cpu_seconds() - before
    idle = (call for call in calls if used[call.thread.native_id] <= SLEEPERS_CPU_SHARE * ROUND_SECONDS)
    asleep = [call for call in idle if call.is_asleep()]
    sleeping.update(call.place for call in asleep if not call.is_a_pools_task)
    return [call for call in calls if call not in asleep]


def _cpu_seconds() -> Counter[int | None]:
    return Counter({each.id: each.user_time + each.system_time for each in psutil.Process().threads()})
