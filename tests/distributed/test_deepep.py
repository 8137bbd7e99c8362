"""`moe_tiles` under DeepEP, against stock under DeepEP. `make stack-deepep` runs these on DeepEP's own Python."""

import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_memfix.patches import PATCH_NAMES
from megatron_memfix.patches.common import compat
from megatron_memfix.rules import support
from megatron_memfix.runtime import report, stats
from tests.utils import deepep, warm
from tests.utils.program import FULL_RECOMPUTE, assert_same, build, step, use

pytestmark = pytest.mark.slow
FLEX = {"moe_token_dispatcher_type": "flex", "moe_enable_deepep": True, "moe_router_dtype": "fp32"}
EXPERTS = {"num_moe_experts": 8, "moe_router_topk": 3}
FORCED = {"gpu_gib": 0, "chunk_tokens": 16}
STARVED = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}


def _compared(options, settings, skipped=()):
    """The tiles that ran in the second step, the most tokens that reached this rank, and any reason for a skip."""
    deepep.install()
    model = build(**FLEX | EXPERTS | options)
    for layer in model.decoder.layers if "moe_router_enable_expert_bias" in options else ():
        layer.mlp.router.expert_bias[:4] = 10  # Only rank 0's experts are chosen.
    use()
    expected = step(model, 20, more_per_rank=70)  # Rank 0 has fewer tokens than tiles have blocks, so some are empty.
    use(*set(PATCH_NAMES) - set(skipped), **settings)
    for _ in range(2):
        stats.local().calls.clear(), deepep.Runtime.arrivals.clear()
        assert_same(step(model, 20, more_per_rank=70), expected)
    reason = report.snapshot()["patches"]["moe_tiles"]["reason"]
    return stats.local().calls["moe_tiles"], max(deepep.Runtime.arrivals), reason


@pytest.mark.parametrize(
    ("options", "skipped"),
    [
        ({}, ()),
        ({}, ("recompute",)),
        (FULL_RECOMPUTE, ()),
        (FULL_RECOMPUTE, ("unpermute",)),
        (FULL_RECOMPUTE | {"moe_expert_capacity_factor": 0.7}, ()),
        (FULL_RECOMPUTE | {"moe_router_dtype": None, "moe_shared_expert_intermediate_size": 32}, ()),
    ],
    ids=["our recompute", "no recompute", "full recompute", "Megatron's sorts", "a capacity limit", "a shared expert"],
)
def test_tiles_give_stocks_gradients_on_uneven_ranks(options, skipped):
    for tiles, most_arrived, reason in warm.call(_compared, options, FORCED, skipped, ranks=2):
        assert tiles >= 12 and 0 < most_arrived <= 32 and not reason


@pytest.mark.parametrize("options", [{}, FULL_RECOMPUTE], ids=["no recompute", "full recompute"])
def test_a_layer_that_fits_is_one_tile_that_keeps_its_graph(options):
    assert [each[::2] for each in warm.call(_compared, options, {}, ranks=2)] == [(2, "")] * 2


@pytest.mark.parametrize("settings", [{}, FORCED], ids=["whole", "in tiles"])
def test_a_rank_may_receive_nothing(settings):
    (tiles, busy, _), (_, idle, _) = warm.call(_compared, FULL_RECOMPUTE | STARVED, settings, ranks=2)
    assert tiles and busy and idle == 0


def _with_listed_experts():
    from megatron_memfix.patches.moe_tiles.deepep import DeepEP

    dispatcher, router = SimpleNamespace(_comm_manager=SimpleNamespace(router_topk=2)), SimpleNamespace(topk=2)
    listed = torch.tensor([[3, 0], [-1, 2]], dtype=torch.int16)
    return DeepEP.routes(dispatcher, router, torch.zeros(2, 1), listed, torch.zeros(2, 4))[0].int().tolist()


def test_a_router_may_list_its_experts():
    assert warm.call(_with_listed_experts) == [[[1, 0, 0, 1], [0, 0, 1, 0]]]


