"""The output head and its loss, a chunk of labelled tokens at a time, so that [tokens, vocabulary] never exists.

A token's loss depends on its own hidden state alone, so the hidden gradient can be formed beside the loss and scaled
later: a frozen head takes two GEMMs. The weight gradient mixes tokens, each with a factor that only backward knows,
so a trained head makes its logits again: four GEMMs, and three for the one chunk whose logits are kept.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_memfix.kernels.accumulation import will_accumulate
from megatron_memfix.kernels.cross_entropy import (
    loss_from_statistics,
    softmax_gradient_,
    softmax_statistics,
    statistics_dtype,
)
from megatron_memfix.kernels.labelled_rows import Chunk, LabelledRows
from megatron_memfix.kernels.weight_gradient import add_weight_gradient_

# A frozen head's gradient is formed before the loss scale is known, and most of a large vocabulary's probabilities
# are below fp16's range. This lifts them into it, and cannot overflow while the weights are under 32.
FP16_LIFT = 1024.0


def linear_cross_entropy(
    hidden_TD: Tensor,
    weight_VD: Tensor,
    labels_T: Tensor,
    *,
    chunk_tokens: int,
    group: dist.ProcessGroup | None = None,
    sequence_parallel: bool = False,
) -> Tensor:
    """The cross entropy of `hidden @ weight.T` for each token, in fp32, and zero where the label is -100.

    `weight_VD` is this rank's shard of the vocabulary in `group`. Every rank passes all T labels, gets all T losses,
    and must send the same gradient back. With `sequence_parallel`, `hidden_TD` is only this rank's contiguous part
    of the sequence. Either way its gradient comes back summed over the group.

    If the weight has a `main_grad` that backward would add to, it is added to at once, and autograd gets a sparse zero.
    """
    parts = group.size() if group is not None and sequence_parallel else 1
    _check(hidden_TD, weight_VD, labels_T, chunk_tokens, parts)
    rows = LabelledRows(labels_T, len(weight_VD), chunk_tokens, group, sequence_parallel)
    if torch.is_grad_enabled() and weight_VD.requires_grad:
        return _TrainedHead.apply(hidden_TD, weight_VD, rows)
    if torch.is_grad_enabled() and hidden_TD.requires_grad:
        return _FrozenHead.apply(hidden_TD, weight_VD, rows)
    stats_N3 = _empty_statistics(hidden_TD, rows)
    for chunk in rows.chunks:
        _score(hidden_TD, weight_VD, rows, chunk, stats_N3)
    return rows.spread_loss(loss_from_statistics(stats_N3))


class _FrozenHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden_TD: Tensor, weight_VD: Tensor, rows: LabelledRows) -> Tensor:
        ctx.rows, ctx.lift = rows, FP16_LIFT if hidden_TD.dtype == torch.float16 else 1.0
        stats_N3 = _empty_statistics(hidden_TD, rows)
        lift_N = stats_N3.new_full((len(stats_N3),), ctx.lift)
        grad_MD = hidden_TD.new_empty(rows.num_held, hidden_TD.shape[1])
        for chunk in rows.chunks:
            logits_CV = _score(hidden_TD, weight_VD, rows, chunk, stats_N3)
            softmax_gradient_(logits_CV, rows.columns_N[chunk.span], stats_N3[chunk.span], lift_N[chunk.span])
            rows.reduce_hidden_gradient(logits_CV, weight_VD, chunk, grad_MD)
            del logits_CV  # before the next chunk's are made
        ctx.save_for_backward(grad_MD)
        return rows.spread_loss(loss_from_statistics(stats_N3))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_T: Tensor) -> tuple[Tensor, None, None]:
        (grad_MD,) = ctx.saved_tensors
        return ctx.rows.spread_gradient(grad_MD, grad_T / ctx.lift), None, None


class _TrainedHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden_TD: Tensor, weight_VD: Tensor, rows: LabelledRows) -> Tensor:
        # Saved-tensor hooks may hand the weight back without its attributes.
        ctx.rows, ctx.weight, ctx.first_logits = rows, weight_VD, []
        stats_N3 = _empty_statistics(hidden_TD, rows)
        for chunk in reversed(rows.chunks):  # to end with the logits that backward starts with
            ctx.first_logits.clear()
            ctx.first_logits.append(_score(hidden_TD, weight_VD, rows, chunk, stats_N3))
        ctx.save_for_backward(hidden_TD, weight_VD, stats_N3)
        return rows.spread_loss(loss_from_statistics(stats_N3))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_T: Tensor) -> tuple[Tensor | None, Tensor, None]:
        hidden_TD, weight_VD, stats_N3 = ctx.saved_tensors
        rows: LabelledRows = ctx.rows
        grad_N = grad_T[rows.positions_N]
        grad_MD = hidden_TD.new_empty(rows.num_held, hidden_TD.shape[1]) if ctx.needs_input_grad[0] else None
        main_grad_VD = getattr(ctx.weight, "main_grad", None) if will_accumulate(ctx.weight) else None
        total_VD = _weight_gradient_total(weight_VD, main_grad_VD, len(rows.chunks))
        for chunk in rows.chunks:
            hidden_CD = rows.fetch(hidden_TD, chunk)
            logits_CV = ctx.first_logits.pop() if ctx.first_logits else _logits(hidden_CD, weight_VD)
            softmax_gradient_(logits_CV, rows.columns_N[chunk.span], stats_N3[chunk.span], grad_N[chunk.span])
            if grad_MD is not None:
                rows.reduce_hidden_gradient(logits_CV, weight_VD, chunk, grad_MD)
            add_weight_gradient_(logits_CV, hidden_CD, total_VD)
            del logits_CV
        grad_TD = None if grad_MD is None else rows.spread_gradient(grad_MD)
        return grad_TD, _hand_over(total_VD, weight_VD, main_grad_VD), None


def _logits(hidden_CD: Tensor, weight_VD: Tensor) -> Tensor:
    # `out` opts out of autocast, which would give forward and backward different logits.
    return torch.mm(hidden_CD, weight_VD.T, out=hidden_CD.new_empty(len(hidden_CD), len(weight_VD)))


def _score(hidden_TD: Tensor, weight_VD: Tensor, rows: LabelledRows, chunk: Chunk, stats_N3: Tensor) -> Tensor:
    """Fill in the chunk's softmax statistics, and return its logits."""
    logits_CV = _logits(rows.fetch(hidden_TD, chunk), weight_VD)
    stats_N3[chunk.span] = rows.merge(softmax_statistics(logits_CV, rows.columns_N[chunk.span]))
    return logits_CV


