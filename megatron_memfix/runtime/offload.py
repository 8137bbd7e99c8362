"""Moves tensors that autograd has saved to pinned host memory when the device runs short, and back ahead of their use.

`offer` only registers tensors, so a job that fits copies nothing. `make_room` moves those that backward needs last:
the first layers of the micro-batch whose turn is furthest off. Whole storages move as bytes, so views come back with
their offsets and strides, bit for bit.

Every copy runs on one side stream, in order, so a page may be reused as soon as its last copy is queued. Device
memory always belongs to the stream that computes, which waits for a copy before it reads that memory or frees it.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property
from operator import attrgetter

import torch
from torch import Tensor

from megatron_memfix.rules.sizing import PAGE_BYTES
from megatron_memfix.runtime import account, budget, pinned
from megatron_memfix.runtime.private import Need, SavedTensor
from megatron_memfix.runtime.session import session

NEEDS = Need.SAVED_TENSORS, Need.PINNED_CACHE


class Buffer:
    """One storage. It is on the device, on the host, or on both while `copy_done` is pending."""

    def __init__(self, tensor: Tensor) -> None:
        self.copy_done: torch.cuda.Event | None = None
        self.pages: list[Tensor] = []
        self.pool, self.stream = pinned.pool(), torch.cuda.current_stream()
        self.device, self.size = tensor.device, tensor.untyped_storage().nbytes()
        self.bytes: Tensor | None = torch.empty(0, dtype=torch.uint8, device=self.device).set_(tensor.untyped_storage())

    @property
    def can_leave(self) -> bool:
        return self.size > 0 and not self.pages

    def start_leaving(self) -> None:
        self.pages = self.pool.take(self.size)
        self._copy(to_host=True)

    def finish_leaving(self) -> None:
        if self.pages:
            self._wait()
            self.bytes = None

    def start_returning(self) -> None:
        if self.bytes is None:
            with torch.cuda.stream(self.stream):
                self.bytes = torch.empty(self.size, dtype=torch.uint8, device=self.device)
            self._copy(to_host=False)
        self._give_pages_back()

    def view(self, dtype: torch.dtype, layout: tuple) -> Tensor:
        assert self.bytes is not None
        if self.copy_done is not None:
            torch.cuda.current_stream().wait_event(self.copy_done)
        return torch.empty(0, dtype=dtype, device=self.device).set_(self.bytes.untyped_storage(), *layout)

    def _copy(self, to_host: bool) -> None:
        assert self.bytes is not None
        side = queue().side_stream
        side.wait_stream(self.stream)
        with torch.cuda.stream(side):
            for part, page in zip(self.bytes.split(PAGE_BYTES), self.pages, strict=True):
                used = page if len(part) == PAGE_BYTES else page[: len(part)]
                target, source = (used, part) if to_host else (part, used)
                target.copy_(source, non_blocking=True)
        self.copy_done = side.record_event()

    def _wait(self) -> None:
        if self.copy_done is not None:
            self.stream.wait_event(self.copy_done)
            self.copy_done = None

    def _give_pages_back(self) -> None:
        self.pool.free += self.pages
        self.pages = []

    def __del__(self) -> None:
        self._wait()
        self._give_pages_back()


class Bundle:
    """The buffers that one layer's backward needs. Only autograd keeps them alive, and each one keeps the bundle."""

    def __init__(self, patch: str, queue: Queue) -> None:
        self.patch, self.queue, self.layer_room = patch, queue, queue.latest_room
        # Backward takes micro-batches in turn, and the layers of each from last to first.
        self.order = queue.turn, -next(queue.offers)
        self.buffers: weakref.WeakValueDictionary[int, Buffer] = weakref.WeakValueDictionary()
        self.fetched = self.unpacked = False

    def pack(self, tensor: Tensor) -> tuple:
        key = id(tensor.untyped_storage())
        buffer = self.buffers.get(key) or self.buffers.setdefault(key, Buffer(tensor))
        return buffer, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def unpack(self, packed: tuple) -> Tensor:
        if not self.unpacked:
            self.unpacked = True
            self.fetch()
            if later := [bundle for bundle in self.queue.bundles if bundle.order > self.order]:
                min(later, key=attrgetter("order")).prefetch()
        buffer, dtype, layout = packed
        return buffer.view(dtype, layout)

    def prefetch(self) -> None:
        """Unless the card needs the room for the layer that is about to run. The copy then waits for its turn."""
        away = sum(buffer.size for buffer in self.buffers.values() if buffer.bytes is None)
        if not away or away + self.layer_room <= budget.card_headroom() + staying_bytes():
            self.fetch()

    def fetch(self) -> None:
        if self.fetched:
            return
        self.fetched = True
        self.queue.staying.discard(self)
        buffers = list(self.buffers.values())
        self.queue.leaving.difference_update(buffers)
        if away := sum(buffer.size for buffer in buffers if buffer.bytes is None):
            # In a pipeline, later micro-batches have filled the room that this layer had in its forward pass.
            self.queue.evict(away + self.layer_room)
        for buffer in reversed(buffers):
            buffer.start_returning()


