"""Programs that change something on one rank, after the ranks have agreed on a micro-batch. None may hang."""

import contextlib
import sys
from types import ModuleType

import pytest
import torch
import torch.distributed as dist

import megatron_memfix
from megatron_memfix.patches import PATCH_NAMES
from megatron_memfix.patches.common import peers
from megatron_memfix.runtime import stats
from tests.utils import warm
from tests.utils.program import DENSE, FULL_RECOMPUTE, assert_same, build, use

pytestmark = pytest.mark.slow
EP = {"expert_model_parallel_size": 2}
TP = DENSE | {"tensor_model_parallel_size": 2, "sequence_parallel": True}
CP = DENSE | {"context_parallel_size": 2}
SELECTIVE = {"recompute_granularity": "selective", "recompute_modules": ["core_attn"]}
FORCED = {"gpu_gib": 0, "chunk_tokens": 16}
CACHE, GRAPHS = "attention_cache", "skip_recompute"


def _on_rank_0(context, function):
    return lambda *args, **kwargs: (function if dist.get_rank() else context(function))(*args, **kwargs)


def _with_saved_tensor_hooks(function):
    def call(*args, **kwargs):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
            return function(*args, **kwargs)

    return call


def nothing(model):
    pass


def profiles_inside_a_layer(model):
    if dist.get_rank() == 0:
        model.decoder.layers[2].forward = _with_saved_tensor_hooks(model.decoder.layers[2].forward)


def profiles_around_a_layer(model):
    def forward(hidden_states, rotary_pos_emb, **_):
        for place, layer in enumerate(model.decoder.layers):
            call = _on_rank_0(_with_saved_tensor_hooks, layer) if place == 2 else layer
            hidden_states, _ = call(hidden_states, attention_mask=None, rotary_pos_emb=rotary_pos_emb)
        return hidden_states

    model.decoder.forward = forward


def trains_a_later_layers_angles(model):
    def forward(hidden_states, rotary_pos_emb, **_):
        for place, layer in enumerate(model.decoder.layers):
            angles = rotary_pos_emb.detach().requires_grad_((place, dist.get_rank()) == (2, 0))
            hidden_states, _ = layer(hidden_states, attention_mask=None, rotary_pos_emb=angles)
        return hidden_states

    model.decoder.forward = forward


def hooks_a_checkpoints_first_layer(model):
    if dist.get_rank() == 0:
        model.decoder.layers[2].register_forward_hook(lambda *_: None)


def writes_a_weight_in_backward(model):
    def write(_):
        with torch.no_grad():
            model.decoder.layers[0].self_attention.linear_qkv.weight.mul_(1.1)

    if dist.get_rank() == 0:
        model.decoder.layers[2].self_attention.linear_qkv.weight.register_post_accumulate_grad_hook(write)


def switches_in_backward(model):
    if dist.get_rank() == 0:
        weight = model.decoder.layers[2].self_attention.linear_qkv.weight
        weight.register_post_accumulate_grad_hook(lambda _: model.decoder.layers[0].eval() and None)


def skips_an_mlp(model):
    layer = model.decoder.layers[2]
    if dist.get_rank() == 0:
        layer._forward_mlp = lambda hidden, *_, **__: hidden


def switches_before_backward(model, place=0):
    return lambda: model.decoder.layers[place].train(dist.get_rank() > 0)


def switches_the_last_layer_before_backward(model):
    return switches_before_backward(model, -1)


def observes_the_logits(model):
    """Only megatron-core 0.20 and later have observers, so this stands in for what the plugin calls."""
    observation = sys.modules.setdefault(name := "megatron.core.tensor_observation", ModuleType(name))
    observation.is_observing_tensor = lambda kind: (kind, dist.get_rank()) == ("output_logits", 0)
    vars(observation).setdefault("suspend_tensor_observations", contextlib.nullcontext)


