"""Runs three of a module's tiles in place of hundreds, on the fake device only.

The imposed routing is even along the sequence and a tile leaves nothing behind, so the largest tile reaches the peak
of them all. Its work is counted once for each tile that it stands for.
"""

from collections.abc import Iterator
from typing import Any

from megatron_memfix.patches.common.token_tiles import EvenCuts
from megatron_memfix.patches.moe_tiles.schedule import Schedule
from megatron_memfix.tools.trace.ledger import Ledger


def abridge(ledger: Ledger) -> None:
    def some_tiles(tiles: Schedule | EvenCuts) -> Iterator[Any]:
        yield tiles[0]
        if len(tiles) > 2:
            ledger.repeats = len(tiles) - 2
            yield tiles[1 + (int(tiles.rows_N[1:-1].argmax()) if isinstance(tiles, Schedule) else 0)]
            ledger.repeats = 1
        if len(tiles) > 1:
            yield tiles[len(tiles) - 1]

    Schedule.__iter__ = EvenCuts.__iter__ = some_tiles  # type: ignore[method-assign]
