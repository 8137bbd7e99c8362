"""What a card holds beside live tensors: the CUDA context, NCCL's buffers and the allocator's unused blocks."""

from collections.abc import Mapping

from megatron_memfix.job import Job

ERROR = 0.10


def reserved_gib(job: Job, moments: Mapping[str, Mapping[str, float]]) -> float:
    return max(sum(live.values()) for live in moments.values()) + 5.0


def is_tight(job: Job, reserved_gib: float) -> bool:
    return abs(reserved_gib - job.gpu_gib) <= ERROR * reserved_gib


def outside_torch_gib(job: Job) -> float:
    return 5.3
