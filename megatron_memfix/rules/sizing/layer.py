"""A whole layer's need: the sum of its parts, or for an unknown layer a wide margin that a measurement corrects."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from megatron_memfix.rules.sizing.attention import attention_footprint
from megatron_memfix.rules.sizing.mlp import kept_row_bytes, mlp_footprint
from megatron_memfix.rules.sizing.shapes import LayerShape
from megatron_memfix.rules.sizing.tensors import Tensors, total

# Until it is measured, an unknown layer gets this many times the room of a known one with the same widths.
UNKNOWN_FACTOR = 2


@dataclass(frozen=True)
class Measurement:
    """Bounds on the bytes that a layer needed in one call."""

    tokens: int
    least: float
    most: float = math.inf
    fixed: int = 0  # how much of that may not grow with the tokens

    def merged(self, other: "Measurement") -> "Measurement":
        """The longer call's bounds, or for calls of one length the tighter of each."""
        if self.tokens != other.tokens:
            return self if self.tokens > other.tokens else other
        least = max(self.least, other.least)
        return replace(self, least=least, most=max(min(self.most, other.most), least))

    def correct(self, estimate: int, tokens: int) -> float:
        """A longer call may hold terms that were too small to see, so there the estimate can only rise."""
        scale = tokens / self.tokens
        if scale > 1:
            return max(estimate, self.least + max(self.least - self.fixed, 0) * (scale - 1))
        return min(max(estimate, self.least * scale), self.most * scale if scale else 0)


@lru_cache(maxsize=1024)
def layer_bytes(shape: LayerShape, tokens: int, samples: int = 1, measured: Measurement | None = None) -> int:
    """What a layer holds at the worst moment of its recompute or backward pass, without the routed experts' rows.

    `tokens` counts this rank's rows of the residual stream, so after any split by sequence or context parallelism.
    They belong to `samples` samples of one length, and a pack counts as one.
    """
    attention, mlp = attention_footprint(shape, tokens, samples), mlp_footprint(shape, tokens)
    parts = attention.saved + mlp.saved + max(attention.workspace, mlp.workspace)
    counted = parts + _residual_bytes(Tensors(shape, tokens))
    if shape.known:
        return counted
    estimate = UNKNOWN_FACTOR * counted
    if measured is None:
        return estimate
    # swift pads the samples for Hugging Face's delta net to the longest, so one batch does not bound the next.
    floor = estimate if shape.attention.replicated else counted
    return max(floor, int(measured.correct(estimate, tokens)))


@lru_cache(maxsize=1024)
def kept_bytes(shape: LayerShape, tokens: int, samples: int, dropped: frozenset[str]) -> int:
    """What a layer's graph holds from its forward pass until its backward pass, under even routing.

    `dropped` names what the graph does not hold: Megatron's `recompute_modules`, or "experts" for their rows.
    """
    if "core_attn" in dropped:
        shape = replace(shape, attention=replace(shape.attention, unfused=False))
    mlp = mlp_footprint(shape, tokens).saved
    rows = tokens * shape.top_k * shape.expert_tensor_parallel * kept_row_bytes(shape)
    if ("moe" if shape.experts else "mlp") in dropped:
        mlp, rows = total(norm_input_and_output=2 * Tensors(shape, tokens).hidden), 0
    kept = attention_footprint(shape, tokens, samples).saved + mlp + (0 if "experts" in dropped else rows)
    return kept if shape.known else UNKNOWN_FACTOR * kept


def _residual_bytes(sizes: Tensors) -> int:
    streams = sizes.shape.residual_streams * sizes.hidden
    size = total(output=streams, output_gradient=streams, gradient_between_the_halves=streams)
    if sizes.shape.residual_streams > 1:  # hyper-connections mix the streams before attention, and before the MLP
        size += 2 * total(input=streams, normed_input=sizes.fp32(streams), mixed=streams)
    return size
