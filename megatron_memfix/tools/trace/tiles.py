"""Runs three of a layer's MoE tiles in place of hundreds, on the fake device only.

The imposed routing is even along the sequence and a tile leaves nothing behind, so the largest tile reaches the peak
of them all. Its work is counted once for each tile that it stands for.
"""

from collections.abc import Iterator

from megatron_memfix.patches.moe_tiles.schedule import Tile, Tiling
from megatron_memfix.tools.trace.ledger import Ledger


def abridge(ledger: Ledger) -> None:
    def some_tiles(tiling: Tiling) -> Iterator[Tile]:
        yield tiling[0]
        if len(tiling) > 2:
            ledger.repeats = len(tiling) - 2
            yield tiling[1 + int(tiling.received_PNL.sum((0, 2))[1:-1].argmax())]
            ledger.repeats = 1
        if len(tiling) > 1:
            yield tiling[-1]

    Tiling.__iter__ = some_tiles  # type: ignore[assignment, method-assign]
