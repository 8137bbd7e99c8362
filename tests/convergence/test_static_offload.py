"""Weights and optimizer state on the host, through the real command. With no other patch on, all is exact."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader

from megatron_memfix.patches import PATCH_NAMES
from megatron_memfix.rules import streaming, support
from megatron_memfix.tools.doctor import compare, runs
from megatron_memfix.tools.doctor.runs import AS_USERS_TRAIN, TWO_RANK_MOE, Run
from tests.utils import plugins, warm
from tests.utils import static_plugins as static
from tests.utils.scenarios import EP2, FULL, FUSED, NO_RECOMPUTE, PP2

pytestmark = pytest.mark.slow
extended = pytest.mark.extended

OTHERS = ",".join(set(PATCH_NAMES) - set(support.STATIC))
BF16 = AS_USERS_TRAIN | {"train_iters": 4, "lr": 1e-3}
WHOLE_CHECKPOINTS = {"save_safetensors": False, "no_save_optim": False, "no_save_rng": False, "save_steps": 2}
HALF_MOMENT = {"use_precision_aware_optimizer": True, "exp_avg_dtype": "bf16"}
ENGINE_WORKSPACE = 32 * 2**20
WATCHED = static.record_moves, plugins.delayed_copies


def stock(flags, folder, *more, ranks=2, command="sft"):
    named = plugins.named(static.record_final_state, *more)
    return warm.execute(Run(flags, ranks, command, plugins=named, record_gradients=False), folder)


def patched(flags, folder, *more, ranks=2, command="sft", env=None, **settings):
    named = plugins.named(static.record_final_state, *more)
    job = Run(flags, ranks, command, env or {}, plugins=named, record_gradients=False)
    return warm.execute(job.patched(skip=OTHERS, **settings), folder)


def assert_same_bits(expected, actual):
    files = sorted(expected.glob("state-rank*"))
    assert files
    for file in files:
        torch.testing.assert_close(torch.load(actual / file.name), torch.load(file), rtol=0, atol=0)


def assert_same_files(expected, actual):
    (file,) = expected.glob("*.safetensors")
    torch.testing.assert_close(load_file(actual / file.name), load_file(file), rtol=0, atol=0)


def moves(run, rank=0):
    return compare.read_lines(run / f"moves-rank{rank}")


def row(run, patch):
    return compare.summary(run)["patches"][patch]


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(EP2 | FUSED, id="ep2"),
        pytest.param(TWO_RANK_MOE | HALF_MOMENT, id="tp2_precision_aware", marks=extended),
        pytest.param(PP2 | {"dist_ckpt_optim_fully_reshardable": True}, id="pp2_reshardable", marks=extended),
        pytest.param({"freeze_parameters_ratio": 0.5}, id="dp2_half_frozen", marks=extended),
    ],
)
def test_state_is_stocks_after_steps_and_after_a_resume_each_way(flags, tiny, tmp_path):
    flags = tiny("qwen3_moe", "text") | FULL | BF16 | WHOLE_CHECKPOINTS | flags

    def from_step_2(run):
        return flags | {"mcore_model": run / "checkpoint-2", "finetune": False}

    first, streamed = stock(flags, tmp_path / "stock"), patched(flags, tmp_path / "patched", *WATCHED)
    assert_same_bits(first, streamed)
    without = stock(from_step_2(streamed), tmp_path / "without", static.without_padding_flag)
    resumed = patched(from_step_2(first), tmp_path / "with", static.without_padding_flag, *WATCHED)
    assert_same_bits(without, resumed)
    layouts = [FileSystemReader(run / "checkpoint-2/iter_0000002").read_metadata() for run in (first, streamed)]
    assert layouts[0].state_dict_metadata == layouts[1].state_dict_metadata
    assert compare.losses(resumed) == compare.losses(first)[2:]
    for run in (streamed, resumed):
        assert row(run, "optimizer_offload")["calls"] > streaming.FEWEST_CHUNKS
        assert max(line["on_card"]["state"] for line in moves(run)) == streaming.CHUNKS_AT_ONCE


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(EP2, id="ep2"),
        pytest.param(PP2 | {"modules_to_save": ["word_embeddings", "output_layer"]}, id="pp2_saved", marks=extended),
        pytest.param(TWO_RANK_MOE | {"no_save_optim": False}, id="tp2_with_optimizer", marks=extended),
    ],
)
def test_lora_with_merged_saves_and_evaluation(flags, tiny, tmp_path):
    """Stock's merge and its undoing leave rounding in the frozen weights, which later steps and saves must see too."""
    saves = {"merge_lora": True, "save_steps": 2, "split_dataset_ratio": 0.2, "eval_steps": 2}
    flags = tiny("qwen3_vl", "images") | BF16 | saves | flags
    first, streamed = stock(flags, tmp_path / "stock"), patched(flags, tmp_path / "patched", *WATCHED)
    assert_same_bits(first, streamed)
    assert compare.losses(streamed, "eval_loss") == compare.losses(first, "eval_loss") != []
    for name in ("checkpoint-2-merged", "checkpoint-4-merged"):
        assert_same_files(first / name, streamed / name)
    assert row(streamed, "weight_offload")["calls"] > 8
    assert moves(streamed)[2]["on_card"]["weights"] == 2  # On the CPU a save holds views, so a trace tests saves.
    assert "too short to hide the copies" in row(streamed, "weight_offload")["reason"]


