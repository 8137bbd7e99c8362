"""Moves one tile's rows to their experts and back. Each direction has a start and a wait."""

import importlib
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_memfix.patches import unpermute
from megatron_memfix.patches.common.protocols import Dispatcher
from megatron_memfix.patches.hosts import mcore
from megatron_memfix.patches.moe_tiles.schedule import Tile

Result = TypeVar("Result")

# Transformer Engine before 2.9 indexes with 32 bits.
FUSED_ELEMENTS = 2**31


class Pending(Generic[Result]):
    """Rows on their way. It keeps the send buffers alive until `wait`, which must be called exactly once."""

    def __init__(self, finish: Callable[..., Result]) -> None:
        self._finish = finish
        self._transfers: list[tuple[dist.Work, Tensor]] = []
        self._arrivals: list[Tensor] = []

    def send(self, rows: Tensor, group: dist.ProcessGroup, received: list[int], sent: list[int]) -> None:
        is_alone = group.size() == 1
        self._arrivals.append(rows if is_alone else _AllToAll.apply(rows, group, received, sent, self._transfers))

    def wait(self) -> Result:
        while self._transfers:
            self._transfers.pop(0)[0].wait()
        arrivals, self._arrivals = self._arrivals, []
        return self._finish(*arrivals)


class Transport(Protocol):
    """For one tile. Every rank of the group makes the same calls in the same order. Both are differentiable."""

    def start_dispatch(self, tokens_TD: Tensor, probs_TE: Tensor | None) -> Pending[tuple[Tensor, Any]]:
        """Gives the rows of this rank's experts in their order, and each row's probability."""

    def start_combine(self, rows_RD: Tensor) -> Pending[Tensor]:
        """Gives the sum of each token's rows. It is the transpose of dispatch, which must come first."""


class AllToAll:
    """It sorts with the dispatcher module's own functions, so it works with the `unpermute` patch and without it."""

    def __init__(self, dispatcher: Dispatcher, tile: Tile, routing_map_TE: Tensor) -> None:
        self._dispatcher, self._functions = dispatcher, importlib.import_module(mcore.DISPATCHER)
        self._routing_map_TE = routing_map_TE
        self._sent, self._received = tile.sent_P.tolist(), tile.received_PL.sum(1).tolist()
        config = dispatcher.config
        rows = max(sum(self._sent), sum(self._received))
        self._fused = config.moe_permute_fusion and rows * config.hidden_size < FUSED_ELEMENTS
        # Given no rows, the fused permutation returns fp32 probabilities, which peers would not expect.
        self._fused_permute = self._fused and any(self._sent)
        self._must_sort = min(tile.received_PL.shape) > 1  # Rows arrive by sender, and the experts need them by expert.
        if self._must_sort:
            on_device = config.moe_permute_fusion
            self._chunks_PL = tile.device_received_PBL.sum(1) if on_device else torch.tensor(tile.received_PL)

    def start_dispatch(self, tokens_TD: Tensor, probs_TE: Tensor | None) -> Pending[tuple[Tensor, Any]]:
        with unpermute.routing_of(self._dispatcher.config):
            rows_RD, probs_R, self._row_map, *_ = self._functions.permute(
                tokens_TD, self._routing_map_TE, probs_TE, num_out_tokens=sum(self._sent), fused=self._fused_permute
            )
        pending = Pending(self._sort_by_expert)
        for rows in (rows_RD,) if probs_R is None else (rows_RD, probs_R):
            pending.send(rows, self._dispatcher.ep_group, self._received, self._sent)
        return pending

    def start_combine(self, rows_RD: Tensor) -> Pending[Tensor]:
        if self._must_sort:
            order = self._dispatcher.restore_output_by_local_experts
            rows_RD, _ = self._sort(rows_RD, None, self._chunks_PL.T, order)
        pending = Pending(self._sum_by_token)
        pending.send(rows_RD, self._dispatcher.ep_group, self._sent, self._received)
        return pending

    def _sort_by_expert(self, rows_RD: Tensor, probs_R: Tensor | None = None) -> tuple[Tensor, Any]:
        if not self._must_sort:
            return rows_RD, probs_R
        return self._sort(rows_RD, probs_R, self._chunks_PL, self._dispatcher.sort_input_by_local_experts)

    def _sort(self, rows_RD: Tensor, probs_R: Tensor | None, sizes: Tensor, order: Tensor) -> tuple[Tensor, Any]:
        with unpermute.routing_of(self._dispatcher.config):
            return self._functions.sort_chunks_by_idxs(rows_RD, sizes.ravel(), order, probs=probs_R, fused=self._fused)

    def _sum_by_token(self, rows_RD: Tensor) -> Tensor:
        shape = torch.Size((len(self._routing_map_TE), rows_RD.shape[1]))
        return self._functions.unpermute(
            rows_RD, self._row_map, restore_shape=shape, routing_map=self._routing_map_TE, fused=self._fused_permute
        )


class _AllToAll(torch.autograd.Function):
    """Megatron's own waits at once. This leaves its transfer in a list, and only its backward waits."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, group: dist.ProcessGroup, received: list[int], sent: list[int], transfers: list
    ) -> Tensor:
        ctx.group, ctx.received, ctx.sent = group, received, sent
        rows, arrival = rows.contiguous(), rows.new_empty(sum(received), *rows.shape[1:])
        transfers.append((dist.all_to_all_single(arrival, rows, received, sent, group=group, async_op=True), rows))
        return arrival

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        arrival = grad.new_empty(sum(ctx.sent), *grad.shape[1:])
        dist.all_to_all_single(arrival, grad.contiguous(), ctx.sent, ctx.received, group=ctx.group)
        return arrival, None, None, None, None
