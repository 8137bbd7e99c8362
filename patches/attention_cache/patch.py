"""Chooses the calls of the attention core whose outputs are kept."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn

from megatron_memfix.patches.attention_cache.outputs import Output
from megatron_memfix.patches.common import compat, hooks, recompute
from megatron_memfix.patches.common.first_passes import FirstPasses
from megatron_memfix.patches.common.hooks import Call
from megatron_memfix.patches.common.objects import class_name
from megatron_memfix.patches.common.plan import LayerPlan
from megatron_memfix.patches.common.protocols import LanguageModel, Layer
from megatron_memfix.patches.common.spare import Agreement
from megatron_memfix.patches.integrations import mcore
from megatron_memfix.patches.integrations.layer_shapes import unknown_part
from megatron_memfix.rules import support, timing
from megatron_memfix.rules.conditions import SkipReason
from megatron_memfix.rules.memory.shapes import LayerShape
from megatron_memfix.runtime import learning, offload, stats
from megatron_memfix.runtime.session import session

PATCH = "attention_cache"
INPUTS = "query", "key", "value"


@dataclass
class _Recorded:
    output: Output | None = None


def install() -> None:
    hooks.require(PATCH, *offload.NEEDS)
    mcore.require_scheduler(PATCH)
    mcore.watch_for_fsdp(PATCH)
    for site in (mcore.RANDOM_STATES, mcore.ATTENTION_CORE):
        hooks.hook(PATCH, site, None)


def start(
    model: LanguageModel, shapes: dict[Layer, LayerShape], reserve: float, passes: FirstPasses
) -> Agreement | None:
    """Return a micro-batch's empty cache, which leaves `reserve` bytes of the budget free. None means no cache."""
    if not compat.check(PATCH, model.config, *_skip_reasons(shapes)):
        return None
    outputs = empty_cache(model, passes)
    offload.reserve_from_cache(outputs, reserve)
    return outputs


def empty_cache(owner: LanguageModel | Layer, passes: FirstPasses) -> Agreement:
    return Agreement(PATCH, ring_of(owner), passes)


def ring_of(owner: LanguageModel | Layer) -> dist.ProcessGroup | None:
    """Return the ranks that run an attention core together."""
    return owner.pg_collection.cp if owner.config.context_parallel_size > 1 else None


def has_room() -> bool:
    """Return whether any memory is known to be spare, or the cache is forced."""
    return learning.room_for_program() < math.inf or _is_forced()


def _is_forced() -> bool:
    return session.settings.chunk_tokens is not None


def takes(layer: Layer) -> bool:
    """Return whether this layer has a core whose output could be cached. `start` gives the report its reasons."""
    is_recomputed = layer.config.recompute_granularity is not None or hooks.is_on("recompute")
    is_fused = class_name(_core_of(layer)) == mcore.FUSED_ATTENTION_CORE
    return is_fused and is_recomputed and compat.is_supported(PATCH, layer.config)


def apply(plan: LayerPlan) -> AbstractContextManager[None]:
    """Cache the output of the layer's attention core, or in a recompute replay it, while this context lasts."""
    if PATCH not in plan.patches or (plan.cache is None and not recompute.is_running()):
        return nullcontext()
    return hooks.wrapping(_core_of(plan.layer), mcore.ATTENTION_CORE, partial(_call_core, plan))


def _core_of(layer: Layer) -> nn.Module | None:
    return getattr(getattr(layer, "self_attention", None), "core_attention", None)


def _skip_reasons(shapes: dict[Layer, LayerShape]) -> Iterator[SkipReason]:
    for layer, shape in shapes.items():
        core = _core_of(layer)
        if not shape.known:
            yield support.UNSIZED_LAYER.found(unknown_part(layer))
        if shape.attention.index_heads:
            yield support.SPARSE_CORE.found()
        elif core is not None and class_name(core) != mcore.FUSED_ATTENTION_CORE:
            yield support.UNKNOWN_ATTENTION.found(type(core).__name__)


def _call_core(plan: LayerPlan, call: Call[nn.Module]) -> Any:
    checkpoint, outputs = recompute.current(), plan.cache
    if checkpoint is None or checkpoint.parent is not None or not plan.still_allows(PATCH):
        return call()
    recorded, inputs = recompute.record_of(call.instance, _Recorded), [call[name] for name in INPUTS]
    if checkpoint.recomputing:
        output, recorded.output = recorded.output, None
        if output is None or not plan.all_can(PATCH, output.holds()):
            return call()
        stats.count(PATCH)
        return output.replay(inputs)
    if outputs is None or outputs.is_reached or getattr(call.get("attention_bias"), "requires_grad", False):
        return call()
    cached = offload.CachedActivation(PATCH, owns_its_bytes=checkpoint.holds_layers)
    recorded.output = Output(outputs, cached, plan.state)
    if not has_room() or not outputs.is_sound():
        # The output still joins the agreement, since a CP peer may keep its own.
        cached.is_dropped = True
        stats.mark_ready(PATCH)
        return call()
    result = recorded.output.run(lambda *heads: call.replacing(**dict(zip(INPUTS, heads, strict=True)))(), inputs)
    cached.register(may_leave=_is_forced() or timing.host_copy_pays(_least_flops(call), cached.size))
    return result


def _least_flops(call: Call[Any]) -> float:
    """Return a lower bound on the core's work, from shapes. The lengths of packed samples are on the device."""
    core, query, packing = call.instance, call["query"], call.get("packed_seq_params")
    ranks, queries = core.config.context_parallel_size, query.shape[:-2].numel()
    window = (getattr(core, "window_size", None) or (-1,))[0]
    if packing is None or packing.cu_seqlens_q is None:
        pairs = timing.causal_pairs(queries, len(query) * ranks, window)
    else:
        pairs = timing.causal_pairs(queries, queries * ranks / (len(packing.cu_seqlens_q) - 1), window)
        if isinstance(longest := packing.max_seqlen_q, int) and longest:
            pairs = max(pairs, timing.causal_pairs(longest / ranks, longest, window))
    return timing.attention_flops(pairs, query.shape[-2], query.shape[-1], call["value"].shape[-1])
