"""The pinned host memory that offloaded tensors wait in."""

import contextlib
from collections.abc import Iterable

import torch
from torch import Tensor

from megatron_memfix.rules import policy, settings
from megatron_memfix.rules.sizing import GIB, PAGE_BYTES
from megatron_memfix.runtime import budget, private
from megatron_memfix.runtime.session import session


class HostFull(Exception):
    """No more pinned memory can be had. The message says why, for the report."""


def in_pages(size: int) -> int:
    return -(-size // PAGE_BYTES) * PAGE_BYTES


class PinnedPool:
    """Pages of one size, kept from step to step: pinning is slow, and torch rounds each request up."""

    def __init__(self) -> None:
        self.free: list[Tensor] = []
        self.pinned_bytes = self.most_bytes = 0
        self.refusal: str | None = None

    def take(self, size: int) -> list[Tensor]:
        count = in_pages(size) // PAGE_BYTES
        if count > len(self.free):
            self._check_room((count - len(self.free)) * PAGE_BYTES)
        self._pin_until(count)
        return [self.free.pop() for _ in range(count)]

    def room_bytes(self, reserve: float = policy.HOST_RESERVE) -> float:
        """What `take` could give now."""
        if self.refusal:
            return len(self.free) * PAGE_BYTES
        more = min(budget.rank_host_bytes() - self.pinned_bytes, budget.spare_host_bytes(reserve))
        return len(self.free) * PAGE_BYTES + max(more, 0)

    def prepare_for_spare(self, sizes: Iterable[int]) -> bool:
        """Pins what these buffers need, if the host can well afford it. If so, `take` will give all of them."""
        size = sum(map(in_pages, sizes))
        if size > len(self.free) * PAGE_BYTES and size > self.room_bytes(policy.HOST_RESERVE_BESIDE_SPARES):
            return False
        with contextlib.suppress(HostFull):
            self._pin_until(size // PAGE_BYTES)
        return size <= len(self.free) * PAGE_BYTES

    def unpin_idle(self) -> None:
        """Gives the free pages back to the system, past torch's own cache of pinned memory."""
        if self.free:
            self.pinned_bytes -= len(self.free) * PAGE_BYTES
            self.free.clear()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
                private.empty_pinned_cache()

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

    def _pin_until(self, free_pages: int) -> None:
        while len(self.free) < free_pages:
            self.free.append(self._pin_page())

    def _pin_page(self) -> Tensor:
        if self.refusal is None:
            try:
                page = torch.empty(PAGE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            except RuntimeError as error:
                cause = str(error).partition("\n")[0]
                self.refusal = f"no more host memory could be pinned ({cause}), so the rest stays on the device"
            else:
                self.pinned_bytes += PAGE_BYTES
                self.most_bytes = max(self.most_bytes, self.pinned_bytes)
                return page
        raise HostFull(self.refusal)


def pool() -> PinnedPool:
    return session.state(PinnedPool)
