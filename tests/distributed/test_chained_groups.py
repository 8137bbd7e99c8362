"""Where the EP groups do not nest with the TP and CP groups, a layer's ranks agree without the rest of their stage."""

import pytest
import torch
import torch.distributed as dist

import megatron_memfix
from megatron_memfix.patches import PATCH_NAMES
from megatron_memfix.patches.common import peers
from megatron_memfix.runtime import stats
from tests.utils import warm
from tests.utils.program import assert_same, build, step, use

pytestmark = pytest.mark.slow


def _heard_in_a_ring():
    """Six ranks form one ring of pairs, whose far side is three links away. The other two stay out."""
    outer, inner = (
        dist.new_subgroups_by_enumeration([*pairs, [6, 7]])[0]
        for pairs in ([[0, 1], [2, 3], [4, 5]], [[1, 2], [3, 4], [0, 5]])
    )
    if dist.get_rank() > 5:
        return None
    chain = peers.linked(outer, inner, dist.group.WORLD)
    assert peers.groups_of(chain) == [outer, inner, outer]
    return peers.largest(dist.get_rank(), chain), peers.gathered([dist.get_rank()], chain).flatten().tolist()


def test_every_rank_of_a_chain_hears_from_all_others():
    expected = [(5, [*range(6), rank, rank]) for rank in range(6)]
    assert warm.call(_heard_in_a_ring, ranks=8) == [*expected, None, None]


def _when_a_replica_skips_layers(skipped):
    """CP groups such as {0, 4} and EP groups such as {0, 1} link ranks 0, 1, 4 and 5, which skip the first layers."""
    from megatron.core import parallel_state

    megatron_memfix.enable()
    sizes = {"context_parallel_size": 2, "expert_model_parallel_size": 2}
    parallel_state.initialize_model_parallel(**sizes, order="tp-ep-dp-cp-pp")
    torch.manual_seed(0)
    model, results = build(layers=3, **sizes), []

    def forward(hidden_states, rotary_pos_emb, **_):
        for layer in model.decoder.layers[skipped * (dist.get_rank() % 4 < 2) :]:
            hidden_states, _ = layer(hidden_states, attention_mask=None, rotary_pos_emb=rotary_pos_emb)
        return hidden_states

    model.decoder.forward = forward
    for patches in ((), PATCH_NAMES):
        use(*patches, gpu_gib=0, chunk_tokens=16)
        results.append([step(model, more_per_rank=0) for _ in range(2)][-1])
    assert_same(*reversed(results))
    usage = stats.local().totals.latest
    return len(usage.layers["moe_tiles"]) if usage else 0


@pytest.mark.parametrize("skipped", [1, 3])
def test_a_replica_may_skip_moe_layers(skipped):
    assert warm.call(_when_a_replica_skips_layers, skipped, ranks=8) == [3 - skipped, 3 - skipped, 3, 3] * 2
