"""What a card holds beside live tensors, and what a node holds in host memory. Sizes are GiB.

The constants are the only fitted part of the model: `benchmarks/plan_accuracy.py` scores them on published runs.
"""

from collections.abc import Mapping

from megatron_memfix.job import Job
from megatron_memfix.plan.architecture import Architecture
from megatron_memfix.plan.layout import Layout
from megatron_memfix.plan.vision_memory import pixel_bytes
from megatron_memfix.sizing import GIB

ERROR = 0.10  # a verdict this near the card's size is "tight"

CONTEXT_GIB = 1.0  # with cuBLAS's and cuDNN's workspaces
COMMUNICATOR_GIB = 0.45
ALL_TO_ALL_PEER_GIB = 0.025
# The share of the step's tensors that the caching allocator holds again in blocks of the wrong size.
UNUSED_SHARE = {"expandable": 0.06, "fixed": 0.25}
LASTING = ("weights", "gradients", "optimizer")

RANK_HOST_GIB = 4.0
LOADER_HOST_GIB = 0.5


def outside_torch_gib(job: Job) -> float:
    """The CUDA context, and NCCL's buffers for each group that communicates."""
    if job.trainer != "megatron":
        return CONTEXT_GIB + COMMUNICATOR_GIB * (job.gpus > 1)
    layout = Layout.of(job)
    paired = sum(size > 1 for size in (layout.tp, layout.pp, layout.cp, layout.ep))  # each also reduces statistics
    communicators = (job.gpus > 1) + (layout.dp > 1) + (layout.ep > 1 and layout.expert_dp > 1) + 2 * paired
    return CONTEXT_GIB + COMMUNICATOR_GIB * communicators + ALL_TO_ALL_PEER_GIB * (layout.ep - 1)


def has_expandable_segments(job: Job) -> bool:
    names = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF"
    return any("expandable_segments:True" in job.env.get(name, "") for name in names)


def reserved_gib(job: Job, moments: Mapping[str, Mapping[str, float]]) -> float:
    """What `nvidia-smi` would show."""
    share = UNUSED_SHARE["expandable" if has_expandable_segments(job) else "fixed"]

    def held(live: Mapping[str, float]) -> float:
        return sum(live.values()) + share * sum(gib for term, gib in live.items() if term not in LASTING)

    return max(map(held, moments.values())) + outside_torch_gib(job)


def is_tight(job: Job, reserved_gib: float) -> bool:
    return abs(reserved_gib - job.gpu_gib) <= ERROR * reserved_gib


def loaders_gib(job: Job, model: Architecture) -> float:
    """One rank's data-loader workers, and the batches that they hold ready."""
    batch_gib = pixel_bytes(job, model.tower) / GIB if model.tower else 0
    return job.flag("dataloader_num_workers") * (LOADER_HOST_GIB + job.flag("dataloader_prefetch_factor") * batch_gib)


def host_gib(job: Job, model: Architecture, offloaded_gib: float) -> float:
    """Of a node whose every rank offloads this much."""
    return job.gpus_per_node * (RANK_HOST_GIB + loaders_gib(job, model) + offloaded_gib)
