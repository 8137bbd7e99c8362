"""Each patch proves itself once a job: a planted fault is caught, and a right patch's check leaves no trace."""

import importlib
import itertools
import random
import sys
import threading

import pytest
import torch
import torch.distributed as dist

from megatron_memfix.patches import PATCH_NAMES
from megatron_memfix.patches.common import numeric_check
from megatron_memfix.runtime import pinned, report, stats
from tests.utils import warm
from tests.utils.instruments import edit
from tests.utils.program import DENSE, FULL_RECOMPUTE, assert_same, build, step, use

pytestmark = pytest.mark.slow
SHORT = {"gpu_gib": 0, "chunk_tokens": 16}
CORE, OURS = "megatron.core.transformer", "megatron_memfix.patches"
SHARED = {"moe_shared_expert_intermediate_size": 32}


MLP_OUTPUT = f"{CORE}.mlp:MLP.forward", "    return output, output_bias"
LAYER_SUM = f"{CORE}.transformer_layer:TransformerLayer.forward", "    return output, context"
# The patch that must be skipped, the job's options, and the edit.
FAULTS = {
    "an MLP that mixes tokens": ("mlp_tiles", DENSE, *MLP_OUTPUT, "    return output - output.mean(0), output_bias"),
    "an MLP that counts its calls": (
        "recompute",
        DENSE,
        *MLP_OUTPUT,
        "    self.calls.add_(1)\n    return output, output_bias",
    ),
    "an MLP that keeps a loss for later": (
        "mlp_tiles",
        DENSE,
        *MLP_OUTPUT,
        "    self.extra_loss = output.square().mean()\n    return output, output_bias",
    ),
    "an MLP that counts in Python": (
        "mlp_tiles",
        DENSE,
        *MLP_OUTPUT,
        "    self.count += 1\n    return output, output_bias",
    ),
    "an MLP that draws from Python's generator": (
        "recompute",
        DENSE,
        *MLP_OUTPUT,
        "    __import__('random').random()\n    return output, output_bias",
    ),
    "attention with a step after its projection": (
        "attention_tiles",
        DENSE | FULL_RECOMPUTE,
        f"{CORE}.attention:Attention.forward",
        "    return output, bias",
        "    return output.tanh(), bias",
    ),
    "a dispatcher that scales": (
        "moe_tiles",
        {},
        f"{CORE}.moe.token_dispatcher:MoEAlltoAllTokenDispatcher.combine_postprocess",
        "    return output",
        "    return 1.1 * output",
    ),
    "a cached output that is stale": (
        "attention_cache",
        DENSE | FULL_RECOMPUTE,
        f"{OURS}.common.kept_graph:KeptGraph.take_output",
        ".detach()",
        ".detach().roll(1, 0)",
    ),
    "a recompute with another random state": (
        "recompute",
        DENSE | {"hidden_dropout": 0.2},
        f"{OURS}.layer_recompute:_WholeLayer._recompute",
        "self._random._set_all_rng_states(*self._random_states)",
        "pass",
    ),
    "a sort that loses the probabilities": (
        "unpermute",
        {},
        f"{OURS}.unpermute:_permute",
        "return permuted_RD, probs_R,",
        "return permuted_RD, probs_R.detach(),",
    ),
    "a dispatcher that forgets too much": (
        "dispatcher_leak",
        {"moe_token_dispatcher_type": "allgather"},
        f"{OURS}.dispatcher_leak:_combine_and_forget",
        "    return output",
        "    return output.detach().requires_grad_()",
    ),
    "layer inputs that come back shifted": (
        "checkpoint_offload",
        DENSE | FULL_RECOMPUTE,
        "megatron_memfix.runtime.buffer:Buffer._copy",
        "target.copy_(source,",
        "target.copy_(source.roll(4),",
    ),
    "experts' rows that come back shifted": (
        "moe_offload",
        {},
        "megatron_memfix.runtime.buffer:Buffer._copy",
        "target.copy_(source,",
        "target.copy_(source.roll(4),",
    ),
}


def _with_a_fault(name, ranks_with_it):
    patch, options, *change = FAULTS[name]
    model = build(**options)
    for layer in model.decoder.layers:
        layer.mlp.register_buffer("calls", torch.zeros(()))
        layer.mlp.count = 0
    if dist.get_rank() in ranks_with_it:
        edit(*change)
    use(*PATCH_NAMES, **SHORT)
    first, second, row = step(model), step(model), report.snapshot()["patches"][patch]
    use()
    expected = step(model)
    assert_same(first, expected)
    assert_same(second, expected)
    return row


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught_and_the_gradients_are_stocks(name):
    (row,) = warm.call(_with_a_fault, name, [0])
    assert not row["calls"] and "failed numeric check" in row["reason"], row


