"""Makes room for each layer before it runs. The need comes from shapes, so the first step is as safe as any."""

from collections.abc import Callable
from typing import Any

from megatron_memfix import budget, handshake, offload, out_of_memory, sizing
from megatron_memfix.patches import segments, upstream
from megatron_memfix.sizing import LayerShape


def layer_shape(config: Any, is_moe: bool) -> LayerShape:
    heads = config.num_attention_heads
    if getattr(config, "multi_latent_attention", False):
        head = config.qk_head_dim + config.qk_pos_emb_head_dim
        query_width, key_value_width = heads * head, heads * (head + config.v_head_dim)
    else:
        query_width, key_value_width = heads * config.kv_channels, 2 * config.num_query_groups * config.kv_channels
    return LayerShape(
        hidden=config.hidden_size,
        query_width=query_width,
        key_value_width=key_value_width,
        mlp_width=(config.moe_shared_expert_intermediate_size or 0) if is_moe else config.ffn_hidden_size,
        expert_width=config.moe_ffn_hidden_size if is_moe else 0,
        top_k=config.moe_router_topk if is_moe else 0,
        tensor_parallel=config.tensor_model_parallel_size,
        sequence_parallel=config.sequence_parallel,
        element_bytes=config.params_dtype.itemsize,
    )


def tile_room(config: Any, tokens: int) -> float:
    """Bytes that one MoE tile may take in this layer's backward pass."""
    shape = layer_shape(config, is_moe=True)
    room = (budget.headroom() + offload.leaving_bytes()) / _layers_at_once(config) - sizing.layer_bytes(shape, tokens)
    return max(room, sizing.tile_bytes(shape, sizing.SMALLEST_TILE_ROWS))


def install() -> None:
    upstream.hook((), upstream.LAYER, "TransformerLayer.__call__", _call_layer)


def _call_layer(stock: Callable[..., Any], layer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    from megatron_memfix.patches import moe_tiles

    handshake.verify()
    hidden = kwargs["hidden_states"] if "hidden_states" in kwargs else args[0]
    if segments.current is not None and not segments.current.recomputing:
        segments.current.last_layer = layer
    is_moe = hasattr(layer.mlp, "token_dispatcher")
    shape, tokens = layer_shape(layer.config, is_moe), hidden.shape[0] * hidden.shape[1]
    out_of_memory.note_layer(layer.config, shape, tokens)
    rows = tokens * shape.top_k
    if is_moe and moe_tiles.takes(layer.mlp):
        rows = min(rows, sizing.SMALLEST_TILE_ROWS)
    offload.make_room(
        _layers_at_once(layer.config) * (sizing.layer_bytes(shape, tokens) + sizing.tile_bytes(shape, rows))
    )
    return stock(*args, **kwargs)


def _layers_at_once(config: Any) -> int:
    """How many layers one recompute holds the graph of."""
    uniform = config.recompute_granularity == "full" and config.recompute_method == "uniform"
    return config.recompute_num_layers if uniform else 1
