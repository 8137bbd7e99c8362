"""Frees each recomputed layer's input and its gradient as soon as the layer's backward ends.

Megatron's token dispatchers leave the router's probabilities on `self`. After a recompute those hold the layer's whole
graph, down to its input and that input's gradient, until the next step. Nothing reads them once the tokens are
combined, so dropping them there is exact.

Stands aside with CUDA graphs, which read these attributes between captured parts.
"""

from collections.abc import Callable
from typing import Any

from megatron_memfix.patches.common import hooks
from megatron_memfix.runtime import report

PATCH = "dispatcher_leak"
DISPATCHERS = ("MoEAlltoAllTokenDispatcher", "MoEAllGatherTokenDispatcher", "MoEFlexTokenDispatcher")
LEFT_ON_DISPATCHER = ("probs", "routing_map", "reversed_local_input_permutation_mapping", "local_probs", "local_map")
LEFT_ON_DEEPEP = ("token_probs", "dispatched_probs", "dispatched_routing_map", "reversed_mapping_for_combine")


def install() -> None:
    for dispatcher in DISPATCHERS:
        hooks.hook(PATCH, hooks.DISPATCHER, f"{dispatcher}.combine_postprocess", _combine_and_forget)


def _combine_and_forget(stock: Callable[..., Any], dispatcher: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    output = stock(*args, **kwargs)
    if not hooks.stands_aside(PATCH, hooks.option_in_use(dispatcher.config, hooks.CUDA_GRAPHS)):
        _forget(dispatcher, LEFT_ON_DISPATCHER)
        _forget(getattr(dispatcher, "_comm_manager", None), LEFT_ON_DEEPEP)
        report.count(PATCH)
    return output


def _forget(holder: Any, names: tuple[str, ...]) -> None:
    for name in names:
        if hasattr(holder, name):
            setattr(holder, name, None)
