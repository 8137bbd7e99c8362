"""Chooses the calls of a layer whose graphs are kept, and hands each back in the recompute while it is still right."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from megatron_memfix.patches import integrations
from megatron_memfix.patches.common import compat, hooks, recompute
from megatron_memfix.patches.common.first_passes import FirstPasses
from megatron_memfix.patches.common.hooks import Call
from megatron_memfix.patches.common.peers import Peers
from megatron_memfix.patches.common.plan import LayerPlan
from megatron_memfix.patches.common.protocols import Layer
from megatron_memfix.patches.common.spare import Agreement
from megatron_memfix.patches.integrations import mcore
from megatron_memfix.patches.integrations.layer_shapes import is_moe, layer_shape, moe_of, unknown_part
from megatron_memfix.patches.skip_recompute import router
from megatron_memfix.patches.skip_recompute.graph import LayerGraph
from megatron_memfix.rules import policy, support
from megatron_memfix.rules.conditions import SkipReason
from megatron_memfix.runtime import learning, offload, stats
from megatron_memfix.runtime.session import session
from megatron_memfix.runtime.torch_compat import Need

PATCH = "skip_recompute"
Run = Callable[[Call[Layer], LayerPlan], Any]


class Graphs(Agreement):
    """The graphs that one micro-batch keeps. Each layer has one place, whether or not this rank ever fills it."""

    def __init__(self, group: Peers, passes: FirstPasses, layers: list[Layer], reserve: float) -> None:
        super().__init__(PATCH, group, passes)
        self._members, self._reserve = [None] * len(layers), reserve
        self.places = {layer: place for place, layer in enumerate(layers)}  # of the layers that have not run yet
        offload.reserve_from_cache(self, reserve)

    def put(self, place: int, graph: offload.Disposable) -> None:
        """Add a graph. Its measured size corrects the reserve at once, since the peak may hide under an earlier one."""
        self._members[place] = weakref.ref(graph)
        self._reserve = max(self._reserve, policy.RECOMPUTE_IN_GRAPHS * graph.size)
        offload.reserve_from_cache(self, self._reserve)


@dataclass
class _Recorded:
    batch: Graphs | None = None
    graph: offload.Disposable | None = None


@dataclass
class _Learnt:
    growth: WeakKeyDictionary[Layer, float] = field(default_factory=WeakKeyDictionary)


def install() -> None:
    hooks.require(PATCH, Need.SAVED_TENSORS, Need.BACKWARD_PLAN)
    mcore.require_scheduler(PATCH)
    mcore.watch_for_fsdp(PATCH)
    hooks.hook(PATCH, mcore.RANDOM_STATES, None)
    router.install(PATCH)


def takes(layer: Layer) -> bool:
    """Return whether this layer's graph could be kept. If not, the report gets the reasons."""
    is_recomputed = layer.config.recompute_granularity == "full"
    return is_recomputed and hooks.is_on(PATCH) and compat.check(PATCH, layer.config, *_skip_reasons(layer))


def _skip_reasons(layer: Layer) -> Iterator[SkipReason]:
    shape = layer_shape(layer.config, is_moe(layer), layer)
    if not shape.known or not integrations.is_plain_layer(layer):
        yield support.UNSIZED_LAYER.found(unknown_part(layer))
    if shape.attention.index_heads:
        yield support.SPARSE_CORE.found()
    if shape.experts and not compat.is_supported("dispatcher_leak", layer.config):
        yield support.LEAKING_DISPATCHER.found()


def growth(layer: Layer) -> float:
    """Return how many times its modelled size the layer's latest graph took, as when its experts are popular."""
    return session.state(_Learnt).growth.get(layer, 1)


def overwrites_gradients(layer: Layer) -> bool:
    """Return whether Transformer Engine takes this call for a step's first, as it does once a step under FP8.

    Its backward pass then overwrites `main_grad`. That of a recompute, which is a second call, adds to it.
    """
    return layer.config.gradient_accumulation_fusion and any(
        vars(module).get("is_first_microbatch") and any(each.requires_grad for each in module.parameters())
        for module in layer.modules()
    )


def start(call: Call[Layer], plan: LayerPlan) -> Callable[[Run], Any] | None:
    """Note a first pass in the job's own checkpoint. If it keeps its graph, return the function that runs it so."""
    checkpoint, batch = recompute.current(), plan.graphs
    if batch is None or checkpoint is None or checkpoint.parent is not None or checkpoint.is_ours:
        return None
    # Whatever this rank decides below, its recompute must take part in the agreement.
    recorded, place = recompute.record_of(call.instance, _Recorded), batch.places.pop(call.instance, None)
    recorded.batch = batch
    is_planned = plan.keeps_graph and place is not None and checkpoint.has_backward and not batch.is_reached
    can_keep = is_planned and batch.is_sound() and compat.check(PATCH, None, *compat.unrepeatable(call))
    return partial(_keep, call, plan, recorded, place) if plan.all_can(PATCH, can_keep) else None


def _keep(call: Call[Layer], plan: LayerPlan, recorded: _Recorded, place: int, run: Run) -> Any:
    """Run the first pass with a graph, which the offload engine may drop, and return its result without one."""
    layer, before = call.instance, learning.live_bytes()
    whole = plan.for_backward()._replace(has_graph=True)  # Nothing inside keeps more for a recompute.
    graph = LayerGraph(
        lambda leaf: run(call.replacing(hidden_states=leaf), whole), call["hidden_states"], _router_of(layer)
    )
    size = max(learning.live_bytes() - before, 0)
    session.state(_Learnt).growth[layer] = size / policy.graph_bytes(plan.shape, plan.tokens, plan.samples)
    recorded.graph = offload.Disposable(PATCH, graph, size)
    plan.graphs.put(place, recorded.graph)
    stats.local().totals.add(PATCH, size)
    return graph.result


def take(call: Call[Layer], plan: LayerPlan) -> LayerGraph | None:
    """In a recompute, return the first pass's graph if every rank still has it. The first call is a collective."""
    recorded = recompute.record_of(call.instance, _Recorded)
    if recorded.batch is None:
        return None
    recorded.batch.reach()
    graph = None if recorded.graph is None else recorded.graph.take()
    # An argument that upstream's checkpoint computes would show only now that it needs a gradient, on all ranks alike.
    if not plan.all_can(PATCH, graph is not None and compat.check(PATCH, None, *compat.unrepeatable(call))):
        return None
    stats.count(PATCH)
    stats.local().totals.mark(plan.usage, PATCH, plan.number)
    return graph


def checked_pass(layer: Any, forward: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """Return a pass for the numeric check, which keeps a graph and hands it back."""

    def kept_and_replayed(hidden: Tensor) -> Any:
        with torch.no_grad():
            graph = LayerGraph(forward, hidden, None)
        return graph.replay(hidden, [each for each in layer.parameters() if each.requires_grad])

    return kept_and_replayed


def _router_of(layer: Layer) -> nn.Module | None:
    return getattr(moe_of(layer), "router", None)
