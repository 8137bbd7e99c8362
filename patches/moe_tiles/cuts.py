"""Chooses an MoE layer's tiles from every rank's offer. All ranks hold the same offers, so they choose alike.

A tile is a run of blocks of tokens. A name that ends in B holds running totals, from 0 before the first block.
"""

from typing import NamedTuple

import numpy as np

from megatron_memfix.rules import policy, sizing, timing
from megatron_memfix.rules.policy import TILE_BLOCKS
from megatron_memfix.rules.sizing import LayerShape

WHOLE = [0, TILE_BLOCKS]


class Cuts(NamedTuple):
    bounds: list[int]  # the blocks at which tiles start and end
    overlaps: bool = False


class Offers(NamedTuple):
    sent_PB: np.ndarray
    received_PB: np.ndarray
    room_P: np.ndarray
    tokens_P: np.ndarray
    recomputes_P: np.ndarray  # Backward recomputes the tiles in any case, so that more of them add no pass.


def choose(shape: LayerShape, offers: Offers, chunk_tokens: int | None) -> Cuts:
    ranks = len(offers.room_P)
    if chunk_tokens:
        tokens_P1 = offers.tokens_P[:, None]
        tokens_PB = np.minimum(np.arange(TILE_BLOCKS + 1) * -(-tokens_P1 // TILE_BLOCKS), tokens_P1)
        return Cuts(merge_blocks(tokens_PB, np.full(ranks, chunk_tokens)), overlaps=ranks > 1)
    serial = merge_blocks(sizing.rows_bytes(shape, offers.sent_PB, offers.received_PB), offers.room_P)
    if ranks == 1 or (serial == WHOLE and not offers.recomputes_P.all()):
        return Cuts(serial)
    halves = timing.halving_pays(shape, offers.sent_PB[:, -1].mean(), ranks)
    bounds = _overlapped(shape, offers, fewest=2 if halves else 1)
    if bounds is None or (serial == WHOLE and bounds != WHOLE and not halves):
        return Cuts(serial)
    return Cuts(bounds, overlaps=True)


def merge_blocks(costs_PB: np.ndarray, room_P: np.ndarray) -> list[int]:
    """The bounds of the fewest runs of blocks that fit every rank's room. A block that does not fit runs alone."""
    if (costs_PB[:, -1] <= room_P).all():
        return WHOLE
    # From each block, how far the rank that is worst off can go.
    ends_B = np.min(
        [np.searchsorted(costs, costs + room, "right") for costs, room in zip(costs_PB, room_P, strict=True)], 0
    )
    bounds = [0]
    while (start := bounds[-1]) < TILE_BLOCKS:
        bounds.append(max(int(ends_B[start]) - 1, start + 1))
    return bounds


def _overlapped(shape: LayerShape, offers: Offers, fewest: int) -> list[int] | None:
    """None if some rank lacks the room for tiles that run at full speed. Even tiles hide the most."""
    costs_PB = sizing.overlapped_rows_bytes(shape, offers.sent_PB, offers.received_PB)
    bounds = merge_blocks(costs_PB, offers.room_P)
    if bounds != WHOLE and not policy.has_room_to_overlap(shape, offers.room_P.min()):
        return None
    count = max(len(bounds) - 1, fewest)
    for each in ([index * TILE_BLOCKS // count for index in range(count + 1)], bounds):
        if (np.diff(costs_PB[:, each]) <= offers.room_P[:, None]).all():
            return each
    return None
