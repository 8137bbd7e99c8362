"""Follows activation checkpoints, so that a patch can recognise a recompute and repeat its choices there.

A `Checkpoint` is one call of Megatron's `checkpoint`, or under FP8 and FP4 of Transformer Engine's. It runs once
without a graph, and again in backward.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from megatron_memfix.patches.common import aliases
from megatron_memfix.patches.common.objects import override_attrs
from megatron_memfix.patches.common.protocols import Layer
from megatron_memfix.runtime.session import session

Record = TypeVar("Record")


class Checkpoint:
    """Wraps the function that a checkpoint runs twice, and keeps the choices of its first pass for the second."""

    def __init__(self, function: Callable[..., Any], has_backward: bool, is_ours: bool = False) -> None:
        self.function, self.parent = function, current()
        self.has_backward: bool = has_backward or (self.parent is not None and self.parent.has_backward)
        self.is_ours = is_ours  # The `recompute` patch made it, around one layer.
        self.frees_output = False  # Backward needs only the place in the graph of a recompute's output.
        self.recomputing = False
        self.recompute_context: Callable[[], AbstractContextManager[None]] = nullcontext
        self.holds_layers = False  # Its first argument goes straight into a layer, as under full recompute.
        self.last_layer: Layer | None = None
        self._first_input: int | None = None  # its `id`, since holding the tensor would keep it on the device
        self._records: dict[tuple, Any] = {}
        self._asked: dict[tuple, int] = {}
        self._has_run = False
        self.layer_calls = self._first_pass_layer_calls = 0

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        self.recomputing, self._has_run = self._has_run, True
        self._first_input = id(inputs[0]) if inputs else None
        self._asked.clear()
        self.layer_calls = 0
        running = session.state(_Running)
        outer, running.checkpoint = running.checkpoint, self
        try:
            with self.recompute_context() if self.recomputing else nullcontext():
                outputs = self.function(*inputs, **options)
        finally:
            running.checkpoint = outer
        if self.recomputing and self.frees_output and isinstance(outputs, tuple):
            return aliases.hollow(outputs[0]), *outputs[1:]
        return outputs

    def __getattr__(self, name: str) -> Any:
        """Show the function's attributes. verl reads `__closure__` to tell which checkpoints' inputs it may free."""
        return getattr(vars(self).get("function"), name)

    def note_layer(self, layer: Layer, hidden: Tensor, is_tiled: bool) -> None:
        """Record that a layer runs inside this checkpoint."""
        self.layer_calls += 1
        if not self.recomputing:
            self._first_pass_layer_calls = self.layer_calls
            self.holds_layers |= id(hidden) == self._first_input
            self.frees_output |= self.holds_layers and is_tiled
            self.last_layer = layer

    @property
    def is_at_last_layer(self) -> bool:
        """Return whether no call of a layer follows the latest one, as far as the first pass has shown."""
        return self.layer_calls == self._first_pass_layer_calls

    def record_of(self, module: object, kind: type[Record]) -> Record:
        caller = id(module), kind
        self._asked[caller] = count = self._asked.get(caller, 0) + 1
        key = caller, count
        if key not in self._records:
            # A checkpoint inside another is made anew in the outer one's recompute, so the outer one keeps the record.
            self._records[key] = kind() if self.parent is None else self.parent.record_of(module, kind)
        return self._records[key]


@dataclass
class _Running:
    checkpoint: Checkpoint | None = None
    is_suspended: bool = False


def current() -> Checkpoint | None:
    return session.state(_Running).checkpoint


def is_running() -> bool:
    """Return whether the innermost checkpoint is in its recompute."""
    checkpoint = current()
    return checkpoint is not None and checkpoint.recomputing


def skips_checkpoints() -> bool:
    """Return whether Megatron's checkpoints should just call their functions, since they refuse `autograd.grad`.

    That holds inside a checkpoint of the `recompute` patch, where they would be a third pass, and in a numeric check.
    """
    running = session.state(_Running)
    return running.is_suspended or (running.checkpoint is not None and running.checkpoint.is_ours)


def suspended() -> AbstractContextManager[None]:
    """Hide the running checkpoint for a while, and skip any new one of Megatron's."""
    return override_attrs(session.state(_Running), checkpoint=None, is_suspended=True)


def record_of(module: object, kind: type[Record]) -> Record:
    """Return the record for this call of a module: a new `kind()`, or in a recompute that of the forward pass."""
    checkpoint = current()
    return kind() if checkpoint is None else checkpoint.record_of(module, kind)


def unobserved() -> AbstractContextManager[None]:
    """Hide a pass that stock would not run from the tensor observers of megatron-core 0.20 and later."""
    observation = sys.modules.get("megatron.core.tensor_observation")
    return observation.suspend_tensor_observations() if observation else nullcontext()
