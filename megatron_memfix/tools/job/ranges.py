"""The values that a number among the flags may take."""

import math

LARGEST_SIZE = 2**31 - 1
MOST_GPUS = 65536
MOST_LAYERS = 4096
_ANY_WHOLE = -(2**63), 2**63 - 1


def _each(names: str, least: float, most: float) -> dict[str, tuple[float, float]]:
    return dict.fromkeys(names.split(), (least, most))


RANGES = {
    **_each("tensor_model_parallel_size context_parallel_size", 1, MOST_GPUS),
    **_each("expert_model_parallel_size expert_tensor_parallel_size vllm_tensor_parallel_size", 1, MOST_GPUS),
    **_each("pipeline_model_parallel_size virtual_pipeline_model_parallel_size recompute_num_layers", 1, MOST_LAYERS),
    **_each("num_layers_per_virtual_pipeline_stage", 1, MOST_LAYERS),
    **_each("decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers", 1, MOST_LAYERS),
    **_each("micro_batch_size global_batch_size max_length packing_length lora_rank num_labels", 1, LARGEST_SIZE),
    **_each("max_pixels max_completion_length vllm_max_model_len gkd_logits_topk", 1, LARGEST_SIZE),
    **_each("generation_batch_size steps_per_generation num_generations", 1, LARGEST_SIZE),
    **_each("mtp_num_layers", 0, 64),
    **_each("dataloader_num_workers", 0, 4096),
    **_each("dataloader_prefetch_factor", 1, 4096),
    **_each("optimizer_offload_fraction freeze_parameters_ratio lora_dropout split_dataset_ratio", 0, 1),
    **_each("vllm_gpu_memory_utilization lmbda", 0, 1),
    **_each("ddp_timeout distributed_timeout_minutes", 0, _ANY_WHOLE[1]),
    **_each("quantization_bit", 1, 32),
}


def expected(name: str, number: float) -> str:
    """What the number should have been, or empty if it will do."""
    least, most = RANGES.get(name, _ANY_WHOLE if isinstance(number, int) else (-math.inf, math.inf))
    if isinstance(number, float) and not math.isfinite(number):
        return "a finite number"
    return "" if least <= number <= most else f"between {least:,} and {most:,}"
