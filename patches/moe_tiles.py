"""Dispatches, computes and combines an MoE layer's tokens a tile at a time, so that its memory follows the budget.

The router runs once on all tokens, so the auxiliary loss is unchanged, and experts treat each row alone, so the result
is stock's. Only dropout inside the experts draws other masks. Backward makes each tile again. That is no third forward
pass under full recompute: where only sums follow the layer, the recompute skips the tiles and their all-to-alls.

Stands aside for anything that couples rows or schedules the layer's parts itself: see `_reason_to_stand_aside`.
Composes with EP, TP with sequence parallelism, CP and PP. The ranks of an EP group agree on the tiles.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from megatron_memfix import handshake, offload, out_of_memory, report
from megatron_memfix.patches import dispatcher_leak, repeated, segments, upstream
from megatron_memfix.patches.repeated import RandomState
from megatron_memfix.patches.tiling import Tile, Tiling

PATCH = "moe_tiles"
UNSUPPORTED = {
    **upstream.QUANTISED,
    **upstream.CUDA_GRAPHS,
    **upstream.FSDP,
    **upstream.OWN_OFFLOAD,
    **upstream.PADDED_ROUTING,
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
SHARED_MTP = dict.fromkeys(("mtp_shared_weights", "mtp_use_repeated_layer"), "one MTP layer for several depths")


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
    return upstream.is_on(PATCH) and not upstream.stands_aside(PATCH, _reason_to_stand_aside(layer))


def _reason_to_stand_aside(layer: Any) -> str | None:
    """It depends on the configuration alone, so all ranks decide alike."""
    config, dispatcher = layer.config, _dispatcher(layer)
    if upstream.class_name(layer) != f"{upstream.MOE_LAYER}.MoELayer":
        return f"{type(layer).__name__} is not megatron-core's own MoE layer"
    if type(dispatcher).__name__ != "MoEAlltoAllTokenDispatcher" or hasattr(layer, "_inference_token_dispatcher"):
        return "tiles need --moe_token_dispatcher_type alltoall"
    if changed := [step for step in DISPATCH_STEPS if getattr(dispatcher, step).__module__ != upstream.DISPATCHER]:
        return f"other code has replaced the dispatcher's {changed[0]}, which tiles would not call"
    if dispatcher.tp_size > 1 or (getattr(config, "expert_gtp_weight_remat_size", None) or 1) > 1:
        return "tiles need whole experts: --expert_tensor_parallel_size 1"
    return _reason_it_runs_twice(layer) or upstream.option_in_use(config, UNSUPPORTED)


def _reason_it_runs_twice(layer: Any) -> str | None:
    """In one graph stock fires DDP's hook once, however often the layer ran. Tiles would fire it for each call."""
    config = layer.config
    if getattr(config, "mlp_chunks_for_training", 1) > 1:
        return "left to stock with Megatron's own chunks (mlp_chunks_for_training)"
    graph_for_each_depth = config.recompute_granularity == "full" and config.recompute_method == "uniform"
    if graph_for_each_depth or not getattr(layer, "is_mtp_layer", True):
        return None
    return upstream.option_in_use(config, SHARED_MTP)


def install() -> None:
    hook, module = upstream.hook, upstream.MOE_LAYER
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
    tiling = Tiling(bypass.dispatcher, bypass.routing_maps.pop())
    _report(layer, tiling)
    output = _run(layer, tiling, hidden.view(-1, hidden.shape[-1]), probs_TE).view(hidden.shape)
    return output if shared is None else output + shared.get_output(), None


def _report(layer: Any, tiling: Tiling) -> None:
    report.count(PATCH, len(tiling))
    report.count_expert_rows(tiling.received_rows, tiling.dispatcher.ep_group)
    out_of_memory.note_rows(tiling.received_rows, tiling.largest_rows)
    if upstream.is_on(dispatcher_leak.PATCH):
        report.count(dispatcher_leak.PATCH)  # tiles leave nothing on the dispatcher
    if len(tiling) > 1:
        repeated.remark_on_dropout(PATCH, layer.experts)


