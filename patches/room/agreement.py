"""Makes the ranks that share a layer's collectives take the same choices for a micro-batch.

TP ranks gather each tile, and CP ranks run a ring for each group of heads, so those agree on the tiling. A recomputed
layer also repeats its all-to-alls, so the ranks that share experts agree on how many layers are recomputed.
"""

from collections.abc import Sequence
from functools import cache

import torch
import torch.distributed as dist

from megatron_memfix.patches.common.protocols import Config


def is_possible(config: Config) -> bool:
    """A program may hand Megatron's modules its own process groups, and leave the global ones unset."""
    from megatron.core import parallel_state

    if not parallel_state.model_parallel_is_initialized():
        return False
    size = config.tensor_model_parallel_size * config.context_parallel_size
    return parallel_state.get_tensor_and_context_parallel_group().size() == size


def agree(recomputed: int, levels: Sequence[int], with_experts: bool) -> tuple[int, list[int]]:
    """The most that any peer asks for. Unless this rank has no peers, it is one collective and one host-device sync."""
    from megatron.core import parallel_state

    sharing = parallel_state.get_tensor_and_context_parallel_group()
    group = _around(sharing, parallel_state.get_expert_tensor_and_model_parallel_group()) if with_experts else sharing
    if group.size() == 1:
        return recomputed, list(levels)
    own = torch.tensor([recomputed, *levels]).to(torch.cuda.current_device(), non_blocking=True)
    asked = own.new_empty(group.size() * len(own))
    dist.all_gather_into_tensor(asked, own, group=group)
    by_rank = asked.view(group.size(), -1).cpu()
    return int(by_rank[:, 0].max()), by_rank[_places(sharing, group), 1:].amax(0).tolist()


@cache
def _around(first: dist.ProcessGroup, second: dist.ProcessGroup) -> dist.ProcessGroup:
    """The larger of the two where they nest on every rank, or else this pipeline stage's ranks."""
    from megatron.core import parallel_state

    inner, outer = sorted((first, second), key=lambda group: group.size())
    is_inside = set(dist.get_process_group_ranks(inner)) <= set(dist.get_process_group_ranks(outer))
    if is_inside and outer.size() % inner.size() == 0:
        return outer
    return parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)


@cache
def _places(inner: dist.ProcessGroup, outer: dist.ProcessGroup) -> list[int]:
    return [dist.get_group_rank(outer, rank) for rank in dist.get_process_group_ranks(inner)]
