"""Makes room for each layer before it runs. The need comes from shapes, so the first step is safe too."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from megatron_memfix.patches import hosts
from megatron_memfix.patches.common import hooks, recompute
from megatron_memfix.patches.common.hooks import BUDGET, Call
from megatron_memfix.patches.common.protocols import Config, Layer
from megatron_memfix.patches.hosts import mcore
from megatron_memfix.patches.room import unknown_layers
from megatron_memfix.patches.room.layer_shapes import layer_shape, residual_streams
from megatron_memfix.rules import policy, sizing
from megatron_memfix.runtime import budget, offload, out_of_memory, private
from megatron_memfix.runtime.session import session


@dataclass
class _Layers:
    tilers: dict[str, Callable[[Layer], bool]] = field(default_factory=dict)
    running_bytes: int | None = None  # what the running layer needs, without its routed experts' rows


def offer_tiles(patch: str, takes: Callable[[Layer], bool]) -> None:
    """A layer that the patch `takes` needs only the room for that patch's smallest tile."""
    session.state(_Layers).tilers[patch] = takes


def is_moe(layer: Layer) -> bool:
    return hasattr(getattr(layer, "mlp", None), "token_dispatcher")


def moe_tile_room(config: Config, tokens: int, gradient_bytes: int) -> float:
    shape = layer_shape(config, is_moe=True)
    layer_bytes = session.state(_Layers).running_bytes or sizing.layer_bytes(shape, tokens)
    headroom = budget.headroom() + offload.leaving_bytes()
    return policy.moe_tile_room(shape, headroom, layer_bytes, gradient_bytes, _layers_at_once(config))


def output_is_unread(mlp: Any) -> bool:
    """Whether this is a recompute in which only sums follow the MLP, so that backward never reads its output."""
    segment = recompute.current()
    if segment is None or not segment.recomputing or private.has_forward_hooks(mlp) or "forward" in vars(mlp):
        return False
    if (layer := segment.last_layer) is None:  # selective recompute of the MoE layer's body
        return getattr(segment.function, "__qualname__", "") == "MoELayer.forward.<locals>.custom_forward"
    is_plain = hosts.is_plain_layer(layer) and residual_streams(layer.config) == 1
    return (
        hosts.is_layer_loop(segment.function) and is_plain and layer.mlp is mlp and not private.has_forward_hooks(layer)
    )


def install() -> None:
    for site in (mcore.LAYER_CALL, mcore.MAMBA_CALL):
        hooks.hook(BUDGET, site, _call_layer)


def _call_layer(call: Call[Layer]) -> Any:
    layer, hidden, state = call.instance, call["hidden_states"], session.state(_Layers)
    shape, samples = layer_shape(layer.config, is_moe(layer), layer), hidden.shape[1]
    tokens = hidden.shape[0] * samples
    layer_bytes = sizing.layer_bytes(shape, tokens, samples, unknown_layers.measurement(layer, shape))
    out_of_memory.note_layer(layer.config, shape, tokens, samples, layer_bytes)
    tiled = {patch for patch, takes in state.tilers.items() if takes(layer)}
    offload.make_room(policy.room_before_layer(shape, tokens, layer_bytes, tiled, _layers_at_once(layer.config)))
    outer, state.running_bytes = state.running_bytes, layer_bytes
    try:
        return unknown_layers.call(call, layer, shape, hidden)
    finally:
        state.running_bytes = outer


def _layers_at_once(config: Config) -> int:
    return policy.layers_at_once(config.recompute_granularity, config.recompute_method, config.recompute_num_layers)
