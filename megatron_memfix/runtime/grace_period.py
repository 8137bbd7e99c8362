"""Waits until the calls that other threads are in have ended, as a grace period does in read-copy-update.

A method such as `weight.abs()` only borrows its tensor, so no use count shows it, and it releases the GIL. Only a
thread's frames show that it may be in one. A torch function mode would see the call, but it changes results: it turns
off attention's fast path, and torch drops some arguments on the way to it.
"""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import NamedTuple

import psutil

from megatron_memfix.runtime.session import session

# A method only launches kernels. A thread that sleeps at one instruction for a round is taken to wait for something
# else, and one that is busy there for all the rounds to be in a loop.
ROUND_SECONDS, MOST_ROUNDS, POLL_SECONDS = 1.0, 10, 0.002
SLEEPERS_CPU_SHARE = 0.05  # A loop that polls is at one instruction too, and takes a little.

Place = tuple[int | None, CodeType, int]  # a thread and an instruction


class _Call(NamedTuple):
    thread: threading.Thread
    frame: FrameType
    instruction: int

    @property
    def place(self) -> Place:
        return self.thread.native_id, self.frame.f_code, self.instruction

    def is_asleep(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(self.thread.native_id).status() == psutil.STATUS_SLEEPING
        return True


@dataclass
class _Places:
    """What earlier periods have found. It only shortens the wait, since a place may call another function next."""

    sleeping: set[Place] = field(default_factory=set)
    looping: set[Place] = field(default_factory=set)


def wait() -> list[str]:
    """Wait for the other threads' calls. Return the names of the threads in a loop, which delay every such wait."""
    places, calls, looping = session.state(_Places), _calls(), []
    for rounds_left in reversed(range(MOST_ROUNDS)):
        if calls:
            calls = _busy_for_a_round(calls, places.sleeping)
            looping += [call for call in calls if call.place in places.looping or not rounds_left]
            calls = [call for call in calls if call not in looping]
    places.looping.update(call.place for call in looping)
    return [call.thread.name for call in looping]


def _busy_for_a_round(calls: list[_Call], sleeping: set[Place]) -> list[_Call]:
    before, end = _cpu_seconds(), time.monotonic() + ROUND_SECONDS
    while time.monotonic() < end:
        time.sleep(POLL_SECONDS)
        calls = [call for call in _calls() if call in calls and not (call.place in sleeping and call.is_asleep())]
        if not calls:
            return []
    used = _cpu_seconds() - before
    idle = (call for call in calls if used[call.thread.native_id] <= SLEEPERS_CPU_SHARE * ROUND_SECONDS)
    asleep = [call for call in idle if call.is_asleep()]
    sleeping.update(call.place for call in asleep)
    return [call for call in calls if call not in asleep]


def _calls() -> list[_Call]:
    """Return where each other thread is now."""
    collects = gc.isenabled()
    gc.disable()  # Before Python 3.12, a collection inside the next call can deadlock (CPython's gh-106883).
    try:
        tops = sys._current_frames()
    finally:
        if collects:
            gc.enable()
    del tops[threading.get_ident()]  # This frame must not hold itself, and through that its callers' tensors.
    return [_Call(each, top, top.f_lasti) for each in threading.enumerate() if (top := tops.get(each.ident or 0))]


def _cpu_seconds() -> Counter[int | None]:
    return Counter({each.id: each.user_time + each.system_time for each in psutil.Process().threads()})