def test_replicas_share_one_copy_and_the_users_code_sees_true_weights(tiny, tmp_path):
    flags = tiny("qwen3_moe", "text") | BF16
    first = stock(flags, tmp_path / "stock", static.edits_weights_between_steps)
    env = {"MEGATRON_MEMFIX_SKIP": f"{OTHERS},optimizer_offload"}
    streamed = patched(flags, tmp_path / "patched", static.edits_weights_between_steps, *WATCHED, env=env)
    assert_same_bits(first, streamed)
    last = moves(streamed)[-2]
    assert last["copied_bytes"] <= last["node_bytes"] <= 1.02 * last["copied_bytes"]


def test_one_rank_streams_in_some_steps_only(tiny, tmp_path):
    flags = tiny("qwen3_moe", "text") | BF16 | EP2 | {"train_iters": 5}
    short = static.rank_1_is_short_in_steps_2_and_4
    streamed = patched(flags, tmp_path / "patched", short, *WATCHED, gpu_gib=None, chunk_tokens=None)
    assert_same_bits(stock(flags, tmp_path / "stock"), streamed)
    away = [[bool(line["away_bytes"]) for line in moves(streamed, rank) if line["after"] == "step"] for rank in (0, 1)]
    assert away == [[False] * 5, [False, True, False, True, False]]


@extended
def test_a_reference_model_is_streamed(tiny, tmp_path):
    flags = tiny("qwen3_vl", "preferences") | FULL | BF16 | PP2 | {"rlhf_type": "dpo", "train_iters": 2}
    streamed = patched(flags, tmp_path / "patched", *WATCHED, command="rlhf")
    assert_same_bits(stock(flags, tmp_path / "stock", command="rlhf"), streamed)
    assert row(streamed, "weight_offload")["calls"] and row(streamed, "optimizer_offload")["calls"]


@extended
def test_export_and_a_base_in_megatrons_format(tiny, tmp_path):
    model = tiny("qwen3_moe", "text")
    model |= TWO_RANK_MOE  # With replicas, stock's load on the CPU would leave a LoRA's base unfilled.
    adapters = stock(model | BF16 | {"train_iters": 1}, tmp_path / "trained") / "checkpoint-1"
    training_only = dict.fromkeys(runs.FLAGS.keys() - {"check_model", "max_length"})
    common = training_only | model | {"dataset": None, "torch_dtype": "bfloat16"}

    def export(how, name, flags):
        folder = tmp_path / f"{name}-{how.__name__}"
        how(common | flags | {"output_dir": folder / "model"}, folder, command="export")
        return folder / "model"

    merged = {"adapters": adapters, "merge_lora": True, "to_hf": True}
    assert_same_files(export(stock, "merged", merged), export(patched, "merged", merged))
    flags = model | BF16 | {"train_iters": 2}
    first = stock(flags | {"mcore_model": export(stock, "base", {"to_mcore": True})}, tmp_path / "stock")
    base = export(patched, "base", {"to_mcore": True})
    streamed = patched(flags | {"mcore_model": base}, tmp_path / "with", *WATCHED)
    assert_same_bits(first, streamed)
    assert 0 < moves(streamed)[0]["on_card"]["weights"] <= 2


@extended
def test_a_kill_during_a_save_loses_no_earlier_checkpoint(tiny, tmp_path):
    flags = tiny("llama", "text") | FULL | BF16 | WHOLE_CHECKPOINTS
    with pytest.raises(runs.RunFailed):
        patched(flags, tmp_path / "killed", static.killed_in_the_second_save, ranks=1)
    assert list((tmp_path / "killed/checkpoint-4").glob("*/*.distcp"))
    resumed = flags | {"mcore_model": tmp_path / "killed/checkpoint-2", "finetune": False}
    assert_same_bits(stock(flags, tmp_path / "stock", ranks=1), stock(resumed, tmp_path / "resumed", ranks=1))


