"""The loop over tiles of rows, which serves a tiled module's forward pass and its backward pass alike."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor


class Span(Protocol):
    @property
    def span(self) -> slice: ...


Tile = TypeVar("Tile", bound=Span, covariant=True)


class Tiles(Protocol[Tile]):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Tile]: ...


def by_tiles(
    tiles: Tiles[Span], run: Callable[..., Sequence[Any]], inputs: Sequence[Tensor], like: Sequence[Tensor | None]
) -> list[Any]:
    """Calls `run(tile, *its rows of the inputs)`, and writes the results to that tile's rows of tensors `like` these.

    A single tile's results are returned as they are, with their graph.
    """
    if len(tiles) == 1:
        (tile,) = tiles
        return list(run(tile, *inputs))
    totals = [None if each is None else torch.empty_like(each) for each in like]
    for tile in tiles:
        _write(totals, tile.span, run(tile, *(each[tile.span] for each in inputs)))
    return totals


def leaves(inputs: Sequence[Tensor], needs_grad: Sequence[bool]) -> list[Tensor]:
    return [each.detach().requires_grad_(needed) for each, needed in zip(inputs, needs_grad, strict=True)]


def _write(totals: Sequence[Tensor | None], span: slice, results: Sequence[Any]) -> None:
    for total, result in zip(totals, results, strict=True):
        if total is not None:
            total[span] = result
