"""Follows `tensor_parallel.checkpoint`, so that a patch can recognise a recompute and repeat its choices there."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from megatron_memfix.patches.common import hooks

T = TypeVar("T")

RANDOM = "megatron.core.tensor_parallel.random"
_LAYER_LOOP = re.compile(r"(\w*TransformerBlock\._)?checkpointed_forward\.<locals>\.")


class Segment:
    """One call of `checkpoint`. Megatron runs it once without a graph, and again in backward."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.parent = function, current
        self.last_layer: Any = None
        self._choices: list[Any] = []
        self._replay: Iterator[Any] | None = None
        self._has_run = False

    def __call__(self, *inputs: Any) -> Any:
        global current
        self._replay = iter(self._choices) if self._has_run else None
        outer, current, self._has_run = current, self, True
        try:
            return self.function(*inputs)
        finally:
            current = outer

    def __getattr__(self, name: str) -> Any:
        """verl reads `__closure__` to tell which checkpoints' inputs it may free."""
        return getattr(vars(self).get("function"), name)

    @property
    def recomputing(self) -> bool:
        return self._replay is not None

    @property
    def holds_layers(self) -> bool:
        """Whether this is full recompute: a run of a block's layers, whose first argument is the hidden states."""
        return bool(_LAYER_LOOP.match(getattr(self.function, "__qualname__", "")))

    def remember(self, choose: Callable[[], T]) -> T:
        if self._replay is not None:
            return next(self._replay)
        self._choices.append(choose() if self.parent is None else self.parent.remember(choose))
        return self._choices[-1]

    def only_adds(self, moe: Any) -> bool:
        """Whether nothing but sums follow this MoE layer in the segment, so that backward never reads its output."""
        if moe._forward_hooks or "forward" in vars(moe) or getattr(moe.config, "moe_latent_size", None):
            return False
        if not self.holds_layers:
            return getattr(self.function, "__qualname__", "") == "MoELayer.forward.<locals>.custom_forward"
        layer = self.last_layer
        return hooks.class_name(layer) in hooks.PLAIN_LAYERS and layer.mlp is moe and not layer._forward_hooks


current: Segment | None = None


def remember(choose: Callable[[], T]) -> T:
    """`choose()`, or in a recompute what it gave at this point of the forward pass."""
    return choose() if current is None else current.remember(choose)


def install() -> None:
    hooks.hook(("moe_tiles", "moe_offload", "checkpoint_offload"), RANDOM, "CheckpointFunction.apply", _checkpoint)


def _checkpoint(stock: Callable[..., Any], _: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    return stock(Segment(args[0]), *args[1:], **kwargs)
