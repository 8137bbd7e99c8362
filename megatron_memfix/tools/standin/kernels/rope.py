"""The fused rotary embedding, and the order in which context parallelism deals tokens out."""

import itertools

import torch
from torch import Tensor

from . import kernel, wide


def zigzag_positions(bounds: list[int], cp_rank: int, cp_size: int) -> Tensor:
    """Where the tokens that one rank holds lie in the whole packed sequence."""
    pieces = []
    for start, end in itertools.pairwise(bounds):
        if cp_size == 1:
            pieces.append(torch.arange(start, end))
            continue
        if (end - start) % (2 * cp_size):
            raise RuntimeError(f"a sequence of {end - start} tokens cannot be cut into {2 * cp_size} chunks")
        pieces.append(torch.arange(start, end).view(2 * cp_size, -1)[[cp_rank, -1 - cp_rank]].flatten())
    return torch.cat(pieces)


def _turned(x: Tensor, interleaved: bool) -> Tensor:
    if interleaved:
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


@kernel(lambda x, *rest: x.new_empty(x.shape))
def rope(x: Tensor, freqs: Tensor, bounds: Tensor | None, cp: list[int], interleaved: bool, transpose: bool) -> Tensor:
    edges = [0, len(x) * cp[1]] if bounds is None else bounds.tolist()
    at, starts = zigzag_positions(edges, *cp), torch.tensor(edges)
    angles = freqs[at - starts[torch.bucketize(at, starts, right=True) - 1]].view(len(x), *[1] * (x.dim() - 2), -1)
    head, tail = wide(x[..., : angles.shape[-1]]), x[..., angles.shape[-1] :]
    turned = -_turned(head * angles.sin(), interleaved) if transpose else _turned(head, interleaved) * angles.sin()
    return torch.cat(((head * angles.cos() + turned).to(x.dtype), tail), -1)
