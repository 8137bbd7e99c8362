"""Lets the permuted tokens that the experts keep for backward wait in host memory, when the device has no room.

Without full recompute, every MoE layer keeps top-k copies of its tokens and their activations until backward. The
bytes come back unchanged. Hooks go on those saved tensors alone: a hook on a parameter would hand Transformer Engine
a plain tensor, without the attributes that it reads.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megatron_memfix.patches.common import compat, hooks, quantisation, recompute
from megatron_memfix.patches.common.hooks import Site
from megatron_memfix.patches.common.plan import LayerPlan
from megatron_memfix.patches.common.protocols import Layer
from megatron_memfix.patches.integrations import mcore
from megatron_memfix.patches.integrations.layer_shapes import moe_of
from megatron_memfix.runtime import offload, stats, torch_compat

PATCH = "moe_offload"
NOTHING_TO_MOVE = "not needed: recomputed MoE layers keep nothing to move"
# A storage below this share of the experts' input, such as the probabilities, is not worth a page.
SMALLEST_SHARE = 1 / 16


def install() -> None:
    hooks.require(PATCH, *offload.NEEDS)
    mcore.require_scheduler(PATCH)
    mcore.watch_for_fsdp(PATCH)
    hooks.hook(PATCH, Site(mcore.MOE_LAYER, "MoELayer.routed_experts_compute", uses=("experts",)), None)


def takes(layer: Layer) -> bool:
    """Return whether this layer has experts whose rows could move. If not, the report gets the reasons."""
    if moe_of(layer) is None or not compat.check(PATCH, layer.config):
        return False
    if mcore.recomputes_every_layer(layer.config):
        stats.note(PATCH, NOTHING_TO_MOVE)
        return False
    return True


def apply(plan: LayerPlan) -> AbstractContextManager[Any]:
    """Register what the layer's experts save for backward with the offload engine, while this context lasts."""
    if PATCH not in plan.patches:
        return nullcontext()
    moe = moe_of(plan.layer)
    if recompute.current() is not None or (getattr(moe, "moe_layer_recompute", False) and moe.training):
        stats.note(PATCH, NOTHING_TO_MOVE)
        return nullcontext()
    if not torch.is_grad_enabled():
        return nullcontext()
    stats.mark_ready(PATCH)
    return moe.experts.register_forward_hook(partial(_register_saved, plan))


def _register_saved(plan: LayerPlan, experts: nn.Module, inputs: tuple, outputs: tuple) -> None:
    if recompute.current() is not None or not torch.is_grad_enabled() or not plan.still_allows(PATCH):
        return
    rows = inputs[0]
    with torch_compat.as_plain_tensors():  # A parked weight would otherwise stay on the card, and be written back.
        weights = {id(parameter.untyped_storage()) for parameter in experts.parameters()}
    # FP8 copies are made for each expert apart, at a byte for each element.
    one_copy = rows.numel() / len(inputs[1]) if quantisation.is_on() else rows.nbytes
    smallest = max(one_copy * SMALLEST_SHARE, 1)

    def is_activation(tensor: Tensor | None) -> bool:
        if type(tensor) is not Tensor or tensor.device != rows.device:
            return False
        storage = tensor.untyped_storage()
        # One that cannot be resized borrows its bytes, as blockwise FP8 copies do from a block for all experts.
        return id(storage) not in weights and storage.nbytes() >= smallest and storage.resizable()

    nodes = _nodes_between(inputs, outputs[0])
    slots = [slot for node in nodes for slot, tensor in torch_compat.saved_by(node) if is_activation(tensor)]
    if slots:
        offload.register(PATCH, slots)


def _nodes_between(inputs: tuple, output: Tensor) -> list[Any]:
    """Return the autograd nodes that lead from the inputs to the output, in the order in which they were made."""
    seen = {None, *(getattr(value, "grad_fn", None) for value in inputs)}
    nodes, pending = [], [output.grad_fn]
    while pending:
        node: Any = pending.pop()
        if node not in seen:
            seen.add(node)
            nodes.append(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return sorted(nodes, key=torch_compat.creation_order)
