"""The pinned host memory that offloaded tensors wait in.

It is pinned in slabs and handed out in pages, which are views of them. Each pinned allocation is a memory mapping of
its own, and Linux allows a process 65,530 of those by default.
"""

import contextlib
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from megatron_memfix.rules import pinning
from megatron_memfix.rules.memory import PAGE_BYTES
from megatron_memfix.runtime import host_ledger, stats, torch_compat
from megatron_memfix.runtime.host_ledger import HostFull
from megatron_memfix.runtime.session import session
from megatron_memfix.runtime.usage import ON_HOST


def in_pages(size: int) -> int:
    return -(-size // PAGE_BYTES) * PAGE_BYTES


class PinnedPool:
    """Pages of one size, kept from step to step, since pinning is slow."""

    def __init__(self) -> None:
        self.free: list[Tensor] = []
        self.pinned_bytes = self.most_bytes = 0
        self.largest_slab_bytes = pinning.LARGEST_SLAB_BYTES
        self.refusal: str | None = None

    def take(self, size: int) -> list[Tensor]:
        count = in_pages(size) // PAGE_BYTES
        if count > len(self.free):
            missing = (count - len(self.free)) * PAGE_BYTES
            self._pin_until(count, host_ledger.check(missing, host_ledger.rank_bytes() - self.pinned_bytes))
        pages, totals = [self.free.pop() for _ in range(count)], stats.local().totals
        totals.reach(ON_HOST, self.pinned_bytes - len(self.free) * PAGE_BYTES + totals.latest.sizes[ON_HOST])
        return pages

    def room_bytes(self, reserve: float = pinning.HOST_RESERVE) -> float:
        """Return what `take` could give now."""
        if self.refusal:
            return len(self.free) * PAGE_BYTES
        more = min(host_ledger.rank_bytes() - self.pinned_bytes, host_ledger.spare_bytes(reserve))
        return len(self.free) * PAGE_BYTES + max(more, 0)

    def prepare_for_cache(self, sizes: Iterable[int]) -> bool:
        """Pin what these buffers need, if the host can well afford it. If so, `take` will give all of them."""
        size = sum(map(in_pages, sizes))
        free = len(self.free) * PAGE_BYTES
        if free < size <= (room := self.room_bytes(pinning.HOST_RESERVE_BESIDE_CACHE)):
            with contextlib.suppress(HostFull):
                self._pin_until(size // PAGE_BYTES, room - free)
        return size <= len(self.free) * PAGE_BYTES

    def unpin_idle(self) -> None:
        """Give each slab with no page in use back to the system, past torch's own cache of pinned memory."""
        free_pages = Counter(id(page.untyped_storage()) for page in self.free)
        staying = [page for page in self.free if free_pages[id(page.untyped_storage())] < _pages_in_slab(page)]
        if len(staying) < len(self.free):
            self.pinned_bytes -= (len(self.free) - len(staying)) * PAGE_BYTES
            self.free = staying
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
                torch_compat.empty_pinned_cache()

    def keep_to_budget(self) -> None:
        """Unpin idle slabs if parked weights or optimizer state have taken a part of the pool's budget."""
        if self.pinned_bytes > host_ledger.rank_bytes():
            self.unpin_idle()

    def _pin_until(self, free_pages: int, room: float) -> None:
        """Pin slabs until that many pages are free. Together they take at most `room` bytes."""
        while (missing := free_pages - len(self.free)) > 0:
            if self.refusal is not None:
                raise HostFull(self.refusal)
            size = pinning.slab_bytes(missing * PAGE_BYTES, self.pinned_bytes, min(room, self.largest_slab_bytes))
            try:
                with torch.inference_mode(False):  # Otherwise no copy outside that mode could write to its pages.
                    pages = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).split(PAGE_BYTES)
            except RuntimeError as error:
                self._note_failure(size, str(error).partition("\n")[0])
                continue
            self.free += pages
            self.pinned_bytes += size
            self.most_bytes = max(self.most_bytes, self.pinned_bytes)
            room -= size

    def _note_failure(self, size: int, cause: str) -> None:
        """Record that pinning failed. Smaller slabs are tried next, until a single page is refused."""
        if size > PAGE_BYTES:
            self.largest_slab_bytes = size // 2
        else:
            self.refusal = f"no more host memory could be pinned ({cause}), so the rest stays on the device"


def _pages_in_slab(page: Tensor) -> int:
    return page.untyped_storage().nbytes() // PAGE_BYTES


def pool() -> PinnedPool:
    return session.state(PinnedPool)
