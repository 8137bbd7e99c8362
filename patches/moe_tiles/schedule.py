"""Cuts an MoE layer's tokens into tiles that fit on every rank of the EP group, and moves one tile's rows.

Each rank counts its routed rows in a fixed number of token blocks. One exchange of those counts, and one wait for the
device, give every all-to-all's sizes at any tile count.

Shapes: T tokens, E experts, R rows, D hidden size, P ranks of the group, B blocks, N tiles, L experts on a rank.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron_memfix.patches import unpermute
from megatron_memfix.patches.common import hooks, recompute
from megatron_memfix.patches.room import layers
from megatron_memfix.rules import settings, sizing
from megatron_memfix.rules.sizing import TILE_BLOCKS

# Transformer Engine before 2.9 indexes with 32 bits.
FUSED_ELEMENTS = 2**31


def merge_blocks(costs_PB: np.ndarray, capacity_P: np.ndarray) -> list[int]:
    """The bounds of the fewest runs of blocks that fit every rank's capacity. A block that does not fit runs alone."""
    spent_PB = np.pad(costs_PB.cumsum(1), ((0, 0), (1, 0)))
    bounds = [0]
    while (start := bounds[-1]) < costs_PB.shape[1]:
        fitting = (spent_PB[:, start + 1 :] - spent_PB[:, start, None] <= capacity_P[:, None]).all(0).sum()
        bounds.append(start + max(int(fitting), 1))
    return bounds


