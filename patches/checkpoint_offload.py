"""Lets the layer inputs that full recompute keeps wait in host memory, when the device has no room for them.

The bytes come back unchanged. Only the hidden states move: a checkpoint's other arguments are shared by all layers.

Stands aside with FP8 and FP4, which recompute through Transformer Engine, with CUDA graphs, with Megatron's own
offload, and with `distribute_saved_activations`, which swaps the saved tensor's data.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from megatron_memfix.patches.common import hooks, recompute
from megatron_memfix.runtime import offload

PATCH = "checkpoint_offload"
UNSUPPORTED = {
    **hooks.QUANTISED,
    **hooks.CUDA_GRAPHS,
    **hooks.OWN_OFFLOAD,
    "distribute_saved_activations": "layer inputs split between ranks",
}


def install() -> None:
    hooks.hook(PATCH, recompute.RANDOM, "CheckpointFunction.apply", _offer_input)
    hooks.hook(PATCH, hooks.LAYER, "TransformerLayer.__call__", _explain)


def _offer_input(stock: Callable[..., Any], _: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    outputs = stock(*args, **kwargs)
    hidden = outputs[0] if isinstance(outputs, tuple) else outputs
    node: Any = hidden.grad_fn if isinstance(hidden, Tensor) else None
    segment = getattr(node, "run_function", None)
    if (
        isinstance(segment, recompute.Segment)
        and segment.holds_layers
        and segment.last_layer is not None
        and not hooks.option_in_use(segment.last_layer.config, UNSUPPORTED)
        and not hooks.stands_aside(PATCH, _reason_to_keep(args[2]))
    ):
        offload.offer(PATCH, node._raw_saved_tensors[:1])
    return outputs


def _reason_to_keep(hidden: Any) -> str | None:
    """A subclass is more than its storage's bytes."""
    return None if type(hidden) is Tensor else f"the hidden states are a {type(hidden).__name__}, not a plain tensor"


def _explain(stock: Callable[..., Any], layer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Some of these options never reach the checkpoint above."""
    if layer.config.recompute_granularity == "full":
        hooks.stands_aside(PATCH, hooks.option_in_use(layer.config, UNSUPPORTED))
    return stock(*args, **kwargs)
