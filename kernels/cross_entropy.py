"""Softmax cross entropy on one chunk of logits, in two passes that make no second [chunk, vocabulary] tensor.

The first pass reduces each row to three numbers: its largest logit, the sum of exp(logit - largest), and its label's
logit. Those of several vocabulary shards merge exactly, which is why the passes are separate kernels. The second
overwrites the logits with their gradient. `columns_C` is each label's column in this shard; it is out of range
where another shard holds the label.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_memfix.kernels.trust import Kernel

# Eight warps read a block of 16-bit logits with four 128-bit loads a thread.
BLOCK_ELEMENTS = 8192
WARPS = 8


@triton.jit(do_not_specialize=["columns_ptr", "stats_ptr", "num_rows"])
def _statistics_kernel(
    logits_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    num_rows: tl.tensor,
    V: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_C + tl.arange(0, BLOCK_C)
    is_row = row < num_rows
    # Spare lanes repeat the last row. Masked, they would compute inf - inf.
    row_ptr = logits_ptr + tl.minimum(row, num_rows - 1) * V
    largest = tl.full([BLOCK_C], float("-inf"), tl.float32)
    total = tl.full([BLOCK_C], 0, tl.float32)
    for first in range(0, V, BLOCK_V):
        column = first + tl.arange(0, BLOCK_V)[None, :]
        logits = tl.load(row_ptr[:, None] + column, mask=column < V, other=float("-inf")).to(tl.float32)
        new_largest = tl.maximum(largest, tl.max(logits, 1))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(logits - new_largest[:, None]), 1)
        largest = new_largest
    label = tl.load(columns_ptr + row, mask=is_row, other=-1)
    label_logit = tl.load(row_ptr + label, mask=(label >= 0) & (label < V), other=0.0).to(tl.float32)
    tl.store(stats_ptr + row * 3, largest, mask=is_row)
    tl.store(stats_ptr + row * 3 + 1, total, mask=is_row)
    tl.store(stats_ptr + row * 3 + 2, label_logit, mask=is_row)


@triton.jit(do_not_specialize=["columns_ptr", "stats_ptr", "scale_ptr", "num_rows"])
def _gradient_kernel(
    logits_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    num_rows: tl.tensor,
    V: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) // PARTS).to(tl.int64) * BLOCK_C + tl.arange(0, BLOCK_C)[:, None]
    column = (tl.program_id(0) % PARTS) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    is_row = row < num_rows
    largest = tl.load(stats_ptr + row * 3, mask=is_row, other=0.0)
    inverse_total = 1.0 / tl.load(stats_ptr + row * 3 + 1, mask=is_row, other=1.0)
    label = tl.load(columns_ptr + row, mask=is_row, other=-1).to(tl.int32)
    scale = tl.load(scale_ptr + row, mask=is_row, other=0.0)
    inside = is_row & (column < V)
    logits = tl.load(logits_ptr + row * V + column, mask=inside, other=float("-inf")).to(tl.float32)
    softmax = tl.exp(logits - largest) * inverse_total
    tl.store(logits_ptr + row * V + column, tl.where(column == label, softmax - 1.0, softmax) * scale, mask=inside)


def _block_shape(vocabulary: int) -> tuple[int, int]:
    columns = min(triton.next_power_of_2(vocabulary), BLOCK_ELEMENTS)
    return BLOCK_ELEMENTS // columns, columns


def statistics_dtype(logits_dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(logits_dtype, torch.float32)


def _empty_statistics(logits_CV: Tensor, columns_C: Tensor) -> Tensor:
    return logits_CV.new_empty(logits_CV.shape[0], 3, dtype=statistics_dtype(logits_CV.dtype))


def _statistics_triton(logits_CV: Tensor, columns_C: Tensor) -> Tensor:
    rows, vocabulary = logits_CV.shape
    block_rows, block_columns = _block_shape(vocabulary)
    stats_C3 = _empty_statistics(logits_CV, columns_C)
    _statistics_kernel[(triton.cdiv(rows, block_rows),)](
        logits_CV, columns_C.contiguous(), stats_C3, rows, vocabulary, block_rows, block_columns, num_warps=WARPS
    )
    return stats_C3


def _statistics_reference(logits_CV: Tensor, columns_C: Tensor) -> Tensor:
    wide_CV = logits_CV.to(statistics_dtype(logits_CV.dtype), copy=True)
    inside_C = columns_C.clamp(0, logits_CV.shape[1] - 1)
    label_logit_C = wide_CV.gather(1, inside_C[:, None])[:, 0].masked_fill(inside_C != columns_C, 0)
    largest_C = wide_CV.amax(1)
    total_C = wide_CV.sub_(largest_C[:, None]).exp_().sum(1)
    return torch.stack([largest_C, total_C, label_logit_C], 1)


def _gradient_triton(logits_CV: Tensor, columns_C: Tensor, stats_C3: Tensor, scale_C: Tensor) -> None:
    rows, vocabulary = logits_CV.shape
    block_rows, block_columns = _block_shape(vocabulary)
    parts = triton.cdiv(vocabulary, block_columns)
    pointers = logits_CV, columns_C.contiguous(), stats_C3.contiguous(), scale_C.contiguous()
    _gradient_kernel[(triton.cdiv(rows, block_rows) * parts,)](
        *pointers, rows, vocabulary, block_rows, block_columns, parts, num_warps=WARPS
    )


def _gradient_reference(logits_CV: Tensor, columns_C: Tensor, stats_C3: Tensor, scale_C: Tensor) -> None:
    softmax_CV = logits_CV.to(stats_C3.dtype).sub_(stats_C3[:, :1]).exp_().div_(stats_C3[:, 1:2])
    inside_C = columns_C.clamp(0, logits_CV.shape[1] - 1)
    softmax_CV.scatter_add_(1, inside_C[:, None], -(inside_C == columns_C).to(softmax_CV.dtype)[:, None])
    logits_CV.copy_(softmax_CV.mul_(scale_C[:, None]))


def _statistics_samples(generator: torch.Generator, dtype: torch.dtype) -> Iterator[tuple]:
    """A full block and a partial one, with labels in each and in another shard."""
    logits_CV = torch.randn(3, BLOCK_ELEMENTS + 16, generator=generator).mul(2).to(dtype)
    yield logits_CV, torch.tensor([5, BLOCK_ELEMENTS + 3, -9])


def _gradient_samples(generator: torch.Generator, dtype: torch.dtype) -> Iterator[tuple]:
    for logits_CV, columns_C in _statistics_samples(generator, dtype):
        yield logits_CV, columns_C, _statistics_reference(logits_CV, columns_C), torch.tensor([64.0, -96.0, 128.0])


_STATISTICS = Kernel("softmax_statistics", _statistics_triton, _statistics_reference, _statistics_samples)
_GRADIENT = Kernel("softmax_gradient", _gradient_triton, _gradient_reference, _gradient_samples)


@torch.library.custom_op("megatron_memfix::softmax_statistics", mutates_args=())
def softmax_statistics(logits_CV: Tensor, columns_C: Tensor) -> Tensor:
    """[C, 3] in fp32: the largest logit, the sum of exp(logit - largest), and the label's logit or zero."""
    return _STATISTICS(logits_CV.contiguous(), columns_C)


