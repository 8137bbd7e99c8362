"""The fused permutations of `--moe_permute_fusion`, with Transformer Engine's row map and its rough edges.

The row map is int32, [tokens, 2 * experts + 1]: a token's permuted rows, the experts they go to, and how many they are.
An empty input is handed back as it came, whatever `restore_shape` says, and a gradient for the probabilities is made
only if the tokens need one too.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .base import refuse
from .kernels import kernel, wide

# Set for versions before 2.9, whose offsets are 32-bit.
element_limit: int | None = None


def _check_offsets(*tensors: Tensor) -> None:
    if element_limit and (elements := max(tensor.numel() for tensor in tensors)) >= element_limit:
        raise RuntimeError(f"illegal memory access: Transformer Engine before 2.9 cannot permute {elements} elements")


@kernel(lambda routing: routing.new_empty(len(routing), 2 * routing.shape[1] + 1, dtype=torch.int32))
def make_row_map(routing_TE: Tensor) -> Tensor:
    routed_TE = routing_TE.bool()
    row_TE = (routed_TE.t().flatten().cumsum(0) - 1).view(routed_TE.shape[::-1]).t()
    experts_TE = routed_TE.logical_not().to(torch.uint8).argsort(dim=1, stable=True)
    return torch.cat((row_TE.gather(1, experts_TE), experts_TE, routed_TE.sum(1, keepdim=True)), 1).int()


def _pairs(row_map: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The token and the expert of each of the `count` permuted rows."""
    experts = row_map.shape[1] // 2
    token_R, slot_R = (torch.arange(experts) < row_map[:, -1:]).nonzero(as_tuple=True)
    if len(token_R) != count:
        raise RuntimeError(f"the routing map selects {len(token_R)} rows, and the permuted tensor has {count}")
    order_R = row_map[token_R, slot_R].argsort()
    return token_R[order_R], row_map[token_R, experts + slot_R][order_R].long()


@kernel(lambda x, row_map, count, weights: x.new_empty(count, x.shape[1]))
def permute_rows(x_TD: Tensor, row_map: Tensor, count: int, weights_TE: Tensor | None) -> Tensor:
    token_R, expert_R = _pairs(row_map, count)
    return x_TD[token_R] if weights_TE is None else (x_TD[token_R] * weights_TE[token_R, expert_R, None]).to(x_TD.dtype)


@kernel(lambda x, row_map, weights: x.new_empty(len(row_map), x.shape[1]))
def unpermute_rows(x_RD: Tensor, row_map: Tensor, weights_TE: Tensor | None) -> Tensor:
    token_R, expert_R = _pairs(row_map, len(x_RD))
    terms_RD = wide(x_RD) if weights_TE is None else wide(x_RD) * weights_TE[token_R, expert_R, None]
    return terms_RD.new_zeros(len(row_map), x_RD.shape[1]).index_add_(0, token_R, terms_RD).to(x_RD.dtype)


@kernel(lambda probs, row_map, count: probs.new_empty(count))
def permute_probs(probs_TE: Tensor, row_map: Tensor, count: int) -> Tensor:
    return probs_TE[_pairs(row_map, count)]


@kernel(lambda probs, row_map: probs.new_empty(len(row_map), row_map.shape[1] // 2))
def unpermute_probs(probs_R: Tensor, row_map: Tensor) -> Tensor:
    return probs_R.new_zeros(len(row_map), row_map.shape[1] // 2).index_put_(_pairs(row_map, len(probs_R)), probs_R)


@kernel(lambda grad, x, row_map, weights: torch.empty_like(weights))
def merging_probs_gradient(grad_TD: Tensor, x_RD: Tensor, row_map: Tensor, weights_TE: Tensor) -> Tensor:
    token_R, expert_R = _pairs(row_map, len(x_RD))
    products_R = (wide(grad_TD[token_R]) * x_RD).sum(1).to(weights_TE.dtype)
    return torch.zeros_like(weights_TE).index_put_((token_R, expert_R), products_R)


@kernel(lambda sizes, order, count: sizes.new_empty(count, dtype=torch.int32))
def make_chunk_map(sizes: Tensor, order: Tensor, count: int) -> Tensor:
    chunks = torch.arange(count, dtype=torch.int32).split(sizes.tolist())
    return torch.cat([chunks[index] for index in order.tolist()])


@kernel(lambda x, *rest: x.new_empty(x.shape))
def sort_rows(x: Tensor, source_R: Tensor, inverse: bool) -> Tensor:
    return x[source_R.argsort() if inverse else source_R]


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_TD: Tensor, probs_TE: Tensor | None, routing_TE: Tensor, count: int) -> tuple[Any, ...]:
        if not x_TD.numel():
            ctx.probs = probs_TE
            return x_TD, x_TD.new_empty(0, dtype=torch.float32), x_TD.new_empty(0, dtype=torch.float32)
        row_map = make_row_map(routing_TE)
        out_RD = permute_rows(x_TD, row_map, count, None)
        _check_offsets(out_RD)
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
        _check_offsets(x_RD)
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
        _check_offsets(x_RD)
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
