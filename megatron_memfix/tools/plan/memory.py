"""Adds up a Megatron job's memory: each term at each moment that could be a rank's peak."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

from megatron_memfix.rules import moe_tiles, pinning, policy, streaming, support, timing
from megatron_memfix.rules.cards import H800
from megatron_memfix.rules.memory import FP32_BYTES, GIB, logit_bytes, loss_kind, soft_cap_bytes
from megatron_memfix.rules.memory.layer import ExpertTile, LayerMemory, Use, largest
from megatron_memfix.rules.memory.tiled_layer import TiledLayer, layer_memory
from megatron_memfix.rules.request import MemoryRequest
from megatron_memfix.rules.streaming import Demand
from megatron_memfix.tools.job import Job
from megatron_memfix.tools.plan import compat, overflow, overhead, parking, rlhf, vision_memory
from megatron_memfix.tools.plan.architecture import Architecture
from megatron_memfix.tools.plan.layers import planned_layer
from megatron_memfix.tools.plan.layout import Layout, micro_batches, stage_sizes
from megatron_memfix.tools.plan.result import Memory
from megatron_memfix.tools.plan.state import State, Tuning, parameters, shard_vocabulary

Terms = dict[str, float]


def estimate(job: Job, model: Architecture, patched: bool, saving_all: bool = False) -> Memory:
    """Return the worst rank's memory. `saving_all` plans it as under MEGATRON_MEMFIX_GPU_GIB=0."""
    layout = Layout.of(job)
    active = compat.active(job, model) if patched else frozenset()
    sizes = stage_sizes(job, layout, len(model.layers))
    # Between the second stage and the last, each holds no more than the one before.
    numbers = {0, min(1, layout.pp - 1), layout.pp - 1}
    stages = [Stage(job, model, layout, sizes, number, active, saving_all) for number in sorted(numbers)]
    host_gib = overhead.host_gib(job, model, max(stage.host for stage in stages) / GIB, active)
    options = (Memory.of(job, overhead.in_gib(stage.moments), host_gib, active) for stage in stages)
    memory = max(options, key=lambda memory: memory.needed_gib)
    memory = replace(memory, parked=max((stage.parked for stage in stages), key=lambda each: each.weights + each.state))
    memory = replace(memory, host_for_speed_gib=job.gpus_per_node * max(x.host_for_speed for x in stages) / GIB)
    memory = memory.with_overflow(overflow.first(job, (layer for stage in stages for layer in stage.layers)))
    if patched and not saving_all and overhead.is_tight(job, memory.needed_gib):
        return with_least_need(job, model, memory)
    return memory


def with_least_need(job: Job, model: Architecture, patched: Memory) -> Memory:
    """Lower a fitting job's need to the lowest peak that memfix can reach, since it fills free memory to gain speed."""
    if not patched.fits or patched.needed_gib < patched.used_gib:
        return patched
    return replace(patched, needed_gib=min(estimate(job, model, True, saving_all=True).needed_gib, patched.used_gib))


def lasting_gib(job: Job, model: Architecture) -> float:
    """Return the first stage's weights and gradients, and its optimizer unless that can wait on the host."""
    state, stays = _first_state(job, model), "optimizer_offload" not in compat.active(job, model)
    return (state.weights + state.gradients + state.optimizer * stays) / GIB


def cpu_optimizer_gib(job: Job, model: Architecture) -> float:
    """Return what a rank of the first stage holds on the host under `optimizer_cpu_offload`."""
    return _first_state(job, model).host / GIB


def _first_state(job: Job, model: Architecture) -> State:
    layout = Layout.of(job)
    layers = Counter(model.layers[: stage_sizes(job, layout, len(model.layers))[0]])
    return State.of(job, layout, parameters(job, model, layout, layers, 0))


def _budgeted(layer: LayerMemory) -> int:
    """Return the budget's estimate of this layer in the first step."""
    return policy.layer_bytes(layer.shape, int(layer.tokens), layer.samples)


