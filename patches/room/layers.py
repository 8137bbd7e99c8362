"""Makes room for each layer and head before it runs. The need comes from shapes, so the first step is safe too."""

from collections.abc import Callable
from functools import partial
from typing import Any

from megatron_memfix.patches.common import hooks, recompute
from megatron_memfix.patches.room import heads, unknown_layers
from megatron_memfix.patches.room.layer_shapes import layer_shape
from megatron_memfix.rules import sizing
from megatron_memfix.runtime import budget, handshake, offload, out_of_memory

# What the layer that is running needs, without its routed experts' rows.
_running_bytes: int | None = None


def tile_room(config: Any, tokens: int, gradient_bytes: int) -> float:
    """Bytes that one MoE tile may take in this layer's backward pass, beside the experts' gradients."""
    shape = layer_shape(config, is_moe=True)
    layer_bytes = sizing.layer_bytes(shape, tokens) if _running_bytes is None else _running_bytes
    room = (budget.headroom() + offload.leaving_bytes()) / _layers_at_once(config) - layer_bytes - gradient_bytes
    return max(room, sizing.tile_bytes(shape, sizing.SMALLEST_TILE_ROWS))


def install() -> None:
    heads.install()
    hooks.hook((), hooks.LAYER, "TransformerLayer.__call__", _call_layer)
    hooks.hook((), "megatron.core.ssm.mamba_layer", "MambaLayer.__call__", _call_layer, optional=True)


def _call_layer(stock: Callable[..., Any], layer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    from megatron_memfix.patches.moe_tiles import patch as moe_tiles

    global _running_bytes
    handshake.verify()
    hidden = kwargs["hidden_states"] if "hidden_states" in kwargs else args[0]
    if recompute.current is not None and not recompute.current.recomputing:
        recompute.current.last_layer = layer
    is_moe = hasattr(getattr(layer, "mlp", None), "token_dispatcher")
    shape, samples = layer_shape(layer.config, is_moe, layer), hidden.shape[1]
    tokens = hidden.shape[0] * samples
    layer_bytes = sizing.layer_bytes(shape, tokens, samples, unknown_layers.measurement(layer, shape))
    out_of_memory.note_layer(layer.config, shape, tokens, samples, layer_bytes)
    expert_bytes = sizing.least_expert_bytes(shape, tokens, tiled=is_moe and moe_tiles.takes(layer.mlp))
    offload.make_room(_layers_at_once(layer.config) * (layer_bytes + expert_bytes))
    outer, _running_bytes = _running_bytes, layer_bytes
    try:
        return unknown_layers.call(partial(stock, *args, **kwargs), layer, shape, hidden)
    finally:
        _running_bytes = outer


def _layers_at_once(config: Any) -> int:
    """How many layers one recompute holds the graph of."""
    uniform = config.recompute_granularity == "full" and config.recompute_method == "uniform"
    return config.recompute_num_layers if uniform else 1