def test_a_fault_on_one_rank_stops_the_patch_on_its_peers():
    rows = warm.call(_with_a_fault, "a dispatcher that scales", [1], ranks=2)
    assert not any(row["calls"] for row in rows) and "failed numeric check" in rows[0]["reason"]


def _with_the_first_layer_left_out():
    model = build(**DENSE)
    edit(*FAULTS["an MLP that mixes tokens"][2:])
    model.spare, model.decoder.layers = model.decoder.layers[0], model.decoder.layers[1:]
    model._modules = {"spare": model.spare} | model._modules
    use(*PATCH_NAMES, **SHORT)
    step(model)
    return report.snapshot()["patches"]["mlp_tiles"]


def test_the_check_runs_on_the_first_layer_that_is_called():
    (row,) = warm.call(_with_the_first_layer_left_out)
    assert not row["calls"] and "failed numeric check" in row["reason"]


def _with_a_norm_after_the_mlp():
    model = build(**SHARED | FULL_RECOMPUTE)
    edit(*LAYER_SUM, "    return torch.nn.functional.rms_norm(output, (32,)), context")
    use()
    expected = step(model)
    use(*PATCH_NAMES, **SHORT)
    assert_same(step(model), expected)
    return report.snapshot()["patches"]["moe_tiles"]


def test_a_layer_that_reads_its_mlps_output_keeps_its_tiles_and_gets_that_output():
    (row,) = warm.call(_with_a_norm_after_the_mlp)
    assert row["calls"] and "reads its MLP's output" in row["reason"]


def _train(is_checked, options):
    """All that two steps of Adam under DDP leave behind, and the modules that were checked."""
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.tensor_parallel.random import _get_all_rng_states
    from megatron.core.transformer.moe import moe_utils

    checked, run = [], numeric_check.run

    def noting(probe, stock, patched):
        checked.extend(patched)
        return run(probe, stock, patched) if is_checked else {}

    numeric_check.run = noting
    torch.manual_seed(0)
    model = build(**options)
    ddp = DistributedDataParallel(model.config, DistributedDataParallelConfig(overlap_grad_reduce=True), model)
    optimizer, ids, left = torch.optim.Adam(model.parameters()), torch.arange(48)[None], {}
    for number in range(2):
        ddp.zero_grad_buffer()
        left[f"losses {number}"] = ddp(ids, ids, None, labels=ids)
        left[f"losses {number}"].mean().backward()
        ddp.finish_grad_sync()
        for weight in model.parameters():
            weight.grad = weight.main_grad.to(weight.dtype)
        optimizer.step()
        optimizer.zero_grad()
    left |= dict(model.named_parameters()) | dict(model.named_buffers())
    left |= {f"moment {place}": state["exp_avg_sq"] for place, state in enumerate(optimizer.state.values())}
    left |= {name: each["values"] for name, each in moe_utils.get_moe_layer_wise_logging_tracker().items()}
    cpu_state, cuda_state, tracked = _get_all_rng_states()
    left |= {"cpu": cpu_state, "cuda": cuda_state, **tracked}
    assert not pinned.pool().most_bytes and not any(
        "check" in text for each in stats.local().notes.values() for text in each
    )
    return (
        {name: each.detach().float().numpy().tobytes() for name, each in left.items()},
        dict(stats.local().calls),
        checked,
    )


WITH_STATE = SHARED | {"hidden_dropout": 0.1, "moe_input_jitter_eps": 0.1, "gradient_accumulation_fusion": True}
WITH_STATE |= {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}


@pytest.mark.parametrize("options", [WITH_STATE, WITH_STATE | FULL_RECOMPUTE], ids=["kept", "recomputed"])
def test_a_checked_run_equals_an_unchecked_one_bit_for_bit(options):
    (checked,), (unchecked,) = (warm.call(_train, is_checked, options) for is_checked in (True, False))
    assert [name for name in checked[0] if checked[0][name] != unchecked[0][name]] == []
    assert checked[1] == unchecked[1] and "load_balancing_loss" in checked[0]
    # Two layers and two steps, and still each patch is checked once.
    assert {"attention_tiles", "mlp_tiles", "moe_tiles"} <= set(checked[2])
    # The head's check has two parts: the job's own weights, and wide logits.
    assert sorted(checked[2]) == sorted([*set(checked[2]), "cross_entropy"])