def _with_a_fault():
    from megatron_memfix.patches.moe_tiles.deepep import _Routes

    combine = _Routes.combine
    _Routes.combine = lambda routes, rows, weights: combine(routes, rows * (1 + dist.get_rank()), weights)
    return _compared(FULL_RECOMPUTE, FORCED)[::2]


def test_the_numeric_check_covers_the_transport():
    assert all(tiles == 0 and "a failed numeric check" in why for tiles, why in warm.call(_with_a_fault, ranks=2))


def _segments(has_deepeps_extension):
    deepep.install()
    if not has_deepeps_extension:
        del sys.modules["deep_ep_cpp"]
    return compat.is_supported(support.SEGMENTS, build(**FLEX).config)


@pytest.mark.parametrize("is_deepep", [True, False])
def test_expandable_segments_stay_on_under_deepep_itself(is_deepep):
    assert warm.call(_segments, is_deepep, ranks=2) == [is_deepep] * 2


def _halving(stock):
    def halved(*args, **kwargs):
        first, *others = stock(*args, **kwargs)
        return 0.5 * first, *others

    return halved


def _wrapped_function(moe):
    module = sys.modules[type(moe.token_dispatcher).__module__]
    return mock.patch.object(module, "fused_combine", _halving(module.fused_combine))


def _wrapped_on_one_rank(moe):
    manager = moe.token_dispatcher._comm_manager
    stock = manager.combine
    return mock.patch.object(manager, "combine", lambda *args: 0.5 * stock(*args)) if dist.get_rank() else nullcontext()


def _wrapped_managers_class(moe):
    kind = type(moe.token_dispatcher._comm_manager)
    stock = kind.setup_metadata
    return mock.patch.object(
        kind, "setup_metadata", lambda own, chosen, probs, **more: stock(own, chosen, probs.square(), **more)
    )


def _wrapped_buffer(moe):
    """It clips what it sends to a bound that all the tokens share."""
    kind = sys.modules["deep_ep"].Buffer
    stock = kind.dispatch
    return mock.patch.object(kind, "dispatch", lambda own, x, **more: stock(own, x.clamp(max=x.max() / 2), **more))


def _map_without_an_expert(moe):
    return moe.router.register_forward_hook(lambda _, __, routes: (routes[0], routes[1] & (torch.arange(8) > 0)))


def _weight_on_one_expert(moe):
    return moe.router.register_forward_hook(lambda _, __, routes: (routes[0] + (torch.arange(8) == 0), routes[1]))


def _routers_top_k(moe):
    return mock.patch.object(moe.router, "topk", 5)


@contextmanager
def _managers_top_k_too(moe):
    with _routers_top_k(moe), mock.patch.object(moe.token_dispatcher._comm_manager, "router_topk", 5):
        yield


def _reading_the_load(moe):
    def scale_by_load(_, __, output):
        manager = moe.token_dispatcher._comm_manager
        load = manager.get_number_of_tokens_per_expert().max() + manager.token_indices.sum()
        return output[0] * (load / 1000), output[1]

    return moe.register_forward_hook(scale_by_load)


# Each change, with whether tiles still run beside it.
CHANGES = {
    _wrapped_function: False,
    _wrapped_on_one_rank: False,
    _wrapped_managers_class: False,
    _wrapped_buffer: False,
    _map_without_an_expert: True,
    _weight_on_one_expert: True,
    _routers_top_k: True,
    _managers_top_k_too: True,
    _reading_the_load: True,
}


def _tiles_beside_each_change():
    """The changes come after the numeric check. Each has its own length, so that nothing stale could match."""
    deepep.install()
    model, found = build(layers=1, **FLEX | EXPERTS | FULL_RECOMPUTE), {}
    use(*PATCH_NAMES, **FORCED)
    step(model, 20)
    for tokens, change in enumerate(CHANGES, 30):
        with change(model.decoder.layers[0].mlp):
            use(*PATCH_NAMES, **FORCED), stats.local().calls.clear()
            actual, found[change] = step(model, tokens), bool(stats.local().calls["moe_tiles"])
            use()
            assert_same(actual, step(model, tokens))
    return found


def test_code_of_the_users_own_gets_stocks_result():
    assert warm.call(_tiles_beside_each_change, ranks=2) == [CHANGES] * 2
