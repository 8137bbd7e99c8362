"""Chooses the attention modules that can be tiled, and stands in for their `forward`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn

from megatron_memfix.patches import integrations
from megatron_memfix.patches.attention_tiles import delta_net, rotary, softmax
from megatron_memfix.patches.attention_tiles.sparse import patch as sparse
from megatron_memfix.patches.common import compat, gradient_order, hooks, tiled_function
from megatron_memfix.patches.common.hooks import Call
from megatron_memfix.patches.common.objects import class_name, override_attr
from megatron_memfix.patches.common.plan import LayerPlan
from megatron_memfix.patches.common.protocols import Layer
from megatron_memfix.patches.common.tiled_function import cuts_of
from megatron_memfix.patches.integrations import mcore
from megatron_memfix.patches.integrations.layer_shapes import is_sparse
from megatron_memfix.rules import support
from megatron_memfix.rules.conditions import SkipReason

PATCH = "attention_tiles"
# Megatron's development branch changes `SelfAttention` with these, unless they have these values.
UNRELEASED_OPTIONS = {"head_wise_attn_gate": False, "rotary_base_per_layer": None, "cp_partition_mode": "zigzag"}
OUTSIDE_ATTENTION = "layernorm", "mlp", "moe", "shared_experts"  # of the modules of selective recompute


def install() -> None:
    hooks.require(PATCH, *tiled_function.NEEDS)
    mcore.require_scheduler(PATCH)
    mcore.watch_for_fsdp(PATCH)
    hooks.hook(PATCH, mcore.ATTENTION_CORE, _with_fewer_key_heads)
    hooks.hook(PATCH, mcore.ROTARY_FUNCTION, None)
    hooks.hook(PATCH, mcore.RANDOM_STATES, None)
    sparse.install(PATCH)
    for integration in integrations.INTEGRATIONS:
        for site in integration.attention_stages:
            hooks.hook(PATCH, site, None, part=site.class_name)


def takes(layer: Layer) -> bool:
    """Return whether this layer's attention could be tiled. If not, the report gets the reasons."""
    attention = getattr(layer, "self_attention", None)
    if attention is None or type(attention).__name__ == "IdentityOp" or not hooks.is_on(PATCH):
        return False
    return compat.check(PATCH, layer.config, *_skip_reasons(layer, attention))


def apply(plan: LayerPlan) -> AbstractContextManager[None]:
    """Run the layer's attention in the plan's tiles and groups of heads while this context lasts."""
    if PATCH not in plan.patches and PATCH not in plan.possible:
        return nullcontext()
    attention, tiling = plan.layer.self_attention, plan.shape.tiling
    if plan.shape.attention.index_heads:
        return sparse.apply(PATCH, attention.core_attention, plan)
    if tiling.attention_tiles == 1:
        return gradient_order.applied_to(attention, is_opaque=PATCH not in plan.patches)
    return override_attr(attention, "forward", partial(_forward, attention, attention.forward, plan))


def _skip_reasons(layer: Layer, attention: nn.Module) -> Iterator[SkipReason]:
    core = getattr(attention, "core_attention", None)
    if is_sparse(layer.config, attention):  # Only its core is tiled, so the module around that may be any.
        if not any(
            class_name(core) in integration.sparse_cores for integration in integrations.INTEGRATIONS
        ) or not hooks.covers(PATCH, core):
            yield support.UNKNOWN_ATTENTION.found(type(core).__name__)
        return
    is_listed = any(class_name(attention) in integration.tiled_attentions for integration in integrations.INTEGRATIONS)
    if not is_listed or not hooks.covers(PATCH, attention):
        yield support.UNKNOWN_ATTENTION.found(type(attention).__name__)
    elif core is not None and class_name(core) != mcore.FUSED_ATTENTION_CORE:
        yield support.UNKNOWN_ATTENTION.found(type(core).__name__)
    elif core is None:
        yield from delta_net.skip_reasons(attention)
    if core is not None and layer.config.context_parallel_size > 1 and layer.config.cp_comm_type not in (None, "p2p"):
        yield support.UNKNOWN_ATTENTION.found(f"cp_comm_type {layer.config.cp_comm_type}")
    # Packed samples' fused rotary ignores YaRN's scale, and a tile's would apply it.
    if layer.config.apply_rope_fusion and getattr(layer.config, "yarn_rotary_scaling_factor", None) is not None:
        yield support.UNKNOWN_ATTENTION.found("fused rotary with YaRN")
    # Before megatron-core 0.17.1, they ignore interleaving too.
    if layer.config.apply_rope_fusion and getattr(layer.config, "rotary_interleaved", False):
        yield support.UNKNOWN_ATTENTION.found("fused, interleaved rotary")
    for option, known in UNRELEASED_OPTIONS.items():
        if getattr(layer.config, option, None) not in (None, known):
            yield support.UNKNOWN_ATTENTION.found(option)
    if gradient_order.matters(attention):
        inside = (name for name in mcore.checkpointed_weights(layer) if name not in OUTSIDE_ATTENTION)
        yield from map(support.CHECKPOINTS_IN_ATTENTION.found, inside)


def _forward(attention: nn.Module, stock: Callable[..., Any], plan: LayerPlan, *args: Any, **kwargs: Any) -> Any:
    if not plan.still_allows(PATCH):
        return stock(*args, **kwargs)
    shape, tiling, join = plan.shape, plan.shape.tiling, gradient_order.as_if_tiled(attention)
    if not plan.all_can(PATCH, compat.check(PATCH, None, *_call_skip_reasons(attention, args, kwargs))):
        result = stock(*args, **kwargs)
        return (join(result[0]), *result[1:]) if isinstance(result, tuple) else result
    hidden: Tensor = args[0]
    cuts = cuts_of(PATCH, attention, len(hidden), tiling.attention_tiles)
    kind = delta_net.TiledDeltaNet if shape.attention.kind == "linear" else softmax.TiledAttention
    return join(kind(attention, stock, kwargs, cuts, tiling.head_groups)(hidden)), None


def _call_skip_reasons(attention: Any, args: tuple, kwargs: dict[str, Any]) -> Iterator[SkipReason]:
    yield from compat.trained_among(kwargs)
    # These angles differ from sample to sample, and each release has its own way to find a token's row in them.
    is_packed_mrope = attention.config.mrope_section and rotary.is_packed(kwargs.get("packed_seq_params"))
    if is_packed_mrope and not rotary.takes_a_row_per_token(attention):
        yield support.UNKNOWN_ATTENTION.found("packed mRoPE that is fused, or under Megatron's own CP")
    if len(args) != 1 or kwargs.get("attention_bias") is not None:
        yield support.UNKNOWN_ATTENTION.found("an attention bias, or a caller of its own")


def _with_fewer_key_heads(call: Call[nn.Module]) -> Any:
    """Let the core take a group of heads. Transformer Engine asserts that the keys have all of theirs."""
    heads = call["key"].shape[-2]
    if heads >= getattr(call.instance, "num_gqa_groups_per_partition", 0):
        return call()
    with override_attr(call.instance, "num_gqa_groups_per_partition", heads):
        return call()
