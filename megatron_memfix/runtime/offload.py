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
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from megatron_memfix.rules import settings
from megatron_memfix.rules.sizing import GIB, PAGE_BYTES
from megatron_memfix.runtime import budget, report


class HostFull(Exception):
    """No more pinned memory can be had. The message says why, for the report."""


class PinnedPool:
    """Pages of one size, kept from step to step: pinning is slow, and torch rounds each request up."""

    def __init__(self) -> None:
        self.free: list[Tensor] = []
        self.pinned_bytes = 0
        self.refusal: str | None = None

    def take(self, size: int) -> list[Tensor]:
        count = -(-size // PAGE_BYTES)
        if count > len(self.free):
            self._check_room((count - len(self.free)) * PAGE_BYTES)
        while len(self.free) < count:
            self.free.append(self._pin_page())
        return [self.free.pop() for _ in range(count)]

    def unpin_idle(self) -> None:
        """Torch's pinned allocator would keep the pages too."""
        if self.free:
            self.pinned_bytes -= len(self.free) * PAGE_BYTES
            self.free.clear()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
                torch._C._host_emptyCache()

    def _check_room(self, size: int) -> None:
        if self.pinned_bytes + size > budget.rank_host_bytes():
            raise HostFull(
                f"the host budget of {budget.node_host_bytes() / GIB:.4g} GiB per node is spent, so the rest stays on "
                f"the device (raise {settings.HOST_GIB} if the node has more)"
            )
        # Pinning too much raises no error: the kernel kills a process instead.
        if size > budget.spare_host_bytes():
            raise HostFull(
                "the host has too little memory available, so the rest stays on the device "
                "(use fewer data-loader workers, or give the job more memory)"
            )

    def _pin_page(self) -> Tensor:
        if self.refusal is None:
            try:
                page = torch.empty(PAGE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            except RuntimeError as error:
                cause = str(error).partition("\n")[0]
                self.refusal = f"no more host memory could be pinned ({cause}), so the rest stays on the device"
            else:
                self.pinned_bytes += PAGE_BYTES
                report.account.host_bytes = max(report.account.host_bytes, self.pinned_bytes)
                return page
        raise HostFull(self.refusal)


class Buffer:
    """One storage. It is on the device, on the host, or on both while `copy_done` is pending."""

    def __init__(self, tensor: Tensor) -> None:
        self.copy_done: torch.cuda.Event | None = None
        self.pages: list[Tensor] = []
        self.pool, self.stream = pool, torch.cuda.current_stream()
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
        side = _side_stream()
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


class Group:
    """The buffers that one layer's backward needs. Only autograd keeps them alive, and each one keeps the group."""

    def __init__(self, patch: str) -> None:
        self.patch, self.layer_room = patch, _latest_room
        # Backward takes micro-batches in turn, and the layers of each from last to first.
        self.order = _turn, -next(_offers)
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
            if later := [group for group in _groups if group.order > self.order]:
                min(later, key=attrgetter("order")).fetch()
        buffer, dtype, layout = packed
        return buffer.view(dtype, layout)

    def fetch(self) -> None:
        if self.fetched:
            return
        self.fetched = True
        _staying.discard(self)
        buffers = list(self.buffers.values())
        _leaving.difference_update(buffers)
        if away := sum(buffer.size for buffer in buffers if buffer.bytes is None):
            # In a pipeline, later micro-batches have filled the room that this layer had in its forward pass.
            _evict(away + self.layer_room)
        for buffer in reversed(buffers):
            buffer.start_returning()


pool = PinnedPool()
_groups: weakref.WeakSet[Group] = weakref.WeakSet()
_staying: weakref.WeakSet[Group] = weakref.WeakSet()  # those with a buffer that may still leave
_leaving: weakref.WeakSet[Buffer] = weakref.WeakSet()
_offers = itertools.count()
_turn: tuple[int, ...] = ()
_latest_room: float = 0


@contextlib.contextmanager
def backward_turn(*turn: int) -> Iterator[None]:
    """Backward needs what is offered inside after all that has a lower `turn`."""
    global _turn
    outer, _turn = _turn, turn
    try:
        yield
    finally:
        _turn = outer


def offer(patch: str, saved: Iterable[Any]) -> None:
    """Allow these `torch._C._autograd.SavedTensor`s to leave the device together. None may be a parameter."""
    group = Group(patch)
    for slot in saved:
        slot.register_hooks(group.pack, group.unpack)
    _groups.add(group)
    _staying.add(group)
    report.count(patch, 0)


def make_room(size: float) -> None:
    """Try to leave `size` bytes of the budget free. What leaves is freed at the next call, or now if need be."""
    global _latest_room
    _latest_room = size
    _evict(size)


def _evict(size: float) -> None:
    _finish_leaving()
    if not _staying or (short := size - budget.headroom()) <= 0:
        return
    for group, buffer in _needed_last():
        try:
            buffer.start_leaving()
        except HostFull as reason:
            report.remark(group.patch, str(reason))
            break
        _leaving.add(buffer)
        report.count(group.patch)
        if (short := short - buffer.size) <= 0:
            break
    if _leaving and budget.card_headroom() < size - _largest_leaving():
        _finish_leaving()


def _needed_last() -> Iterator[tuple[Group, Buffer]]:
    for group in sorted(_staying, key=attrgetter("order"), reverse=True):
        yield from ((group, buffer) for buffer in list(group.buffers.values()) if buffer.can_leave)
        _staying.discard(group)


def leaving_bytes() -> int:
    return sum(buffer.size for buffer in _leaving if buffer.pages)


def _largest_leaving() -> int:
    """The budget's margin lends room for one buffer, so that its copy runs beside the next layer."""
    return max(buffer.size for buffer in _leaving)


def _finish_leaving() -> None:
    while _leaving:
        _leaving.pop().finish_leaving()


@cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
