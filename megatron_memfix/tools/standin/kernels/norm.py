"""LayerNorm and RMSNorm."""

from typing import Any

import torch
from torch import Tensor

from . import compiled, kernel, wide


def _norm_shapes(x_TD: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    dtype = torch.promote_types(x_TD.dtype, torch.float32)
    centred = rest[1] is not None
    return (
        torch.empty_like(x_TD),
        x_TD.new_empty(len(x_TD) * centred, dtype=dtype),
        x_TD.new_empty(len(x_TD), dtype=dtype),
    )


@kernel(_norm_shapes, on_card=compiled)
def norm_forward(
    x_TD: Tensor, weight_D: Tensor, bias_D: Tensor | None, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """LayerNorm, or RMSNorm when there is no bias. Also returns each row's mean (if any) and inverse deviation."""
    centred_TD = wide(x_TD)
    mean_T = centred_TD.new_empty(0)
    if bias_D is not None:
        mean_T = centred_TD.mean(1)
        centred_TD = centred_TD - mean_T[:, None]
    scale_T = (centred_TD.square().mean(1) + eps).rsqrt()
    out_TD = centred_TD * scale_T[:, None] * (wide(weight_D) + zero_centered)
    return (out_TD if bias_D is None else out_TD + bias_D).to(x_TD.dtype), mean_T, scale_T


@kernel(lambda grad, x, weight, *rest: tuple(map(torch.empty_like, (x, weight, weight))), on_card=compiled)
def norm_backward(
    grad_TD: Tensor, x_TD: Tensor, weight_D: Tensor, mean_T: Tensor, scale_T: Tensor, zero_centered: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the input, the weight and the bias."""
    grad_TD = wide(grad_TD)
    unit_TD = (wide(x_TD) - mean_T[:, None] if len(mean_T) else wide(x_TD)) * scale_T[:, None]
    scaled_TD = grad_TD * (wide(weight_D) + zero_centered)
    dx_TD = scaled_TD - unit_TD * (scaled_TD * unit_TD).mean(1, keepdim=True)
    if len(mean_T):
        dx_TD -= scaled_TD.mean(1, keepdim=True)
    dweight_D, dbias_D = (grad_TD * unit_TD).sum(0), grad_TD.sum(0)
    return (dx_TD * scale_T[:, None]).to(x_TD.dtype), dweight_D.to(weight_D.dtype), dbias_D.to(weight_D.dtype)