class Tiling(Sequence["Tile"]):
    """Making one is a collective. A recompute takes the forward pass's bounds, whatever memory is free by then."""

    def __init__(self, dispatcher: Any, routing_map_TE: Tensor, gradient_bytes: int) -> None:
        self.dispatcher, self.tokens, self.gradient_bytes = dispatcher, len(routing_map_TE), gradient_bytes
        self.shape = layers.layer_shape(dispatcher.config, is_moe=True)
        self.block_tokens = -(-self.tokens // TILE_BLOCKS)
        self.bounds: list[int] = recompute.remember(list)

        sent_PBL = self._count_blocks(routing_map_TE)
        self.device_received_PBL = received_PBL = self._exchange(sent_PBL)
        parts = (
            [sent_PBL, received_PBL] if self.bounds else [sent_PBL, received_PBL, self._offers(sent_PBL, received_PBL)]
        )
        on_host = torch.cat([part.flatten() for part in parts]).cpu().numpy()
        sent, received, offers = np.split(on_host, [sent_PBL.numel(), 2 * sent_PBL.numel()])
        if not self.bounds:
            offers = offers.reshape(-1, TILE_BLOCKS + 1)
            self.bounds += merge_blocks(offers[:, :-1], offers[:, -1])

        # From here on, by tile.
        self.sent_PN = np.add.reduceat(sent.reshape(sent_PBL.shape).sum(2), self.bounds[:-1], axis=1)
        self.received_PNL = np.add.reduceat(received.reshape(sent_PBL.shape), self.bounds[:-1], axis=1)
        rows_N = self.received_PNL.sum((0, 2))
        self.received_rows, self.largest_rows = int(rows_N.sum()), int(rows_N.max())
        self.largest_bytes = int(self._bytes(self.sent_PN.sum(0), rows_N).max())

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        return Tile(self, range(len(self))[index])

    def _count_blocks(self, routing_map_TE: Tensor) -> Tensor:
        tokens, experts = routing_map_TE.shape
        padded = F.pad(routing_map_TE, (0, 0, 0, self.block_tokens * TILE_BLOCKS - tokens))
        counts_BE = padded.view(TILE_BLOCKS, self.block_tokens, experts).sum(1)
        return counts_BE.view(TILE_BLOCKS, self.dispatcher.ep_size, -1).transpose(0, 1).contiguous()

    def _exchange(self, sent_PBL: Tensor) -> Tensor:
        if self.dispatcher.ep_size == 1:
            return sent_PBL
        received_PBL = torch.empty_like(sent_PBL)
        dist.all_to_all_single(received_PBL, sent_PBL, group=self.dispatcher.ep_group)
        return received_PBL

    def _offers(self, sent_PBL: Tensor, received_PBL: Tensor) -> Tensor:
        """From every rank: what each block costs it, and then what it can afford at once."""
        if chunk_tokens := settings.current.chunk_tokens:
            starts_B = torch.arange(TILE_BLOCKS, device=sent_PBL.device) * self.block_tokens
            costs_B, capacity = (self.tokens - starts_B).clamp(0, self.block_tokens), chunk_tokens
        else:
            costs_B = self._bytes(sent_PBL.sum((0, 2)), received_PBL.sum((0, 2)))
            capacity = int(min(layers.tile_room(self.dispatcher.config, self.tokens, self.gradient_bytes), 2**62))
        offer = torch.cat([costs_B, costs_B.new_full((1,), capacity)])
        if self.dispatcher.ep_size == 1:
            return offer
        offers = offer.new_empty(self.dispatcher.ep_size * len(offer))
        dist.all_gather_into_tensor(offers, offer, group=self.dispatcher.ep_group)
        return offers

    def _bytes(self, sent_rows: Any, received_rows: Any) -> Any:
        return sent_rows * sizing.sent_row_bytes(self.shape) + received_rows * sizing.received_row_bytes(self.shape)


class Tile:
    """A run of this rank's tokens, and the rows that the same run brings from every rank. Either may be empty.

    It calls the dispatcher module's own functions, so it composes with the `unpermute` patch and works without it.
    """

    def __init__(self, tiling: Tiling, index: int) -> None:
        first, last = tiling.bounds[index : index + 2]
        self.span = slice(first * tiling.block_tokens, last * tiling.block_tokens)
        self._dispatcher, self._functions = tiling.dispatcher, importlib.import_module(hooks.DISPATCHER)
        received_PL = tiling.received_PNL[:, index]
        self.rows_per_expert = torch.from_numpy(received_PL.sum(0))
        self._sent, self._received = tiling.sent_PN[:, index].tolist(), received_PL.sum(1).tolist()
        config = self._dispatcher.config
        rows = max(sum(self._sent), sum(self._received))
        self._fused = config.moe_permute_fusion and rows * config.hidden_size < FUSED_ELEMENTS
        # Given no rows, the fused permutation returns fp32 probabilities, which peers would not expect.
        self._fused_permute = self._fused and any(self._sent)
        self._must_sort = min(received_PL.shape) > 1  # rows arrive by sender, and the experts need them by expert
        if self._must_sort:
            on_device = config.moe_permute_fusion
            self._chunks_PL = (
                tiling.device_received_PBL[:, first:last].sum(1) if on_device else torch.tensor(received_PL)
            )

    def dispatch(self, tokens_TD: Tensor, probs_TE: Tensor | None, routing_map_TE: Tensor) -> tuple[Tensor, Any]:
        functions, dispatcher = self._functions, self._dispatcher
        with unpermute.routing_of(dispatcher.config):
            rows_RD, probs_R, self._row_map, *_ = functions.permute(
                tokens_TD, routing_map_TE, probs=probs_TE, num_out_tokens=sum(self._sent), fused=self._fused_permute
            )
            rows_RD = functions.all_to_all(dispatcher.ep_group, rows_RD, self._received, self._sent)
            if probs_R is not None:
                probs_R = functions.all_to_all(dispatcher.ep_group, probs_R, self._received, self._sent)
            if not self._must_sort:
                return rows_RD, probs_R
            order = dispatcher.sort_input_by_local_experts
            return functions.sort_chunks_by_idxs(
                rows_RD, self._chunks_PL.ravel(), order, probs=probs_R, fused=self._fused
            )

    def combine(self, rows_RD: Tensor, routing_map_TE: Tensor) -> Tensor:
        functions, dispatcher = self._functions, self._dispatcher
        if self._must_sort:
            order = dispatcher.restore_output_by_local_experts
            with unpermute.routing_of(dispatcher.config):
                rows_RD, _ = functions.sort_chunks_by_idxs(rows_RD, self._chunks_PL.T.ravel(), order, fused=self._fused)
        rows_RD = functions.all_to_all(dispatcher.ep_group, rows_RD, self._sent, self._received)
        shape = torch.Size((len(routing_map_TE), rows_RD.shape[1]))
        return functions.unpermute(
            rows_RD, self._row_map, restore_shape=shape, routing_map=routing_map_TE, fused=self._fused_permute
        )
