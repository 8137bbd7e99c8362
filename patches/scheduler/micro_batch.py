"""Plans a micro-batch as it reaches its first layer: which layers are recomputed, and how each is tiled."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from megatron_memfix.patches import checkpoint_offload, integrations, layer_recompute, moe_offload
from megatron_memfix.patches.attention_cache import patch as attention_cache
from megatron_memfix.patches.common import compat, hooks, peers, quantisation, recompute, spare, structure
from megatron_memfix.patches.common.first_passes import FirstPasses
from megatron_memfix.patches.common.hooks import Call
from megatron_memfix.patches.common.objects import override_attr
from megatron_memfix.patches.common.peers import Peers
from megatron_memfix.patches.common.plan import SKIPPED_OUTPUT, LayerPlan, foreign_saving
from megatron_memfix.patches.common.protocols import Config, LanguageModel, Layer, MoELayer
from megatron_memfix.patches.heads import output_layer
from megatron_memfix.patches.integrations import mcore
from megatron_memfix.patches.integrations.layer_shapes import is_moe, layer_shape, moe_of
from megatron_memfix.patches.moe_tiles import patch as moe_tiles
from megatron_memfix.patches.scheduler import accounts, agreement, eligibility, idle, unknown_layers
from megatron_memfix.patches.scheduler.eligibility import Eligibility
from megatron_memfix.patches.skip_recompute import patch as skip_recompute
from megatron_memfix.patches.weight_offload import patch as weight_offload
from megatron_memfix.rules import policy, support
from megatron_memfix.rules.conditions import SkipReason
from megatron_memfix.rules.measurements import Measurement
from megatron_memfix.rules.memory.shapes import WHOLE, LayerShape
from megatron_memfix.rules.request import MemoryRequest
from megatron_memfix.runtime import budget, learning, offload, static_memory
from megatron_memfix.runtime.session import session
from megatron_memfix.runtime.usage import Usage


class Choice(NamedTuple):
    """What the ranks have agreed for one layer."""

    shape: LayerShape  # with its tiling
    patches: frozenset[str] = frozenset()
    recomputed: bool = False
    unchecked: frozenset[str] = frozenset()
    eligibility: Eligibility | None = None  # on this rank
    keeps_graph: bool = False  # although the job's flags would recompute it
    usage: Usage | None = None
    voters: Mapping[str, Peers] = {}


@dataclass(eq=False)
class MicroBatch:
    """One call of a language model."""

    model: LanguageModel
    has_labels: bool
    has_own_embeddings: bool  # Its caller has made them, as one with a vision tower does.
    has_backward: bool
    packing: Any = None  # its `PackedSeqParams`
    # These are set at its first layer.
    is_idle: bool | None = None
    hidden_shape: torch.Size | None = None
    in_arguments: list[SkipReason] = field(default_factory=list)  # why that layer's call could not be repeated
    choices: dict[Layer, Choice] = field(default_factory=dict)
    cache: spare.Agreement | None = None
    graphs: skip_recompute.Graphs | None = None
    first_passes: FirstPasses | None = None
    watch: learning.Watch | None = None
    usage: Usage | None = None


@dataclass
class _State:
    quantised: WeakSet[LanguageModel] = field(default_factory=WeakSet)
    running: MicroBatch | None = None


@dataclass
class _Recorded:
    choice: Choice | None = None


def opened(batch: MicroBatch | None) -> contextlib.AbstractContextManager[None]:
    """Make this the running micro-batch."""
    return override_attr(session.state(_State), "running", batch)


def running() -> MicroBatch | None:
    return session.state(_State).running


def check_group(layer: Layer) -> Peers:
    """Return the ranks that check this layer together. A rank may skip a dense layer that its EP peers run."""
    batch = running()
    assert batch is not None
    return agreement.peers_of(batch.model, _first_moe(_checked_with(layer)))


def voters_of(layer: Layer) -> dict[str, Peers]:
    """Return, by patch, the ranks that run it alike in this layer."""
    batch = running()
    assert batch is not None
    return agreement.voters(batch.model, moe_of(layer))


def _checked_with(layer: Layer) -> list[Layer]:
    batch = running()
    assert batch is not None
    return [each for each in batch.choices if moe_of(layer) is not None or moe_of(each) is None]


def _first_moe(layers: Iterable[Layer]) -> MoELayer | None:
    return next(filter(None, map(moe_of, layers)), None)


def is_idle(hidden: Tensor) -> bool:
    """Return whether the running micro-batch needs no plan. The first call starts measuring, and may communicate."""
    batch = running()
    if batch is None or not batch.has_backward:
        return False
    if batch.is_idle is None:
        batch.watch = watch = learning.watch(batch.model, hidden.shape[0] * hidden.shape[1])
        watch.has_own_code = watch.room == math.inf and structure.has_own_code(batch.model)
        head_bytes = partial(output_layer.expected_room, batch.model, hidden, batch.has_labels)
        batch.is_idle = idle.enter(batch.model, hidden, head_bytes)
    return batch.is_idle


def plan_layer(call: Call[Layer]) -> LayerPlan:
    """Return the plan for this call of the layer. The first call in a micro-batch may be a collective."""
    layer, hidden, batch, checkpoint = call.instance, call["hidden_states"], running(), recompute.current()
    if batch is not None and batch.hidden_shape is None:
        batch.in_arguments = list(compat.unrepeatable(call))
        _plan_micro_batch(batch, hidden)
    is_recompute = recompute.is_running()
    choice = None if is_recompute else _choice_for(batch, layer, hidden)
    if choice is None or not choice.unchecked:  # After its checks, the layer is planned again.
        recorded = recompute.record_of(layer, _Recorded)
        choice = recorded.choice = recorded.choice or choice or _whole(layer)
    if checkpoint is not None and not choice.unchecked:
        checkpoint.note_layer(layer, hidden, is_tiled=choice.shape.tiling != WHOLE)
    if layer.config.recompute_granularity == "full":
        compat.check(checkpoint_offload.PATCH, layer.config)  # A CUDA graph may hide the checkpoint, and so the reason.

    own, tokens, at_once = choice.eligibility, hidden.shape[0] * hidden.shape[1], _layers_at_once(layer.config)
    # The job's own recompute sees the layer as it is by then, so its tiles must too.
    state = own and (own.state.structure.state() if is_recompute else own.state)
    ends_checkpoint = SKIPPED_OUTPUT in choice.patches and checkpoint is not None and _ends_here(checkpoint)
    measured = unknown_layers.measurement(layer, choice.shape)
    layer_bytes, room_bytes = _needs(choice.shape, tokens, hidden.shape[1], measured, choice.patches, at_once)
    return LayerPlan(
        layer,
        choice.shape,
        tokens,
        samples=hidden.shape[1],
        patches=choice.patches,
        possible=own.possible if own else frozenset(),
        unchecked=choice.unchecked,
        state=state,
        recomputed=choice.recomputed and checkpoint is None,
        layer_bytes=layer_bytes,
        room_bytes=room_bytes,
        modelled_bytes=policy.modelled_room(choice.shape, tokens, hidden.shape[1], choice.patches, at_once),
        layers_at_once=at_once,
        ends=checkpoint if ends_checkpoint else None,
        has_graph=torch.is_grad_enabled(),
        cache=None if batch is None else batch.cache,
        graphs=None if batch is None else batch.graphs,
        keeps_graph=choice.keeps_graph,
        first_passes=None if batch is None else batch.first_passes,
        usage=choice.usage or Usage(),
        voters=choice.voters,
    )


def note_checks(layer: Layer, hidden: Tensor, failures: dict[str, SkipReason]) -> None:
    """Record the results of a layer's numeric checks, and agree on what is left to check. It is a collective.

    Only a failure changes the micro-batch's other choices.
    """
    batch = running()
    assert batch is not None
    choice = batch.choices[layer]
    assert choice.eligibility is not None
    eligibility.note_check(choice.eligibility, choice.unchecked, failures)
    head_bytes = partial(output_layer.expected_room, batch.model, hidden, batch.has_labels)
    anew = _choose(batch, hidden, head_bytes, check_group(layer))
    for each in _checked_with(layer):
        earlier = batch.choices[each]
        still_due = anew[each].unchecked | (
            {layer_recompute.PATCH} if each is not layer and not earlier.shape.known else set()
        )
        batch.choices[each] = anew[each] if failures else earlier._replace(unchecked=earlier.unchecked & still_due)


def _choice_for(batch: MicroBatch | None, layer: Layer, hidden: Tensor) -> Choice:
    """Return the micro-batch's choice. A layer that runs in some other way than was planned stays whole."""
    if batch is None or layer not in batch.choices:
        is_missed = torch.is_grad_enabled() and not integrations.is_tower_layer(layer)  # A tower is `vision`'s.
        return _whole(layer, *[support.OUTSIDE_THE_MODEL.found()] * is_missed)
    choice = batch.choices[layer]
    # Gradients that are off outside a known checkpoint show another library's, which would not replay a choice.
    in_foreign_checkpoint = batch.has_backward and not torch.is_grad_enabled() and recompute.current() is None
    if reasons := foreign_saving(in_foreign_checkpoint, choice.voters.get(layer_recompute.PATCH)):
        return _whole(layer, *reasons)._replace(eligibility=choice.eligibility, usage=choice.usage)
    if hidden.shape != batch.hidden_shape:
        # The experts' patches decide in each call, and a peer's recompute repeats all-to-alls that this rank must join.
        kept = choice.patches & {moe_tiles.PATCH, moe_offload.PATCH, layer_recompute.PATCH, SKIPPED_OUTPUT}
        return choice._replace(shape=_whole(layer).shape, patches=kept, keeps_graph=False)
    return choice


