"""Cuts an MoE layer's tokens into tiles that fit on every rank of the EP group.

Each rank counts its routed rows in a fixed number of token blocks. One exchange of those counts, and one host-device
sync, give every all-to-all's sizes at any tile count.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron_memfix.patches.common.protocols import Dispatcher
from megatron_memfix.patches.room import layers
from megatron_memfix.patches.room.layer_shapes import layer_shape
from megatron_memfix.rules import sizing
from megatron_memfix.rules.policy import TILE_BLOCKS
from megatron_memfix.runtime.session import session


@dataclass(frozen=True)
class Tile:
    """A run of this rank's tokens, and the rows that the same run brings from every rank. Either may be empty."""

    span: slice
    sent_P: np.ndarray
    received_PL: np.ndarray
    device_received_PBL: Tensor  # the same by block, for kernels that read their sizes on the device

    @property
    def rows_per_expert(self) -> Tensor:
        return torch.from_numpy(self.received_PL.sum(0))


@dataclass(frozen=True)
class Schedule:
    bounds: list[int]  # the blocks at which tiles start and end
    block_tokens: int
    sent_PN: np.ndarray
    received_PNL: np.ndarray
    device_received_PBL: Tensor
    largest_bytes: int

    @property
    def rows_N(self) -> np.ndarray:
        return self.received_PNL.sum((0, 2))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> Tile:
        first, last = self.bounds[index : index + 2]
        span = slice(first * self.block_tokens, last * self.block_tokens)
        return Tile(span, self.sent_PN[:, index], self.received_PNL[:, index], self.device_received_PBL[:, first:last])

    def __iter__(self) -> Iterator[Tile]:
        return map(self.__getitem__, range(len(self)))


def agree(dispatcher: Dispatcher, routing_map_TE: Tensor, gradient_bytes: int, bounds: list[int] | None) -> Schedule:
    """A collective. A recompute passes the forward pass's `bounds`, whatever memory is free by then."""
    block_tokens = -(-len(routing_map_TE) // TILE_BLOCKS)
    sent_PBL = _count_blocks(routing_map_TE, block_tokens, dispatcher.ep_size)
    received_PBL = _exchange(dispatcher, sent_PBL)
    parts = [sent_PBL, received_PBL]
    if bounds is None:
        parts.append(_offers(dispatcher, len(routing_map_TE), gradient_bytes, sent_PBL, received_PBL))
    on_host = torch.cat([part.flatten() for part in parts]).cpu().numpy()
    sent, received, offers = np.split(on_host, [sent_PBL.numel(), 2 * sent_PBL.numel()])
    if bounds is None:
        offers = offers.reshape(-1, TILE_BLOCKS + 1)
        bounds = merge_blocks(offers[:, :-1], offers[:, -1])
    sent_PN = np.add.reduceat(sent.reshape(sent_PBL.shape).sum(2), bounds[:-1], axis=1)
    received_PNL = np.add.reduceat(received.reshape(sent_PBL.shape), bounds[:-1], axis=1)
    largest_bytes = int(_bytes(dispatcher, sent_PN.sum(0), received_PNL.sum((0, 2))).max())
    return Schedule(bounds, block_tokens, sent_PN, received_PNL, received_PBL, largest_bytes)


def merge_blocks(costs_PB: np.ndarray, capacity_P: np.ndarray) -> list[int]:
    """The bounds of the fewest runs of blocks that fit every rank's capacity. A block that does not fit runs alone."""
    spent_PB = np.pad(costs_PB.cumsum(1), ((0, 0), (1, 0)))
    bounds = [0]
    while (start := bounds[-1]) < costs_PB.shape[1]:
        fitting = (spent_PB[:, start + 1 :] - spent_PB[:, start, None] <= capacity_P[:, None]).all(0).sum()
        bounds.append(start + max(int(fitting), 1))
    return bounds


def _count_blocks(routing_map_TE: Tensor, block_tokens: int, ranks: int) -> Tensor:
    tokens, experts = routing_map_TE.shape
    padded = F.pad(routing_map_TE, (0, 0, 0, block_tokens * TILE_BLOCKS - tokens))
    counts_BE = padded.view(TILE_BLOCKS, block_tokens, experts).sum(1)
    return counts_BE.view(TILE_BLOCKS, ranks, -1).transpose(0, 1).contiguous()


def _exchange(dispatcher: Dispatcher, sent_PBL: Tensor) -> Tensor:
    if dispatcher.ep_size == 1:
        return sent_PBL
    received_PBL = torch.empty_like(sent_PBL)
    dist.all_to_all_single(received_PBL, sent_PBL, group=dispatcher.ep_group)
    return received_PBL


def _offers(dispatcher: Dispatcher, tokens: int, gradient_bytes: int, sent_PBL: Tensor, received_PBL: Tensor) -> Tensor:
    """From every rank: what each block costs it, and then what it can afford at once."""
    if chunk_tokens := session.settings.chunk_tokens:
        block_tokens = -(-tokens // TILE_BLOCKS)
        starts_B = torch.arange(TILE_BLOCKS, device=sent_PBL.device) * block_tokens
        costs_B, capacity = (tokens - starts_B).clamp(0, block_tokens), chunk_tokens
    else:
        costs_B = _bytes(dispatcher, sent_PBL.sum((0, 2)), received_PBL.sum((0, 2)))
        capacity = int(min(layers.moe_tile_room(dispatcher.config, tokens, gradient_bytes), 2**62))
    offer = torch.cat([costs_B, costs_B.new_full((1,), capacity)])
    if dispatcher.ep_size == 1:
        return offer
    offers = offer.new_empty(dispatcher.ep_size * len(offer))
    dist.all_gather_into_tensor(offers, offer, group=dispatcher.ep_group)
    return offers


def _bytes(dispatcher: Dispatcher, sent_rows: Any, received_rows: Any) -> Any:
    shape = layer_shape(dispatcher.config, is_moe=True)
    return sent_rows * sizing.sent_row_bytes(shape) + received_rows * sizing.received_row_bytes(shape)
