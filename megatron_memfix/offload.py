"""Moves tensors that autograd has saved to pinned host memory when the device runs short, and back ahead of their use.

`offer` only registers tensors. `make_room` moves the oldest, which backward needs last, so a job that fits copies
nothing. Whole storages move as bytes, so views come back with their offsets and strides, bit for bit.

Every copy runs on one side stream, in order, so a page may be reused as soon as its last copy is queued. Device
memory always belongs to the stream that computes, which waits for a copy before it reads that memory or frees it.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from megatron_memfix import budget, report, settings
from megatron_memfix.sizing import GIB, PAGE_BYTES


class HostFull(Exception):
    """No more pinned memory can be had. The message says why, for the report."""


class PinnedPool:
    """Pages of one size, kept for the life of the job: pinning is slow, and torch rounds each request up."""

    def __init__(self) -> None:
        self.free: list[Tensor] = []
        self.pinned_bytes = 0
        self.refusal: str | None = None

    def take(self, size: int) -> list[Tensor]:
        count = -(-size // PAGE_BYTES)
        missing = count - len(self.free)
        if missing > 0 and self.pinned_bytes + missing * PAGE_BYTES > budget.rank_host_bytes():
            raise HostFull(
                f"the host budget of {budget.node_host_bytes() / GIB:.4g} GiB a node is spent, so the rest stays on "
                f"the device (raise {settings.HOST_GIB} if the node has more)"
            )
        while len(self.free) < count:
            self.free.append(self._pin_page())
        return [self.free.pop() for _ in range(count)]

    def _pin_page(self) -> Tensor:
        if self.refusal is None:
            try:
                page = torch.empty(PAGE_BYTES, dtype=torch.uint8, device="cpu").pin_memory()
            except RuntimeError as error:
                cause = str(error).partition("\n")[0]
                self.refusal = f"no more host memory could be pinned ({cause}), so the rest stays on the device"
            else:
                self.pinned_bytes += PAGE_BYTES
                report.account.host_bytes = self.pinned_bytes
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

    def __init__(self, patch: str, earlier: weakref.ref[Group] | None) -> None:
        self.patch, self.earlier = patch, earlier
        self.buffers: weakref.WeakValueDictionary[int, Buffer] = weakref.WeakValueDictionary()
        self.needed = False

    def pack(self, tensor: Tensor) -> tuple:
        key = id(tensor.untyped_storage())
        buffer = self.buffers.get(key) or self.buffers.setdefault(key, Buffer(tensor))
        return buffer, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def unpack(self, packed: tuple) -> Tensor:
        self.fetch()
        if self.earlier is not None and (earlier := self.earlier()) is not None:
            earlier.fetch()
        buffer, dtype, layout = packed
        return buffer.view(dtype, layout)

    def fetch(self) -> None:
        if not self.needed:
            self.needed = True
            for buffer in reversed(list(self.buffers.values())):
                buffer.start_returning()


pool = PinnedPool()
_newest: weakref.ref[Group] | None = None
_staying: deque[tuple[weakref.ref[Group], weakref.ref[Buffer]]] = deque()
_leaving: weakref.WeakSet[Buffer] = weakref.WeakSet()


def offer(patch: str, saved: Iterable[Any]) -> None:
    """Allow these `torch._C._autograd.SavedTensor`s to leave the device together. None may be a parameter."""
    global _newest
    group = Group(patch, _newest)
    for slot in saved:
        slot.register_hooks(group.pack, group.unpack)
    while _staying and _staying[0][1]() is None:
        _staying.popleft()
    _newest = weakref.ref(group)
    _staying.extend((_newest, weakref.ref(buffer)) for buffer in group.buffers.values())
    report.count(patch, 0)


def make_room(size: float) -> None:
    """Try to leave `size` bytes of the budget free. What leaves is freed at the next call, or now if need be."""
    _finish_leaving()
    if not _staying:
        return
    short = size - budget.headroom()
    while short > 0 and _staying:
        group, buffer = (reference() for reference in _staying[0])
        if isinstance(group, Group) and isinstance(buffer, Buffer) and not group.needed:
            try:
                buffer.start_leaving()
            except HostFull as reason:
                report.remark(group.patch, str(reason))
                break
            _leaving.add(buffer)
            report.count(group.patch)
            short -= buffer.size
        _staying.popleft()
    if _leaving and budget.card_headroom() < size - _largest_leaving():
        _finish_leaving()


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
