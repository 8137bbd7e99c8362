"""The fused rotary embedding, which keeps only its angles."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .attention import zigzag_positions
from .base import refuse
from .kernels import kernel, wide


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


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, freqs: Tensor, bounds: Tensor | None, cp: list[int], interleaved: bool) -> Tensor:
        ctx.save_for_backward(freqs, bounds)
        ctx.options = cp, interleaved
        return rope(x, freqs, bounds, cp, interleaved, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return rope(grad, *ctx.saved_tensors, *ctx.options, True), None, None, None, None


def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor:
    refuse(bshd=tensor_format == "bshd", start_positions=start_positions is not None)
    return _Rope.apply(t, freqs.float(), cu_seqlens, [cp_rank, cp_size], interleaved)
