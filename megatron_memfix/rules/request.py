"""What one micro-batch asks of one rank, and which layers must therefore be recomputed or tiled.

The runtime takes this decision for each micro-batch, and the planner predicts it.
"""

from collections import Counter
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from megatron_memfix.rules import offsets, policy, streaming, timing
from megatron_memfix.rules.cards import H800
from megatron_memfix.rules.measurements import Measurement
from megatron_memfix.rules.memory.shapes import LayerShape
from megatron_memfix.rules.streaming import Demand


class MemoryPlan(NamedTuple):
    recomputed: int  # how many of the layers that the job would keep and that `recompute` can take, from the first
    levels: list[int]  # for each layer, its place in `MemoryRequest.tilings`
    graphs: int = 0  # how many of `MemoryRequest.able_to_keep`, from the last, keep their graphs


@dataclass(frozen=True)
class MemoryRequest:
    """One micro-batch on one rank. Layers are named by their place in the pipeline stage, and sizes are bytes."""

    shapes: Sequence[LayerShape]
    tokens: int
    samples: int
    has_backward: bool
    recomputed_as_asked: int
    at_once: int
    dropped: frozenset[str]  # the modules of selective recompute
    pipeline_stages: int
    head_need: float
    chunk_tokens: int | None
    eligible_patches: Callable[[int], frozenset[str]]  # those that can work on a layer
    measurement: Callable[[int, LayerShape], Measurement | None] = lambda place, shape: None
    streams_weights: bool = False  # A layer's graph would hold its weights on the card, so only the last keeps one.

    @property
    def kept(self) -> range:
        """The layers whose graphs the job's own flags would keep."""
        return range(self.recomputed_as_asked, len(self.shapes)) if self.has_backward else range(0)

    @property
    def able_to_keep(self) -> list[int]:
        """The layers that the job's own flags recompute, and whose graphs `skip_recompute` could keep."""
        places = range(self.recomputed_as_asked if self.has_backward and not self.streams_weights else 0)
        return [place for place in places if "skip_recompute" in self.eligible_patches(place)]

    @property
    def length(self) -> float:
        """The tokens of one sample, or of one pack, on all the ranks that share it."""
        return self.shapes[0].gathered_tokens(self.tokens) * self.shapes[0].context_parallel / self.samples

    @cached_property
    def input_bytes(self) -> int:
        return self.tokens * self.shapes[0].hidden * self.shapes[0].element_bytes

    @cached_property
    def is_indexable(self) -> bool:
        """Whether every layer can run whole, without handing a kernel more than it can index."""
        return not any(offsets.overflows(shape, self.tokens) for shape in set(self.shapes))

    def plan(self, headroom: float, movable: Callable[[float], float], room_for_last_layer: float = 0) -> MemoryPlan:
        """Return the fewest recomputed layers and the coarsest tilings that fit in `headroom`.

        `movable(n)` is how much the host can take of n bytes of new layer inputs and of what is on the device. The
        last layer keeps its graph, even over the budget, if it needs no more than `room_for_last_layer`.
        """
        whole = max(self._need(place, self.shapes[place], {"moe_tiles"}) for place in range(len(self.shapes)))
        recomputed = held = 0
        if self.kept:
            sizes = [self._kept_bytes(self.shapes[place]) for place in self.kept]
            reserve = policy.room_beside_kept_layers(whole, sizes[-1], self.head_need, self.pipeline_stages)
            able = {n: size for n, size in enumerate(sizes) if "recompute" in self.eligible_patches(self.kept[n])}
            room = headroom - reserve - (sum(sizes) - sum(able.values()))
            recomputed = policy.layers_to_recompute(list(able.values()), self.input_bytes, room)
            if self.streams_weights:
                recomputed = max(recomputed, len(able) - 1)
            if recomputed * self.input_bytes > room and recomputed == len(able):
                held = min(len(sizes) - len(able), len(sizes) - 1)
            if recomputed == len(self.kept) > 1 and sizes[-1] + reserve <= room_for_last_layer:
                recomputed -= 1
        checkpoints = -(-self.recomputed_as_asked // self.at_once) * self.has_backward + recomputed
        inputs = checkpoints * self.input_bytes * self.pipeline_stages
        if not held and whole + inputs <= headroom and self.is_indexable:
            return MemoryPlan(recomputed, [0] * len(self.shapes))
        room = headroom + movable(inputs) - inputs
        levels: dict[tuple, int] = {}  # A model has few kinds of layer.
        kinds = [(shape, self.eligible_patches(place), shape.known or place) for place, shape in enumerate(self.shapes)]
        for place, kind in enumerate(kinds):
            if kind not in levels:
                levels[kind] = self._level(place, room, held)
        return MemoryPlan(recomputed, [levels[kind] for kind in kinds])

    def graphs_within(self, room: float, growth: Callable[[int], float] = lambda place: 1) -> int:
        """Return how many graphs fit in `room`, beside all else that this micro-batch keeps for backward.

        The last layers keep theirs, since backward frees those first. Cached attention outputs come before any graph.
        `growth(place)` is how many times its modelled size a layer's graph has turned out to take.
        """
        sizes = {shape: policy.graph_bytes(shape, self.tokens, self.samples) for shape in set(self.shapes)}
        outputs = {shape: policy.cached_output_bytes(shape, self.tokens, self.samples) for shape in sizes}
        asked = self.shapes[: self.recomputed_as_asked]
        room -= sum(outputs[shape] + self.input_bytes / self.at_once for shape in asked)
        room -= sum(self._kept_bytes(self.shapes[place]) for place in self.kept)
        able = self.able_to_keep
        for count, place in enumerate(reversed(able)):
            shape = self.shapes[place]
            room -= policy.SAFETY_FACTOR * max(growth(place), 1) * sizes[shape] - outputs[shape]
            if room < 0:
                return count
        return len(able)

    def demand(self, movable: Callable[[float], float]) -> Demand:
        """Return the room that weights and optimizer state must leave, once every layer keeps only its input."""
        kinds = {(shape, self.eligible_patches(place)): place for place, shape in enumerate(self.shapes)}
        modelled, least, whole = [self.head_need], [self.head_need], [self.head_need]
        for (shape, patches), place in kinds.items():
            smallest = min(self.tilings(place), key=lambda way: self._need(place, way, patches))
            modelled.append(policy.modelled_room(smallest, self.tokens, self.samples, patches, self.at_once))
            least.append(self._need(place, smallest, patches))
            overlap = policy.overlapped_rows_bytes(shape, *[policy.smallest_tile_rows(shape)] * 2) * self.at_once
            tiled = self._need(place, shape, patches) + overlap
            whole.append(min(tiled, self._need(place, shape, patches - {"moe_tiles"})))
        inputs = -(-len(self.shapes) // self.at_once) * self.has_backward * self.input_bytes
        staying = max(inputs - movable(inputs), 0)
        at_full_speed = max(whole) + staying + streaming.TRAVELLING_INPUTS * self.input_bytes
        counts = Counter(self.shapes).items()
        seconds = sum(count * timing.layer_seconds(shape, self.tokens, self.length).compute for shape, count in counts)
        return Demand(
            max(modelled) + staying,
            max(least) + staying,
            at_full_speed,
            max(whole) + 2 * inputs,
            seconds * H800.pcie_bytes,
        )

    def tilings(self, place: int) -> Sequence[LayerShape]:
        return policy.tilings(self.shapes[place], self.tokens, self.eligible_patches(place), self.chunk_tokens)

    def _level(self, place: int, room: float, held: int) -> int:
        """Return the layer's first tiling that fits the room, beside the graphs of `held` other layers."""
        needs = [
            self._need(place, shape, self.eligible_patches(place)) + held * self._kept_bytes(shape, "experts")
            for shape in self.tilings(place)
        ]
        return policy.first_that_fits(needs, room)

    def _need(self, place: int, shape: LayerShape, patches: Set[str]) -> int:
        layer_bytes = policy.layer_bytes(shape, self.tokens, self.samples, self.measurement(place, shape))
        return policy.room_before_layer(shape, self.tokens, layer_bytes, patches, self.at_once)

    def _kept_bytes(self, shape: LayerShape, *dropped: str) -> int:
        return policy.kept_bytes(shape, self.tokens, self.samples, self.dropped.union(dropped))