def _in_an_unlisted_layer(keeps_a_graph):
    """A layer that is upstream's by its module, and that no list has."""
    from megatron.core.transformer import transformer_layer

    source = """
class UnlistedLayer(TransformerLayer):
    def forward(self, hidden_states, **others):
        output, context = super().forward(hidden_states.tanh(), **others)
        if self.keeps_a_graph:
            self.for_the_next_layer = output
        return output * output.sigmoid(), context
"""
    exec(source, vars(transformer_layer))
    model = build(layers=3, **DENSE)
    for layer in model.decoder.layers:
        layer.__class__, layer.keeps_a_graph = transformer_layer.UnlistedLayer, False
    use()
    expected = step(model)
    model.decoder.layers[1].keeps_a_graph = keeps_a_graph
    use(*PATCH_NAMES, **SHORT)
    assert_same(step(model), expected)
    return [report.snapshot()["patches"][patch] for patch in ("recompute", "checkpoint_offload")]


def test_an_unlisted_layer_is_recomputed_and_offloaded_once_it_passes():
    ((recompute, offload),) = warm.call(_in_an_unlisted_layer, False)
    assert recompute["calls"] == 3 and offload["calls"]


def test_an_unlisted_layer_that_hands_a_graph_to_another_is_not():
    ((recompute, _),) = warm.call(_in_an_unlisted_layer, True)
    assert recompute["calls"] == 2 and "keeps a tensor and its graph" in recompute["reason"]


def _with_another_leaf(kind):
    """Return why the check refuses a linear layer whose pass adds a leaf that is none of its weights."""
    build(**DENSE)
    module, kept = torch.nn.Linear(4, 4), []
    outside = {"tensor": torch.ones(4, requires_grad=True), "parameter": torch.nn.Parameter(torch.ones(4))}

    def forward(rows):
        leaf = outside.get(kind, torch.ones(4)).requires_grad_()
        if kind == "kept":
            kept.append(leaf)
        elif kind == "hooked":
            leaf.register_hook(kept.append)
        elif kind == "hooked after accumulation":
            leaf.register_post_accumulate_grad_hook(kept.append)
        return module(rows + leaf)

    probe = numeric_check.Probe(module, [torch.ones(2, 4)], None, float("inf"))
    return [each.detail for each in numeric_check.run(probe, forward, {"vision": forward}).values()]


@pytest.mark.parametrize("kind", ["tensor", "parameter", "kept", "hooked", "hooked after accumulation"])
def test_a_leaf_whose_gradient_other_code_can_read_is_refused(kind):
    assert warm.call(_with_another_leaf, kind) == [["Linear: it trains a tensor that is not among its parameters"]]


def test_a_leaf_that_dies_with_the_graph_is_no_cause():
    assert warm.call(_with_another_leaf, "an activation") == [[]]


def _scale_set_after_a_check(source, name):
    scaler, module = getattr(importlib.import_module(source), name), torch.nn.Linear(4, 4)
    build(**DENSE)

    def forward(rows):
        return scaler.apply(module(rows), rows.square().mean())

    probe = numeric_check.Probe(module, [torch.ones(2, 4)], None, float("inf"))
    assert not numeric_check.run(probe, forward, {"recompute": forward})
    scaler.set_loss_scale(torch.full((1,), 0.5))
    return scaler.main_loss_backward_scale.tolist()


@pytest.mark.parametrize(("source", "name"), numeric_check.LOSS_SCALERS.items())
def test_the_schedule_can_scale_an_auxiliary_loss_after_a_check(source, name):
    assert warm.call(_scale_set_after_a_check, source, name) == [[0.5]]


def _steps_after_an_evaluation():
    from megatron.core.enums import ModelType
    from megatron.core.pipeline_parallel import get_forward_backward_func

    options = {"overlap_moe_expert_parallel_comm": True, "delay_wgrad_compute": True}
    model = build(bf16=True, params_dtype=torch.bfloat16, recompute_granularity="selective", **options)
    model.model_type = ModelType.encoder_or_decoder

    def forward_step(seeds, model, return_schedule_plan=False):
        ids = torch.randint(64, (1, 48), generator=torch.Generator().manual_seed(next(seeds)))
        forward = model.build_schedule_plan if return_schedule_plan else model
        return forward(ids, torch.arange(48)[None], None, labels=ids.roll(-1, 1)), lambda x: (x.float().mean(), {})

    def gradient(seed, is_training):
        model.train(is_training).zero_grad()
        sizes = {"num_microbatches": 1, "seq_length": 48, "micro_batch_size": 1, "forward_only": not is_training}
        with torch.set_grad_enabled(is_training):
            get_forward_backward_func()(
                forward_step_func=forward_step, data_iterator=iter([seed]), model=model, **sizes
            )
        return model.decoder.layers[0].self_attention.linear_proj.weight.grad

    results = []
    for patches in ((), PATCH_NAMES):
        use(*patches)
        gradient(0, is_training=False)
        results.append({seed: gradient(seed, is_training=True) for seed in (1, 2)})
    assert_same(results[1], results[0])
    return report.snapshot()["patches"]["recompute"]["reason"]  # This shows that the plugin saw the layers.


