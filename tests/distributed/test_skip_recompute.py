"""`skip_recompute` in a plain program: stock's result from fewer passes, in room that a measured step has left."""

import math

import pytest
import torch
import torch.distributed as dist

from megatron_memfix.patches import PATCH_NAMES
from megatron_memfix.patches.integrations import layer_shapes
from megatron_memfix.rules import policy
from megatron_memfix.rules.memory import MIB
from megatron_memfix.runtime import budget, learning, offload, report, stats
from tests.utils import instruments, warm
from tests.utils.program import DENSE, FULL_RECOMPUTE, assert_same, build, step, use

pytestmark = pytest.mark.slow
PATCH, LAYERS = "skip_recompute", 4
BIASED = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid", "moe_z_loss_coeff": 0.01}
SHARED = {"moe_shared_expert_intermediate_size": 32, "moe_shared_expert_overlap": True}


def _kept():
    return stats.local().calls.pop(PATCH, 0)


def _router_records(model):
    """The losses for the log and the experts' loads, which this also resets."""
    from megatron.core.transformer.moe import moe_utils

    if hasattr(moe_utils, "get_moe_metrics_tracker"):
        logs = {name: each.values for name, each in moe_utils.get_moe_metrics_tracker().metrics.items()}
    else:
        logs = {name: each["values"] for name, each in moe_utils.get_moe_layer_wise_logging_tracker().items()}
    live = logs | {name: each for name, each in model.named_buffers() if "local_tokens" in name}
    found = {name: each.to(torch.float32, copy=True) for name, each in live.items()}
    for each in live.values():
        each.zero_()
    return found


def _results(model):
    return (
        step(model, more_per_rank=7 * (model.config.moe_token_dispatcher_type == "alltoall"))
        | _router_records(model)
        | {"next draw": torch.rand(4)}
    )


