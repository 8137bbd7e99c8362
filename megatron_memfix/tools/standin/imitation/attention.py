"""`DotProductAttention`, which like flash attention keeps Q, K, V, the output and one number a row and head.

With context parallelism each rank holds two chunks of every sequence, in zigzag order. Keys and values are gathered
in forward and again in backward, as with Transformer Engine's `cp_comm_type="all_gather"`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..kernels import kernel, wide
from ..kernels.rope import zigzag_positions
from ..modules import refuse
from .base import TransformerEngineBaseModule, all_gather, reduce_scatter

QUERY_BLOCK = 256


def _scores(
    q: Tensor, k: Tensor, bounds: Tensor | None, hidden: Tensor | None, window: list[int], cp: list[int], scale: float
) -> Iterator[tuple[slice, Tensor]]:
    """The masked scores, a block of queries at a time. `q` is [B, S, groups, heads a group, D]."""
    edges = [0, k.shape[1]] if bounds is None else bounds.tolist()
    if edges[-1] != k.shape[1]:
        raise RuntimeError(f"cu_seqlens ends at {edges[-1]}, and there are {k.shape[1]} keys")
    query_at = zigzag_positions(edges, *cp)
    key_at = torch.cat([zigzag_positions(edges, rank, cp[1]) for rank in range(cp[1])])
    query_of, key_of = (torch.bucketize(at, torch.tensor(edges), right=True) for at in (query_at, key_at))
    for start in range(0, q.shape[1], QUERY_BLOCK):
        block = slice(start, start + QUERY_BLOCK)
        ahead_QK = key_at - query_at[block, None]
        masked = query_of[block, None] != key_of
        if window[0] >= 0:
            masked |= ahead_QK < -window[0]
        if window[1] >= 0:
            masked |= ahead_QK > window[1]
        if hidden is not None:
            masked = masked | hidden.expand(-1, -1, q.shape[1], -1)[:, :, None, block]
        scores = torch.einsum("bqghd,bkgd->bghqk", q[:, block] * scale, k)
        yield block, scores.masked_fill_(masked, torch.finfo(scores.dtype).min)


def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(
        q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float)
    )


@kernel(_forward_shapes)
def attention_forward(
    q_BSHD: Tensor,
    k_BSGD: Tensor,
    v_BSGE: Tensor,
    bounds: Tensor | None,
    hidden: Tensor | None,
    window: list[int],
    cp: list[int],
    scale: float,
) -> tuple[Tensor, Tensor]:
    """`window` is how far a query sees behind and ahead (-1: no limit), and `cp` this rank and the number of ranks."""
    out_BSHE, logsumexp_BSH = _forward_shapes(q_BSHD, k_BSGD, v_BSGE)
    q, k, v = wide(q_BSHD).unflatten(2, (k_BSGD.shape[2], -1)), wide(k_BSGD), wide(v_BSGE)
    for block, scores in _scores(q, k, bounds, hidden, window, cp, scale):
        logsumexp_BSH[:, block] = scores.logsumexp(-1).flatten(1, 2).transpose(1, 2)
        out_BSHE[:, block] = torch.einsum("bghqk,bkge->bqghe", scores.softmax(-1), v).flatten(2, 3)
    return out_BSHE, logsumexp_BSH


@kernel(lambda grad, q, k, v, *rest: tuple(t.new_empty(t.shape) for t in (q, k, v)))
def attention_backward(
    grad_BSHE: Tensor,
    q_BSHD: Tensor,
    k_BSGD: Tensor,
    v_BSGE: Tensor,
    out_BSHE: Tensor,
    bounds: Tensor | None,
    hidden: Tensor | None,
    window: list[int],
    cp: list[int],
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    grad, q, out = (wide(t).unflatten(2, (k_BSGD.shape[2], -1)) for t in (grad_BSHE, q_BSHD, out_BSHE))
    k, v = wide(k_BSGD), wide(v_BSGE)
    dq, dk, dv = (t.new_zeros(t.shape) for t in (q, k, v))
    for block, scores in _scores(q, k, bounds, hidden, window, cp, scale):
        probs = scores.softmax(-1)
        dv += torch.einsum("bghqk,bqghe->bkge", probs, grad[:, block])
        dscores = torch.einsum("bqghe,bkge->bghqk", grad[:, block], v)
        dscores.sub_(torch.einsum("bqghe,bqghe->bghq", grad[:, block], out[:, block])[..., None]).mul_(probs)
        dq[:, block] = scale * torch.einsum("bghqk,bkgd->bqghd", dscores, k)
        dk += scale * torch.einsum("bghqk,bqghd->bkgd", dscores, q[:, block])
    return dq.flatten(2, 3).to(q_BSHD.dtype), dk.to(k_BSGD.dtype), dv.to(v_BSGE.dtype)


def _along_sequence(collective: Any, x_BSx: Tensor, group: Any) -> Tensor:
    return x_BSx if group is None else collective(x_BSx.transpose(0, 1), group).transpose(0, 1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bounds: Any, hidden: Any, window: Any, group: Any, scale: float
    ) -> Tensor:
        ctx.group, ctx.options = group, (window, [0, 1] if group is None else [group.rank(), group.size()], scale)
        keys, values = (_along_sequence(all_gather, t, group) for t in (k, v))
        out, logsumexp = attention_forward(q, keys, values, bounds, hidden, *ctx.options)
        ctx.save_for_backward(q, k, v, out, logsumexp, bounds, hidden)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, _, bounds, hidden = ctx.saved_tensors
        keys, values = (_along_sequence(all_gather, t, ctx.group) for t in (k, v))
        dq, *dkv = attention_backward(grad, q, keys, values, out, bounds, hidden, *ctx.options)
        return dq, *(_along_sequence(reduce_scatter, t, ctx.group) for t in dkv), *[None] * 5


class DotProductAttention(TransformerEngineBaseModule):
    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
        cp_group: Any = None,
        cp_comm_type: str = "p2p",
        **placement: Any,
    ) -> None:
        super().__init__()
        refuse(attention_dropout=attention_dropout, attention_sinks=softmax_type != "vanilla", qk_clip=return_max_logit)
        self.qkv_format, self.attn_mask_type, self.window_size = qkv_format, attn_mask_type, window_size
        self.cp_group, self.cp_comm_type = cp_group, cp_comm_type
        self.softmax_scale = softmax_scale or (kv_channels if isinstance(kv_channels, int) else kv_channels[0]) ** -0.5

    def set_context_parallel_group(
        self, cp_group: Any, cp_global_ranks: Any, cp_stream: Any, cp_comm_type: str
    ) -> None:
        self.cp_group, self.cp_comm_type = cp_group, cp_comm_type

    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        attention_mask: Tensor | None = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        attn_mask_type: str | None = None,
        core_attention_bias: Tensor | None = None,
        **hints: Any,
    ) -> Tensor:
        layout, kind = qkv_format or self.qkv_format, attn_mask_type or self.attn_mask_type
        refuse(attention_bias=core_attention_bias is not None, bshd=layout == "bshd")
        if not query_layer.dtype == key_layer.dtype == value_layer.dtype:
            raise AssertionError("queries, keys and values must have the same data type")
        behind, ahead = self.window_size or (-1, -1)
        window, inputs = [behind, 0 if "causal" in kind else ahead], (query_layer, key_layer, value_layer)
        if layout == "thd":
            bounds = cu_seqlens_q if cu_seqlens_q_padded is None else cu_seqlens_q_padded
            if bounds is None or bounds.dtype != torch.int32:
                raise AssertionError("the thd layout needs cu_seqlens, as int32")
            out = _Attention.apply(*(t[None] for t in inputs), bounds, None, window, self.cp_group, self.softmax_scale)
            return out.squeeze(0).flatten(1)
        hidden = attention_mask if "padding" in kind or kind == "arbitrary" else None
        batch_first = (t.transpose(0, 1).contiguous() for t in inputs)
        out = _Attention.apply(*batch_first, None, hidden, window, self.cp_group, self.softmax_scale)
        return out.flatten(2).transpose(0, 1).contiguous()


class SplitAlongDim:
    """TE's own function only saves a concatenation in backward, when the gradients happen to be adjacent."""

    @staticmethod
    def apply(x: Tensor, dim: int, sizes: int | list[int]) -> tuple[Tensor, ...]:
        return torch.split(x, sizes, dim)
