"""The pinned host memory that offloaded tensors wait in."""

import torch
from torch import Tensor

from megatron_memfix.rules import settings
from megatron_memfix.rules.sizing import GIB, PAGE_BYTES
from megatron_memfix.runtime import budget, private
from megatron_memfix.runtime.session import session


class HostFull(Exception):
    """No more pinned memory can be had. The message says why, for the report."""


class PinnedPool:
    """Pages of one size, kept from step to step: pinning is slow, and torch rounds each request up."""

    def __init__(self) -> None:
        self.free: list[Tensor] = []
        self.pinned_bytes = self.most_bytes = 0
        self.refusal: str | None = None

    def take(self, size: int) -> list[Tensor]:
        count = -(-size // PAGE_BYTES)
        if count > len(self.free):
            self._check_room((count - len(self.free)) * PAGE_BYTES)
        while len(self.free) < count:
            self.free.append(self._pin_page())
        return [self.free.pop() for _ in range(count)]

    def room_bytes(self) -> float:
        """What `take` could give now."""
        more = 0 if self.refusal else min(budget.rank_host_bytes() - self.pinned_bytes, budget.spare_host_bytes())
        return len(self.free) * PAGE_BYTES + max(more, 0)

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
