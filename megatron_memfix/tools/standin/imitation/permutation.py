"""The fused permutations of `--moe_permute_fusion`, with Transformer Engine's row map and its rough edges.

An empty input is handed back as it came, whatever `restore_shape` says, and a gradient for the probabilities is made
only if the tokens need one too.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..kernels.permutation import (
    make_chunk_map,
    make_row_map,
    merging_probs_gradient,
    permute_probs,
    permute_rows,
    sort_rows,
    unpermute_probs,
    unpermute_rows,
)
from ..modules import refuse


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_TD: Tensor, probs_TE: Tensor | None, routing_TE: Tensor, count: int) -> tuple[Any, ...]:
        if not x_TD.numel():
            ctx.probs = probs_TE
            return x_TD, x_TD.new_empty(0, dtype=torch.float32), x_TD.new_empty(0, dtype=torch.float32)
        row_map = make_row_map(routing_TE)
        out_RD = permute_rows(x_TD, row_map, count, None)
        ctx.save_for_backward(row_map)
        return out_RD, None if probs_TE is None else permute_probs(probs_TE, row_map, count), row_map

    @staticmethod
    def backward(ctx: Any, grad_RD: Tensor, probs_grad_R: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        if not grad_RD.numel():
            return grad_RD, ctx.probs, None, None
        if not ctx.needs_input_grad[0]:
            return None, None, None, None
        (row_map,) = ctx.saved_tensors
        dprobs_TE = unpermute_probs(probs_grad_R, row_map) if ctx.needs_input_grad[1] else None
        return unpermute_rows(grad_RD, row_map, None), dprobs_TE, None, None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_RD: Tensor, weights_TE: Tensor | None, row_map: Tensor) -> Tensor:
        if not x_RD.numel():
            ctx.weights = weights_TE
            return x_RD
        ctx.save_for_backward(None if weights_TE is None else x_RD, weights_TE, row_map)
        ctx.count = len(x_RD)
        return unpermute_rows(x_RD, row_map, weights_TE)

    @staticmethod
    def backward(ctx: Any, grad_TD: Tensor) -> tuple[Tensor | None, ...]:
        if not grad_TD.numel():
            return grad_TD, ctx.weights, None
        if not ctx.needs_input_grad[0]:
            return None, None, None
        x_RD, weights_TE, row_map = ctx.saved_tensors
        dweights_TE = merging_probs_gradient(grad_TD, x_RD, row_map, weights_TE) if ctx.needs_input_grad[1] else None
        return permute_rows(grad_TD, row_map, ctx.count, weights_TE), dweights_TE, None


class _SortChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_RD: Tensor, probs_R: Tensor | None, sizes: Tensor, order: Tensor) -> tuple[Any, Any]:
        if not x_RD.numel():
            return x_RD, probs_R
        source_R = make_chunk_map(sizes, order, len(x_RD))
        ctx.save_for_backward(source_R)
        return sort_rows(x_RD, source_R, False), None if probs_R is None else sort_rows(probs_R, source_R, False)

    @staticmethod
    def backward(ctx: Any, grad_RD: Tensor, probs_grad_R: Tensor) -> tuple[Tensor | None, ...]:
        if not grad_RD.numel():
            return grad_RD, probs_grad_R, None, None
        if not ctx.needs_input_grad[0]:
            return None, None, None, None
        (source_R,) = ctx.saved_tensors
        dprobs_R = sort_rows(probs_grad_R, source_R, True) if ctx.needs_input_grad[1] else None
        return sort_rows(grad_RD, source_R, True), dprobs_R, None, None


def moe_permute(inp: Tensor, routing_map: Tensor, num_out_tokens: int = -1) -> tuple[Tensor, Tensor]:
    out, _, row_map = _Permute.apply(inp, None, routing_map, int(num_out_tokens))
    return out, row_map


def moe_permute_with_probs(inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int = -1) -> Any:
    return _Permute.apply(inp, probs, routing_map, int(num_out_tokens))


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: torch.Size | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    refuse(pad_offsets=pad_offsets is not None)
    if inp.numel() and (restore_shape or inp.shape)[0] != len(row_id_map):
        raise RuntimeError(f"the row map is for {len(row_id_map)} tokens, and restore_shape is {restore_shape}")
    return _Unpermute.apply(inp, merging_probs, row_id_map)


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    return _SortChunks.apply(inp, None, split_sizes, sorted_index)[0]


def moe_sort_chunks_by_index_with_probs(inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Any:
    return _SortChunks.apply(inp, probs, split_sizes, sorted_index)
