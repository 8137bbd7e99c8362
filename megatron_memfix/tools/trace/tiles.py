"""Runs three of a layer's MoE tiles in place of hundreds, on the fake device only.

The imposed routing is even along the sequence and a tile leaves nothing behind, so the largest tile reaches the peak
of them all. Its work is counted once for each tile that it stands for.
"""

from collections.abc import Iterator

from megatron_memfix.patches.moe_tiles.schedule import Schedule, Tile
from megatron_memfix.tools.trace.ledger import Ledger


def abridge(ledger: Ledger) -> None:
    def some_tiles(schedule: Schedule) -> Iterator[Tile]:
        yield schedule[0]
        if len(schedule) > 2:
            ledger.repeats = len(schedule) - 2
            yield schedule[1 + int(schedule.rows_N[1:-1].argmax())]
            ledger.repeats = 1
        if len(schedule) > 1:
            yield schedule[len(schedule) - 1]

    Schedule.__iter__ = some_tiles  # type: ignore[method-assign]
