"""The estimates of whole jobs and of unknown layers."""

import shlex
from dataclasses import replace

import pytest

from benchmarks.plan_accuracy import EP, FULL, LORA, TP, read_job
from megatron_memfix.rules import policy
from megatron_memfix.rules.measurements import Measurement
from megatron_memfix.rules.memory import GIB
from megatron_memfix.rules.memory.layer import ExpertTile
from megatron_memfix.tools.plan import architecture, memory
from megatron_memfix.tools.plan.layers import planned_layer
from megatron_memfix.tools.plan.layout import Layout

SP = "--sequence_parallel true"


def job_of(model, flags="", options="--gpus 64 --max-length 65536"):
    return read_job(shlex.split(f"{options} -- --model {model} {FULL} {flags}"))


def layers_of(job):
    """One of each kind."""
    model = architecture.read(job.config)
    layout = replace(Layout.of(job), ep=min(model.experts, 8) or 1)
    return [planned_layer(job, model, layout, layer) for layer in dict.fromkeys(model.layers)]


def test_sparse_attention_has_room_for_two_copies_of_the_indexers_scores():
    for layer in layers_of(job_of("GLM-5", f"{TP} 8 {SP}", "--gpus 64 --max-length 32768")):
        assert policy.layer_bytes(layer.shape, 4096) > layer.worst(ExpertTile()).total > 2 * 32 * 32768**2 * 4


def test_a_plan_offloads_for_logits_that_are_left_to_stock():
    job = job_of("Qwen3-32B", f"{LORA} {TP} 4 {SP} --cross_entropy_fusion_impl native", "--gpus 8 --max-length 114688")
    model = architecture.read(job.config)
    chunked = memory.estimate(job, model, patched=True)
    stock_head = memory.estimate(replace(job, env={"MEGATRON_MEMFIX_SKIP": "cross_entropy"}), model, patched=True)
    assert stock_head.host_gib > chunked.host_gib and stock_head.peak_gib < 68


def test_linear_attention_is_planned_under_the_default_budget():
    job = job_of("Qwen3.5-35B-A3B", f"{LORA} {EP} 8", "--gpus 8 --max-length 262144 --video-share 0")
    assert memory.estimate(job, architecture.read(job.config), patched=True).peak_gib < 68


TOKENS = 65536
KNOWN = layers_of(job_of("Qwen3-8B"))[0].shape
COUNTED = policy.layer_bytes(KNOWN, TOKENS)


@pytest.mark.parametrize(
    ("measured", "tokens", "factor"),
    [
        (None, TOKENS, 2),
        (Measurement(TOKENS, 5 * COUNTED, 5 * COUNTED), TOKENS, 5),
        (Measurement(TOKENS, 5 * COUNTED), TOKENS // 2, 5),
        (Measurement(TOKENS, 5 * COUNTED), 4 * TOKENS, 5),
        (Measurement(TOKENS, 0, 1.5 * COUNTED), TOKENS, 1.5),
        (Measurement(TOKENS, 0, 1.5 * COUNTED), 2 * TOKENS, 2),
        (Measurement(TOKENS, 0, 9 * COUNTED), TOKENS, 2),
        (Measurement(TOKENS, 0, 0), TOKENS, 1),
        (Measurement(16, GIB // 8, GIB // 8, fixed=GIB // 8), TOKENS, 2),
    ],
    ids=[
        "unmeasured",
        "raised",
        "raised for a shorter call",
        "raised for a longer call",
        "lowered",
        "not lowered for a longer call",
        "a loose bound changes nothing",
        "never below the counted tensors",
        "a workspace is not scaled",
    ],
)
def test_an_unknown_layers_estimate(measured, tokens, factor):
    estimate = policy.layer_bytes(replace(KNOWN, known=False), tokens, measured=measured)
    assert estimate == pytest.approx(factor * policy.layer_bytes(KNOWN, tokens))


def test_a_delta_net_that_pads_its_samples_keeps_its_margin():
    job = replace(job_of("Qwen3-Next-80B-A3B-Instruct"), swift_version=(4, 0))
    shape = layers_of(job)[0].shape
    assert policy.layer_bytes(shape, TOKENS, measured=Measurement(TOKENS, 0, 0)) == policy.layer_bytes(shape, TOKENS)
    assert policy.layer_bytes(shape, TOKENS) > policy.layer_bytes(replace(shape, known=True), TOKENS)


def test_measurements_merge_into_the_longest_calls_tightest_bounds():
    assert Measurement(8, 1, 9).merged(Measurement(8, 3, 12)) == Measurement(8, 3, 9)
    assert Measurement(4, 5, 5).merged(Measurement(8, 1)) == Measurement(8, 1)