@torch.library.custom_op("megatron_memfix::softmax_gradient_", mutates_args=("logits_CV",))
def softmax_gradient_(logits_CV: Tensor, columns_C: Tensor, stats_C3: Tensor, scale_C: Tensor) -> None:
    """Overwrite the logits with (softmax - one-hot label) x scale. `stats_C3` covers the whole vocabulary."""
    if not logits_CV.is_contiguous():
        raise ValueError("the logits are overwritten in place, and must be contiguous")
    _GRADIENT(logits_CV, columns_C, stats_C3, scale_C)


softmax_statistics.register_fake(_empty_statistics)
softmax_gradient_.register_fake(lambda *arguments: None)


def merge_statistics(stats_SC3: Tensor) -> Tensor:
    """The statistics of the whole vocabulary, from those of its S shards."""
    largest_SC, total_SC, label_logit_SC = stats_SC3.unbind(2)
    largest_C = largest_SC.amax(0)
    return torch.stack([largest_C, (total_SC * (largest_SC - largest_C).exp()).sum(0), label_logit_SC.sum(0)], 1)


def loss_from_statistics(stats_C3: Tensor) -> Tensor:
    largest_C, total_C, label_logit_C = stats_C3.unbind(1)
    return total_C.log() + (largest_C - label_logit_C)
