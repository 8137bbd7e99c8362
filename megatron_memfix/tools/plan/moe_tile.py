"""The largest tile of an MoE layer, as the runtime would cut it when routing is even along the sequence."""

import math
from typing import NamedTuple

from megatron_memfix.rules import policy, sizing, timing
from megatron_memfix.rules.policy import TILE_BLOCKS
from megatron_memfix.rules.sizing import LayerShape


class Tile(NamedTuple):
    rows: float = 0  # received
    travelling_rows: float = 0  # in the buffers of the all-to-alls that run beside it


class Traffic(NamedTuple):
    """The rows of a whole layer on one rank."""

    sent: float
    received: float
    ranks: int

    def tile(self, share: float, overlaps: bool) -> Tile:
        """Its output's gradients travel during its recompute, and the tile before still holds its input's."""
        travelling = self.sent + self.received * (1 + (share < 1))
        return Tile(self.received * share, travelling * share * overlaps)


def forced(traffic: Traffic, share: float) -> Tile:
    return traffic.tile(_in_blocks(share), overlaps=traffic.ranks > 1)


def fitting(shape: LayerShape, traffic: Traffic, room: float, is_recomputed: bool) -> Tile:
    serial = _in_blocks(room / sizing.rows_bytes(shape, traffic.sent, traffic.received))
    share = room / sizing.overlapped_rows_bytes(shape, traffic.sent, traffic.received)
    halves = timing.halving_pays(shape, traffic.sent, traffic.ranks)
    has_room = share >= 1 or (share >= 1 / TILE_BLOCKS and policy.has_room_to_overlap(shape, room))
    is_worth_it = serial < 1 or (is_recomputed and (halves or share >= 1))
    if traffic.ranks == 1 or not has_room or not is_worth_it:
        return traffic.tile(serial, overlaps=False)
    return traffic.tile(1 / max(math.ceil(1 / _in_blocks(share)), 1 + halves), overlaps=True)


def _in_blocks(share: float) -> float:
    return min(max(int(share * TILE_BLOCKS), 1) / TILE_BLOCKS, 1)