@dataclass(frozen=True)
class Kept:
    """What the forward passes in flight leave for backward."""

    inputs: float = 0
    graphs: Use = Use()  # noqa: RUF009

    @property
    def total(self) -> float:
        return self.inputs + self.graphs.total


class Stage:
    """The memory of one pipeline stage's first rank. `moments` holds its bytes by term, at each possible peak."""

    def __init__(
        self,
        job: Job,
        model: Architecture,
        layout: Layout,
        sizes: list[int],
        number: int,
        active: frozenset[str],
        saving_all: bool,
    ) -> None:
        self.job, self.model, self.layout, self.active = job, model, layout, active
        self.tuning, self.is_last = Tuning(job), number == layout.pp - 1
        self.has_logits = job.flag("task_type") in (None, "causal_lm")
        implementation = job.flag("cross_entropy_fusion_impl") or "te"  # what swift 4.0 to 4.2 choose
        self.loss = loss_kind(job.flag("cross_entropy_loss_fusion"), implementation)
        self.mtp = (job.flag("mtp_num_layers") or 0) * self.is_last
        own = model.layers[sum(sizes[:number]) :][: max(sizes[number], 1)] or model.layers[-1:]
        counts = Counter(own + model.layers[-1:] * self.mtp)
        by_kind = {kind: planned_layer(job, model, layout, kind) for kind in counts}
        self.layers = {by_kind[kind]: count for kind, count in counts.items()}
        self.count, self.sample = counts.total(), next(iter(self.layers))
        self.state = state = State.of(job, layout, parameters(job, model, layout, counts, number))
        self.in_flight = self._micro_batches_in_flight(number)
        granularity, method = job.flag("recompute_granularity"), job.flag("recompute_method")
        full = granularity == "full"
        has_leak = full and (job.core_version or (0,)) < support.LEAK_MENDED_IN  # Dispatchers hold recomputed graphs.
        self.leaks = has_leak and active.isdisjoint({"dispatcher_leak", "moe_tiles"})
        per_checkpoint = min(job.flag("recompute_num_layers") or 1, self.count)
        uniform = full and method != "block"
        self.at_once = policy.layers_at_once(granularity, method, per_checkpoint)
        self.checkpoints: float = math.ceil(self.count / per_checkpoint) if uniform else per_checkpoint * full
        self.not_recomputed: float = 0 if uniform else self.count - self.checkpoints

        chosen = job.settings
        limit_gib = 0 if saving_all else min(job.gpu_gib, job.gpu_gib if chosen.gpu_gib is None else chosen.gpu_gib)
        self.card = policy.usable_bytes(job.gpu_gib * GIB, overhead.outside_torch_gib(job) * GIB)
        self.usable = policy.usable_bytes(limit_gib * GIB, overhead.outside_torch_gib(job) * GIB)
        self.chunk_tokens = chosen.chunk_tokens
        beside = rlhf.extras(job, model, number, state, self.sample.gathered_tokens, bool(self._stock_heads()))
        self.host = state.host + beside.host
        self.parked, self.host_for_speed = parking.NOTHING, 0.0
        self.pinnable = self._pinnable()

        self.vision = vision_memory.estimate(job, model, layout, "vision" in active, is_first=number == 0)
        self.resident: Terms = {"weights": state.weights, "gradients": state.gradients, "optimizer": state.optimizer}
        self.resident |= {"vision": self.vision.kept * self.in_flight, "other": self._other(number)}
        self.resident |= {term: self.resident.get(term, 0) + size for term, size in beside.resident.items()}
        kinds = own + model.layers[-1:] * self.mtp
        order, start_up = [by_kind[kind] for kind in kinds], self._start_up()
        self.request = request = self._request(order)
        self.graphs = 0  # layers whose graphs `skip_recompute` keeps
        if active.intersection(support.STATIC):
            others = beside.resident.get("weights", 0)
            movable = partial(parking.units, job, model, kinds, number, state, others, active)
            start_up = self._park(movable, request, start_up, saving_all)
        if active.intersection(policy.PLANNED_PATCHES):
            self._follow_the_budget(order, replace(request, streams_weights=bool(self.parked.weights)))
        between_steps = {name: self.parked.taken_from(terms) for name, terms in beside.moments.items()}
        self.moments = {"start-up": start_up, **self._step(), **between_steps}

    def _pinnable(self) -> float:
        """Return what this rank's activations may pin."""
        job = self.job
        allowed = pinning.pinnable_bytes(
            job.host_gib * GIB, job.settings.host_gib, self.parked.host * job.gpus_per_node
        )
        return min(allowed / job.gpus_per_node, self._spare_host())

    def _spare_host(self, reserve: float = pinning.HOST_RESERVE) -> float:
        return overhead.spare_host_gib(self.job, self.model, self.host / GIB, self.active, reserve) * GIB

    def _movable_inputs(self, size: float) -> float:
        return min(size, self.pinnable * ("checkpoint_offload" in self.active))

    def _park(
        self, movable: Callable[[], Sequence[parking.Unit]], request: MemoryRequest, start_up: Terms, saving_all: bool
    ) -> Terms:
        """Take what the card lacks out of the resident terms, and return what then stays of the start-up's."""
        job, demand = self.job, request.demand(self._movable_inputs)
        limit = min(job.gpu_gib * GIB, streaming.limit_bytes(job.settings))
        outside = overhead.outside_torch_gib(job) * GIB
        live, usable = sum(self.resident.values()) + self.sample.hidden, policy.usable_bytes(limit, outside)
        is_step_short = streaming.is_lacking(demand.modelled, limit - outside - live)
        if not is_step_short and sum(start_up.values()) <= limit - outside:
            return start_up
        units = movable()
        parkable = pinning.parkable_bytes(job.host_gib * GIB, job.settings.host_gib) / job.gpus_per_node
        choose = partial(parking.choose, at_once=self.at_once, host=min(parkable, self._spare_host()))
        if is_step_short:
            self.parked = choose(units, demand._replace(least=math.inf) if saving_all else demand, usable - live)
        # Until the first step, the only state is the master weights.
        share = start_up.get("optimizer", 0) / max(self.state.optimizer, 1)
        early = [x._replace(size=x.size * share, host=x.host * share) if x.tier.is_state else x for x in units]
        if sum(start_up.values()) > limit - outside:
            parked_early = choose(
                early, Demand(0, math.inf if saving_all else 0, 0, 0), usable - sum(start_up.values())
            )
            start_up = parked_early.taken_from(start_up)
            self.parked = replace(self.parked, host=max(self.parked.host, parked_early.host))
        self.resident, self.host = self.parked.taken_from(self.resident), self.host + self.parked.host
        self.pinnable = self._pinnable()
        return start_up

    def _request(self, order: list[LayerMemory]) -> MemoryRequest:
        job, sample = self.job, self.sample
        for_experts = self.active if support.SHARED_EXPERTS in self.active else self.active - {"mlp_tiles"}
        return MemoryRequest(
            shapes=[layer.shape for layer in order],
            tokens=int(sample.tokens),
            samples=job.samples,
            has_backward=True,
            recomputed_as_asked=self.count - int(self.not_recomputed),
            at_once=self.at_once,
            dropped=sample.options.recomputed,
            pipeline_stages=self.layout.pp,
            head_need=self.is_last * (self._head_need() or policy.room_before_chunked_head(sample.hidden))
            + 2 * sample.hidden,
            chunk_tokens=self.chunk_tokens,
            eligible_patches=lambda place: for_experts if order[place].shape.experts else self.active,
        )

    def _follow_the_budget(self, order: list[LayerMemory], request: MemoryRequest) -> None:
        """Choose recompute and tiles as the runtime would. Each micro-batch in flight takes the room that is left."""
        sample, movable = self.sample, self._movable_inputs
        headroom = self.usable - sum(self.resident.values()) - sample.hidden
        each_graph = sum(layer.kept.total * count for layer, count in self.layers.items()) / self.count
        plan = request.plan(headroom, movable)
        more: list[int] = []
        for _ in range(math.ceil(self.in_flight)):
            more.append(request.plan(headroom, movable).recomputed if more and request.kept else plan.recomputed)
            headroom -= (len(request.kept) - more[-1]) * each_graph + more[-1] * sample.hidden
        added = sum(more) / len(more)
        self.checkpoints, self.not_recomputed = self.checkpoints + added, self.not_recomputed - added
        for layer, place in [(layer, order.index(layer)) for layer in self.layers]:
            shape = request.tilings(place)[plan.levels[place]]
            self.layers[layer_memory(shape, layer.tokens, layer.samples, layer.options)] = self.layers.pop(layer)

    def _micro_batches_in_flight(self, number: int) -> float:
        layout = self.layout
        chunks, ahead = layout.virtual_stages, layout.pp - number
        filling = ahead if chunks == 1 else (2 * ahead - 1 + (chunks - 1) * layout.pp) / chunks
        return min(filling, micro_batches(self.job))

    def _other(self, number: int) -> float:
        """Return the bytes of rotary angles, the padding mask, a trained head's gather buffer and PP's transfers."""
        sample, job = self.sample, self.job
        angles = 8 * sample.gathered_tokens * self.model.head_size * self.in_flight
        mask = 0 if job.flag("padding_free") or job.flag("packing") else job.samples * job.sample_length**2
        gathers = self.is_last and self.layout.sequence_parallel and self.tuning.trains("output_layer")
        buffer = sample.gathered * (gathers and compat.head_patch(job) not in self.active)
        return angles + mask * self.in_flight + buffer + sample.hidden * (self.layout.pp > 1)

    def _start_up(self) -> Terms:
        state, model = self.state, self.model
        # Swift compiles its activation function on a full-length tensor, with 4 x hidden for an all-MoE model.
        width = 4 * model.hidden if all(layer.is_moe for layer in model.layers) else model.dense_width
        length = min(self.job.length, self.job.flag("packing_length") or self.job.flag("max_length") or self.job.length)
        tokens = length * self.job.flag("micro_batch_size") / self.layout.cp
        warm_up = policy.warm_up_bytes(tokens / self.layout.tp, width, self.tuning.element)
        largest = policy.LARGEST_WARM_UP_BYTES if self.job.version >= (4,) else self.job.gpu_gib * GIB
        if warm_up > largest and self.active and "mlp_tiles" not in self.job.settings.skip:
            warm_up = policy.SMALLEST_TILE_BYTES
        terms = {"weights": state.weights, "gradients": state.gradients}
        if state.buffer_copy > state.master_weights + warm_up:
            return terms | {"weights": state.weights + state.buffer_copy}
        return terms | {"optimizer": state.master_weights, "other": warm_up}

    def _step(self) -> dict[str, Terms]:
        every = self._kept()
        kept = self._after_offload(every)
        spare = self._graphs_for_speed()
        every = replace(every, graphs=every.graphs + spare)
        kept = replace(kept, graphs=kept.graphs + spare + Use(self._outputs_on_the_device(every)))
        moments = {"backward": self._backward(every, kept)}
        if self.is_last:
            logits = self.resident.get("logits", 0) + self._logits(kept)
            moments["loss"] = self._terms(kept, Use(2 * self.sample.hidden)) | {"logits": logits}
        if self.parked.state:  # A chunk holds at least one whole matrix.
            matrix = shard_vocabulary(self.model, self.layout) * self.model.hidden * self.tuning.trains("output_layer")
            chunk = min(self.state.chunk * max(matrix / streaming.CHUNK_PARAMETERS, 1), self.parked.state)
            lasting = {term: self.resident.get(term, 0) for term in overhead.LASTING}
            moments["optimizer"] = lasting | {"optimizer": lasting["optimizer"] + chunk}
        if self.vision.worst:
            # The other micro-batches' tensors are there, and so is what the last backward leaked.
            share = 1 - 1 / self.in_flight
            terms = self._terms(Kept(kept.inputs * share + self._leak(), kept.graphs * share), Use())
            moments["vision"] = terms | {
                "vision": self.vision.worst + terms["vision"] * share,
                "leaked_gradients": self._leak(),
            }
        return moments

    def _kept(self) -> Kept:
        graphs = sum((layer.kept * count for layer, count in self.layers.items()), Use())
        return Kept(
            self.checkpoints * self.sample.hidden * self.in_flight,
            graphs * (self.in_flight * self.not_recomputed / self.count),
        )

    def _head_need(self) -> float:
        """Return the room that the runtime makes before the last stock head, with what the earlier ones saved."""
        if not self.is_last or not self._stock_heads():
            return 0
        each = policy.logit_bytes(self.loss, self.tuning.element, altered=self.model.capped_logits)
        each = max(each, rlhf.logit_bytes(self.job) or 0)
        return policy.room_before_stock_head(self._stock_logits(each), self.sample.gathered)

    def _after_offload(self, every: Kept) -> Kept:
        """Return what stays on the device of all that is kept, and add what leaves to `host`."""
        room = partial(policy.room_before_layer, tiled=self.active, at_once=self.at_once, at_full_speed=True)
        need = max(self._head_need(), *(room(each.shape, int(each.tokens), _budgeted(each)) for each in self.layers))
        short = sum(self.resident.values()) + every.total + need - self.usable
        pinnable, hidden = self.pinnable, self.sample.hidden
        inputs = min(max(short, 0), every.inputs, pinnable) * ("checkpoint_offload" in self.active)
        tiled = any(self._tile(layer, every.total).rows < layer.rows for layer in self.layers)
        if "moe_tiles" in self.active and tiled and short > 0:
            # Layers are whole until the budget is reached. Later ones are tiled, keep no rows, and push the others out.
            moe = min(short - inputs, every.graphs.moe)
            self.host += min(max(moe - every.graphs.moe * short / every.total, 0), pinnable)
        else:
            moe = min(max(short - inputs, 0), every.graphs.moe, pinnable - inputs) * ("moe_offload" in self.active)
            self.host += moe
        self.host += inputs
        staying = every.inputs
        if inputs:
            # Whole inputs leave. The next is fetched early only if there is room.
            fetched = 1 + (self.card - sum(self.resident.values()) - need >= 3 * hidden)
            staying = hidden * min(max(max(every.inputs - inputs, 0) // hidden - 1, fetched), every.inputs // hidden)
            staying = max(staying, every.inputs - pinnable)
        return Kept(staying, Use(every.graphs.activations, every.graphs.moe - moe))

    @cached_property
    def _spare_limit(self) -> float:
        """The most that may be kept for backward, while any of it is there only for speed."""
        if self.model.tower and self.layout.pp > 1:
            return 0
        needs = [self.request.head_need]
        for layer in self.layers:
            size = int(layer.tokens), layer.samples, self.layout.ep, "moe_tiles" in self.active
            needs.append(self.at_once * (policy.room_beside_spare(layer.shape, *size) + self._expert_gradients))
        return self.usable - sum(self.resident.values()) - max(needs)

    def _graphs_for_speed(self) -> Use:
        """Return the graphs that `skip_recompute` keeps, and note how many layers that spares their recompute."""
        is_short = self.checkpoints > self.request.recomputed_as_asked or self.parked.weights
        if "skip_recompute" not in self.active or is_short or any(isinstance(x, TiledLayer) for x in self.layers):
            return Use()
        # The runtime measures its graphs, which popular experts make larger than their shapes say.
        modelled = partial(policy.graph_bytes, tokens=self.request.tokens, samples=self.request.samples)
        growth = {layer.shape: layer.whole.total / max(modelled(layer.shape), 1) for layer in self.layers}
        room, shapes = (self._spare_limit - self.sample.hidden) / self.in_flight, self.request.shapes
        self.graphs = self.request.graphs_within(room, lambda place: growth[shapes[place]])
        whole = sum((layer.whole * count for layer, count in self.layers.items()), Use())
        return whole * (self.in_flight * self.graphs / self.count)

    def _outputs_on_the_device(self, kept: Kept) -> float:
        """Return the bytes of cached attention outputs on the device. They take spare room, and the rest may leave."""
        if "attention_cache" not in self.active:
            return 0
        each = sum(layer.core_output * count for layer, count in self.layers.items()) / self.count
        # The layer whose turn it is counts its own output.
        outputs = each * ((self.count - self.not_recomputed - self.graphs) * self.in_flight - (not self.graphs))
        staying = max(min(outputs, self._spare_limit - kept.total - each * (not self.graphs)), 0)
        seconds = max(timing.layer_seconds(x.shape, x.tokens, self.job.sample_length).core for x in self.layers)
        if self.checkpoints and each / H800.pcie_bytes <= seconds:
            self.host_for_speed = min(outputs - staying, self._spare_host(pinning.HOST_RESERVE_BESIDE_CACHE))
        return staying

    @cached_property
    def _expert_gradients(self) -> float:
        """What the budget keeps free for the gradients that an MoE tile returns."""
        tuning, size = self.tuning, 0.0
        for matrix in self.model.mlp(self.model.expert_width):
            size += matrix.inputs * matrix.outputs * tuning.trains(matrix.name)
            size += tuning.rank * (matrix.inputs + matrix.outputs) * tuning.adapts(matrix.name)
        return size * self.model.experts / self.layout.ep * tuning.element

    def _tile(self, layer: LayerMemory, kept: float) -> ExpertTile:
        """Return the layer's largest MoE tile, beside `kept` bytes of other layers' tensors."""
        if not layer.rows:
            return ExpertTile()
        headroom = self.usable - sum(self.resident.values()) - kept - 2 * layer.hidden
        on_card, beside = headroom + self.card - self.usable, _budgeted(layer) + self._expert_gradients
        room = policy.moe_tile_room(layer.shape, headroom, on_card, beside, self.at_once)
        recomputes = self.at_once == 1 and not self.not_recomputed and not self.graphs
        return moe_tiles.largest_tile(layer, room, recomputes, self.chunk_tokens, not self.job.uses_flex)

    def _backward(self, every: Kept, kept: Kept) -> Terms:
        """Return backward's worst moment. Several depths are tried, since early layers have room for larger tiles."""
        tiled = "moe_tiles" in self.active and any(layer.rows for layer in self.layers)
        has_deepstack = bool(self.vision.kept) and any(isinstance(layer, TiledLayer) for layer in self.layers)
        options, working = [], cache(self._working)

        @cache
        def at(depth: int) -> tuple[Kept, list[ExpertTile | None]]:
            share = 1 - (1 - depth / 16) / self.in_flight
            here = Kept(
                min(kept.inputs, every.inputs * share),
                Use(kept.graphs.activations * share, min(kept.graphs.moe, every.graphs.moe * share)),
            )
            return here, [self._tile(layer, here.total) if tiled else None for layer in self.layers]

        for depth in (16,) if not tiled else (1, 16) if at(1)[1] == at(16)[1] else range(1, 17):
            here, tiles = at(depth)
            worst = largest(*map(working, self.layers, tiles))
            # The first layers add the tower's deepstack features, whose backward copies a gradient.
            options.append(self._terms(here, worst + Use(self.sample.hidden * (has_deepstack and depth == 1))))
        # A recomputed layer's turn comes once the later graphs are gone.
        if self.checkpoints and (self.not_recomputed or 0 < self.graphs < self.count):
            here = Kept(kept.inputs, kept.graphs * (1 - 1 / self.in_flight))
            tile = partial(self._tile, kept=here.total)
            worst = largest(*(self._recomputing(layer, tile(layer) if tiled else None) for layer in self.layers))
            options.append(self._terms(here, worst))
        terms = max(options, key=lambda terms: sum(terms.values()))
        return terms | {"leaked_gradients": max(self._leak() - self.sample.hidden, 0)}

    def _working(self, layer: LayerMemory, tile: ExpertTile | None) -> Use:
        """Return what a layer's backward pass adds to all that is kept, which includes its own input."""
        if not self.not_recomputed and not self.graphs:
            return self._recomputing(layer, tile)
        worst = layer.worst(tile)
        return worst + layer.kept * -1 if worst.total > layer.kept.total else Use()

    def _recomputing(self, layer: LayerMemory, tile: ExpertTile | None) -> Use:
        holds_its_output = not layer.shape.experts and not isinstance(layer, TiledLayer)
        return layer.worst(tile) + layer.whole * (self.at_once - 1) + Use(layer.hidden * holds_its_output)

    def _leak(self) -> float:
        moe_layers = sum(count for layer, count in self.layers.items() if layer.rows)
        return self.leaks * min(moe_layers, self.checkpoints) * self.sample.hidden

    def _logits(self, kept: Kept) -> float:
        job, sample = self.job, self.sample
        if not self.has_logits:
            return 0
        vocabulary, element = shard_vocabulary(self.model, self.layout), self.tuning.element
        if not self._stock_heads():
            labelled = sample.gathered_tokens * (1 - job.video_share)
            rows = min(policy.loss_chunk_tokens(vocabulary, element, self.chunk_tokens), labelled)
            chunk = (rows * vocabulary * element + sample.hidden) * (1 + self.mtp)
            if not self.tuning.trains("output_layer"):
                return chunk
            # A trained head keeps its logits for backward, while there is room.
            spare = self.usable - sum(self.resident.values()) - kept.total - self.request.head_need
            return max(chunk, min(labelled * vocabulary * element * (1 + self.mtp) + sample.hidden, spare + chunk))
        each = rlhf.logit_bytes(job) or logit_bytes(self.loss, element_bytes=2)  # fp32 is planned as bf16 is
        return self._stock_logits(each + soft_cap_bytes(element) * self.model.capped_logits)

    def _stock_heads(self) -> int:
        """Return how many of the main head and the MTP heads make whole logits."""
        if not self.has_logits:
            return 0
        patch = compat.head_patch(self.job)  # GRPO and GKD pass no labels, so their MTP heads do not run.
        has_stock_mtp = patch == "cross_entropy" and support.MTP_HEADS not in self.active
        return (patch not in self.active) + self.mtp * has_stock_mtp

    def _stock_logits(self, bytes_per_logit: int) -> float:
        """Return the logits' bytes at the last stock head. Each earlier one has saved at most its fp32 softmax."""
        logits = self.sample.gathered_tokens * shard_vocabulary(self.model, self.layout)
        return logits * (bytes_per_logit + min(bytes_per_logit, FP32_BYTES) * (self._stock_heads() - 1))

    def _terms(self, kept: Kept, working: Use) -> Terms:
        use = kept.graphs + working
        left_on_dispatchers = self.leaks * sum(layer.routing_kept * count for layer, count in self.layers.items())
        return self.resident | {
            "layer_inputs": kept.inputs,
            "activations": use.activations + min(use.moe, 0),  # A layer's working memory may lack rows that had left.
            "moe_buffers": max(use.moe, 0) + left_on_dispatchers,
        }
