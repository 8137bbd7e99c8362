"""What an operator costs beyond its results."""

import math
from typing import Any

import torch
from torch._ops import OpOverload

aten = torch.ops.aten

_LEFT_MATRIX = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.addmm_: 1, aten.baddbmm: 1, aten.baddbmm_: 1}


def flops(op: OpOverload, args: tuple, result: Any) -> int:
    """Of matrix products and forward convolutions. Attention's are not counted."""
    if (position := _LEFT_MATRIX.get(op.overloadpacket)) is not None:
        return 2 * result.numel() * args[position].shape[-1]
    if op is aten.convolution.default:
        return 2 * result.numel() * math.prod(args[1].shape[1:])
    return 0


def workspace(op: OpOverload, args: tuple) -> int:
    """Bytes that the CUDA kernel takes for itself, where they grow with the sequence."""
    if op.overloadpacket in (aten.masked_scatter, aten.masked_scatter_):
        # An int64 prefix sum over the broadcast mask, and a contiguous copy of that mask.
        target, mask = args[:2]
        return target.numel() * (8 + (mask.shape != target.shape or not mask.is_contiguous()))
    return 0
