"""What the patches that spend spare memory on speed share: the room that they leave, and the ranks' agreement.

Each rank drops such a result when it alone runs short. Computing it again takes collectives, so the ranks that share
those must all use it, or all compute it.
"""

import math
import weakref
from collections.abc import Callable, Mapping

import torch

from megatron_memfix.patches.common import compat, peers
from megatron_memfix.patches.common.first_passes import FirstPasses
from megatron_memfix.patches.common.gradient_sums import held_bytes
from megatron_memfix.patches.common.peers import Peers
from megatron_memfix.patches.common.protocols import Config, Layer
from megatron_memfix.patches.common.structure import State
from megatron_memfix.rules import policy
from megatron_memfix.rules.memory.shapes import LayerShape
from megatron_memfix.runtime import offload


def reserve_bytes(
    config: Config,
    size: tuple[int, int],
    shapes: Mapping[Layer, LayerShape],
    tiles_experts: Callable[[Layer], bool],
    follows_a_tower: bool,
) -> float:
    """Return the room that must stay free for any one layer of a micro-batch, whose `size` is (tokens, samples)."""
    if follows_a_tower and config.pipeline_model_parallel_size > 1:
        return math.inf  # Later micro-batches' towers, whose need may be unknown, will run beside all that is kept.
    at_once = policy.layers_at_once(config.recompute_granularity, config.recompute_method, config.recompute_num_layers)
    ranks, kinds = config.expert_model_parallel_size, {shape: layer for layer, shape in shapes.items()}
    return at_once * max(
        policy.room_beside_spare(shape, *size, ranks, tiles_experts(layer)) + held_bytes(layer)
        for shape, layer in kinds.items()
    )


class Agreement:
    """One patch's results for a micro-batch, in the order of the forward pass, which all ranks of the group share."""

    def __init__(self, patch: str, group: Peers, passes: FirstPasses) -> None:
        self._group, self.is_reached = group if peers.groups_of(group) else None, False
        self._patch, self._passes = patch, passes
        self._members: list[weakref.ref[offload.CachedActivation] | None] = []
        self._states: list[State] = []

    def is_sound(self) -> bool:
        """Return whether a first pass's result may stand for its recompute. If not, the report gets the reason."""
        return self._passes.doubt is None or compat.check(self._patch, None, self._passes.doubt)

    def add(self, cached: offload.CachedActivation, state: State | None) -> None:
        """Add a result, which holds only while its layer is in this state."""
        self._members.append(weakref.ref(cached))
        self._states += filter(None, [state])

    def reach(self) -> None:
        """Drop the results that any rank has dropped. The first call is one collective and one host-device sync.

        The first recomputed layer has made its room by then, and backward only frees more, so no later drop is needed.
        """
        is_due = self._group is not None and not self.is_reached
        if not self.is_sound() or (is_due and not all(map(State.is_current, self._states))):
            for doubted in filter(None, self._alive()):
                doubted.is_dropped = True  # The report must not blame a lack of memory.
                doubted.drop()
        if not is_due:
            return
        self.is_reached, members = True, self._alive()
        lost = torch.tensor([each is None or each.is_dropped for each in members], dtype=torch.int)
        for cached, is_lost in zip(members, peers.largest_of_each(lost, self._group).tolist(), strict=True):
            if cached is not None and not is_lost:
                cached.may_drop = False
            elif cached is not None:
                cached.drop()

    def _alive(self) -> list[offload.CachedActivation | None]:
        return [None if reference is None else reference() for reference in self._members]