def test_an_evaluation_adds_nothing_to_the_queue_of_delayed_weight_gradients():
    assert all("delayed weight gradients" in reason for reason in warm.call(_steps_after_an_evaluation, ranks=2))


class _Summed(torch.autograd.Function):
    """Takes a collective in each direction, as a layer under TP does."""

    @staticmethod
    def forward(ctx, rows):
        dist.all_reduce(total := rows.clone())
        return total

    @staticmethod
    def backward(ctx, grad):
        return _Summed.forward(ctx, grad)


def _when_one_rank_alone(does, in_pass):
    """Return the check's reasons. Rank 1 does this at the end of one forward pass, of the four that the check makes."""
    build(**DENSE)
    module, outside, kept = torch.nn.Linear(4, 4), torch.nn.Parameter(torch.ones(4)), []
    passes = itertools.count()

    def forward(rows):
        output = _Summed.apply(module(rows))
        action = does if (dist.get_rank(), next(passes)) == (1, in_pass) else ""
        if action in ("keeps its graph", "lends its graph to a thread"):
            kept.append(output)
        if action == "lends its graph to a thread":  # gloo's threads drop a collective's tensors after `wait` returns.
            threading.Timer(0.2, kept.clear).start()
        if action == "draws":
            random.random()
        if action == "raises":
            raise ValueError("on purpose")
        return output * outside if action == "trains another weight" else output

    probe = numeric_check.Probe(module, [torch.ones(2, 4)], dist.group.WORLD, float("inf"))
    found = numeric_check.run(probe, forward, {"mlp_tiles": forward, "recompute": forward})
    assert _Summed.apply(torch.ones(3)).tolist() == [2, 2, 2]  # The ranks' collectives are still in step.
    return {patch: reason.detail.removeprefix("Linear: ") for patch, reason in found.items()}


@pytest.mark.parametrize(
    ("does", "in_pass", "own", "others"),
    [
        ("keeps its graph", 0, "it keeps a tensor and its graph", "on another rank"),
        ("draws", 1, "it draws random numbers", "on another rank"),
        ("trains another weight", 0, "it trains a tensor", "on another rank"),
        ("raises", 1, "stock cannot run the check: ValueError", "stock cannot run the check on another rank"),
        ("trains another weight", 2, "it trains a tensor", "on another rank"),
        ("raises", 2, "ValueError: on purpose", "on another rank"),
    ],
)
def test_a_pass_that_fails_on_one_rank_ends_on_all(does, in_pass, own, others):
    first, second = warm.call(_when_one_rank_alone, does, in_pass, ranks=2)
    failing = ["mlp_tiles", "recompute"] if in_pass < 2 else ["mlp_tiles"]  # The first two passes are stock's.
    assert first == dict.fromkeys(failing, others)
    assert {patch: text[: len(own)] for patch, text in second.items()} == dict.fromkeys(failing, own)


def test_a_graph_that_a_thread_is_about_to_drop_is_no_cause():
    assert warm.call(_when_one_rank_alone, "lends its graph to a thread", 0, ranks=2) == [{}, {}]


def _observations():
    """Return the router's observed tensors under stock, and in a step that is checked and recomputed."""
    model, seen = build(), []
    if (observation := sys.modules.get("megatron.core.tensor_observation")) is None:
        return None
    for patches in ((), PATCH_NAMES):
        use(*patches, gpu_gib=0)
        seen.append([])
        with observation.capture_tensor_observations(
            lambda owner, _, __, tensor, *___: seen[-1].append((owner.layer_number, len(tensor))), {"router_logits"}
        ):
            step(model)
    assert report.snapshot()["patches"]["recompute"]["calls"]
    return seen


def test_an_observer_sees_what_it_sees_under_stock():
    (seen,) = warm.call(_observations)
    if seen is None:
        pytest.skip("This megatron-core has no tensor observers.")
    assert seen == [[(1, 48), (2, 48)]] * 2
