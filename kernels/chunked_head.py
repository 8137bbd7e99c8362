"""The output layer and a per-token loss, one chunk of tokens at a time, so that [tokens, vocabulary] never exists.

A token's loss depends on its own hidden state alone, so dX can be formed beside the loss and scaled in backward. A
frozen head therefore takes two GEMMs: the logits and dX. dW mixes tokens, each with a factor that only backward knows,
so a trained head takes four: the logits twice, dX and dW. One chunk keeps its logits, and takes three.

Shapes are those of `labelled_rows`, with V for this rank's shard of the vocabulary and D for the hidden size.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_memfix.kernels.cross_entropy import statistics_dtype
from megatron_memfix.kernels.labelled_rows import Chunk, LabelledRows
from megatron_memfix.kernels.weight_gradient import add_weight_gradient_

# A frozen head's gradient is formed before the loss scale is known, and most of a large vocabulary's probabilities
# are below fp16's range. This lifts them into it, and cannot overflow while the weights are under 32.
FP16_LIFT = 1024.0

# Asked in backward for the buffer that the weight's gradient may be added to at once, if there is one.
FindMainGrad = Callable[[Tensor], Tensor | None]


class ChunkLoss(Protocol):
    """A loss of each labelled row's logits. It keeps a few numbers per row, and never the logits."""

    def score(self, logits_CV: Tensor, chunk: Chunk) -> None:
        """Called once per chunk, and in the same order on every rank."""

    def gradient_(self, logits_CV: Tensor, chunk: Chunk, scale_C: Tensor) -> None:
        """Overwrite a scored chunk's logits with the gradient of each row's loss, times its scale."""

    def per_row(self) -> Tensor:
        """The N losses, once every chunk is scored."""


def chunked_head(
    hidden_TD: Tensor, weight_VD: Tensor, rows: LabelledRows, loss: ChunkLoss, find_main_grad: FindMainGrad | None
) -> Tensor:
    """Each token's loss of `hidden @ weight.T`, and zero for the tokens that `rows` leaves out."""
    sweep = _Sweep(rows, loss)
    if torch.is_grad_enabled() and weight_VD.requires_grad:
        return _TrainedHead.apply(hidden_TD, weight_VD, sweep, find_main_grad)
    if torch.is_grad_enabled() and hidden_TD.requires_grad:
        return _FrozenHead.apply(hidden_TD, weight_VD, sweep)
    sweep.run(hidden_TD, weight_VD)
    return sweep.losses()


@dataclass
class _Sweep:
    rows: LabelledRows
    loss: ChunkLoss
    is_scored: bool = False
    first_logits: list[Tensor] = field(default_factory=list)

    def run(
        self,
        hidden_TD: Tensor,
        weight_VD: Tensor,
        scale_N: Tensor | None = None,
        grad_MD: Tensor | None = None,
        total_VD: Tensor | None = None,
        keep_logits: bool = False,
    ) -> None:
        """The first run scores the chunks. With `scale_N`, a run writes dX to `grad_MD` and adds dW to `total_VD`.

        With `keep_logits` it runs backwards, to end with the logits that the next run starts with.
        """
        rows = self.rows
        for chunk in reversed(rows.chunks) if keep_logits else rows.chunks:
            hidden_CD = rows.fetch(hidden_TD, chunk)
            logits_CV = self.first_logits.pop() if self.first_logits else _logits(hidden_CD, weight_VD)
            if total_VD is None:
                del hidden_CD
            if not self.is_scored:
                self.loss.score(logits_CV, chunk)
            if scale_N is not None:
                self.loss.gradient_(logits_CV, chunk, scale_N[chunk.span])
            if grad_MD is not None:
                rows.reduce_hidden_gradient(logits_CV, weight_VD, chunk, grad_MD)
            if total_VD is not None:
                add_weight_gradient_(logits_CV, hidden_CD, total_VD)
            if keep_logits and chunk is rows.chunks[0]:
                self.first_logits.append(logits_CV)
            del logits_CV  # before the next chunk's are made
        self.is_scored = True

    def losses(self) -> Tensor:
        return self.rows.spread_loss(self.loss.per_row())


class _FrozenHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden_TD: Tensor, weight_VD: Tensor, sweep: _Sweep) -> Tensor:
        rows = ctx.rows = sweep.rows
        ctx.lift = FP16_LIFT if hidden_TD.dtype == torch.float16 else 1.0
        lift_N = hidden_TD.new_full(rows.positions_N.shape, ctx.lift, dtype=statistics_dtype(hidden_TD.dtype))
        grad_MD = hidden_TD.new_empty(rows.num_held, hidden_TD.shape[1])
        sweep.run(hidden_TD, weight_VD, lift_N, grad_MD)
        ctx.save_for_backward(grad_MD)
        return sweep.losses()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_T: Tensor) -> tuple[Tensor, None, None]:
        (grad_MD,) = ctx.saved_tensors
        return ctx.rows.spread_gradient(grad_MD, grad_T / ctx.lift), None, None


class _TrainedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden_TD: Tensor, weight_VD: Tensor, sweep: _Sweep, find_main_grad: FindMainGrad | None
    ) -> Tensor:
        # Saved-tensor hooks may hand the weight back without its attributes.
        ctx.sweep, ctx.weight, ctx.find_main_grad = sweep, weight_VD, find_main_grad
        sweep.run(hidden_TD, weight_VD, keep_logits=True)
        ctx.save_for_backward(hidden_TD, weight_VD)
        return sweep.losses()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_T: Tensor) -> tuple[Tensor | None, Tensor, None, None]:
        hidden_TD, weight_VD = ctx.saved_tensors
        rows: LabelledRows = ctx.sweep.rows
        grad_MD = hidden_TD.new_empty(rows.num_held, hidden_TD.shape[1]) if ctx.needs_input_grad[0] else None
        main_grad_VD = ctx.find_main_grad(ctx.weight) if ctx.find_main_grad else None
        total_VD = _weight_gradient_total(weight_VD, main_grad_VD, len(rows.chunks))
        ctx.sweep.run(hidden_TD, weight_VD, grad_T[rows.positions_N], grad_MD, total_VD)
        grad_TD = None if grad_MD is None else rows.spread_gradient(grad_MD)
        return grad_TD, _hand_over(total_VD, weight_VD, main_grad_VD), None, None


def _logits(hidden_CD: Tensor, weight_VD: Tensor) -> Tensor:
    # `out` opts out of autocast, which would give forward and backward different logits.
    return torch.mm(hidden_CD, weight_VD.T, out=hidden_CD.new_empty(len(hidden_CD), len(weight_VD)))


def _weight_gradient_total(weight_VD: Tensor, main_grad_VD: Tensor | None, chunks: int) -> Tensor:
    """Where the chunks' gradients add up. A 16-bit total would be rounded once per chunk, so it serves only one."""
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
