"""An edit of upstream's source may raise in a numeric check on one rank alone. Its peers must not wait for it."""

import contextlib
import importlib
import importlib.util
import os
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import megatron_memfix
from megatron_memfix.patches import PATCH_NAMES
from megatron_memfix.patches.common import lockstep, numeric_check
from megatron_memfix.runtime import report
from tests.utils import deepep, warm
from tests.utils.instruments import edit
from tests.utils.program import DENSE, assert_same, build, step, use

pytestmark = pytest.mark.slow
CORE = "megatron.core.transformer"
EP = {"expert_model_parallel_size": 2}
FLEX = EP | {"moe_token_dispatcher_type": "flex", "moe_enable_deepep": True, "moe_router_dtype": "fp32"}
TP = DENSE | {"tensor_model_parallel_size": 2, "sequence_parallel": True}
CP = DENSE | {"context_parallel_size": 2}
EXPERTS = f"{CORE}.moe.experts:TEGroupedMLP.forward"
MLP, ATTENTION = f"{CORE}.mlp:MLP.forward", f"{CORE}.attention:Attention.forward"
HALO = f"{CORE}.experimental_attention_variant.csa_utils.cp_utils"
# Each edit stands for an assertion that the job's own tokens pass, and the check's do not.
IF_FAILING = "if __import__('os').environ.get('FAILING')"
EDITS = {
    "forward": ('"""\n', f'"""\n    {IF_FAILING}: 1 / 0\n'),
    "backward": (
        "\n    return output",
        f"\n    {IF_FAILING} and output.requires_grad: output.register_hook(lambda _: 1 / 0)\n    return output",
    ),
}


def _with_an_assertion(options, target, direction, patch):
    from megatron.core import parallel_state

    deepep.install()
    megatron_memfix.enable()
    parallel_state.initialize_model_parallel(**{name: x for name, x in options.items() if "parallel_size" in name})
    model, results = build(**options), []
    edit(target, *EDITS[direction])
    if dist.get_rank() == 1:
        numeric_check.run = mock.patch.dict(os.environ, FAILING="1")(numeric_check.run)
    for patches in ((), PATCH_NAMES):
        use(*patches, gpu_gib=0, chunk_tokens=16)
        results.append(step(model, more_per_rank=0, same_tokens=True))
    assert_same(*reversed(results))
    return report.snapshot()["patches"][patch]


