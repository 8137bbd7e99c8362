"""Measures each kind of layer that the sizing does not know, on its first call and again on any longer one.

It only reads the allocator's counters, which live on the host, and never resets the peak that the trainer reports. A
pass that raises that peak is measured exactly. For one that does not, the peak is an upper bound.

Each rank measures for itself. The result sets what the rank offloads, and the room that it gives its MoE tiles, whose
bounds the EP group then agrees on as usual.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from megatron_memfix.patches.common.plan import LayerPlan
from megatron_memfix.patches.common.protocols import Module
from megatron_memfix.rules import policy
from megatron_memfix.rules.measurements import Measurement
from megatron_memfix.rules.memory import MIB, total
from megatron_memfix.rules.memory.shapes import LayerShape
from megatron_memfix.runtime import oom
from megatron_memfix.runtime.session import session

# cuBLAS and Transformer Engine allocate their workspaces during a process's first GEMMs.
WORKSPACE_BYTES = 128 * MIB


@dataclass
class _Seen:
    kinds: WeakKeyDictionary[Module, Hashable] = field(default_factory=WeakKeyDictionary)
    measurements: dict[Hashable, Measurement] = field(default_factory=dict)


def measurement(layer: Module, shape: LayerShape) -> Measurement | None:
    return None if shape.known else session.state(_Seen).measurements.get(_kind(layer, shape))


def start_measuring(plan: LayerPlan, hidden: Tensor) -> "Watch | None":
    """Start measuring this call of an unknown layer, if that can teach anything new."""
    if plan.shape.known:
        return None
    before = measurement(plan.layer, plan.shape)
    is_longest = before is None or plan.tokens > before.tokens
    lacks_backward = before is not None and plan.tokens == before.tokens and before.most == math.inf
    if is_longest or (lacks_backward and torch.is_grad_enabled() and hidden.requires_grad):
        return Watch(plan.layer, plan.shape, plan.tokens, hidden.nbytes)
    return None


def _kind(layer: Module, shape: LayerShape) -> Hashable:
    """Return the key under which layers of the same modules and shapes share a measurement. Few raise the peak."""
    kinds = session.state(_Seen).kinds
    if layer not in kinds:
        kinds[layer] = frozenset(map(type, layer.modules())), tuple(weight.shape for weight in layer.parameters())
    return shape, kinds[layer]


class _Pass:
    """How far live memory rises above its level at the start of a forward or a backward pass."""

    def __init__(self) -> None:
        self.start, self.earlier_peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()

    def growth(self) -> int:
        return max(torch.cuda.memory_allocated() - self.start, 0)

    def rise(self) -> tuple[int, int]:
        """Return a lower and an upper bound on the highest rise."""
        peak = torch.cuda.max_memory_allocated()
        most = max(peak, self.earlier_peak) - self.start
        return most if peak > self.earlier_peak else self.growth(), most


class Watch:
    """One call of a layer. It holds no tensor, so its hooks keep no graph alive."""

    def __init__(self, layer: Module, shape: LayerShape, tokens: int, hidden_bytes: int) -> None:
        self.layer, self.shape, self.tokens = layer, shape, tokens
        self.already_live = total(input=hidden_bytes, output_gradient=hidden_bytes)
        self.forward = _Pass()
        self.backward: _Pass | None = None

    def end_forward(self, hidden: Tensor, output: Tensor) -> None:
        """Record the forward pass, and measure the backward pass when it comes."""
        self.saved, (self.least, self.most) = self.forward.growth(), self.forward.rise()
        # The experts' rows have a term of their own, and take whatever room is left.
        self.expert_bytes = policy.tile_bytes(self.shape, oom.tile_rows()) if self.shape.experts else 0
        self._record(self.least, math.inf)
        if torch.is_grad_enabled() and hidden.requires_grad and output.requires_grad:
            output.register_hook(self._start_backward)
            hidden.register_hook(self._end_backward)

    def _start_backward(self, _: Tensor) -> None:
        self.backward = _Pass()

    def _end_backward(self, _: Tensor) -> None:
        if self.backward is not None:
            least, most = self.backward.rise()
            self._record(max(self.least, self.saved + least), max(self.most, self.saved + most))

    def _record(self, least: float, most: float) -> None:
        weight_gradients = sum(weight.nbytes for weight in self.layer.parameters() if weight.requires_grad)
        new = Measurement(
            self.tokens,
            least=max(least - self.expert_bytes, 0) + self.already_live,
            most=most + self.already_live,
            fixed=WORKSPACE_BYTES + weight_gradients,
        )
        kind, measurements = _kind(self.layer, self.shape), session.state(_Seen).measurements
        measurements[kind] = new.merged(measurements.get(kind, new))