def _run(layer: Any, tiling: Tiling, hidden_TD: Tensor, probs_TE: Tensor) -> Tensor:
    segment, experts = segments.current, layer.experts
    random_after: list[RandomState] = segments.remember(list)
    if segment is not None and segment.recomputing and segment.only_adds(layer):
        output_TD = _Remade.apply(hidden_TD, probs_TE, repeated.anchor(experts), experts, tiling, False)
        random_after[0].restore()
        return output_TD
    if len(tiling) > 1 and torch.is_grad_enabled():
        return _Remade.apply(hidden_TD, probs_TE, repeated.anchor(experts), experts, tiling, True)
    output_TD = _forward_tiles(experts, tiling, hidden_TD, probs_TE)
    if segment is not None:
        random_after[:] = [RandomState.now()]
    return output_TD


def _forward_tiles(experts: nn.Module, tiling: Tiling, hidden_TD: Tensor, probs_TE: Tensor) -> Tensor:
    if len(tiling) == 1:
        (tile,) = tiling
        return tile.combine(_expert_rows(experts, tile, hidden_TD, probs_TE))
    output_TD = torch.empty_like(hidden_TD)
    for tile in tiling:
        output_TD[tile.span] = tile.combine(_expert_rows(experts, tile, hidden_TD[tile.span], probs_TE[tile.span]))
    return output_TD


def _expert_rows(experts: nn.Module, tile: Tile, hidden_TD: Tensor, probs_TE: Tensor) -> Tensor:
    """Experts are called on an empty tile too, as in stock, so that every parameter gets a gradient."""
    rows_RD, probs_R = tile.dispatch(hidden_TD, probs_TE)
    return experts(rows_RD, tile.rows_per_expert, probs_R)[0]


class _Remade(torch.autograd.Function):
    """The routed experts, keeping only their input."""

    @staticmethod
    def forward(
        ctx: Any, hidden_TD: Tensor, probs_TE: Tensor, anchor: Tensor, experts: nn.Module, tiling: Tiling, needed: bool
    ) -> Tensor:
        ctx.experts, ctx.tiling, ctx.random = experts, tiling, RandomState.now()
        ctx.save_for_backward(hidden_TD, probs_TE)
        if needed:
            return _forward_tiles(experts, tiling, hidden_TD, probs_TE)
        return torch.full_like(hidden_TD, torch.nan)  # so that a reader nobody knew of cannot go unnoticed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_TD: Tensor) -> tuple[Tensor | None, ...]:
        tiling, inputs, needs_grad = ctx.tiling, ctx.saved_tensors, ctx.needs_input_grad[:2]
        ctx.tiling = None  # the graph's nodes outlive their backward, and the routing map should not
        offload.make_room(tiling.largest_bytes)
        # The tile is a recompute already, and Megatron's own refuses to run under `autograd.grad`.
        with ctx.random.replayed(), upstream.shadow(ctx.experts, "activation_recompute", False):
            if len(tiling) == 1:
                return *_backward_tile(ctx.experts, tiling[0], inputs, needs_grad, grad_TD), None, None, None, None
            totals = [torch.empty_like(x) if needed else None for x, needed in zip(inputs, needs_grad, strict=True)]
            for tile in tiling:
                for total, part in zip(
                    totals, _backward_tile(ctx.experts, tile, inputs, needs_grad, grad_TD), strict=True
                ):
                    if total is not None:
                        total[tile.span] = part
        return *totals, None, None, None, None


def _backward_tile(
    experts: nn.Module, tile: Tile, inputs: tuple[Tensor, Tensor], needs_grad: tuple[bool, bool], grad_TD: Tensor
) -> list[Any]:
    leaves = [x[tile.span].detach().requires_grad_(needed) for x, needed in zip(inputs, needs_grad, strict=True)]
    with torch.enable_grad():
        output_RD = _expert_rows(experts, tile, *leaves)
    grad_RD, _ = tile.dispatch(grad_TD[tile.span])  # dispatch is the transpose of combine
    return repeated.backward_part(experts, [output_RD], [grad_RD], leaves, tile.is_last)
