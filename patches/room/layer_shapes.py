"""Reads a layer's shape from Megatron's config and modules, and tells whether the sizing has counted its tensors."""

from typing import Any

from megatron_memfix.patches.common import hooks
from megatron_memfix.rules import sizing
from megatron_memfix.rules.sizing import AttentionShape, LayerShape

_CORE, _BRIDGE = "megatron.core", "mcore_bridge.model"
# Exact classes: a subclass may hold anything.
KNOWN_ATTENTION = (
    f"{_CORE}.transformer.attention.SelfAttention",
    f"{_CORE}.transformer.multi_latent_attention.MLASelfAttention",
    f"{_CORE}.ssm.gated_delta_net.GatedDeltaNet",
    f"{_BRIDGE}.modules.gated_self_attention.GatedSelfAttention",
    f"{_BRIDGE}.modules.multi_latent_attention.MLASelfAttention",
    f"{_BRIDGE}.modules.gated_delta_net.GatedDeltaNet",
)
LOCAL_CORE = f"{_CORE}.transformer.dot_product_attention.DotProductAttention"
KNOWN_CORES = (
    LOCAL_CORE,
    f"{_CORE}.extensions.transformer_engine.TEDotProductAttention",
    f"{_CORE}.transformer.experimental_attention_variant.dsa.DSAttention",
    f"{_BRIDGE}.gpts.glm_moe_dsa.DSAttention",
)
KNOWN_MLPS = (f"{_CORE}.transformer.mlp.MLP", f"{hooks.MOE_LAYER}.MoELayer")


def layer_shape(config: Any, is_moe: bool, layer: Any = None) -> LayerShape:
    """Without the layer itself, its attention is taken to be the config's softmax attention."""
    streams = _residual_streams(config)
    return LayerShape(
        hidden=config.hidden_size,
        attention=_attention_shape(config, getattr(layer, "self_attention", None)),
        mlp_width=(config.moe_shared_expert_intermediate_size or 0) if is_moe else config.ffn_hidden_size,
        experts=config.num_moe_experts if is_moe else 0,
        expert_width=config.moe_ffn_hidden_size if is_moe else 0,
        top_k=config.moe_router_topk if is_moe else 0,
        tensor_parallel=config.tensor_model_parallel_size,
        sequence_parallel=config.sequence_parallel and config.tensor_model_parallel_size > 1,
        context_parallel=config.context_parallel_size,
        expert_tensor_parallel=config.expert_tensor_parallel_size if is_moe else 1,
        element_bytes=config.params_dtype.itemsize,
        residual_streams=streams,
        known=streams == 1 and (layer is None or _is_known(layer)),
    )


def _attention_shape(config: Any, attention: Any) -> AttentionShape:
    if hasattr(attention, "num_value_heads"):  # Megatron's gated delta net
        heads = attention.num_value_heads, attention.num_key_heads
        return AttentionShape("linear", *heads, attention.key_head_dim, attention.value_head_dim)
    if hasattr(attention, "num_v_heads"):  # Hugging Face's, which swift wraps without dividing it
        heads = attention.num_v_heads, attention.num_k_heads
        return AttentionShape("linear", *heads, attention.head_k_dim, attention.head_v_dim, replicated=True)
    return (
        _latent_shape(config, attention)
        if getattr(config, "multi_latent_attention", False)
        else _grouped_shape(config, attention)
    )


def _grouped_shape(config: Any, attention: Any) -> AttentionShape:
    """The module's own sizes come first, since Gemma's differ from layer to layer."""
    size = getattr(attention, "hidden_size_per_attention_head", config.kv_channels)
    return AttentionShape(
        "grouped",
        heads=config.num_attention_heads,
        key_heads=getattr(attention, "num_key_value_heads", config.num_query_groups),
        key_size=size,
        value_size=size,
        # swift 3 has this gate without the option.
        gated=getattr(config, "attention_output_gate", False) or type(attention).__name__ == "Qwen3NextSelfAttention",
        unfused=_is_unfused(config, attention, size),
    )


def _latent_shape(config: Any, attention: Any) -> AttentionShape:
    size = config.qk_head_dim + config.qk_pos_emb_head_dim
    is_sparse = getattr(config, "experimental_attention_variant", None) == "dsa"
    return AttentionShape(
        "latent",
        heads=config.num_attention_heads,
        key_heads=config.num_attention_heads,
        key_size=size,
        value_size=config.v_head_dim,
        latent_width=(config.q_lora_rank or 0) + config.kv_lora_rank + config.qk_pos_emb_head_dim,
        index_heads=config.dsa_indexer_n_heads if is_sparse else 0,
        index_size=config.dsa_indexer_head_dim if is_sparse else 0,
        unfused=_is_unfused(config, attention, size),
    )


def _is_unfused(config: Any, attention: Any, head_size: int) -> bool:
    if hooks.class_name(getattr(attention, "core_attention", None)) == LOCAL_CORE:
        return True
    backend = getattr(config.attention_backend, "name", config.attention_backend)
    return sizing.runs_unfused(backend, head_size, config.params_dtype.itemsize)


def _residual_streams(config: Any) -> int:
    if getattr(config, "enable_hyper_connections", False):
        return config.num_residual_streams
    return getattr(config, "hc_count", None) or 1


def _is_known(layer: Any) -> bool:
    name, config = hooks.class_name, layer.config
    if name(layer) not in hooks.PLAIN_LAYERS or name(layer.mlp) not in KNOWN_MLPS:
        return False
    if name(layer.self_attention) not in KNOWN_ATTENTION or type(layer.cross_attention).__name__ != "IdentityOp":
        return False
    core = getattr(layer.self_attention, "core_attention", None)
    if core is None:  # a gated delta net, which leaves its kernels for plain torch to be deterministic
        return not config.deterministic_mode
    uses_the_ring = config.context_parallel_size == 1 or config.cp_comm_type in (None, "p2p")
    return name(core) in KNOWN_CORES and uses_the_ring
