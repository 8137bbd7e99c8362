"""The plan that the scheduler hands to each patch, for one call of one layer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from megatron_memfix.patches.common import compat, peers, recompute, structure
from megatron_memfix.patches.common.first_passes import FirstPasses
from megatron_memfix.patches.common.peers import Peers
from megatron_memfix.patches.common.protocols import Layer
from megatron_memfix.patches.common.structure import State
from megatron_memfix.rules import support
from megatron_memfix.rules.conditions import SkipReason
from megatron_memfix.rules.memory.shapes import LayerShape
from megatron_memfix.runtime.usage import Usage

# This is planned and checked like a patch. A recompute skips the tiled MLP's forward pass where only sums read it.
SKIPPED_OUTPUT = "skipping the MLP's output"


class LayerPlan(NamedTuple):
    """How a layer runs. A recompute gets the same shape and patches as the forward pass."""

    layer: Layer
    shape: LayerShape  # with its tiling
    tokens: int  # this rank's rows of the residual stream
    samples: int
    patches: frozenset[str]  # those that can work on this layer on every rank that shares its collectives
    possible: frozenset[str]  # those that a data-parallel peer may use on it
    unchecked: frozenset[str]  # those whose numeric check must run first
    state: State | None  # what a recompute of its tiles must see again
    recomputed: bool  # by the `recompute` patch, although the job's flags would keep its graph
    layer_bytes: int  # what it needs, without its routed experts' rows
    room_bytes: int  # what must be free before it runs
    modelled_bytes: int  # the same, without the budget's caution
    layers_at_once: int  # how many layers' graphs one of the job's own recomputes holds
    ends: recompute.Checkpoint | None  # the running checkpoint, if only sums follow this layer's MLP in it
    has_graph: bool  # Gradients were on as the layer was called.
    cache: Any  # the micro-batch's cached attention outputs, in the forward pass of one that keeps any
    graphs: Any  # the same for its kept graphs
    keeps_graph: bool  # The ranks have agreed that this layer joins those.
    first_passes: FirstPasses | None  # what both of them rest on
    usage: Usage  # the micro-batch's account, for the report
    voters: Mapping[str, Peers]  # by patch, the ranks that must agree again as the layer runs

    @property
    def mlp_output_is_unread(self) -> bool:
        """Return whether this is a recompute whose backward pass never reads the MLP's output."""
        return self.ends is not None and self.ends.recomputing and self.ends is recompute.current()

    @property
    def number(self) -> int:
        """What tells the layer from the micro-batch's others. An MTP layer shares its `layer_number` with one."""
        return id(self.layer)

    def for_backward(self) -> "LayerPlan":
        """Return the plan without its micro-batch's and its checkpoint's objects, which a graph must not keep alive."""
        return self._replace(cache=None, graphs=None, first_passes=None, ends=None)

    def still_allows(self, patch: str) -> bool:
        """Return whether the patch may work at this point inside the layer. If not, the report gets the reason.

        A layer of the user's own may checkpoint a part of itself, and run that again after the patches are gone.
        """
        checkpoint = recompute.current()
        is_reentrant = self.has_graph and not torch.is_grad_enabled() and (checkpoint is None or checkpoint.recomputing)
        if reasons := foreign_saving(is_reentrant, self.voters.get(patch)):
            compat.check(patch, None, *reasons)
        return not reasons

    def all_can(self, patch: str, can: bool) -> bool:
        """Return whether this rank and the patch's other voters all can use it. With voters, it is a collective."""
        return not peers.largest(not can, self.voters.get(patch))


def foreign_saving(in_foreign_checkpoint: bool, voters: Peers) -> list[SkipReason]:
    """Return a reason if, on any of these ranks, other code decides what autograd saves here. It is a collective."""
    is_foreign = in_foreign_checkpoint or structure.saved_tensor_hooks_are_on()
    return peers.agreed([support.SAVED_TENSOR_HOOKS.found()] if is_foreign else [], voters)
