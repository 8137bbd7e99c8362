"""The fused rotary embedding, which keeps only its angles."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..kernels.rope import rope
from ..modules import refuse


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
