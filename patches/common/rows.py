"""The loop over tiles of rows, which serves a tiled module's forward pass and its backward pass alike.

Tiles cut the `length` rows that this rank holds. Under sequence parallelism, a tensor may instead have been gathered
over the TP ranks. A tile's rows in it are then one run from each rank's part.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor


class Tile(Protocol):
    @property
    def span(self) -> slice: ...


class Tiles(Protocol):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Tile]: ...


def by_tiles(tiles: Tiles, length: int, run: Callable[..., Sequence[Any]], inputs: Sequence[Any]) -> list[Any]:
    """Calls `run(tile, *its rows of the inputs)`, and joins the results. An input or a result may be None.

    A single tile's results are returned as they are, with their graph.
    """
    if len(tiles) == 1:
        (tile,) = tiles
        return list(run(tile, *inputs))
    totals: list[Any] = []
    for tile in tiles:
        _write(totals, length, tile.span, run(tile, *(_read(each, length, tile.span) for each in inputs)))
    return totals


def in_turns(
    tiles: Tiles, length: int, steps: Callable[..., Iterator[Any]], inputs: Sequence[Any], turns: Sequence[int]
) -> list[Any]:
    """Like `by_tiles`, for tiles whose work is interleaved. `steps` yields None after each step, and last the results.

    Each round takes up one more tile. Then for each of `turns`, it runs a step of the tile of that many rounds ago.
    """
    totals: list[Any] = []
    by_age: deque[tuple[slice, Iterator[Any]] | None] = deque([None] * (max(turns) + 1), max(turns) + 1)

    def step(span: slice, running: Iterator[Any]) -> None:
        if (results := next(running)) is not None and len(tiles) == 1:
            totals.extend(results)
        elif results is not None:
            _write(totals, length, span, results)

    for tile in itertools.chain(tiles, [None] * max(turns)):
        if tile is None:
            by_age.appendleft(None)
        else:
            own = inputs if len(tiles) == 1 else [_read(each, length, tile.span) for each in inputs]
            by_age.appendleft((tile.span, steps(tile, *own)))
        for started in filter(None, map(by_age.__getitem__, turns)):
            step(*started)
    return totals


def leaves(inputs: Sequence[Tensor], needs_grad: Sequence[bool]) -> list[Tensor]:
    return [each.detach().requires_grad_(needed) for each, needed in zip(inputs, needs_grad, strict=True)]


def _read(tensor: Tensor | None, length: int, span: slice) -> Tensor | None:
    if tensor is None:
        return None
    return tensor[span] if len(tensor) == length else tensor.unflatten(0, (-1, length))[:, span].flatten(0, 1)


def _write(totals: list[Any], length: int, span: slice, results: Sequence[Any]) -> None:
    rows = len(range(length)[span])
    if not totals:
        totals += [None if x is None else x.new_empty(len(x) // rows * length, *x.shape[1:]) for x in results]
    for total, result in zip(totals, results, strict=True):
        if total is not None and len(total) == length:
            total[span] = result
        elif total is not None:
            total.unflatten(0, (-1, length))[:, span] = result.unflatten(0, (-1, rows))