def _whole(layer: Layer, *reasons: SkipReason) -> Choice:
    """Return the choice that applies no patch, and give the report these reasons for that."""
    for patch in eligibility.PATCHES if reasons else ():
        if is_moe(layer) or patch not in (moe_tiles.PATCH, moe_offload.PATCH):
            compat.check(patch, None, *reasons)
    return Choice(layer_shape(layer.config, is_moe(layer), layer))


def _ends_here(checkpoint: recompute.Checkpoint) -> bool:
    """Return whether only sums follow the running layer in the checkpoint, as far as that has run."""
    is_known = checkpoint.is_ours or integrations.is_layer_loop(checkpoint.function)
    return checkpoint.is_at_last_layer and is_known


@lru_cache(maxsize=64)
def _needs(
    shape: LayerShape, tokens: int, samples: int, measured: Measurement | None, patches: frozenset[str], at_once: int
) -> tuple[int, int]:
    """Return the layer's own bytes, and the room to make before it."""
    layer_bytes = policy.layer_bytes(shape, tokens, samples, measured)
    return layer_bytes, policy.room_before_layer(shape, tokens, layer_bytes, patches, at_once, at_full_speed=True)


def _plan_micro_batch(batch: MicroBatch, hidden: Tensor) -> None:
    head_bytes = cache(partial(output_layer.expected_room, batch.model, hidden, batch.has_labels))
    group = agreement.peers_of(batch.model, _first_moe(mcore.layers_of(batch.model)))
    batch.hidden_shape, batch.choices = hidden.shape, _choose(batch, hidden, head_bytes, group)
    if not batch.has_backward:
        return
    shapes = {layer: choice.shape for layer, choice in batch.choices.items()}
    idle.learn(batch.model, (replace(shape, tiling=WHOLE) for shape in shapes.values()), group)
    reserve = _reserve_bytes(batch, hidden, shapes, lambda layer: batch.choices[layer].patches, head_bytes())
    if reserve == math.inf:  # It lasts beyond this micro-batch, since a tower runs before the next one's first layer.
        offload.reserve_from_cache(session, reserve)
    passes = FirstPasses()
    if hooks.is_on(attention_cache.PATCH):
        batch.cache = attention_cache.start(batch.model, shapes, reserve, passes)
    if any(choice.keeps_graph for choice in batch.choices.values()):
        batch.graphs = skip_recompute.Graphs(group, passes, list(batch.choices), reserve)
    if batch.graphs is not None or (batch.cache is not None and attention_cache.has_room()):
        batch.first_passes = passes


