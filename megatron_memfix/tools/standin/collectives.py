"""Holds back the result of each asynchronous all-to-all until it is waited for. Gloo would hide a missing wait."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .streams import StreamRace


class HeldAllToAlls:
    """Once installed, an output reads as NaN until its own `wait`, and an input must not change before it."""

    def __init__(self) -> None:
        self.pending: list[_Held] = []
        self._exchange: Any = dist.all_to_all_single

    def install(self) -> None:
        dist.all_to_all_single = self._all_to_all_single

    def check(self) -> None:
        """Call it where no transfer should be under way."""
        if self.pending:
            raise StreamRace(f"{len(self.pending)} all-to-alls were never waited for")

    def _all_to_all_single(self, output: Tensor, input: Tensor, *args: Any, async_op: bool = False, **kw: Any) -> Any:
        if not async_op:
            return self._exchange(output, input, *args, **kw)
        held = _Held(self.pending, output, input)
        # The exchange itself runs now, so that ranks which start their collectives in different orders still fail.
        self._exchange(held.result, input, *args, **kw)
        self.pending.append(held)
        return held


class _Held:
    def __init__(self, pending: list["_Held"], output: Tensor, input: Tensor) -> None:
        self.pending, self.output, self.input = pending, output.detach(), input.detach()
        self.result, self.sent = torch.empty_like(self.output), self.input.clone()
        self.output.fill_(torch.nan if output.is_floating_point() else -1)

    def wait(self) -> bool:
        if self in self.pending:
            self.pending.remove(self)
            if not torch.allclose(self.input, self.sent, rtol=0, atol=0, equal_nan=True):
                raise StreamRace("an all-to-all's input changed before it was waited for")
            self.output.copy_(self.result)
        return True
