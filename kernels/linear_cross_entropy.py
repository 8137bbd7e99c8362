"""The chunked head with a softmax cross entropy as its loss."""

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_memfix.kernels.chunked_head import FindMainGrad, chunked_head
from megatron_memfix.kernels.cross_entropy import (
    loss_from_statistics,
    softmax_gradient_,
    softmax_statistics,
    statistics_dtype,
)
from megatron_memfix.kernels.labelled_rows import Chunk, LabelledRows


def linear_cross_entropy(
    hidden_TD: Tensor,
    weight_VD: Tensor,
    labels_T: Tensor,
    *,
    chunk_tokens: int,
    group: dist.ProcessGroup | None = None,
    sequence_parallel: bool = False,
    find_main_grad: FindMainGrad | None = None,
) -> Tensor:
    """The cross entropy of `hidden @ weight.T` for each token, in fp32, and zero where the label is -100.

    `weight_VD` is this rank's shard of the vocabulary in `group`. Every rank passes all T labels, gets all T losses,
    and must send the same gradient back. With `sequence_parallel`, `hidden_TD` is only this rank's contiguous part
    of the sequence. Either way its gradient comes back summed over the group.

    If `find_main_grad` gives a buffer, the weight's gradient is added to it, and autograd gets a sparse zero.
    """
    parts = group.size() if group is not None and sequence_parallel else 1
    _check(hidden_TD, weight_VD, labels_T, chunk_tokens, parts)
    rows = LabelledRows(labels_T, len(weight_VD), chunk_tokens, group, sequence_parallel)
    return chunked_head(hidden_TD, weight_VD, rows, _CrossEntropy(rows, hidden_TD), find_main_grad)


class _CrossEntropy:
    def __init__(self, rows: LabelledRows, like: Tensor) -> None:
        self.rows = rows
        self.stats_N3 = like.new_empty(len(rows.positions_N), 3, dtype=statistics_dtype(like.dtype))

    def score(self, logits_CV: Tensor, chunk: Chunk) -> None:
        self.stats_N3[chunk.span] = self.rows.merge(softmax_statistics(logits_CV, self.rows.columns_N[chunk.span]))

    def gradient_(self, logits_CV: Tensor, chunk: Chunk, scale_C: Tensor) -> None:
        softmax_gradient_(logits_CV, self.rows.columns_N[chunk.span], self.stats_N3[chunk.span], scale_C)

    def per_row(self) -> Tensor:
        return loss_from_statistics(self.stats_N3)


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
