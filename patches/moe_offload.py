"""Lets the permuted tokens that the experts keep for backward wait in host memory, when the device has no room.

Without full recompute, every MoE layer keeps top-k copies of its tokens and their activations until backward. The
bytes come back unchanged. Hooks go on those saved tensors alone: a hook on a parameter would hand Transformer Engine
a plain tensor, without the attributes that it reads.

Stands aside inside a recomputed segment, whose backward follows at once, and with FP8, FP4, CUDA graphs or
Megatron's own offload.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from megatron_memfix.patches.common import hooks, recompute
from megatron_memfix.runtime import offload, report

PATCH = "moe_offload"
UNSUPPORTED = {
    **hooks.QUANTISED,
    **hooks.CUDA_GRAPHS,
    **hooks.OWN_OFFLOAD,
    **hooks.FSDP,
    "delay_wgrad_compute": "delayed weight gradients",
    "overlap_moe_expert_parallel_comm": "overlapped expert communication",
}
# A storage below this share of the experts' input, such as the probabilities, is not worth a page.
SMALLEST_SHARE = 1 / 16


def install() -> None:
    hooks.hook(PATCH, hooks.MOE_LAYER, "MoELayer.routed_experts_compute", _watch_experts, uses=("experts",))


def _watch_experts(stock: Callable[..., Any], layer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    reason = hooks.option_in_use(layer.config, UNSUPPORTED)
    if recompute.current is not None:
        reason = "recomputed MoE layers keep nothing to move"
    if hooks.stands_aside(PATCH, reason) or not torch.is_grad_enabled():
        return stock(*args, **kwargs)
    report.count(PATCH, 0)
    with layer.experts.register_forward_hook(_offer_saved):
        return stock(*args, **kwargs)


def _offer_saved(experts: nn.Module, inputs: tuple, outputs: tuple) -> None:
    rows = inputs[0]
    weights = {id(parameter.untyped_storage()) for parameter in experts.parameters()}
    smallest = max(rows.nbytes * SMALLEST_SHARE, 1)

    def is_activation(tensor: Any) -> bool:
        if type(tensor) is not Tensor or tensor.device != rows.device:
            return False
        return id(tensor.untyped_storage()) not in weights and tensor.untyped_storage().nbytes() >= smallest

    nodes = _nodes_between(inputs, outputs[0])
    slots = [slot for node in nodes for slot, tensor in _saved_by(node) if is_activation(tensor)]
    if slots:
        offload.offer(PATCH, slots)


def _nodes_between(inputs: tuple, output: Tensor) -> list[Any]:
    """In the order in which they were made."""
    seen = {None, *(getattr(value, "grad_fn", None) for value in inputs)}
    nodes, pending = [], [output.grad_fn]
    while pending:
        node: Any = pending.pop()
        if node not in seen:
            seen.add(node)
            nodes.append(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return sorted(nodes, key=lambda node: node._sequence_nr())


def _saved_by(node: Any) -> Iterator[tuple[Any, Any]]:
    for name in _slot_names(node.__class__):
        slots = getattr(node, name)
        tensors = node.saved_tensors if name == "_raw_saved_tensors" else getattr(node, name.removeprefix("_raw"))
        yield from zip(slots, tensors, strict=True) if isinstance(slots, tuple) else [(slots, tensors)]


@cache
def _slot_names(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]