def _reserve_bytes(
    batch: MicroBatch,
    hidden: Tensor,
    shapes: dict[Layer, LayerShape],
    patches_of: Callable[[Layer], frozenset[str]],
    head_bytes: float,
) -> float:
    """Return the room that kept graphs and cached attention outputs must leave free, for a layer or for the head."""
    size, config = (hidden.shape[:2].numel(), hidden.shape[1]), batch.model.config
    layer_bytes = spare.reserve_bytes(
        config, size, shapes, lambda layer: moe_tiles.PATCH in patches_of(layer), batch.has_own_embeddings
    )
    return max(layer_bytes, head_bytes * (1 if batch.has_labels else 2))  # A caller may need any amount for logits.


def _graphs_to_keep(
    batch: MicroBatch, hidden: Tensor, layers: list[Layer], request: MemoryRequest, headroom: float, head_bytes: float
) -> int:
    """Return how many layers' graphs fit in this micro-batch's share of what measured steps have left free."""
    able = request.able_to_keep
    if not able or learning.room_for_program() == math.inf or skip_recompute.overwrites_gradients(layers[able[-1]]):
        return 0
    shapes = dict(zip(layers, request.shapes, strict=True))
    own = _reserve_bytes(batch, hidden, shapes, lambda layer: request.eligible_patches(layers.index(layer)), head_bytes)
    room = (headroom - max(own, offload.reserved_from_cache())) / learning.most_in_flight()
    return request.graphs_within(room, lambda place: skip_recompute.growth(layers[place]))


