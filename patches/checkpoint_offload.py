"""Lets the layer inputs that full recompute keeps wait in host memory, when the device has no room for them.

The bytes come back unchanged. Only the hidden states move: a checkpoint's other arguments are shared by all layers.
"""

from typing import Any

from torch import Tensor

from megatron_memfix.patches.common import hooks, recompute, standing
from megatron_memfix.patches.common.hooks import Call
from megatron_memfix.patches.common.protocols import Layer
from megatron_memfix.patches.hosts import mcore
from megatron_memfix.rules import support
from megatron_memfix.runtime import offload, private

PATCH = "checkpoint_offload"


def install() -> None:
    hooks.require(PATCH, *offload.NEEDS)
    hooks.hook(PATCH, mcore.CHECKPOINT, _offer_input)
    hooks.hook(PATCH, mcore.LAYER_CALL, _explain)


def _offer_input(call: Call[object]) -> Any:
    outputs = call()
    output = outputs[0] if isinstance(outputs, tuple) else outputs
    node, segment = getattr(output, "grad_fn", None), call["run_function"]
    if node is None or not isinstance(segment, recompute.Segment) or not segment.holds_layers:
        return outputs
    assert segment.last_layer is not None
    # The hidden states follow the function and `distribute_saved_activations`. A subclass is more than its bytes.
    kind = type(call.args[2])
    found = [] if kind is Tensor else [support.TENSOR_SUBCLASS.found(kind.__name__)]
    if standing.applies(PATCH, segment.last_layer.config, *found):
        offload.offer(PATCH, private.saved_by_function(node)[:1])
    return outputs


def _explain(call: Call[Layer]) -> Any:
    """Under FP8 and FP4, Transformer Engine recomputes the layers, and the checkpoint above is never reached."""
    if call.instance.config.recompute_granularity == "full":
        standing.applies(PATCH, call.instance.config)
    return call()
