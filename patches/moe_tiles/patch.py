"""Dispatches, computes and combines an MoE layer's tokens a tile at a time, so that its memory follows the budget.

The router runs once on all tokens, so the auxiliary loss is unchanged, and experts treat each row alone, so the result
is stock's. Only dropout inside the experts draws other masks. Backward makes each tile again. That is no third forward
pass under full recompute: where only sums follow the layer, the recompute skips the tiles and their all-to-alls.

Stands aside for anything that couples rows or schedules the layer's parts itself: see `_reason_to_stand_aside`.
Composes with EP, TP with sequence parallelism, CP and PP. The ranks of an EP group agree on the tiles.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_memfix.patches import dispatcher_leak
from megatron_memfix.patches.common import hooks, parts, recompute
from megatron_memfix.patches.common.gradient_sums import GradientSums, held_bytes
from megatron_memfix.patches.common.parts import RandomState
from megatron_memfix.patches.moe_tiles.schedule import Tile, Tiling
from megatron_memfix.runtime import handshake, offload, out_of_memory, report

PATCH = "moe_tiles"
UNSUPPORTED = {
    **hooks.QUANTISED,
    **hooks.CUDA_GRAPHS,
    **hooks.FSDP,
    **hooks.OWN_OFFLOAD,
    **hooks.PADDED_ROUTING,
    "moe_expert_capacity_factor": "a capacity limit",
    "moe_expert_rank_capacity_factor": "a capacity limit",
    "delay_wgrad_compute": "delayed weight gradients",
    "overlap_dispatch_backward_with_experts_wgrad": "delayed weight gradients",
    "overlap_moe_expert_parallel_comm": "overlapped expert communication",
    "use_transformer_engine_op_fuser": "fused expert operations",
}
DISPATCH_STEPS = (
    *("preprocess", "dispatch_preprocess", "token_dispatch", "dispatch_postprocess"),
    *("combine_preprocess", "token_combine", "combine_postprocess"),
)
# torch.compile builds the experts' activation again for no rows and for one, while the whole EP group waits.
FEWEST_ROWS = 2


class Bypass:
    """Takes the dispatcher's place in the layer, and hands the unsorted tokens through to `routed_experts_compute`."""

    def __init__(self, dispatcher: Any) -> None:
        self.dispatcher = dispatcher
        self.routing_maps: list[Tensor] = []

    def dispatch_preprocess(self, hidden_states: Tensor, routing_map: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        self.routing_maps = [routing_map]
        return hidden_states, probs

    def token_dispatch(self, hidden_states: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        return hidden_states, probs

    def token_combine(self, output: Tensor) -> Tensor:
        return output

    combine_postprocess = token_combine

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("dispatcher"), name)


def takes(layer: Any) -> bool:
    return hooks.is_on(PATCH) and not hooks.stands_aside(PATCH, _reason_to_stand_aside(layer))


def _reason_to_stand_aside(layer: Any) -> str | None:
    """It depends on the configuration alone, so all ranks decide alike."""
    config, dispatcher = layer.config, _dispatcher(layer)
    if hooks.class_name(layer) != f"{hooks.MOE_LAYER}.MoELayer":
        return f"{type(layer).__name__} is not megatron-core's own MoE layer"
    if type(dispatcher).__name__ != "MoEAlltoAllTokenDispatcher" or hasattr(layer, "_inference_token_dispatcher"):
        return "tiles need --moe_token_dispatcher_type alltoall"
    if changed := [step for step in DISPATCH_STEPS if getattr(dispatcher, step).__module__ != hooks.DISPATCHER]:
        return f"other code has replaced the dispatcher's {changed[0]}, which tiles would not call"
    if dispatcher.tp_size > 1 or (getattr(config, "expert_gtp_weight_remat_size", None) or 1) > 1:
        return "tiles need whole experts: --expert_tensor_parallel_size 1"
    return hooks.option_in_use(config, UNSUPPORTED)


def install() -> None:
    hook, module = hooks.hook, hooks.MOE_LAYER
    hook(PATCH, module, "MoELayer.forward", _forward, uses=("dispatch", "routed_experts_compute", "combine"))
    hook(PATCH, module, "MoELayer.routed_experts_compute", _routed_experts, parameters=("hidden_states", "probs"))


def _dispatcher(layer: Any) -> Any:
    dispatcher = layer.token_dispatcher
    return dispatcher.dispatcher if isinstance(dispatcher, Bypass) else dispatcher


def _forward(stock: Callable[..., Any], layer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    # The bypass stays in place, since a recompute of the layer's body does not come through here.
    layer.token_dispatcher = Bypass(_dispatcher(layer)) if takes(layer) else _dispatcher(layer)
    return stock(*args, **kwargs)


def _routed_experts(stock: Callable[..., Any], layer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    bypass = layer.token_dispatcher
    if not isinstance(bypass, Bypass):
        return stock(*args, **kwargs)
    handshake.verify()
    hidden, probs_TE = args[:2]
    shared = bypass.dispatcher.shared_experts  # set only when it overlaps, on a stream of its own
    if shared is not None:
        shared.pre_forward_comm(hidden)
        shared.linear_fc1_forward_and_act()
        shared.linear_fc2_forward()
        shared.post_forward_comm()
    routing_map_TE = bypass.routing_maps.pop()
    tiling = Tiling(bypass.dispatcher, routing_map_TE, held_bytes(layer.experts))
    _report(layer, tiling)
    output = _run(layer, tiling, hidden.view(-1, hidden.shape[-1]), probs_TE, routing_map_TE).view(hidden.shape)
    return output if shared is None else output + shared.get_output(), None


def _report(layer: Any, tiling: Tiling) -> None:
    report.count(PATCH, len(tiling))
    report.count_expert_rows(tiling.received_rows, tiling.dispatcher.ep_group)
    out_of_memory.note_rows(tiling.received_rows, tiling.largest_rows)
    if hooks.is_on(dispatcher_leak.PATCH):
        report.count(dispatcher_leak.PATCH, 0)
        report.remark(dispatcher_leak.PATCH, "not needed under moe_tiles, which leaves nothing on the dispatcher")
    if len(tiling) > 1:
        parts.remark_on_dropout(PATCH, layer.experts)


def _run(layer: Any, tiling: Tiling, *inputs: Tensor) -> Tensor:
    """The inputs are the hidden states, the probabilities and the routing map, each with a row per token."""
    segment, tiles = recompute.current, _Tiles(layer.experts, tiling)
    random_after: list[RandomState] = recompute.remember(list)
    if segment is not None and segment.recomputing and segment.only_adds(layer):
        (output_TD,) = _UnreadTiles(layer.experts, tiling)(*inputs)
        random_after[0].restore()
        return output_TD
    if len(tiling) > 1:
        (output_TD,) = tiles(*inputs)
    else:
        with parts.run_whole(layer.experts) as join:
            output_TD = join(tiles.forward(*inputs)[0])
    if segment is not None:
        random_after[:] = [RandomState.now()]
    return output_TD


class _Tiles(parts.Parts):
    """The routed experts, with the all-to-alls around them."""

    def __init__(self, experts: nn.Module, tiling: Tiling) -> None:
        self.module, self.tiling = experts, tiling

    def __len__(self) -> int:
        return len(self.tiling)

    def forward(self, *inputs: Tensor) -> tuple[Tensor]:
        if len(self) == 1:
            (tile,) = self.tiling
            return (tile.combine(self._expert_rows(tile, *inputs), inputs[2]),)
        output_TD = torch.empty_like(inputs[0])
        for tile in self.tiling:
            own = [x[tile.span] for x in inputs]
            output_TD[tile.span] = tile.combine(self._expert_rows(tile, *own), own[2])
        return (output_TD,)

    def backward(
        self, sums: GradientSums, inputs: Sequence[Tensor], needs_grad: Sequence[bool], grads: Sequence[Tensor]
    ) -> list[Tensor | None]:
        offload.make_room(self.tiling.largest_bytes + held_bytes(self.module))
        # The tile is a recompute already, and Megatron's own refuses to run under `autograd.grad`.
        with hooks.shadow(self.module, "activation_recompute", False):
            if len(self) == 1:
                return self._backward_tile(self.tiling[0], sums, inputs, needs_grad, grads[0])
            totals = [torch.empty_like(x) if needed else None for x, needed in zip(inputs, needs_grad, strict=True)]
            for tile in self.tiling:
                for total, part in zip(
                    totals, self._backward_tile(tile, sums, inputs, needs_grad, grads[0]), strict=True
                ):
                    if total is not None:
                        total[tile.span] = part
        return totals

    def _backward_tile(
        self, tile: Tile, sums: GradientSums, inputs: Sequence[Tensor], needs_grad: Sequence[bool], grad_TD: Tensor
    ) -> list[Any]:
        leaves = [x[tile.span].detach().requires_grad_(needed) for x, needed in zip(inputs, needs_grad, strict=True)]
        with torch.enable_grad():
            output_RD = self._expert_rows(tile, *leaves)
        grad_RD, _ = tile.dispatch(grad_TD[tile.span], None, leaves[2])  # Dispatch is the transpose of combine.
        return sums.backward([output_RD], [grad_RD], leaves)

    def _expert_rows(self, tile: Tile, *inputs: Tensor) -> Tensor:
        """Experts are called on an empty tile too, as in stock, so that every parameter gets a gradient."""
        rows_RD, probs_R = tile.dispatch(*inputs)
        if len(self) == 1 or len(rows_RD) >= FEWEST_ROWS:
            return self.module(rows_RD, tile.rows_per_expert, probs_R)[0]
        # The added rows get no gradient, so they add nothing to the weights' gradients.
        added, rows_per_expert = FEWEST_ROWS - len(rows_RD), tile.rows_per_expert.clone()
        rows_per_expert[-1] += added
        return self.module(F.pad(rows_RD, (0, 0, 0, added)), rows_per_expert, F.pad(probs_R, (0, added)))[0][:-added]


class _UnreadTiles(_Tiles):
    """In a recompute whose output backward never reads."""

    def forward(self, *inputs: Tensor) -> tuple[Tensor]:
        return (torch.full_like(inputs[0], torch.nan),)  # An unknown reader then cannot go unnoticed.
