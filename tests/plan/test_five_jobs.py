"""Five jobs that failed for their owners: each is told its cause, and is given a configuration that fits."""

from dataclasses import replace

import pytest

from benchmarks.five_jobs import JOBS, read_example, with_suggestion
from megatron_memfix.tools.plan.command import plan
from tests.job.helpers import said

SAID = {
    "qwen3_vl_235b_lora.sh": [
        "PYTORCH_CUDA_ALLOC_CONF is never exported",
        "--max_length 9000 drops longer samples",
        "140 frames make 8,400 to 10,080 tokens",
        "--vit_gradient_checkpointing false ends that",
    ],
    "qwq_32b_full.sh": ["on one GPU in fp32: 122 GiB", "a pipeline of 4 stages could hang", "cu_seqlens_q == None"],
    "qwen3_next_80b_pt.sh": [
        "EP 16 x ETP 2 leaves the experts' optimizer state unsharded",
        "samples x longest sample",
        "4.2 million tokens",
        "flash-linear-attention",
        "megatron-core 0.18",
    ],
    "qwen15_72b_llamafactory.yaml": [
        "all 135 GiB of weights on every card, so no number of nodes helps",
        "8.4 GiB a card on 16 cards",
        "The fewest cards that fit are",
        "the patches do not apply",
    ],
    "internvl35_2b.sh": ["pads every sample", "9.3 GiB, at any resolution", "16,384", "the patches do not apply"],
}


@pytest.mark.parametrize("name", JOBS)
def test_the_diagnosis(name):
    result = plan(read_example(name))
    assert [text for text in SAID[name] if text not in said(result)] == []
    assert result.can_start


@pytest.mark.parametrize("name", [name for name in JOBS if name.startswith(("qwq", "qwen3_next"))])
def test_every_suggestion_fits_when_pasted(name):
    job = read_example(name)
    result = plan(job)
    assert not result.stock.fits and result.suggestions
    for suggestion in result.suggestions:
        changed = plan(with_suggestion(job, suggestion))
        assert changed.exit_status == 0
        assert changed.memfix.reserved_gib == pytest.approx(suggestion.reserved_gib), suggestion.flags


def test_the_reference_job_needs_only_the_variable():
    job = read_example("qwen3_vl_235b_lora.sh")
    assert plan(job).stock.fits
    for longer in (job.with_length(65536), replace(job.with_length(32768), skew=8)):
        result = plan(longer)
        assert (result.stock.fits, result.memfix.fits) == (False, True)


def test_the_reference_job_on_the_newest_swift_is_told_each_new_name():
    result = plan(replace(read_example("qwen3_vl_235b_lora.sh"), swift_version=(4, 6)))
    renamed = "train_type is --tuner_type", "save is --output_dir", "save_interval is --save_steps"
    renamed += "eval_interval is --eval_steps", "max_epochs is --num_train_epochs", "load_safetensors is gone"
    assert all(text in said(result) for text in (*renamed, "num_workers is --dataloader_num_workers"))
    assert result.exit_status == 1


def test_the_fewest_cards_are_the_fewest():
    job = read_example("qwen15_72b_llamafactory.yaml")
    fewest = int(said(plan(job)).partition("The fewest cards that fit are ")[2].partition(".")[0])
    sharded = job.with_flags({"zero_stage": 3})
    assert [plan(replace(sharded, gpus=gpus)).stock.fits for gpus in (fewest - 1, fewest)] == [False, True]


def test_internvl_is_given_its_own_scripts_settings():
    job = read_example("internvl35_2b.sh")
    assert [each.flags for each in plan(job).suggestions] == ["--group_by_length True --max_seq_length 16384"]
    assert (plan(job).stock.fits, plan(job.with_length(16384)).stock.fits) == (False, True)
