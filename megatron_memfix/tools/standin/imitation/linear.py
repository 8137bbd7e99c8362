"""`Linear`, `LayerNormLinear` and `GroupedLinear`. Each saves, frees and returns what Transformer Engine's does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..kernels import rows
from ..kernels.gemm import gemm, matmul
from ..kernels.norm import norm_backward, norm_forward
from .base import Projection, all_gather, clear_tensor_data, reduce_scatter, unpack_once, weight_gradient
from .norm import norm_parameter


@dataclass
class _Call:
    """One call of a projection: its GEMMs, with the collectives of tensor parallelism around them."""

    weight: Any
    mode: str | None
    group: Any
    sequence_parallel: bool
    fused: bool
    is_first_microbatch: bool | None

    @classmethod
    def of(cls, module: Any, is_first_microbatch: bool | None) -> _Call:
        mode = module.parallel_mode if module.tp_size > 1 else None
        fused = module.fuse_wgrad_accumulation
        return cls(module.weight, mode, module.tp_group, module.sequence_parallel, fused, is_first_microbatch)

    def gathered(self, x: Tensor, when: str) -> Tensor:
        return all_gather(x, self.group) if self.mode == when and self.sequence_parallel else x

    def reduced(self, x: Tensor, when: str) -> Tensor:
        if self.mode == when and self.sequence_parallel:
            return reduce_scatter(x, self.group)
        if self.mode == when:
            dist.all_reduce(x, group=self.group)
        return x

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        out = self.reduced(matmul(self.gathered(x, "column"), self.weight.t()), "row")
        return out if bias is None else out.add_(bias)

    def backward(self, grad: Tensor, x: Any, weight: Tensor, needs: tuple[bool, ...]) -> tuple[Any, Any, Any]:
        """The gradients of the input, the weight and the bias, where `needs` asks for them."""
        grad = grad.contiguous()
        local_dbias = rows(grad).sum(0) if needs[2] else None
        grad = self.gathered(grad, "row")
        x = self.gathered(x, "column") if needs[1] else None
        dx = self.reduced(matmul(grad, weight), "column") if needs[0] else None
        if not needs[1]:
            return dx, None, local_dbias
        return dx, weight_gradient(grad, x, self.weight, weight, self.fused, self.is_first_microbatch), local_dbias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: _Call) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight, bias)
        ctx.call = call
        return call.forward(x, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, _ = unpack_once(ctx)
        return *ctx.call.backward(grad, x, weight, ctx.needs_input_grad), None


class Linear(Projection):
    weight: Tensor
    bias: Tensor

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(in_features, out_features, **options)
        self._add_weight_and_bias()

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        call = _Call.of(self, is_first_microbatch)
        out = _Linear.apply(self._checked(inp), self.weight, self.bias if self.apply_bias else None, call)
        return (out, self.bias) if self.return_bias else out


class _LayerNormLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, gamma: Tensor, beta: Any, call: _Call, module: Any
    ) -> Any:
        x_TD = rows(x)
        normed_TD, mean_T, scale_T = norm_forward(x_TD, gamma, beta, module.eps, module.zero_centered_gamma)
        out = call.forward(normed_TD.view(x.shape), bias)
        ctx.call, ctx.shape = call, x.shape
        ctx.zero_centered, ctx.returns_normed = module.zero_centered_gamma, module.return_layernorm_output
        kept_TD = normed_TD if weight.requires_grad or ctx.returns_normed else None
        ctx.save_for_backward(x_TD, weight, bias, gamma, kept_TD, mean_T, scale_T)
        return (out, normed_TD.view(x.shape)) if ctx.returns_normed else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *normed_grad: Tensor) -> tuple[Tensor | None, ...]:
        x_TD, weight, _, gamma, normed_TD, mean_T, scale_T = unpack_once(ctx)
        dnormed, dweight, dbias = ctx.call.backward(grad, normed_TD, weight, (True, *ctx.needs_input_grad[1:3]))
        if ctx.returns_normed:
            dnormed = dnormed + normed_grad[0]
        else:
            clear_tensor_data(normed_TD)
        dx_TD, dgamma, dbeta = norm_backward(rows(dnormed), x_TD, gamma, mean_T, scale_T, ctx.zero_centered)
        clear_tensor_data(mean_T, scale_T)
        return dx_TD.view(ctx.shape), dweight, dbias, dgamma, dbeta if ctx.needs_input_grad[4] else None, None, None


class LayerNormLinear(Projection):
    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        normalization: str = "LayerNorm",
        return_layernorm_output: bool = False,
        zero_centered_gamma: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, **options)
        self.eps, self.normalization, self.zero_centered_gamma = eps, normalization, zero_centered_gamma
        self.return_layernorm_output = return_layernorm_output

        def parameter(value: float) -> torch.nn.Parameter:
            return norm_parameter(self.in_features, value, self.sequence_parallel, **self._placement)

        self.layer_norm_weight = parameter(float(not zero_centered_gamma))
        self.layer_norm_bias = parameter(0.0) if normalization == "LayerNorm" else None
        self._add_weight_and_bias()

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        parameters = self.weight, self.bias if self.apply_bias else None, self.layer_norm_weight, self.layer_norm_bias
        out = _LayerNormLinear.apply(self._checked(inp), *parameters, _Call.of(self, is_first_microbatch), self)
        if self.return_bias:
            return (out[0], self.bias, out[1]) if self.return_layernorm_output else (out, self.bias)
        return out


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, splits: list[int], module: Any, first: bool | None, *parameters: Tensor) -> Tensor:
        weights, biases = parameters[: len(splits)], parameters[len(splits) :]
        pieces = rows(x).split(splits)
        out_TO = x.new_empty(sum(splits), module.out_features)
        for piece, weight, bias, target in zip(pieces, weights, biases, out_TO.split(splits), strict=True):
            gemm(target, piece, weight.t(), False)
            if module.apply_bias:
                target.add_(bias)
        # One view of the input for each expert: they share a storage, so it goes only when all of them have.
        ctx.save_for_backward(*(pieces if weights[0].requires_grad else [None] * len(splits)), *parameters)
        ctx.splits, ctx.module, ctx.first, ctx.weights, ctx.shape = splits, module, first, weights, x.shape
        return out_TO.view(*x.shape[:-1], module.out_features)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        count, saved = len(ctx.splits), unpack_once(ctx)
        pieces, weights = saved[:count], saved[count : 2 * count]
        grads = rows(grad.contiguous()).split(ctx.splits)
        dweights: list[Tensor | None] = [None] * count
        dx, dbiases = None, [None] * count
        if ctx.needs_input_grad[0]:
            dx = grad.new_empty(ctx.shape)
            for piece_grad, weight, target in zip(grads, weights, rows(dx).split(ctx.splits), strict=True):
                gemm(target, piece_grad, weight, False)
        if pieces[0] is not None:
            fused, operands = ctx.module.fuse_wgrad_accumulation, zip(grads, pieces, ctx.weights, weights, strict=True)
            dweights = [weight_gradient(*each, fused, ctx.first) for each in operands]
            clear_tensor_data(*pieces)
            if ctx.module.apply_bias:
                dbiases = [piece_grad.sum(0) for piece_grad in grads]
        return dx, None, None, None, *dweights, *dbiases


class GroupedLinear(Projection):
    def __init__(self, num_gemms: int, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(in_features, out_features, **options)
        self.num_gemms = num_gemms
        for index in range(num_gemms):
            self._add_weight_and_bias(str(index))

    def forward(self, inp: Tensor, m_splits: list[int], is_first_microbatch: bool | None = None) -> Any:
        if len(m_splits) != self.num_gemms:
            raise AssertionError(f"{len(m_splits)} splits for {self.num_gemms} GEMMs")
        weights, biases = ([getattr(self, f"{kind}{i}") for i in range(self.num_gemms)] for kind in ("weight", "bias"))
        out = _GroupedLinear.apply(self._checked(inp), list(m_splits), self, is_first_microbatch, *weights, *biases)
        return (out, biases) if self.return_bias else out
