"""Makes the ranks that share a layer's collectives take the same choices for a micro-batch.

TP ranks gather each tile, and CP ranks run a ring for each group of heads, so those agree on the tiling. A recomputed
layer also repeats its all-to-alls, so the ranks that share experts agree on which layers are recomputed.
All of them agree on which patches are eligible, since one rank alone may have a hook.

That is once a micro-batch. But a user's code may change things later, and on one rank alone. So if any rank has some,
each patch's *voters*, the ranks that share its collectives, agree again wherever it must look.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

from megatron_memfix.patches import layer_recompute
from megatron_memfix.patches.attention_cache import patch as attention_cache
from megatron_memfix.patches.attention_tiles import patch as attention_tiles
from megatron_memfix.patches.common import peers, structure
from megatron_memfix.patches.common.peers import Peers
from megatron_memfix.patches.common.protocols import LanguageModel, MoELayer
from megatron_memfix.patches.mlp_tiles import patch as mlp_tiles
from megatron_memfix.patches.moe_tiles import patch as moe_tiles
from megatron_memfix.patches.scheduler.eligibility import NAMES, Eligibility, unchecked
from megatron_memfix.patches.skip_recompute import patch as skip_recompute
from megatron_memfix.rules.request import MemoryPlan


def is_possible(model: LanguageModel) -> bool:
    """Return whether the model has the groups to agree in. A program that makes its own may leave some out."""
    has_stage = not model.config.num_moe_experts or getattr(model.pg_collection, "tp_dp_cp", None) is not None
    return has_stage and _tiling_group(model) is not None


def peers_of(model: LanguageModel, moe: MoELayer | None) -> Peers:
    """Return the ranks that share any collective of a stage's layers. `moe` is any of its MoE modules."""
    if not is_possible(model):  # Only the experts' patches work then.
        return None if moe is None else moe.token_dispatcher.tp_ep_group
    sharing = _tiling_group(model)
    return sharing if moe is None else _around(sharing, moe.token_dispatcher.tp_ep_group, model.pg_collection.tp_dp_cp)


def voters(model: LanguageModel, moe: MoELayer | None) -> dict[str, Peers]:
    """Return, by patch, the ranks whose collectives in one layer depend on whether that patch works."""
    return {
        **dict.fromkeys((layer_recompute.PATCH, skip_recompute.PATCH, moe_tiles.PATCH), peers_of(model, moe)),
        attention_tiles.PATCH: _tiling_group(model),
        mlp_tiles.PATCH: getattr(model.pg_collection, "tp", None),
        attention_cache.PATCH: attention_cache.ring_of(model) if is_possible(model) else None,
    }


def sees_users_code(model: Any, layers: Sequence[Eligibility]) -> bool:
    """Return whether a user's code runs in or around the layers, or in backward where it could change a recompute."""
    found = [each.state.structure for each in layers]
    blocks = [child for name, child in model.named_children() if name in ("decoder", "mtp")]
    mtp_layers = getattr(getattr(model, "mtp", None), "layers", ())  # Each is a wrapper around a layer.
    return (
        any(each.findings for each in found)
        or any(map(structure.has_own_call, (model, *blocks, *mtp_layers)))
        or (model.config.recompute_granularity is not None and any(each.has_gradient_hooks() for each in found))
    )


def _tiling_group(model: LanguageModel) -> dist.ProcessGroup | None:
    """Return the TP and CP ranks, which run a layer's tiles together."""
    size = model.config.tensor_model_parallel_size * model.config.context_parallel_size
    groups = (getattr(model.pg_collection, name, None) for name in ("tp_cp", "tp", "cp"))
    return next((group for group in groups if group is not None and group.size() == size), None)


class Agreed(NamedTuple):
    plan: MemoryPlan  # the most that any peer asks for, and the fewest graphs
    patches: list[frozenset[str]]  # for each layer, those that are eligible on every rank
    unchecked: list[frozenset[str]]  # and those that some rank has yet to check
    is_disputed: bool  # Some rank has planned with other patches, so the plan means nothing.
    needs_voters: bool


def agree(
    model: LanguageModel, group: Peers, plan: MemoryPlan, layers: Sequence[Eligibility], needs_voters: bool
) -> Agreed:
    """Combine the ranks' plans. With peers, it takes one collective and one host-device sync."""
    patches, checks = [each.patches for each in layers], list(map(unchecked, layers))
    if group is None or not peers.groups_of(group):
        return Agreed(plan, patches, checks, is_disputed=False, needs_voters=False)
    for_all = plan.recomputed, plan.graphs, needs_voters
    by_rank = peers.gathered([*for_all, *plan.levels, *map(_encode, patches), *map(_encode, checks)], group)
    levels, eligible, due = np.split(by_rank[:, len(for_all) :], 3, axis=1)
    if is_possible(model):
        levels = levels[_places(_tiling_group(model), peers.enclosing(group))]
    return Agreed(
        MemoryPlan(int(by_rank[:, 0].max()), levels.max(0).tolist(), int(by_rank[:, 1].min())),
        list(map(_decode, np.bitwise_and.reduce(eligible).tolist())),
        list(map(_decode, np.bitwise_or.reduce(due).tolist())),
        is_disputed=bool((eligible != eligible[0]).any()),
        needs_voters=bool(by_rank[:, 2].any()),
    )


@cache
def _encode(patches: frozenset[str]) -> int:
    return sum(2 ** NAMES.index(patch) for patch in patches)


@cache
def _decode(bits: int) -> frozenset[str]:
    return frozenset(patch for place, patch in enumerate(NAMES) if bits >> place & 1)


@cache
def _around(first: dist.ProcessGroup, second: dist.ProcessGroup, stage: dist.ProcessGroup) -> Peers:
    """Return the larger of the two groups where they nest on every rank, or else the ranks that they link."""
    inner, outer = sorted((first, second), key=lambda group: group.size())
    is_inside = set(dist.get_process_group_ranks(inner)) <= set(dist.get_process_group_ranks(outer))
    return outer if is_inside and outer.size() % inner.size() == 0 else peers.linked(outer, inner, stage)


@cache
def _places(inner: dist.ProcessGroup, outer: dist.ProcessGroup) -> list[int]:
    return [dist.get_group_rank(outer, rank) for rank in dist.get_process_group_ranks(inner)]
