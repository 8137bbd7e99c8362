"""`RMSNorm` and `LayerNorm`: they keep their input and one or two numbers a row."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..kernels import rows
from ..kernels.norm import norm_backward, norm_forward
from .base import TransformerEngineBaseModule, clear_tensor_data, unpack_once


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, module: Any) -> Tensor:
        x_TD = rows(x.contiguous().to(weight.dtype))
        out_TD, mean_T, scale_T = norm_forward(x_TD, weight, bias, module.eps, module.zero_centered_gamma)
        ctx.save_for_backward(x_TD, mean_T, scale_T)
        ctx.module = module
        return out_TD.view(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_TD, mean_T, scale_T = unpack_once(ctx)
        weight, zero_centered = ctx.module.weight, ctx.module.zero_centered_gamma
        dx_TD, dweight, dbias = norm_backward(rows(grad.contiguous()), x_TD, weight, mean_T, scale_T, zero_centered)
        clear_tensor_data(x_TD, mean_T, scale_T)
        return dx_TD.view(grad.shape), dweight, dbias if ctx.needs_input_grad[2] else None, None


def norm_parameter(size: Any, value: float, sequence_parallel: bool, **placement: Any) -> torch.nn.Parameter:
    parameter: Any = torch.nn.Parameter(torch.full((size,) if isinstance(size, int) else size, value, **placement))
    parameter.sequence_parallel = sequence_parallel
    return parameter


class _NormModule(torch.nn.Module):
    has_bias: bool
    get_extra_state = TransformerEngineBaseModule.get_extra_state
    set_extra_state = TransformerEngineBaseModule.set_extra_state

    def __init__(
        self,
        normalized_shape: Any = None,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        device: Any = "cuda",
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered_gamma, self.sequence_parallel = eps, zero_centered_gamma, sequence_parallel
        size, placement = normalized_shape or hidden_size, {"dtype": dtype or params_dtype, "device": device}
        self.weight = norm_parameter(size, float(not zero_centered_gamma), sequence_parallel, **placement)
        if self.has_bias:
            self.bias = norm_parameter(size, 0.0, sequence_parallel, **placement)

    def forward(self, x: Tensor) -> Tensor:
        return _Norm.apply(x, self.weight, self.bias if self.has_bias else None, self)


class RMSNorm(_NormModule):
    has_bias = False


class LayerNorm(_NormModule):
    has_bias = True