def _choose(batch: MicroBatch, hidden: Tensor, head_bytes: Callable[[], float], group: Peers) -> dict[Layer, Choice]:
    """Work out what this rank needs, and take the most that any rank of the group needs."""
    layers, config = mcore.layers_of(batch.model), batch.model.config
    if not agreement.is_possible(batch.model):
        compat.declare(support.MISSING_GROUPS.found())
    own = eligibility.of_layers(layers, config, batch.in_arguments)
    request = _request(batch, layers, hidden, lambda place: own[place].patches, head_bytes)
    if static_memory.has_units():
        request = _stream_what_lacks(batch, layers, request, head_bytes())
    if batch.usage is None:
        logits_bytes = output_layer.stock_bytes(batch.model, hidden, batch.has_labels)
        batch.usage = accounts.start(config, request, batch.packing, logits_bytes)
    if not any(each.possible for each in own):  # This holds on all ranks alike.
        return {layer: _whole(layer)._replace(usage=batch.usage) for layer in layers}

    # The last layer's backward follows the head's, so its graph hardly raises the peak once its experts' rows are away.
    keeps_last = request.kept and getattr(batch.model, "post_process", False) and moe_offload.PATCH in own[-1].patches
    room_for_last = budget.card_headroom() if keeps_last else 0
    headroom = budget.headroom() + offload.leaving_bytes() + offload.cached_bytes() - _coming_weight_copies(batch)

    sees_users_code = bool(peers.groups_of(group)) and agreement.sees_users_code(batch.model, own)
    # If the ranks differ in what is eligible, each plans a second time with what all of them can do.
    while True:
        plan = request.plan(headroom, partial(_movable_bytes, config), room_for_last)
        if not plan.recomputed and not any(plan.levels):
            plan = plan._replace(graphs=_graphs_to_keep(batch, hidden, layers, request, headroom, head_bytes()))
        agreed = agreement.agree(batch.model, group, plan, own, sees_users_code)
        if not agreed.is_disputed:
            break
        for place, patches in enumerate(agreed.patches):
            for patch in (own[place].patches - patches).intersection(eligibility.PATCHES):
                compat.check(patch, None, support.OTHER_RANK.found())
            own[place] = own[place]._replace(patches=eligibility.without_dependants(layers[place], patches))

    able = [place for place in request.kept if layer_recompute.PATCH in own[place].patches]
    recomputed, choices = set(able[: agreed.plan.recomputed]), {}
    graphs = [place for place in range(request.recomputed_as_asked) if skip_recompute.PATCH in own[place].patches]
    graphs = graphs[len(graphs) - agreed.plan.graphs :]
    for place, (layer, shape, level) in enumerate(zip(layers, request.shapes, agreed.plan.levels, strict=True)):
        unchecked = agreed.unchecked[place]
        if not shape.known and place not in recomputed:
            # The check must guess at an unlisted layer's arguments, so it waits until the layer must be recomputed.
            unchecked -= {layer_recompute.PATCH}
        if level or not request.is_indexable:
            shape = request.tilings(place)[level]
        voters = agreement.voters(batch.model, moe_of(layer)) if agreed.needs_voters else {}
        choices[layer] = Choice(
            shape, own[place].patches, place in recomputed, unchecked, own[place], place in graphs, batch.usage, voters
        )
    return choices


