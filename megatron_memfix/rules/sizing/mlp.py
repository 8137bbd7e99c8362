"""The tensors of a layer's second half: a gated MLP, or a router with its shared and routed experts."""

from dataclasses import replace
from typing import Any

from megatron_memfix.rules.sizing.shapes import LayerShape
from megatron_memfix.rules.sizing.tensors import (
    FP32_BYTES,
    LORA_OUTPUTS,
    MASK_BYTES,
    Footprint,
    Tensors,
    tile_of,
    total,
)

Count = Any  # a number, or an array of them

# Per token and expert. The fused permutation's row map holds two int32 values.
ROUTER_BYTES = total(logits=FP32_BYTES, scores=FP32_BYTES, probabilities=FP32_BYTES, routing_map=MASK_BYTES, row_map=8)


def mlp_footprint(shape: LayerShape, tokens: int) -> Footprint:
    """From the norm on, without the routed experts' rows, which `tile_bytes` counts."""
    sizes = Tensors(shape, tokens)
    saved = total(norm_input=sizes.hidden, norm_output=sizes.hidden, router=tokens * shape.experts * ROUTER_BYTES)
    routed = total(output=sizes.hidden, input_gradient=sizes.hidden) if shape.experts else 0
    if not shape.mlp_width:
        return Footprint(saved, routed)
    if (tiles := shape.tiling.mlp_tiles) > 1:
        workspace = total(input_gradient=sizes.hidden, tile=dense_bytes(*tile_of(shape, tokens, tiles)))
        return Footprint(saved if shape.experts else sizes.hidden, routed + workspace)  # A dense MLP holds its norm.
    inner = sizes.sharded(shape.mlp_width)
    saved += total(
        input_dropout=sizes.dropout(sizes.hidden),
        gate_and_up=2 * inner,
        activation=inner,
        activation_dropout=sizes.dropout(inner),
        output_before_the_shared_experts_gate=sizes.hidden if shape.experts else 0,
    )
    forward = total(gathered_input=sizes.gathered_hidden, further_lora_outputs=(LORA_OUTPUTS - 1) * 2 * inner)
    backward = total(
        gathered_input=sizes.gathered_hidden,
        its_gradient=sizes.gathered_hidden,
        activation_gradient=inner,
        gate_and_up_gradient=2 * inner,
    )
    return Footprint(saved, routed + max(forward, backward))


def dense_bytes(shape: LayerShape, tokens: int) -> int:
    """What the dense MLP or the shared expert takes in backward."""
    return sum(mlp_footprint(replace(shape, experts=0), tokens))


def kept_row_bytes(shape: LayerShape) -> int:
    """What the routed experts save per row."""
    row, inner = (width * shape.element_bytes for width in (shape.hidden, shape.expert_width))
    return total(row=row, gate_and_up=2 * inner, activation=inner, dropout=Tensors(shape, 1).dropout(row + inner))


def received_row_bytes(shape: LayerShape) -> int:
    """What one row costs the rank whose expert takes it, in backward. A mask is rounded up to whole elements."""
    hidden, inner = shape.hidden, shape.expert_width
    return shape.element_bytes * total(
        row=hidden,
        dropout_output_and_mask=2 * hidden,
        gate_and_up=LORA_OUTPUTS * 2 * inner,
        activation=inner,
        activation_dropout=inner,
        outputs=LORA_OUTPUTS * hidden,
    )


def sent_row_bytes(shape: LayerShape) -> int:
    return shape.element_bytes * shape.hidden


def rows_bytes(shape: LayerShape, sent: Count, received: Count) -> Count:
    """What a tile takes in backward."""
    return sent * sent_row_bytes(shape) + received * received_row_bytes(shape)


def overlapped_rows_bytes(shape: LayerShape, sent: Count, received: Count) -> Count:
    """Room enough for any tile that is no dearer than this one, between two such neighbours whose rows are travelling.

    A neighbour holds one buffer of its sent rows and one of its received rows, which is at most a quarter of this.
    """
    return 2 * rows_bytes(shape, 2 * sent, received)


def tile_bytes(shape: LayerShape, rows: int) -> int:
    """A tile in which this rank sends and receives `rows` rows."""
    return rows_bytes(shape, rows, rows)
