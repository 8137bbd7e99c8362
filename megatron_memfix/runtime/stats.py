"""What each patch has done on this rank, and why it did no more."""

import contextlib
import logging
from collections import Counter, deque
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from megatron_memfix.rules.patch import Subject
from megatron_memfix.runtime.session import session
from megatron_memfix.runtime.usage import Totals, Usage

logger = logging.getLogger("megatron_memfix")
_deferred: ContextVar[list[str]] = ContextVar("deferred")


@dataclass
class Stats:
    calls: Counter[str] = field(default_factory=Counter)  # A patch that is ready and was not needed has 0.
    notes: dict[str, list[str]] = field(default_factory=dict)
    # Rows that this rank's experts took in each MoE call since the last report, and the first rank of their EP group.
    expert_rows: deque[int] = field(default_factory=lambda: deque(maxlen=4096))
    expert_group: int = 0
    peak_bytes: int = 0
    host_bytes: int = 0  # of activations
    parked_bytes: int = 0  # of weights and optimizer state, on the whole node
    budget_bytes: float = 0
    resting_bytes: int = 0  # between steps, with what is parked
    has_measured: bool = False
    node: str = ""
    device_name: str = ""
    subjects: set[Subject] = field(default_factory=set)  # the parts that the job has turned out to have
    totals: Totals = field(default_factory=Totals)
    running: tuple[Usage, int] | None = None  # the micro-batch and the number of the layer that is running
    attention_kernels: dict[str, str] = field(default_factory=dict)  # those that have run, with their releases
    cudnn_version: tuple[int, ...] = ()
    table_is_near: bool = False  # A trainer is about to print the report, which will hold the warnings.


def local() -> Stats:
    return session.state(Stats)


def count(patch: str, calls: int = 1) -> None:
    """Count a patch's calls, and the layer that is running as one in which it has worked."""
    own = local()
    own.calls[patch] += calls
    if calls and own.running is not None:
        own.totals.mark(own.running[0], patch, own.running[1])


def mark_ready(patch: str) -> None:
    """Record that the patch could work in this job, so that the report shows it as active even without calls."""
    count(patch, 0)


def note(patch: str, text: str) -> bool:
    """Record something for the report that needs no warning. Returns whether it is new."""
    notes = local().notes.setdefault(patch, [])
    if is_new := text not in notes:
        notes.append(text)
    return is_new


def warn_once(patch: str, text: str) -> None:
    """Record why a patch was skipped or fell short, and warn once."""
    if note(patch, text) and not local().table_is_near:
        warn(f"{patch}: {text}")


def warn(text: str) -> None:
    if (later := _deferred.get(None)) is None:
        logger.warning("megatron-memfix: %s", text)
    else:
        later.append(text)


@contextlib.contextmanager
def deferred_warnings() -> Iterator[None]:
    """Hold this thread's warnings back until the context ends, so that none is logged under a lock."""
    texts: list[str] = []
    token = _deferred.set(texts)
    try:
        yield
    finally:
        _deferred.reset(token)
        for text in texts:
            warn(text)
