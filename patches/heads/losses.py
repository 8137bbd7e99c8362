"""Decides whether a loss may run in chunks, and checks that once a job against upstream's own source.

The check runs stock's product, the steps that the logits have been through, and stock's loss on a few rows. It does so
twice: with the job's own weights and dtype, and with a small fp32 head whose logits are wide enough to meet a clamp.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatron_memfix.kernels.head import Head
from megatron_memfix.kernels.labelled_rows import IGNORE_INDEX
from megatron_memfix.patches.common import compat, numeric_check
from megatron_memfix.patches.common.numeric_check import Probe, random_like
from megatron_memfix.patches.common.objects import override_attr
from megatron_memfix.patches.heads import logits as lazy
from megatron_memfix.patches.heads.factors import Factors
from megatron_memfix.patches.heads.logits import LazyLogits
from megatron_memfix.rules.conditions import SkipReason
from megatron_memfix.runtime import stats
from megatron_memfix.runtime.session import SharedHistory, session

SAMPLES, ROWS, CHUNKS = 2, 32, 3
STOCK_COPIES = 16  # Stock's losses hold fewer copies of the logits, so the check takes no more memory than a chunk.
SMALL_VOCABULARY, SMALL_HIDDEN = 64, 16
WIDEST_SPREAD = 30.0


class Loss(NamedTuple):
    """A loss in both forms. Each takes labels [samples, sequence] last, and returns a tuple of tensors or None."""

    kind: Hashable  # Losses of one kind share a check.
    samples_first: bool  # the layout in which it takes the logits
    stock: Callable[[Tensor, Tensor], tuple]
    chunked: Callable[[Factors, Tensor], tuple]


@dataclass
class _Checked(SharedHistory):
    kinds: set[Hashable] = field(default_factory=set)


class OutputLayer(nn.Module):
    """Names the check in the report. It has no parameters, so the check leaves the job's own alone."""


def factors_for(loss: Loss, logits: Tensor) -> Factors | None:
    """Return what the chunked loss takes, or None on every rank if stock's must take the logits. It is a collective."""
    if isinstance(logits, LazyLogits) and getattr(logits.factors, "samples_first", None) != loss.samples_first:
        logits.fill("it detaches or transposes them")
    lazy.meet()
    if not isinstance(logits, LazyLogits) or logits.factors is None:
        return None
    patch, head, checked = logits.product.patch, logits.factors.head, session.state(_Checked).kinds
    kind = patch, loss.kind, head.weight_VD.shape, head.weight_VD.dtype, head.is_trained, bool(head.transform.cap)
    if (numeric_check.scope(), kind) not in checked:
        with torch.inference_mode(False):
            failure = _check_own_head(loss, logits, logits.factors) or _check_wide_logits(loss, logits, logits.factors)
        if failure:
            compat.stop(patch, failure)
            logits.fill()
            return None
        checked.add((numeric_check.scope(), kind))
    stats.count(patch)
    stats.local().totals.reach(patch, logits.numel() * head.weight_VD.element_size())
    return logits.factors


def spread_rows(rows: int, like: Tensor, widest: float, seed: int = 0) -> Tensor:
    """Return hidden states for a `small_weight`, whose rows of logits range from nearly flat to very peaked."""
    spreads = torch.logspace(-2.5, 0, rows, device="cpu").to(like.device)[:, None] * widest
    return _exact(random_like((rows, SMALL_HIDDEN), like, seed) * spreads).to(like.dtype)


def small_weight(vocabulary: int, like: Tensor, head: Head, seed: int = 0) -> Tensor:
    """Return this rank's shard of a random head's weight."""
    weight_VD = random_like((vocabulary, SMALL_HIDDEN), like, seed + 1 + (head.group.rank() if head.group else 0))
    return _exact(weight_VD / SMALL_HIDDEN**0.5)


def _exact(values: Tensor) -> Tensor:
    """Round to bf16's precision, so that a product is the same with TF32 as without."""
    return values.bfloat16().to(values.dtype)


def _check_own_head(loss: Loss, logits: LazyLogits, real: Factors) -> SkipReason | None:
    """Check on nearly flat logits, which 16 bits round finely. The weight is frozen, since its gradient is large."""
    weight_VD, bias_V = (each if each is None else each.detach() for each in (real.head.weight_VD, real.head.bias_V))
    assert weight_VD is not None
    width, rows = weight_VD.shape[1], min(ROWS, real.chunk_tokens() // STOCK_COPIES)
    hidden_TD = random_like((_rows(real, rows), width), weight_VD) / width**0.5
    return _check(loss, logits, real, hidden_TD, weight_VD, bias_V, trains=False)


def _check_wide_logits(loss: Loss, logits: LazyLogits, real: Factors) -> SkipReason | None:
    like = real.hidden_TD.new_empty(0, dtype=torch.float32)
    hidden_TD = spread_rows(_rows(real, ROWS), like, WIDEST_SPREAD / max(real.head.transform.scale, 1))
    weight_VD = small_weight(SMALL_VOCABULARY, like, real.head)
    bias_V = None if real.head.bias_V is None else weight_VD[:, 0].clone()
    return _check(loss, logits, real, hidden_TD, weight_VD, bias_V, trains=real.head.weight_VD.requires_grad)


def _rows(real: Factors, about: int) -> int:
    least = SAMPLES * (real.head.group.size() if real.head.group else 1)
    return least * max(about // least, 1)


def _check(
    loss: Loss, logits: LazyLogits, real: Factors, all_TD: Tensor, weight: Tensor, bias_V: Tensor | None, trains: bool
) -> SkipReason | None:
    product, place, group = logits.product, logits.place, real.head.group
    rank, ranks = (group.rank(), group.size()) if group else (0, 1)
    words = torch.randint(ranks * len(weight), (len(all_TD),), generator=torch.Generator().manual_seed(0), device="cpu")
    words[1::5] = IGNORE_INDEX
    labels_BS = words.view(SAMPLES, -1).to(all_TD.device)

    def stock(hidden_TD: Tensor, weight_VD: Tensor = weight) -> tuple:
        arguments = {"input": hidden_TD.unflatten(0, (-1, SAMPLES)), "weight": weight_VD, "bias": bias_V}
        whole = product.compute(place, **arguments, gradient_accumulation_fusion=False)
        # The history of a single sample's logits has no copy after their transpose, and these samples need one.
        return comparable(loss.stock(whole.contiguous(), labels_BS), hidden_TD)

    def chunked(hidden_TD: Tensor, weight_VD: Tensor = weight) -> tuple:
        head = replace(real.head, weight_VD=weight_VD, bias_V=bias_V, find_main_grad=None)
        return comparable(loss.chunked(Factors(hidden_TD, head, SAMPLES), labels_BS), hidden_TD)

    def comparable(results: tuple, hidden_TD: Tensor) -> tuple:
        """Zero the unlabelled rows, as the trainers do, and add a result that has a graph in any case."""
        mask_BS = labels_BS != IGNORE_INDEX
        masked = (each * mask_BS if each.ndim == 2 else each for each in results if each is not None)
        return *masked, 0 * hidden_TD.sum()

    own_TD = all_TD.chunk(ranks)[rank] if real.head.sequence_parallel else all_TD
    probe = Probe(OutputLayer(), [own_TD, weight] if trains else [own_TD], group, gradient_bytes=0)
    with override_attr(session, "settings", replace(session.settings, chunk_tokens=-(-len(all_TD) // CHUNKS))):
        return numeric_check.run(probe, stock, {product.patch: chunked}).get(product.patch)
