"""CUDA streams and events. Work runs at once, unless `DelayedCopies` holds the side streams' copies back."""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from .memory import is_pinned


class StreamRace(RuntimeError):
    """On a GPU, the result would depend on which stream runs first."""


class Stream:
    """A queue of held-back work. `seen` counts the main stream's operators that are sure to precede what comes next."""

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.device, self.priority = device, priority
        self.queue: deque[Callable[[], object]] = deque()
        self.finished = self.seen = 0
        _streams.add(self)

    def run_until(self, position: int) -> None:
        while self.finished < position:
            self.finished += 1
            self.queue.popleft()()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:
        self.wait_event(stream.record_event())

    def query(self) -> bool:
        return not self.queue

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def __enter__(self) -> Stream:
        _current.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        _current.pop()


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False, **options: Any) -> None:
        self.stream, self.position, self.seen, self.polled = MAIN, 0, 0, False

    def record(self, stream: Stream | None = None) -> None:
        self.stream = stream or current_stream()
        self.position, self.seen, self.polled = self.stream.finished + len(self.stream.queue), self.stream.seen, False

    def wait(self, stream: Stream | None = None) -> None:
        waiting, source, position = stream or current_stream(), self.stream, self.position
        waiting.seen = max(waiting.seen, self.seen)
        if waiting is MAIN:
            source.run_until(position)
        elif source.finished < position:
            waiting.queue.append(lambda: source.run_until(position))

    def synchronize(self) -> None:
        self.stream.run_until(self.position)
        for stream in _streams:
            stream.seen = max(stream.seen, self.seen)

    def query(self) -> bool:
        """Held-back work is unfinished when first asked about, and then finishes, so that a polling loop ends."""
        if self.polled:
            self.synchronize()
        self.polled = True
        return self.stream.finished >= self.position

    def elapsed_time(self, end: Event) -> float:
        raise NotImplementedError("the stand-in's events keep order, not time")


_streams: weakref.WeakSet[Stream] = weakref.WeakSet()
MAIN = Stream()
_current = [MAIN]


def current_stream(device: Any = None) -> Stream:
    return _current[-1]


def set_stream(stream: Stream) -> None:
    _current[-1] = stream


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[Any]:
    return stream or contextlib.nullcontext()


def synchronize(device: Any = None) -> None:
    for each in list(_streams):
        each.synchronize()


def record_stream(tensor: torch.Tensor, stream: Stream) -> None:
    """Keep the tensor's memory from reuse until the stream has done what it has been given so far."""
    if stream.queue:
        stream.queue.append(tensor.untyped_storage().nbytes)


@dataclass
class _History:
    """When the main stream last wrote and last touched a storage, and the stream whose pool it came from."""

    home: Stream = MAIN
    written: int = 0
    touched: int = 0


@dataclass
class _Operand:
    """One side of a held-back copy. Like a kernel's pointer, it does not keep the main stream's memory alive."""

    storage: Callable[[], torch.UntypedStorage | None]
    dtype: torch.dtype
    layout: tuple[Any, ...] = field(repr=False)

    @classmethod
    def of(cls, tensor: torch.Tensor, keep: bool) -> _Operand:
        storage = tensor.untyped_storage()
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return cls((lambda: storage) if keep else weakref.ref(storage), tensor.dtype, layout)

    def tensor(self) -> torch.Tensor:
        storage = self.storage()
        if storage is None or not storage.nbytes():
            raise StreamRace(
                f"a {self.dtype} tensor of shape {tuple(self.layout[1])} was freed before a side stream's copy of it "
                "was waited for: keep it until then, or call record_stream"
            )
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


class DelayedCopies(TorchDispatchMode):
    """Inside `with DelayedCopies():`, a side stream's non-blocking copy runs only once something waits for it.

    So a missing wait reads stale bytes, and an early overwrite copies the wrong ones. Two mistakes that delay alone
    would hide raise `StreamRace`: freeing an operand early, and starting before the main stream is done with one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.delayed = 0
        self._histories: weakref.WeakKeyDictionary[torch.UntypedStorage, _History] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, stream = kwargs or {}, current_stream()
        if func.is_view:
            return func(*args, **kwargs)
        if stream is not MAIN and func is torch.ops.aten.copy_.default and args[2:] == (True,) and args[0].numel():
            self._delay(stream, *args[:2])
            return args[0]
        operands = list(_storages((args, kwargs)))
        if stream is not MAIN and operands:
            stream.run_until(stream.finished + len(stream.queue))
        result = func(*args, **kwargs)
        MAIN.seen += stream is MAIN
        now = MAIN.seen if stream is MAIN else 0
        for storage in _storages(result):
            history = self._histories.setdefault(storage, _History(MAIN if storage in operands else stream))
            history.written, history.touched = max(history.written, now), max(history.touched, now)
        for storage in operands if stream is MAIN else ():
            self._histories.setdefault(storage, _History()).touched = now
        return result

    def _delay(self, stream: Stream, target: torch.Tensor, source: torch.Tensor) -> None:
        operands = []
        for tensor, verb in ((target, "touched"), (source, "written")):
            history = self._histories.get(tensor.untyped_storage(), _History())
            if not is_pinned(tensor) and getattr(history, verb) > stream.seen:
                raise StreamRace(
                    f"a side stream copies a tensor of shape {tuple(tensor.shape)} that the main stream has {verb} "
                    "since it was last waited for: call wait_stream or wait_event first"
                )
            # Torch's pinned allocator waits for copies by itself, and a stream reuses its own pool in order.
            operands.append(_Operand.of(tensor, keep=is_pinned(tensor) or history.home is stream))
        if not is_pinned(target) and target.is_floating_point():
            target.fill_(float("nan"))  # a fresh allocation may well hold the right bytes from last time

        def copy() -> None:
            with _disable_current_modes():
                operands[0].tensor().copy_(operands[1].tensor())

        stream.queue.append(copy)
        self.delayed += 1


def _storages(tree: Any) -> Iterator[torch.UntypedStorage]:
    for leaf in tree_leaves(tree):
        if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided:
            yield leaf.untyped_storage()