def _build(options):
    from megatron.core import parallel_state

    megatron_memfix.enable()
    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel(**{name: x for name, x in options.items() if "parallel_size" in name})
    torch.manual_seed(0)
    return build(layers=4, **options)


def _step(model, before_backward):
    """Data-parallel ranks, which under EP share their experts, differ in their tokens and in how many they have."""
    from megatron.core import parallel_state

    replica = parallel_state.get_data_parallel_rank()
    positions = torch.arange(48 + 14 * replica)[None]
    ids = positions * (5 + 2 * replica) % 64
    model.train().zero_grad()
    stats.local().calls.clear()
    loss = model(ids, positions, None, labels=(ids + 1) % 64).mean()
    if before_backward:
        before_backward()
    loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def _compared(program, options, settings, patch):
    """Compare the third step's gradients with stock's, and return the layers and the calls that used the patch."""
    results = []
    for patches in ((), PATCH_NAMES):
        model = _build(options)
        use(*patches, **settings)
        before_backward = program(model)
        results.append([_step(model, before_backward) for _ in range(3)][-1])
    assert_same(*reversed(results))
    return len(stats.local().totals.latest.layers[patch]), stats.local().calls[patch]


@pytest.mark.parametrize(
    ("program", "options", "settings", "patch", "layers"),
    [
        (profiles_inside_a_layer, EP, FORCED, "moe_tiles", 3),
        (profiles_inside_a_layer, TP, FORCED, "attention_tiles", 3),
        (profiles_around_a_layer, EP, FORCED, "moe_tiles", 3),
        (profiles_around_a_layer, TP, FORCED, "mlp_tiles", 3),
        (nothing, EP, FORCED, "recompute", 3),  # The last layer keeps its graph.
        (trains_a_later_layers_angles, EP, FORCED, "recompute", 2),
        (trains_a_later_layers_angles, TP, FORCED, "attention_tiles", 3),
        (hooks_a_checkpoints_first_layer, CP | FULL_RECOMPUTE | {"recompute_num_layers": 2}, {}, GRAPHS, 0),
        (writes_a_weight_in_backward, EP | FULL_RECOMPUTE, {}, GRAPHS, 3),
        (writes_a_weight_in_backward, CP | FULL_RECOMPUTE, FORCED, CACHE, 3),
        (switches_before_backward, CP | SELECTIVE, {}, CACHE, 0),
        (switches_the_last_layer_before_backward, CP | SELECTIVE, {}, CACHE, 0),
        (switches_in_backward, CP | SELECTIVE, {}, CACHE, 3),
        (nothing, CP | SELECTIVE, {}, CACHE, 4),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_all_ranks_decide_alike_and_get_stocks_gradients(program, options, settings, patch, layers):
    first, second = warm.call(_compared, program, options, settings, patch, ranks=2)
    assert first == second and first[0] == layers


@pytest.mark.parametrize(("program", "calls"), [(nothing, 1), (observes_the_logits, 0)])
def test_an_observer_on_one_rank_leaves_the_head_to_stock_on_all(program, calls):
    assert warm.call(_compared, program, TP, {}, "cross_entropy", ranks=2) == [(0, calls)] * 2


def test_a_rank_may_skip_an_mlp_that_its_cp_peer_tiles():
    assert [layers for layers, _ in warm.call(_compared, skips_an_mlp, CP, FORCED, "mlp_tiles", ranks=2)] == [3, 4]


def _votes_in_a_step(program):
    model, votes, largest = _build(EP | FULL_RECOMPUTE), [], peers.largest
    use(*PATCH_NAMES)
    program(model)
    for _ in range(2):
        _step(model, None)
    peers.largest = lambda number, group: votes.append(bool(peers.groups_of(group))) or largest(number, group)
    _step(model, None)
    return sum(votes)


def test_ranks_agree_again_only_beside_a_users_code():
    assert warm.call(_votes_in_a_step, nothing, ranks=2) == [0, 0]
    first, second = warm.call(_votes_in_a_step, profiles_inside_a_layer, ranks=2)
    assert first == second > 0