def _stream_what_lacks(batch: MicroBatch, layers: list[Layer], request: MemoryRequest, head: float) -> MemoryRequest:
    """Move weights and optimizer state off the card, or let them back, for the least that this micro-batch needs."""
    demand = replace(request, head_need=head).demand(partial(_movable_bytes, batch.model.config))
    static_memory.plan(batch.watch or batch, demand, offload.leaving_bytes() + offload.cached_bytes(), request.at_once)
    if not weight_offload.streams(layers):
        return request
    if batch.has_backward:
        weight_offload.note_cost(layers, demand)
    return replace(request, streams_weights=True)


def _request(
    batch: MicroBatch,
    layers: list[Layer],
    hidden: Tensor,
    eligible_patches: Callable[[int], frozenset[str]],
    head_bytes: Callable[[], float],
) -> MemoryRequest:
    config = batch.model.config
    granularity = config.recompute_granularity if batch.model.training else None
    asked = policy.layers_recomputed_as_asked(
        len(layers), granularity, config.recompute_method, config.recompute_num_layers
    )
    return MemoryRequest(
        shapes=[layer_shape(layer.config, is_moe(layer), layer) for layer in layers],
        tokens=hidden.shape[0] * hidden.shape[1],
        samples=hidden.shape[1],
        has_backward=batch.has_backward,
        recomputed_as_asked=asked,
        at_once=_layers_at_once(config),
        dropped=frozenset(config.recompute_modules or () if granularity == "selective" else ()),
        pipeline_stages=config.pipeline_model_parallel_size,
        head_need=head_bytes() if batch.has_backward and asked < len(layers) else 0,
        chunk_tokens=session.settings.chunk_tokens,
        eligible_patches=eligible_patches,
        measurement=lambda place, shape: unknown_layers.measurement(layers[place], shape),
    )


def _layers_at_once(config: Config) -> int:
    return policy.layers_at_once(config.recompute_granularity, config.recompute_method, config.recompute_num_layers)


def _coming_weight_copies(batch: MicroBatch) -> int:
    """Return the bytes of the quantised matrices and transposes that the first training pass leaves for good."""
    model, state = batch.model, session.state(_State)
    if not quantisation.is_configured(model.config) or model.config.fp8_param or model in state.quantised:
        return 0
    if batch.has_backward:
        state.quantised.add(model)
    return 2 * sum(each.numel() for layer in mcore.layers_of(model) for each in layer.parameters())


def _movable_bytes(config: Config, inputs: float) -> float:
    """Return how much the host can take, of `inputs` bytes of new layer inputs and of what is on the device."""
    offloads = compat.is_supported(checkpoint_offload.PATCH, config)
    return min(inputs * offloads + offload.staying_bytes(), offload.host_room_bytes())