def _empty_statistics(hidden_TD: Tensor, rows: LabelledRows) -> Tensor:
    return hidden_TD.new_empty(len(rows.positions_N), 3, dtype=statistics_dtype(hidden_TD.dtype))


def _weight_gradient_total(weight_VD: Tensor, main_grad_VD: Tensor | None, chunks: int) -> Tensor:
    """Where the chunks' gradients add up. A 16-bit total would be rounded once a chunk, so it serves for one only."""
    dtype = statistics_dtype(weight_VD.dtype) if chunks > 1 else weight_VD.dtype
    if main_grad_VD is not None and main_grad_VD.dtype in (dtype, torch.float32):
        return main_grad_VD
    return weight_VD.new_zeros(weight_VD.shape, dtype=dtype)


def _hand_over(total_VD: Tensor, weight_VD: Tensor, main_grad_VD: Tensor | None) -> Tensor:
    """The weight's gradient as autograd sees it.

    Megatron's DDP hook needs a gradient to be there, and adds it to `main_grad` unless `grad_added_to_main_grad` is
    set. Setting that would also drop a tied embedding's gradient, and that of a later micro-batch on the stock path.
    A zero is right in every case, and autograd would make a dense [V, D] copy of any zero but a sparse one.
    """
    if main_grad_VD is None:
        return total_VD.to(weight_VD.dtype)
    if total_VD is not main_grad_VD:
        main_grad_VD.add_(total_VD)
    return torch.zeros(weight_VD.shape, dtype=weight_VD.dtype, device=weight_VD.device, layout=torch.sparse_coo)


def _check(hidden_TD: Tensor, weight_VD: Tensor, labels_T: Tensor, chunk_tokens: int, parts: int) -> None:
    if hidden_TD.dim() != 2 or weight_VD.dim() != 2 or hidden_TD.shape[1] != weight_VD.shape[1] or not len(weight_VD):
        raise ValueError(
            f"expected hidden [tokens, D] and weight [vocabulary, D], not {list(hidden_TD.shape)} "
            f"and {list(weight_VD.shape)}"
        )
    if hidden_TD.dtype != weight_VD.dtype:
        raise ValueError(f"hidden is {hidden_TD.dtype} but the weight is {weight_VD.dtype}: cast one to the other")
    if labels_T.dtype not in (torch.int32, torch.int64) or labels_T.shape != (len(hidden_TD) * parts,):
        raise ValueError(
            f"expected {len(hidden_TD) * parts} integer labels, one for each token of the whole sequence, "
            f"not {labels_T.dtype} {list(labels_T.shape)}"
        )
    if chunk_tokens < 1:
        raise ValueError(f"chunk_tokens must be at least 1, not {chunk_tokens}")