class Queue:
    """All that has been offered and that backward has not yet used."""

    def __init__(self) -> None:
        self.bundles: weakref.WeakSet[Bundle] = weakref.WeakSet()
        self.staying: weakref.WeakSet[Bundle] = weakref.WeakSet()  # those with a buffer that may still leave
        self.leaving: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self.offers = itertools.count()
        self.turn: tuple[int, ...] = ()
        self.latest_room: float = 0

    @cached_property
    def side_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def evict(self, size: float) -> None:
        self._finish_leaving()
        if not self.staying or (short := size - budget.headroom()) <= 0:
            return
        for bundle, buffer in self._needed_last():
            try:
                buffer.start_leaving()
            except pinned.HostFull as reason:
                account.remark(bundle.patch, str(reason))
                break
            self.leaving.add(buffer)
            account.count(bundle.patch)
            if (short := short - buffer.size) <= 0:
                break
        # One buffer may overrun the budget into its margin, so that its copy overlaps the next layer's compute.
        if self.leaving and budget.card_headroom() < size - max(buffer.size for buffer in self.leaving):
            self._finish_leaving()

    def _needed_last(self) -> Iterator[tuple[Bundle, Buffer]]:
        for bundle in sorted(self.staying, key=attrgetter("order"), reverse=True):
            yield from ((bundle, buffer) for buffer in list(bundle.buffers.values()) if buffer.can_leave)
            self.staying.discard(bundle)

    def _finish_leaving(self) -> None:
        while self.leaving:
            self.leaving.pop().finish_leaving()


def queue() -> Queue:
    return session.state(Queue)


@contextlib.contextmanager
def backward_turn(*turn: int) -> Iterator[None]:
    """Backward needs what is offered inside after all that has a lower `turn`."""
    outer, queue().turn = queue().turn, turn
    try:
        yield
    finally:
        queue().turn = outer


def offer(patch: str, saved: Iterable[SavedTensor]) -> None:
    """Allow these saved tensors to leave the device together. None may be a parameter."""
    bundle = Bundle(patch, queue())
    for slot in saved:
        slot.register_hooks(bundle.pack, bundle.unpack)
    queue().bundles.add(bundle)
    queue().staying.add(bundle)
    account.count(patch, 0)


def make_room(size: float) -> None:
    """Try to leave `size` bytes of the budget free. What leaves is freed at the next call, or now if need be."""
    queue().latest_room = size
    queue().evict(size)


def staying_bytes() -> int:
    return sum(buffer.size for bundle in queue().staying for buffer in bundle.buffers.values() if buffer.can_leave)


def leaving_bytes() -> int:
    return sum(buffer.size for buffer in queue().leaving if buffer.pages)
