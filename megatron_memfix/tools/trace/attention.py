"""Flash attention's buffers on the fake device, for vision towers and for the imitation of Transformer Engine.

The ring for context parallelism follows `AttnFuncWithCPAndKVP2P` in Transformer Engine 2.8.
"""

from typing import Any

import torch
from torch import Tensor, nn

from megatron_memfix.rules import timing
from megatron_memfix.tools.standin import engine
from megatron_memfix.tools.standin.kernels.flash import backward_scratch
from megatron_memfix.tools.trace.timeline import Timeline

VISION_IMPLEMENTATION = "memfix_traced_flash"  # with "flash" in the name, transformers passes all frames at once


class _Flash(torch.autograd.Function):
    """Every tensor ends in [heads, head size]."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, ring: int) -> Tensor:
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        logsumexp = query.new_empty(query.shape[:-1], dtype=torch.float32)
        ctx.ring, ctx.shapes = ring, (query.shape, key.shape, value.shape)
        if ring == 1:
            ctx.save_for_backward(query, key, value, output, logsumexp)
            return output
        # The ring keeps every rank's keys and values, and every step's output, until it returns.
        passed = [key.new_empty(key.numel() + value.numel()) for _ in range(ring)]
        output.new_empty(ring, *output.shape)
        ctx.save_for_backward(query, passed[-1], output, logsumexp)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, key_shape, value_shape = ctx.shapes
        held = [grad.contiguous(), *ctx.saved_tensors]
        gradients = [grad.new_empty(shape) for shape in ctx.shapes]
        if ctx.ring > 1:  # two buffers that each pass keys, values and their gradients on, and one step's results
            held += [grad.new_empty(4, key_shape.numel() + value_shape.numel()), *map(torch.empty_like, gradients)]
        held += backward_scratch(*gradients)
        return *gradients, None


def core_attention(timeline: Timeline, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Replaces the forward pass of the imitation's DotProductAttention, which has no ring. It is timed as causal."""
    from megatron.core import parallel_state

    ring = parallel_state.get_context_parallel_world_size()
    pairs = timing.causal_pairs(query.shape[:-2].numel(), len(query) * ring)
    flops = timing.attention_flops(pairs, query.shape[-2], query.shape[-1], value.shape[-1])
    timeline.kernel(0, flops, is_attention=True)
    output = _Flash.apply(query, key, value, ring)
    if output.requires_grad:
        output.register_hook(lambda _: timeline.kernel(0, flops * timing.ATTENTION_BACKWARD_PASSES, is_attention=True))
    return output.flatten(-2)


def vision_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """An attention function for transformers: [batch, heads, tokens, size] in, [batch, tokens, heads, size] out."""
    return _Flash.apply(*(tensor.transpose(1, 2) for tensor in (query, key, value)), 1), None


def install(timeline: Timeline) -> None:
    from transformer_engine.pytorch import DotProductAttention

    if not engine.release():
        DotProductAttention.forward = lambda _, *args, **kwargs: core_attention(timeline, *args[:3])


def use_in_tower(visual: nn.Module) -> None:
    """Transformers would refuse the name while it builds a model, so it is set afterwards."""
    from transformers import AttentionInterface

    AttentionInterface.register(VISION_IMPLEMENTATION, vision_attention)
    for module in visual.modules():
        if hasattr(config := getattr(module, "config", None), "_attn_implementation_internal"):
            config._attn_implementation_internal = VISION_IMPLEMENTATION  # type: ignore[union-attr]
