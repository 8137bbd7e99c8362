"""The loop over tiles of rows, which serves a tiled module's forward pass and its backward pass alike.

Tiles cut the `length` rows that this rank holds. Under sequence parallelism, a tensor may instead have been gathered
over the TP ranks. A tile's rows in it are then one run from each rank's part.
"""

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
