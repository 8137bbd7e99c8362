"""The routed experts with the transport around them, as a module that runs in parts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_memfix.patches.common import parts, rows
from megatron_memfix.patches.common.gradient_sums import GradientSums, held_bytes
from megatron_memfix.patches.common.objects import shadow
from megatron_memfix.patches.moe_tiles.schedule import Schedule, Tile
from megatron_memfix.patches.moe_tiles.transport import Transport
from megatron_memfix.runtime import offload

# torch.compile builds the experts' activation again for no rows and for one, while the whole EP group waits.
FEWEST_ROWS = 2


class TiledExperts(parts.Parts):
    """Its inputs are the hidden states, the probabilities and the routing map, each with a row per token."""

    def __init__(self, experts: nn.Module, schedule: Schedule, transport: Callable[[Tile, Tensor], Transport]) -> None:
        self.module, self.schedule, self.transport = experts, schedule, transport

    def __len__(self) -> int:
        return len(self.schedule)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(rows.by_tiles(self.schedule, len(inputs[0]), self._forward_tile, inputs))

    def backward(
        self, sums: GradientSums, inputs: Sequence[Tensor], needs_grad: Sequence[bool], grads: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        offload.make_room(self.schedule.largest_bytes + held_bytes(self.module))
        backward_tile = partial(self._backward_tile, sums, needs_grad)
        # The tile is a recompute already, and Megatron's own refuses to run under `autograd.grad`.
        with shadow(self.module, "activation_recompute", False):
            return rows.by_tiles(self.schedule, len(inputs[0]), backward_tile, (*grads, *inputs))

    def _forward_tile(self, tile: Tile, hidden_TD: Tensor, probs_TE: Tensor, routing_map_TE: Tensor) -> list[Tensor]:
        transport = self.transport(tile, routing_map_TE)
        return [transport.start_combine(self._expert_rows(tile, transport, hidden_TD, probs_TE)).wait()]

    def _backward_tile(
        self, sums: GradientSums, needs_grad: Sequence[bool], tile: Tile, grad_TD: Tensor, *inputs: Tensor
    ) -> list[Any]:
        leaves = rows.leaves(inputs, needs_grad)
        transport = self.transport(tile, leaves[2])
        with torch.enable_grad():
            output_RD = self._expert_rows(tile, transport, *leaves[:2])
        grad_RD, _ = transport.start_dispatch(grad_TD, None).wait()  # Dispatch is the transpose of combine.
        return sums.backward([output_RD], [grad_RD], leaves)

    def _expert_rows(self, tile: Tile, transport: Transport, hidden_TD: Tensor, probs_TE: Tensor) -> Tensor:
        """Experts are called on an empty tile too, as in stock, so that every parameter gets a gradient."""
        rows_RD, probs_R = transport.start_dispatch(hidden_TD, probs_TE).wait()
        rows_per_expert = tile.rows_per_expert
        if len(self) == 1 or len(rows_RD) >= FEWEST_ROWS:
            return self.module(rows_RD, rows_per_expert, probs_R)[0]
        # The added rows get no gradient, so they add nothing to the weights' gradients.
        added = FEWEST_ROWS - len(rows_RD)
        rows_per_expert[-1] += added
        return self.module(F.pad(rows_RD, (0, 0, 0, added)), rows_per_expert, F.pad(probs_R, (0, added)))[0][:-added]
