"""Decides, as a micro-batch reaches its first layer, which layers are recomputed and how each is tiled."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from megatron_memfix.patches.common import hooks, recompute, standing
from megatron_memfix.patches.common.hooks import BUDGET, Call
from megatron_memfix.patches.common.protocols import Config, LanguageModel, Layer
from megatron_memfix.patches.hosts import mcore
from megatron_memfix.patches.room import agreement, heads, unknown_layers
from megatron_memfix.patches.room.layer_shapes import is_moe, layer_shape
from megatron_memfix.rules import policy, sizing, support
from megatron_memfix.rules.sizing import LayerShape
from megatron_memfix.runtime import budget, offload, pinned
from megatron_memfix.runtime.session import session

RECOMPUTE = "recompute"


class Choice(NamedTuple):
    shape: LayerShape  # with its tiling
    recomputed: bool = False  # although the job's flags would keep its graph


@dataclass
class _MicroBatch:
    model: LanguageModel
    has_labels: bool
    has_backward: bool
    hidden_shape: torch.Size | None = None
    choices: dict[Layer, Choice] = field(default_factory=dict)


@dataclass
class _State:
    offers: dict[str, Callable[[Layer], bool]] = field(default_factory=dict)
    layers: WeakKeyDictionary[LanguageModel, list[Layer]] = field(default_factory=WeakKeyDictionary)
    running: _MicroBatch | None = None


@dataclass
class _Recorded:
    choice: Choice | None = None


def offer(patch: str, takes: Callable[[Layer], bool]) -> None:
    """The patch can tile or recompute the layers that it `takes`. The answer must be the same on every rank."""
    hooks.hook(patch, mcore.MODEL_CALL, None)
    session.state(_State).offers[patch] = takes


def choice_for(layer: Layer, hidden: Tensor) -> Choice:
    """A recompute gets the forward pass's choice. A layer that runs outside a language model's call stays whole."""
    recorded = recompute.record_of(layer, _Recorded)
    if recorded.choice is None:
        batch = session.state(_State).running
        if batch is not None and batch.hidden_shape is None:
            batch.hidden_shape, batch.choices = hidden.shape, _choose(batch, hidden)
        planned = batch.choices.get(layer) if batch is not None and hidden.shape == batch.hidden_shape else None
        recorded.choice = planned or Choice(layer_shape(layer.config, is_moe(layer), layer))
    return recorded.choice


def takes(patch: str, layer: Layer) -> bool:
    offered = session.state(_State).offers.get(patch)
    return offered is not None and hooks.is_on(patch) and offered(layer)


def layers_at_once(config: Config) -> int:
    return policy.layers_at_once(config.recompute_granularity, config.recompute_method, config.recompute_num_layers)


def install() -> None:
    hooks.hook(BUDGET, mcore.MODEL_CALL, _call_model)


def _call_model(call: Call[LanguageModel]) -> Any:
    state, arguments = session.state(_State), heads.model_arguments(call)
    batch = _MicroBatch(call.instance, arguments.get("labels") is not None, torch.is_grad_enabled())
    generates = arguments.get("inference_context") or arguments.get("inference_params")
    outer, state.running = state.running, None if generates else batch
    try:
        return call()
    finally:
        state.running = outer


def _choose(batch: _MicroBatch, hidden: Tensor) -> dict[Layer, Choice]:
    state, config = session.state(_State), batch.model.config
    if is_new := batch.model not in state.layers:
        state.layers[batch.model] = mcore.layers_of(batch.model)
    layers = state.layers[batch.model]

    @cache
    def takers(layer: Layer) -> frozenset[str]:
        return frozenset(patch for patch in state.offers if takes(patch, layer))

    if not agreement.is_possible(config):
        standing.declare(support.OWN_PROCESS_GROUPS.found())
    for layer in layers if is_new else ():
        takers(layer)  # This gives the report its reasons, even if the job never runs short.
    if not any(standing.would_apply(patch, config) for patch in policy.PLANNED_PATCHES):
        return {}
    demand = _Demand(batch, layers, hidden, takers)
    recomputed, levels = agreement.agree(*demand.wishes(), with_experts=demand.may_recompute_experts)
    return demand.choices(recomputed, levels)


class _Demand:
    """What this rank's layers need for one micro-batch. `takers` is slow, and is asked only once room is short."""

    def __init__(
        self, batch: _MicroBatch, layers: list[Layer], hidden: Tensor, takers: Callable[[Layer], frozenset[str]]
    ) -> None:
        self.batch, self.config, self.layers, self.takers = batch, batch.model.config, layers, takers
        self.tokens, self.samples, self.hidden = hidden.shape[0] * hidden.shape[1], hidden.shape[1], hidden
        self.shapes = {layer: layer_shape(layer.config, is_moe(layer), layer) for layer in layers}
        config, method = self.config, self.config.recompute_method
        granularity = config.recompute_granularity if batch.model.training else None
        asked = policy.layers_recomputed_as_asked(len(layers), granularity, method, config.recompute_num_layers)
        self.kept = layers[asked:] if batch.has_backward else []
        self.at_once = layers_at_once(config)
        self.segments = -(-asked // self.at_once) if batch.has_backward else 0
        self.may_recompute_experts = hooks.is_on(RECOMPUTE) and any(map(is_moe, self.kept))
        self._sizes: dict[tuple, Any] = {}

    def wishes(self) -> tuple[int, list[int]]:
        """How many of the kept layers to recompute, and for each layer its place in `policy.tilings`."""
        headroom = budget.headroom() + offload.leaving_bytes()
        whole = max(self._need(layer, self.shapes[layer], {"moe_tiles"}) for layer in self.layers)
        recomputed = held = 0
        if self.kept:
            sizes = [self._kept_bytes(layer, self.shapes[layer]) for layer in self.kept]
            head = heads.expected_room(self.batch.model, self.hidden, self.batch.has_labels)
            reserve = policy.room_beside_kept_layers(whole, sizes[-1], head, self.config.pipeline_model_parallel_size)
            recomputed = policy.layers_to_recompute(sizes, self.hidden.nbytes, headroom - reserve)
            if recomputed and not all(RECOMPUTE in self.takers(layer) for layer in self.kept):
                recomputed, held = 0, len(self.kept) - 1
            elif recomputed == len(self.kept) > 1 and self._offloads_last_layer(sizes[-1] + reserve):
                recomputed -= 1
        inputs = (self.segments + recomputed) * self.hidden.nbytes * self.config.pipeline_model_parallel_size
        if not held and whole + inputs <= headroom:
            return recomputed, [0] * len(self.layers)
        room = headroom + self._movable_bytes(inputs) - inputs
        return recomputed, [self._level(layer, room, held) for layer in self.layers]

    def choices(self, recomputed: int, levels: list[int]) -> dict[Layer, Choice]:
        first = set(self.kept[:recomputed])
        return {
            layer: Choice(self._tilings(layer)[level] if level else self.shapes[layer], layer in first)
            for layer, level in zip(self.layers, levels, strict=True)
        }

    def _offloads_last_layer(self, need: float) -> bool:
        """Its backward pass follows the head's, so its graph hardly raises the peak once its experts' rows are away."""
        is_last = getattr(self.batch.model, "post_process", False) and is_moe(self.kept[-1])
        return is_last and standing.would_apply("moe_offload", self.config) and need <= budget.card_headroom()

    def _level(self, layer: Layer, room: float, held: int) -> int:
        """The graphs of `held` other layers are alive beside this one's."""
        needs = (
            self._need(layer, shape, self.takers(layer)) + held * self._kept_bytes(layer, shape, with_experts=False)
            for shape in self._tilings(layer)
        )
        return policy.first_that_fits(list(needs), room)

    def _tilings(self, layer: Layer) -> list[LayerShape]:
        chunk_tokens = session.settings.chunk_tokens
        return self._once(policy.tilings, self.shapes[layer], self.tokens, self.takers(layer), chunk_tokens)

    def _need(self, layer: Layer, shape: LayerShape, patches: Any) -> int:
        measured = unknown_layers.measurement(layer, shape)
        layer_bytes = self._once(sizing.layer_bytes, shape, self.tokens, self.samples, measured)
        return policy.room_before_layer(shape, self.tokens, layer_bytes, patches, self.at_once)

    def _kept_bytes(self, layer: Layer, shape: LayerShape, with_experts: bool = True) -> int:
        is_selective = self.config.recompute_granularity == "selective"
        dropped = frozenset(self.config.recompute_modules or () if is_selective else ())
        dropped |= frozenset() if with_experts else {"experts"}
        return self._once(sizing.kept_bytes, shape, self.tokens, self.samples, dropped)

    def _movable_bytes(self, inputs: float) -> float:
        """Of this micro-batch's layer inputs and what earlier ones left on the device, what the host can take."""
        offloads = standing.would_apply("checkpoint_offload", self.config)
        return min(inputs * offloads + offload.staying_bytes(), pinned.pool().room_bytes())

    def _once(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """A model has few kinds of layer."""
        if (key := (function, *arguments)) not in self._sizes:
            self._sizes[key] = function(*arguments)
        return self._sizes[key]
