"""Saves and replays the random state, so that a recomputed part draws its forward pass's dropout masks."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class RandomState:
    """The generators that dropout draws from. Megatron's tracked ones only ever stand in for these, inside a fork."""

    host: Tensor
    device: Tensor

    @classmethod
    def now(cls) -> "RandomState":
        return cls(torch.get_rng_state(), torch.cuda.get_rng_state())

    def restore(self) -> None:
        torch.set_rng_state(self.host)
        torch.cuda.set_rng_state(self.device)

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        before = RandomState.now()
        self.restore()
        try:
            yield
        finally:
            before.restore()