CASES = {
    "all-to-all, forward": (EP, EXPERTS, "forward", "moe_tiles"),
    "all-to-all, backward": (EP, EXPERTS, "backward", "moe_tiles"),
    "DeepEP, forward": (FLEX, EXPERTS, "forward", "moe_tiles"),
    "DeepEP, backward": (FLEX, EXPERTS, "backward", "moe_tiles"),
    "TP, forward": (TP, MLP, "forward", "recompute"),
    "TP, backward": (TP, MLP, "backward", "recompute"),
    "the ring, forward": (CP, ATTENTION, "forward", "attention_tiles"),
    "the ring, backward": (CP, MLP, "backward", "recompute"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_job_trains_as_stock_when_one_rank_raises_before_a_collective(name):
    first, second = warm.call(_with_an_assertion, *CASES[name], ranks=2)
    assert not first["calls"] and "stock cannot run the check on another rank" in first["reason"]
    assert not second["calls"] and "ZeroDivisionError" in second["reason"]


def _completed(collective, count, leaver, leaves_after):
    """Return how many of a pass's collectives this rank has run. The next pass must run them all."""
    steps, completed = lockstep.Lockstep(dist.group.WORLD), []
    for limit in (leaves_after, None):
        completed.append(0)
        try:
            with steps.one_pass():
                for place in range(count):
                    if (dist.get_rank(), place) == (leaver, limit):
                        raise ValueError
                    collective(place)
                    completed[-1] += 1
        except (ValueError, lockstep.PeerGaveUp):
            pass
    assert completed[1] == count
    return completed[0]


def _in_crossed_pairs(leaves_after):
    rows, columns = (dist.new_subgroups_by_enumeration(pairs)[0] for pairs in ([[0, 1], [2, 3]], [[0, 2], [1, 3]]))

    def exchange(place):
        dist.all_reduce(number := torch.tensor(place), group=columns if place % 2 else rows)
        assert number == 2 * place

    before = dict(vars(dist.ProcessGroup))
    completed = _completed(exchange, 6, 3, leaves_after)
    assert dict(vars(dist.ProcessGroup)) == before
    return completed


def test_ranks_that_share_no_group_with_the_one_that_left_stop_too():
    # A pair that is still meeting when rank 3 leaves may launch or stop, but its two ranks do the same.
    assert warm.call(_in_crossed_pairs, 2, ranks=4) in ([1, 2, 1, 2], [2, 2, 2, 2], [3, 3, 2, 2])


def _beside_a_larger_group():
    """Ranks 0 and 1 share a check, and rank 2 has its own. Only another thread may then reach all three."""
    pair, number = dist.new_group([0, 1]), torch.ones(())
    steps = lockstep.Lockstep(pair if dist.get_rank() < 2 else None)
    with pytest.raises(lockstep.ReachesOutside), steps.one_pass():
        with ThreadPoolExecutor() as pool:
            pool.submit(dist.all_reduce, number).result()
        dist.all_reduce(number)
    return int(number)


def test_a_pass_launches_no_collective_with_ranks_outside_the_check():
    assert warm.call(_beside_a_larger_group, ranks=3) == [3, 3, 3]


def _with_a_logger(options, target, line, patch, expert_ranks):
    """Data-parallel ranks with other lengths and budgets would cut other tiles, and recompute other layers."""
    from megatron.core import parallel_state

    megatron_memfix.enable()
    parallel_state.initialize_model_parallel(expert_model_parallel_size=expert_ranks)
    model, results = build(**options | {"expert_model_parallel_size": expert_ranks}), []
    edit(target, '"""\n', f'"""\n    {line}\n')
    for patches in ((), PATCH_NAMES):
        use(*patches, **{} if dist.get_rank() and patch == "recompute" else {"gpu_gib": 0, "chunk_tokens": 16})
        results.append(step(model, more_per_rank=40))
    assert_same(*reversed(results))
    return report.snapshot()["patches"][patch]


LOG = "torch.distributed.all_reduce(torch.ones(1))"
FUNCTIONAL = "from torch.distributed._functional_collectives import all_reduce as reduce"
FUNCTIONAL += "; reduce(torch.ones(1), 'sum', torch.distributed.group.WORLD).sum()"
LOGGERS = {
    "the MLP": (DENSE, MLP, LOG, "mlp_tiles", 1),
    "a guarded logger": (DENSE, MLP, f"with __import__('contextlib').suppress(Exception): {LOG}", "mlp_tiles", 1),
    "a functional collective": (DENSE, MLP, FUNCTIONAL, "mlp_tiles", 1),
    "a shared expert": ({"moe_shared_expert_intermediate_size": 32}, MLP, LOG, "mlp_tiles", 2),
    "attention beside experts": ({}, ATTENTION, LOG, "attention_tiles", 2),
    "the experts": ({}, EXPERTS, LOG, "moe_tiles", 1),
    "the router": ({}, f"{CORE}.moe.router:TopKRouter.forward", LOG, "recompute", 1),
}


@pytest.mark.parametrize("name", LOGGERS)
def test_a_job_trains_as_stock_when_an_edit_reduces_over_all_ranks(name):
    for row in warm.call(_with_a_logger, *LOGGERS[name], ranks=2):
        assert not row["calls"] and numeric_check.OTHER_RANKS in row["reason"]


def _with_a_silent_peer():
    """Rank 1 never comes to the meeting, and only answers the collective."""
    steps, number = lockstep.Lockstep(dist.group.WORLD), torch.ones(())
    lockstep.PATIENCE_SECONDS = 0.1
    with contextlib.nullcontext() if dist.get_rank() else steps.one_pass():
        dist.all_reduce(number)
    return int(number)


def test_a_rank_that_hears_nothing_leaves_the_wait_to_the_backend():
    assert warm.call(_with_a_silent_peer, ranks=2) == [2, 2]


def _stages_of_a_buffer():
    """DeepEP's constructor makes a runtime, and then gathers its handles. Freeing it in between would crash."""
    stages = []

    class Buffer:
        def __init__(self, group):
            stages.append("begun")
            for _ in range(2):
                dist.all_gather_object([None] * 2, "a handle", group)
            stages.append("whole")

    sys.modules["deep_ep"] = types.SimpleNamespace(Buffer=Buffer)
    _completed(lambda _: Buffer(dist.group.WORLD), 1, 1, 0)
    return stages


def test_no_rank_is_left_with_half_of_deepeps_buffer():
    assert warm.call(_stages_of_a_buffer, ranks=2) == [["begun", "whole"]] * 2


def _in_the_halo_exchange(leaves_after):
    exchange, halos = importlib.import_module(HALO).exchange_cp_boundary_hidden, []

    def forward_or_backward(place):
        if place:
            halos.pop().sum().backward()
        else:
            halos.append(exchange(torch.ones(4, 2, requires_grad=True), 0, 2, dist.group.WORLD))

    return _completed(forward_or_backward, 2, 0, leaves_after)


def _has_a_halo():
    with contextlib.suppress(ModuleNotFoundError):
        return importlib.util.find_spec(HALO) is not None
    return False


@pytest.mark.parametrize("leaves_after", [0, 1])
def test_deepseek_v4s_ranks_stop_before_they_exchange_a_halo(leaves_after):
    if warm.call(_has_a_halo) == [False]:
        pytest.skip("This megatron-core has no CP for DeepSeek-V4.")
    assert warm.call(_in_the_halo_exchange, leaves_after, ranks=2) == [leaves_after] * 2