@pytest.mark.parametrize(
    ("plugin", "flags", "patch", "reason"),
    [
        (static.hook_on_adam, FULL, "optimizer_offload", support.HOOKED_MODULE),
        pytest.param(
            static.adam_counts_its_parameters, FULL, "optimizer_offload", support.FAILED_CHECK, marks=extended
        ),
        pytest.param(static.stale_write_back, {}, "weight_offload", support.FAILED_CHECK, marks=extended),
    ],
)
def test_what_would_change_the_result_stops_the_patch(plugin, flags, patch, reason, tiny, tmp_path):
    flags = tiny("llama", "text") | BF16 | flags
    run = patched(flags, tmp_path / "patched", plugin, ranks=1)
    assert_same_bits(stock(flags, tmp_path / "stock", plugin, ranks=1), run)
    assert reason.label in row(run, patch)["reason"]


@pytest.mark.parametrize(
    ("plugin", "flags"), [(static.own_saved_tensor_hooks, NO_RECOMPUTE), (static.resets_and_extends_adams_state, FULL)]
)
def test_streaming_goes_on_beside_the_users_code(plugin, flags, tiny, tmp_path):
    flags = tiny("llama", "text") | BF16 | flags
    run = patched(flags, tmp_path / "patched", plugin, *WATCHED, ranks=1)
    assert_same_bits(stock(flags, tmp_path / "stock", plugin, ranks=1), run)
    last = moves(run)[-2]
    assert last["away_bytes"] == last["copied_bytes"] > 0 and last["on_card"]["weights"] <= 3
    assert last["trained_classes"] == ["Parameter"]


@extended
def test_streaming_goes_on_in_a_compiled_module(tiny, tmp_path):
    flags = tiny("llama", "text") | {"train_iters": 3}
    run = patched(flags, tmp_path / "patched", static.compiles_the_mlps, static.record_moves, ranks=1)
    assert_same_bits(stock(flags, tmp_path / "stock", static.compiles_the_mlps, ranks=1), run)
    assert moves(run)[-2]["away_bytes"] > 0 and moves(run)[-2]["on_card"]["weights"] <= 3


def test_a_thread_of_the_users_reads_true_weights_throughout(tiny, tmp_path):
    flags = tiny("llama", "text") | BF16
    run = patched(flags, tmp_path / "patched", static.reads_in_a_thread, static.record_moves)
    assert_same_bits(stock(flags, tmp_path / "stock", static.reads_in_a_thread), run)
    assert any(each["away_bytes"] for each in moves(run) if each["after"] == "step")


@extended
def test_a_job_with_a_reference_model_is_not_refused_while_it_fits(tiny, tmp_path):
    flags = tiny("qwen3_vl", "preferences") | FULL | BF16 | {"rlhf_type": "dpo", "train_iters": 1}
    whole = stock(flags, tmp_path / "stock", ranks=1, command="rlhf")
    trained = sum(x.numel() for name, x in torch.load(whole / "state-rank0").items() if name.startswith("0."))
    # The policy's weights and gradients take 6 bytes a parameter, and 10 if the gradients are counted twice.
    env = {static.CARD_BYTES: str(ENGINE_WORKSPACE + 9 * trained)}
    run = patched(flags, tmp_path / "patched", static.small_card, ranks=1, command="rlhf", env=env, gpu_gib=None)
    assert_same_bits(whole, run)
    assert row(run, "weight_offload")["calls"] and row(run, "optimizer_offload")["calls"]


def test_a_budget_of_0_alone_moves_nothing_that_fits(tiny, tmp_path):
    flags = tiny("llama", "text") | BF16 | {"train_iters": 2}
    run = patched(flags, tmp_path / "run", static.record_moves, ranks=1, chunk_tokens=None)
    assert not any(line["copied_bytes"] for line in moves(run)) and compare.summary(run)["host_gib"] == 0
    assert [row(run, patch)["reason"] for patch in support.STATIC] == ["not needed: the job fits"] * 2


@pytest.mark.parametrize(
    ("flags", "host_gib", "message"),
    [({}, 1e-5, "Its node would have to pin"), pytest.param(FULL, None, "cannot wait on the host", marks=extended)],
)
def test_a_job_that_fits_nowhere_is_refused_before_it_loads(flags, host_gib, message, tiny, tmp_path):
    job = Run(tiny("qwen3_moe", "text") | BF16 | flags, 2, env={static.CARD_BYTES: str(ENGINE_WORKSPACE + 600_000)})
    job = replace(job, plugins=plugins.named(static.small_card, static.mark_the_load))
    with pytest.raises(runs.RunFailed, match=message) as failure:
        warm.execute(job.patched(None, None, host_gib=host_gib), tmp_path / "run")
    assert "its card holds 0.0318" in failure.value.log and not list(tmp_path.glob("run/loaded-*"))
