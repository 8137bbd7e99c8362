"""Has the torch calls of the user's threads recorded, so that no tensor leaves the card during one.

A thread is the user's unless upstream starts it. Its recording must begin with it, long before anything has to move.
"""

import sys
import threading
import traceback
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from weakref import WeakSet

from megatron_memfix.patches.common import foreign_code, hooks
from megatron_memfix.patches.common.hooks import BUDGET, Call, Site
from megatron_memfix.rules import support
from megatron_memfix.rules.conditions import SkipReason
from megatron_memfix.runtime import thread_calls, torch_compat
from megatron_memfix.runtime.session import session
from megatron_memfix.runtime.torch_compat import Need

START = Site("threading", "Thread.start", ("self",))
BODY = Site("threading", "Thread._bootstrap_inner", uses=("run",))  # Subclasses replace `run` itself.
_UPSTREAM = foreign_code.OWNERS | foreign_code.LIBRARIES
_GO_BETWEENS = sys.stdlib_module_names | {"megatron_memfix", "wrapt"}


@dataclass
class _Threads:
    recorded: WeakSet[threading.Thread] = field(default_factory=WeakSet)
    early: WeakSet[threading.Thread] = field(default_factory=WeakSet)  # started too soon to be recorded


def install() -> None:
    if not torch_compat.is_available(Need.FUNCTION_MODES):
        return
    session.state(thread_calls.Recorder)  # Two threads must not each make one.
    session.state(_Threads).early.update(threading.enumerate())
    for site, wrapper in ((START, _start), (BODY, _run)):
        hooks.hook(BUDGET, site, wrapper)
        for patch in support.STATIC:
            hooks.hook(patch, site, None)


def note_trainer() -> None:
    """Take this thread for the trainer's. It moves the tensors itself, and so needs no recording."""
    session.state(_Threads).early.discard(threading.current_thread())
    thread_calls.stop_recording()


def skip_reason() -> SkipReason | None:
    """Return a reason if a thread that may be the user's is alive and not recorded."""
    tops, early = sys._current_frames(), session.state(_Threads).early
    for thread in threading.enumerate():
        if thread in early and (top := tops.get(thread.ident or 0)) is not None:
            frames = _callers(top)
            if not frames or not all(map(_is_a_librarys, frames)):  # A pool's idle worker has none.
                return support.EARLY_THREAD.found(thread.name)
    return None


def _start(call: Call[threading.Thread]) -> Any:
    threads, callers = session.state(_Threads), _callers(sys._getframe())
    is_users = not callers or _package(callers[0]) not in _UPSTREAM
    if is_users and not session.settings.skip.issuperset(support.STATIC):
        (threads.recorded if "swift.megatron" in sys.modules else threads.early).add(call.instance)
    return call()


def _run(call: Call[threading.Thread]) -> Any:
    if call.instance not in session.state(_Threads).recorded:
        return call()
    with thread_calls.recording():
        return call()


def _callers(top: FrameType) -> list[FrameType]:
    """Return a stack from its innermost frame on, without the standard library's frames and the plugin's."""
    return [frame for frame, _ in traceback.walk_stack(top) if _package(frame) not in _GO_BETWEENS]


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_a_librarys(frame: FrameType) -> bool:
    return _package(frame) in _UPSTREAM or foreign_code.is_installed_file(frame.f_code.co_filename)
