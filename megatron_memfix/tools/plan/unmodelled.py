"""The parts of a job that the memory model does not count in full. With any of them, no verdict is plain."""

from collections.abc import Iterator

from megatron_memfix.tools.job import Job
from megatron_memfix.tools.job.model_config import text_config
from megatron_memfix.tools.plan import rlhf
from megatron_memfix.tools.plan.architecture import Architecture
from megatron_memfix.tools.plan.result import Finding

_TRACE = "Confirm with `memfix trace`."
_FIRST_STEPS = "Watch memory in the first steps."
# A config's keys for parts that nothing here sizes, as mcore-bridge and Transformers name them.
_PARTS = {
    "hyper-connections": ("hc_mult", "hc_count"),
    "n-gram embeddings": ("engram_layer_ids", "ngram_vocab_size_base"),
    "per-layer embeddings": ("ple_layer_ids", "hidden_size_per_layer_input"),
    "compressed attention": ("compress_rates", "compress_ratios", "indexer_n_heads"),
    "another kind of linear attention": ("linear_num_heads", "linear_attn_config", "attn_type_list"),
    "experts in a latent space": ("moe_latent_size",),
    "experts under other names": ("moe_num_experts", "zero_expert_num"),
    "state-space layers": ("mamba_d_state", "mamba_n_heads"),
}
_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention", "linear_attention")


def check(job: Job, model: Architecture) -> list[Finding]:
    return in_model(job, model) + [Finding("warning", message, fix) for message, fix in _in_flags(job)]


def in_model(job: Job, model: Architecture) -> list[Finding]:
    return [Finding("warning", message, fix) for message, fix in _in_model(job, model)]


def _in_model(job: Job, model: Architecture) -> Iterator[tuple[str, str]]:
    config = text_config(job.config)
    if model.has_mamba:
        yield "Mamba layers are not modelled beyond their weights: they are sized as gated delta nets.", _FIRST_STEPS
    elif not model.is_known:
        yield f"The architecture {model.model_type} is unknown, and is planned as a plain transformer.", _TRACE
    parts = [part for part, keys in _PARTS.items() if any(config.get(key) for key in keys)]
    kinds = config["layer_types"] if isinstance(config.get("layer_types"), list) else []
    parts += list(dict.fromkeys(f"{str(each)[:40]} layers" for each in kinds if each not in _LAYER_TYPES))[:3]
    if parts:
        yield f"The config has parts that are not modelled: {', '.join(parts)}.", _FIRST_STEPS
    if model.has_sparse_attention:
        yield "Sparse attention is not modelled beyond its unfused scores, whose size depends on the release.", _TRACE
    if model.audio_parameters:
        yield "The audio tower is not modelled beyond its weights.", "With audio in the data, leave room for it."


def _in_flags(job: Job) -> Iterator[tuple[str, str]]:
    if job.flag("pipeline_model_parallel_layout"):
        yield "A pipeline layout string is not modelled, and is planned as an even split.", _TRACE
    if job.flag("use_megatron_fsdp"):
        yield "FSDP is not modelled beyond its shards and two gathered layers.", _FIRST_STEPS
    if rlhf.vllm_bytes(job):
        yield "A colocated vLLM is not modelled beyond its share of the card, which it is taken to fill.", _FIRST_STEPS
    if job.flag("use_ray"):
        yield "Ray's placement is not modelled: every part of the job is planned on every card.", _FIRST_STEPS
    if job.teacher_name and not job.teacher_config:
        message = f"The teacher {job.teacher_name} is not modelled, since its config.json was not found."
        yield message, "Plan where its folder is, or with the hub in reach."
