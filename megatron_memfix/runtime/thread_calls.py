"""Records which tensors the running torch calls of other threads were given.

A method such as `weight.abs()` only borrows its tensor, so no use count shows it, and it releases the GIL. A torch
function mode does see it. A mode belongs to one thread, so the trainer's own calls pay nothing.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megatron_memfix.runtime import torch_compat
from megatron_memfix.runtime.session import session


class Recorder(TorchFunctionMode):
    """Knows tensors by their `id`. It takes no lock, so that no thread ever waits for another here."""

    def __init__(self) -> None:
        self.threads: set[int] = set()
        self.running: dict[int, set[int]] = {}  # one entry for each call
        self.witnesses: tuple[set[int], ...] = ()

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        given = _ids((*args, *kwargs.values()))
        try:
            self.running[id(given)] = given
            for witness in self.witnesses:
                witness.update(given)
            return function(*args, **kwargs)
        finally:
            del self.running[id(given)]


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Record this thread's calls."""
    session.state(Recorder).__enter__().threads.add(threading.get_ident())
    try:
        yield
    finally:
        stop_recording()


def stop_recording() -> None:
    """Stop recording this thread's calls, if they are recorded."""
    if is_recorded():
        session.state(Recorder).threads.remove(threading.get_ident())
        torch_compat.remove_function_mode(session.state(Recorder))


def is_recorded() -> bool:
    """Return whether this thread's calls are recorded."""
    return threading.get_ident() in session.state(Recorder).threads


def in_use() -> set[int]:
    """Return the `id` of each tensor in a call that is running."""
    return set().union(*session.state(Recorder).running.copy().values())


@contextlib.contextmanager
def witnessing() -> Iterator[set[int]]:
    """Yield a set that gains the `id` of each tensor in any call that overlaps this context. One thread at a time."""
    recorder, used = session.state(Recorder), set[int]()
    outer, recorder.witnesses = recorder.witnesses, (*recorder.witnesses, used)
    used.update(in_use())
    try:
        yield used
    finally:
        recorder.witnesses = outer


def _ids(arguments: Iterable[object]) -> set[int]:
    """Return the `id` of each argument, and of each member of a list of tensors. A list of numbers may be huge."""
    found = set()
    for each in arguments:
        found.add(id(each))
        if isinstance(each, (list, tuple)) and each and isinstance(each[0], Tensor):
            found.update(map(id, each))
    return found
