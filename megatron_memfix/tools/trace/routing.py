"""The routing that a trace imposes, since fake or random weights choose no experts worth counting."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from megatron_memfix.rules.policy import largest_skew


def routing_map(tokens: int, experts: int, local_experts: int, top_k: int, skew: float) -> Tensor:
    """Return a map that gives each token `top_k` experts, and the first `local_experts` `skew` times their share."""
    local_per_token = min(skew, largest_skew(experts, local_experts, top_k)) * top_k * local_experts / experts
    local_before_T = (torch.arange(tokens + 1, dtype=torch.float64) * local_per_token + 1e-6).long()
    local_T1, local_before_T1 = local_before_T.diff()[:, None], local_before_T[:-1, None]
    remote_before_T1 = torch.arange(tokens)[:, None] * top_k - local_before_T1
    slot_K = torch.arange(top_k)
    # Each side deals its experts round-robin, so no token gets one twice.
    local_TK = (local_before_T1 + slot_K) % local_experts
    remote_TK = local_experts + (remote_before_T1 + slot_K - local_T1) % max(experts - local_experts, 1)
    chosen_TK = torch.where(slot_K < local_T1, local_TK, remote_TK)
    return torch.zeros(tokens, experts, dtype=torch.bool).scatter_(1, chosen_TK, True)


def impose(model: nn.Module, skew: float) -> None:
    """Overwrites what each of the model's routers decides. This rank holds the first experts, so it is the busiest."""
    from megatron.core.transformer.moe.router import Router

    config: Any = model.config
    if config.moe_expert_capacity_factor is not None:
        skew = min(skew, max(config.moe_expert_capacity_factor, 1))  # the rest are dropped

    @lru_cache(maxsize=1)
    def imposed(tokens: int, experts: int, device: torch.device) -> Tensor:
        local_experts = experts // config.expert_model_parallel_size
        return routing_map(tokens, experts, local_experts, config.moe_router_topk, skew).to(device)

    def route(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = stock(*args, **kwargs)
        chosen_TE = output[1].data
        chosen_TE.copy_(imposed(*chosen_TE.shape, chosen_TE.device))
        return output

    for module in model.modules():
        if isinstance(module, Router):
            module.forward = partial(route, module.forward)  # With a forward hook, `recompute` would be skipped.
        if manager := getattr(getattr(module, "token_dispatcher", None), "_comm_manager", None):
            manager.setup_metadata = partial(_route_by_the_map, manager, manager.setup_metadata)


def bar(model: nn.Module) -> None:
    """Keeps each token from all experts but those of the even routing, at any length, since the checks have their own.

    The same change from outside the package would count as a user's code.
    """
    from megatron.core.transformer.moe.router import Router

    config: Any = model.config
    experts = config.num_moe_experts

    @lru_cache(maxsize=1)
    def barred(tokens: int, device: torch.device) -> Tensor:
        return ~routing_map(tokens, experts, experts, config.moe_router_topk, skew=1).to(device)

    def gating(stock: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        logits = stock(hidden)
        return logits.masked_fill(barred(logits.numel() // experts, logits.device).view_as(logits), -torch.inf)

    for module in model.modules():
        if isinstance(module, Router):
            module.gating = partial(gating, module.gating)


def _route_by_the_map(manager: Any, stock: Callable[..., None], routing_map: Tensor, *args: Any, **kwargs: Any) -> None:
    """DeepEP's manager takes its routes from the probabilities, which a trace does not know."""
    stock(routing_map, *args, **kwargs)
    manager.token_indices = routing_map.flatten(1).byte().topk(manager.router_topk).indices
