"""Hooks the dense MLP and the shared expert."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from megatron_memfix.patches.common import hooks, parts, recompute, standing
from megatron_memfix.patches.common.hooks import Call, Site
from megatron_memfix.patches.common.objects import class_name
from megatron_memfix.patches.common.protocols import Layer
from megatron_memfix.patches.common.token_tiles import TokenTiles, cuts_of, with_bias
from megatron_memfix.patches.hosts import mcore
from megatron_memfix.patches.mlp_tiles import embedding, warm_up
from megatron_memfix.patches.room import layers, micro_batch
from megatron_memfix.patches.room.layer_shapes import moe_of
from megatron_memfix.rules import support
from megatron_memfix.rules.signs import Cause
from megatron_memfix.runtime import account, private

PATCH = "mlp_tiles"
DENSE = Site(f"{mcore.CORE}.transformer.mlp", "MLP.forward", ("hidden_states",), ("linear_fc1", "linear_fc2"))
SHARED = Site(f"{mcore.CORE}.transformer.moe.shared_experts", "SharedExpertMLP.forward", ("hidden_states",))


@dataclass
class _Choice:
    """Selective recompute calls the MLP again outside its layer."""

    tiles: int | None = None


def install() -> None:
    hooks.require(PATCH, *parts.NEEDS)
    mcore.follow_recompute(PATCH)
    mcore.watch_for_fsdp(PATCH)
    micro_batch.offer(PATCH, _takes)
    for site in (DENSE, SHARED):
        hooks.hook(PATCH, site, partial(_forward, _class_of(site)))
    embedding.install(PATCH)
    warm_up.install(PATCH)


def _class_of(site: Site) -> str:
    return str(site).removesuffix(".forward")


def _mlp_of(layer: Layer) -> nn.Module | None:
    mlp = getattr(layer, "mlp", None)
    mlp = getattr(mlp, "shared_experts", None) if mlp is moe_of(layer) else mlp
    return None if type(mlp).__name__ == "IdentityOp" else mlp


def _takes(layer: Layer) -> bool:
    if (mlp := _mlp_of(layer)) is None or not standing.applies(PATCH, layer.config, *_causes(mlp)):
        return False
    if layer.mlp is moe_of(layer) and not standing.applies(support.SHARED_EXPERTS, layer.config):
        return False
    account.count(PATCH, 0)
    return True


def _causes(mlp: nn.Module) -> Iterator[Cause]:
    if class_name(mlp) not in map(_class_of, (DENSE, SHARED)):
        yield support.UNKNOWN_MLP.found(type(mlp).__name__)
    for child in mlp.children():
        yield from parts.hook_causes(child)


def _forward(own_class: str, call: Call[nn.Module]) -> Any:
    mlp, running = call.instance, layers.running()
    # A shared expert calls the dense MLP's method too, and a routed expert passes its tokens' probabilities.
    if class_name(mlp) != own_class or call.get("per_token_scale") is not None:
        return call()
    is_the_layers = (
        running is not None and mlp is _mlp_of(running.layer) and micro_batch.might_take(PATCH, running.layer)
    )
    choice = recompute.record_of(mlp, _Choice)
    if choice.tiles is None:
        choice.tiles = running.shape.tiling.mlp_tiles if running and is_the_layers else 0
    if not choice.tiles or (choice.tiles == 1 and not parts.order_matters(mlp)):
        return call()
    is_dense = own_class == _class_of(DENSE)
    if choice.tiles == 1:
        with parts.run_whole(mlp) as join:
            result = call()
            return (join(result[0]), result[1]) if is_dense else join(result)
    hidden = call["hidden_states"]
    tiles = TokenTiles(mlp, partial(_tile, call.stock, is_dense), cuts_of(PATCH, mlp, len(hidden), choice.tiles))
    is_unread = (
        running is not None and layers.output_is_unread(running.layer.mlp) and not private.has_forward_hooks(mlp)
    )
    output = parts.run(tiles, [hidden], is_unread)
    return (output, None) if is_dense else output


def _tile(stock: Callable[..., Any], is_dense: bool, hidden: Tensor) -> list[Tensor]:
    return [with_bias(*stock(hidden)) if is_dense else stock(hidden)]