def _drop_before_backward(model, count):
    def drop(*_):
        graphs = [each for each in offload.queue().staying_cached if each.patch == PATCH]
        for graph in sorted(graphs, key=lambda each: each.order)[:: LAYERS // count] * (dist.get_rank() == 0):
            graph.drop()

    model.register_forward_hook(drop)


def _second_step(options, dropped=0):
    model = build(layers=LAYERS, **FULL_RECOMPUTE | options)
    use()
    expected = _results(model)
    use(*PATCH_NAMES)
    if dropped:
        _drop_before_backward(model, dropped)
    assert_same(_results(model), expected)
    assert not offload.queue().staying_cached
    return _kept()


@pytest.mark.parametrize(
    ("options", "ranks", "kept"),
    [
        (DENSE | {"hidden_dropout": 0.3}, 1, 4),
        (DENSE | {"hidden_dropout": 0.3, "attention_dropout": 0.2, "local_attention": True}, 1, 4),
        (DENSE | {"recompute_method": "block", "recompute_num_layers": 3}, 1, 3),
        (BIASED | {"moe_input_jitter_eps": 0.1}, 2, 4),
        (SHARED | {"recompute_num_layers": 2, "hidden_dropout": 0.3}, 2, 4),
        ({"moe_token_dispatcher_type": "allgather"}, 2, 4),
    ],
    ids=["dropout", "attention dropout", "block", "expert bias", "two layers at once", "stock's dispatcher"],
)
def test_every_layer_keeps_its_graph(options, ranks, kept):
    assert warm.call(_second_step, options, ranks=ranks) == [kept] * ranks


@pytest.mark.parametrize(("dropped", "layers_at_once"), [(2, 1), (2, 4), (4, 1)])
def test_graphs_that_one_rank_drops_are_recomputed_on_all_and_counted_once(dropped, layers_at_once):
    options = BIASED | SHARED | {"hidden_dropout": 0.3, "recompute_num_layers": layers_at_once}
    assert warm.call(_second_step, options, dropped, ranks=2) == [LAYERS - dropped] * 2


def _forward(model, tokens):
    ids = torch.arange(tokens)[None]
    return model(ids % 64, ids, None, labels=ids % 64).mean()


def _with(program):
    """Stock's gradients and records after `program(model)`, and the graphs that were used."""
    results = []
    for patches in ((), PATCH_NAMES):
        torch.manual_seed(0)
        model = build(layers=LAYERS, **FULL_RECOMPUTE | BIASED)
        use(*patches)
        _results(model), _kept(), model.zero_grad()
        program(model)
        gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
        results.append(gradients | _router_records(model))
    assert_same(*reversed(results))
    return _kept()


def never_goes_backward(model):
    _forward(model, 40)
    _forward(model, 48).backward()


def adds_two_losses(model):
    (_forward(model, 48) + _forward(model, 24)).backward()


def edits_a_weight_before_backward(model):
    loss = _forward(model, 48)
    with torch.no_grad():
        model.decoder.layers[1].self_attention.linear_proj.weight.mul_(2)
    loss.backward()


def freezes_a_layer_before_backward(model):
    loss = _forward(model, 48)
    model.decoder.layers[2].requires_grad_(False)
    loss.backward()


def hooks_one_layer(model):
    calls = []
    model.decoder.layers[1].mlp.router.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    _forward(model, 48).backward()
    assert calls == [False, True]


def trains_the_rotary(model):
    model.scale = torch.nn.Parameter(torch.ones(()))
    model.rotary_pos_emb.register_forward_hook(lambda _, __, angles: model.scale * angles)
    _forward(model, 48).backward()


@pytest.mark.parametrize(
    ("program", "kept"),
    [
        (never_goes_backward, 4),
        (adds_two_losses, 8),
        (edits_a_weight_before_backward, 0),
        (freezes_a_layer_before_backward, 0),
        (hooks_one_layer, 3),
        (trains_the_rotary, 0),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_program_of_ones_own_gets_stocks_result(program, kept):
    assert warm.call(_with, program) == [kept]


def _on_a_card(card, lengths, in_flight):
    """The graphs that each micro-batch used, the peak, and what the budget has learnt."""
    from megatron_memfix.tools.standin import memory

    policy.LOSS_CHUNK_BYTES = 2**10
    model = build(layers=12, heads=4, ffn_hidden_size=2048, gated_linear_unit=True, **DENSE | FULL_RECOMPUTE)
    model.decoder.requires_grad_(False)
    use(*PATCH_NAMES)
    with learning.unmeasured():
        step(model, 16, more_per_rank=0)
    kept, waiting = [], []
    with memory.LiveBytes(card) as meter:
        memory.use_meter(meter)
        for tokens in (*lengths, *[0] * (in_flight - 1)):
            waiting += [_forward(model, tokens)] if tokens else []
            if len(waiting) == in_flight or not tokens:
                waiting.pop(0).backward()
                kept.append(_kept())
    return kept, meter.peak() / card, learning.excess()


def test_graphs_take_the_room_that_there_is_once_their_length_is_measured():
    ((kept, peak, excess),) = warm.call(_on_a_card, 64 * MIB, [64, 64, 256, 256, 256, 64], 1)
    assert kept[:3] == [0, 12, 0] and 0 < kept[3] <= kept[4] < 12 == kept[5]
    assert 0.6 < peak <= 1 - policy.MARGIN and excess == 0


def test_micro_batches_in_flight_share_the_room():
    ((alone, _, _),) = warm.call(_on_a_card, 96 * MIB, [256] * 2, 1)
    ((kept, peak, _),) = warm.call(_on_a_card, 96 * MIB, [256] * 9, 3)
    assert kept[:5] == [0] * 5 and all(abs(count - alone[-1] / 3) <= 1 for count in kept[5:]), (kept, alone)
    assert peak <= 1 - policy.MARGIN


def test_a_long_sample_takes_the_room_of_a_short_one_in_flight():
    ((kept, peak, _),) = warm.call(_on_a_card, 64 * MIB, [64] * 5 + [512], 2)
    assert kept == [0, 0, 0, 12, 0, 0] and peak <= 1 - policy.MARGIN


def _beside_a_hidden_need(lengths, hide):
    from megatron_memfix.tools.standin import memory

    policy.LOSS_CHUNK_BYTES, card = 2**10, 56 * MIB
    model = build(layers=16, heads=8, local_attention=True, **DENSE | FULL_RECOMPUTE)
    use(*PATCH_NAMES)
    with learning.unmeasured():
        step(model, 16, more_per_rank=0)
    with memory.LiveBytes(card) as meter:
        memory.use_meter(meter)
        hide(model)
        for tokens in lengths:
            _forward(model, tokens).backward()
    return _kept(), meter.peak() / card


def a_hook_under_the_loadings_peak(model):
    torch.ones(11 * MIB)
    model.decoder.register_forward_hook(lambda *_: torch.ones(9 * MIB).sum() is None or None)


def attention_that_is_unfused_without_saying_so(model):
    layer_shapes._is_unfused = lambda *_: False


@pytest.mark.parametrize(
    ("lengths", "hide", "must_keep"),
    [
        ([256] * 3, a_hook_under_the_loadings_peak, False),
        ([256, 256, 528, 528], attention_that_is_unfused_without_saying_so, True),
    ],
    ids=["a hook", "a larger layer"],
)
def test_a_need_under_an_earlier_high_water_mark_keeps_its_room(lengths, hide, must_keep):
    ((kept, peak),) = warm.call(_beside_a_hidden_need, lengths, hide)
    assert peak < 1 and kept >= must_keep


def _with_a_short_rank():
    budget.headroom = lambda: math.inf if dist.get_rank() else 0
    return _second_step({})


def test_ranks_that_share_experts_keep_what_all_of_them_can():
    assert warm.call(_with_a_short_rank, ranks=2) == [0, 0]


def _with_a_fault(place):
    from megatron.core.transformer.mlp import MLP

    from megatron_memfix.patches.skip_recompute.graph import LayerGraph

    instruments.count_as_upstream()
    forward, replay = MLP.forward, LayerGraph.replay

    def counting(mlp, *args, **kwargs):
        mlp.passes += 1
        return forward(mlp, *args, **kwargs)

    if place == "upstream":
        MLP.passes, MLP.forward = 0, counting
    else:
        LayerGraph.replay = lambda graph, hidden, *rest: replay(graph, 2 * hidden, *rest)
    model = build(layers=LAYERS, **DENSE | FULL_RECOMPUTE)
    for layer in model.decoder.layers:
        layer.mlp.passes = 0
    use()
    expected = step(model)
    use(*PATCH_NAMES)
    assert_same(step(model), expected)
    return _kept(), report.snapshot()["patches"][PATCH]["reason"]


@pytest.mark.parametrize("place", ["upstream", "the patch"])
def test_the_numeric_check_finds_a_layer_whose_one_pass_is_not_two(place):
    ((kept, reason),) = warm.call(_with_a_fault, place)
    assert kept == 0 and "a failed numeric check" in reason


def _with_a_leak():
    model = build(**FULL_RECOMPUTE)
    use(PATCH)
    step(model), step(model)
    return report.snapshot()["patches"][PATCH]


def test_no_graph_is_kept_that_a_dispatcher_would_hold_on_to():
    (row,) = warm.call(_with_a_leak)
    assert row["calls"] == 0 and "`dispatcher_leak` is off" in row["reason"]


def _trained_head(gpu_gib):
    """How many chunks of logits wait for each step's backward pass, and how many are left after it."""
    policy.LOSS_CHUNK_BYTES, policy.TRAINED_CHUNK_ROWS, waiting = 1, 256, []
    model = build(**DENSE)
    use()
    expected = step(model, 1024)
    use("cross_entropy", gpu_gib=gpu_gib)
    model.register_forward_hook(lambda *_: waiting.append(len(offload.queue().staying_cached)))
    for _ in range(2):
        assert_same(step(model, 1024), expected)
    return waiting, len(offload.queue().staying_cached)


@pytest.mark.parametrize(("gpu_gib", "kept"), [(None, 3), (0, 0)])
def test_a_trained_head_keeps_its_logits_while_there_is_room(gpu_gib, kept):
    assert warm.call(_trained_head, gpu_gib) == [([kept] * 2, 0)]
