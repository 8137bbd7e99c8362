"""What a card holds beside live tensors, and what a node holds in host memory. Sizes are GiB.

The constants are the only fitted part of the model: `benchmarks/plan_accuracy.py` scores them on published runs.
"""

import math
from collections.abc import Mapping, Set

from megatron_memfix.rules import pinning, settings, support
from megatron_memfix.rules.memory import GIB
from megatron_memfix.tools.job import Job
from megatron_memfix.tools.plan.architecture import Architecture
from megatron_memfix.tools.plan.layout import Layout
from megatron_memfix.tools.plan.state import Tuning
from megatron_memfix.tools.plan.vision_memory import PIXEL_BYTES, pixel_bytes

Moments = Mapping[str, Mapping[str, float]]

ERROR = 0.10  # a verdict this near the card's size is "tight"

CONTEXT_GIB = 2.5  # with the kernels' code, and cuBLAS's and cuDNN's workspaces
COMMUNICATOR_GIB = 0.45
ALL_TO_ALL_PEER_GIB = 0.015
DEEPEP_NVLINK_GIB, DEEPEP_RDMA_GIB = 0.25, 1.0  # from the sizes in its source. NVSHMEM's heap grows by half a GiB.
# From torch 2.15, a group has a communicator even if it never communicates. The size is a third party's figure.
EAGER_COMMUNICATORS_SINCE, IDLE_COMMUNICATOR_GIB = (2, 15), 0.2
# What the caching allocator holds beyond a step's tensors, as shares of them. A full card gets the idle blocks back.
FRAGMENT_SHARE = 0.08  # the unused ends of blocks in use
IDLE_SHARE = 0.2  # idle blocks of sizes that no longer recur, without expandable segments
IDLE_MOE_SHARE = 1.0  # idle blocks from an MoE layer's busiest step
IDLE_GIB = 2.0  # and those that loading and the small tensors' pool leave in any job
LASTING = ("weights", "gradients", "optimizer", "vllm")

RANK_HOST_GIB, WORKER_GIB = 4.0, 0.5  # of a training process, and of a data loader's worker
TORCH_PREFETCH_FACTOR = 2
OWN_LOADER_SINCE = (3, 12)


def in_gib(moments: Moments) -> Moments:
    return {name: {term: size / GIB for term, size in live.items()} for name, live in moments.items()}


def outside_torch_gib(job: Job) -> float:
    """Return what the CUDA context and NCCL's communicators take of a card."""
    if job.trainer != "megatron":
        return CONTEXT_GIB + COMMUNICATOR_GIB * (job.gpus > 1)
    layout = Layout.of(job)
    paired = sum(size > 1 for size in (layout.tp, layout.pp, layout.cp, layout.ep))  # each also reduces statistics
    communicators = (job.gpus > 1) + (layout.dp > 1) + (layout.ep > 1 and layout.expert_dp > 1) + 2 * paired
    is_eager = job.torch_version and job.torch_version >= EAGER_COMMUNICATORS_SINCE
    idle = max(_groups(layout) - communicators, 0) if is_eager and job.env.get("TORCH_DIST_USE_NCCL2") != "0" else 0
    for_experts = ALL_TO_ALL_PEER_GIB * (layout.ep - 1)
    if job.uses_flex:
        for_experts = DEEPEP_NVLINK_GIB + DEEPEP_RDMA_GIB * (layout.ep * layout.etp > job.gpus_per_node)
    return CONTEXT_GIB + COMMUNICATOR_GIB * communicators + IDLE_COMMUNICATOR_GIB * idle + for_experts


def _groups(layout: Layout) -> int:
    """Return how many of the NCCL groups that `initialize_model_parallel` gives a rank have another member."""
    tp, pp, cp, dp, ep, etp = layout.tp, layout.pp, layout.cp, layout.dp, layout.ep, layout.etp
    dense = layout.gpus, dp, dp * cp, cp, tp * pp, tp, pp, tp * dp * cp, tp * dp, tp * cp
    embeddings, optimizer_instance = pp, layout.gpus
    experts = ep, etp, etp * ep, etp * ep * pp, layout.expert_dp
    return sum(size > 1 for size in (*dense, embeddings, optimizer_instance, *experts))


def has_expandable_segments(job: Job, patches: Set[str]) -> bool:
    if choice := settings.allocator_choice(job.env):
        return "expandable_segments:True" in choice.replace(" ", "")
    return support.SEGMENTS in patches


def needed_gib(job: Job, moments: Moments) -> float:
    """Return the smallest card that the job runs on."""
    held = (sum(live.values()) + FRAGMENT_SHARE * _passing(live) for live in moments.values())
    return max(held) + outside_torch_gib(job)


def reserved_gib(job: Job, moments: Moments, patches: Set[str]) -> float:
    """Return what `nvidia-smi` would show."""
    idle = IDLE_GIB + IDLE_MOE_SHARE * max(live.get("moe_buffers", 0) for live in moments.values())
    if not has_expandable_segments(job, patches):
        idle += IDLE_SHARE * max(map(_passing, moments.values()))
    needed = needed_gib(job, moments)
    return max(needed, min(needed + idle, job.gpu_gib))


def _passing(live: Mapping[str, float]) -> float:
    return sum(gib for term, gib in live.items() if term not in LASTING)


def is_tight(job: Job, gib: float) -> bool:
    return abs(gib - job.gpu_gib) <= ERROR * max(gib, job.gpu_gib)


def is_host_tight(job: Job, gib: float) -> bool:
    """Return whether Megatron's CPU optimizer may overflow the host. memfix keeps its own offloads within it."""
    return bool(job.flags.get("optimizer_cpu_offload")) and (1 - ERROR) * job.host_gib <= gib <= job.host_gib


def host_gib(job: Job, model: Architecture, offloaded_gib: float, patches: Set[str]) -> float:
    """Return a node's host memory in use, when each of its ranks offloads this much."""
    return job.gpus_per_node * (RANK_HOST_GIB + loaders_gib(job, model, patches) + offloaded_gib)


def spare_host_gib(
    job: Job, model: Architecture, optimizer_gib: float, patches: Set[str], reserve: float = pinning.HOST_RESERVE
) -> float:
    """Return what one rank finds available to pin, beside its data loaders and an offloaded optimizer."""
    spare = job.host_gib * (1 - reserve) - host_gib(job, model, optimizer_gib, patches)
    return max(spare, 0) / job.gpus_per_node


def ignores_prefetch_factor(job: Job) -> bool:
    """Return whether the job gets Megatron-LM's loader, which keeps torch's default prefetch factor."""
    return job.version < OWN_LOADER_SINCE and not job.flag("streaming")


def loaders_gib(job: Job, model: Architecture, patches: Set[str]) -> float:
    """Return what one rank's data loaders hold: the workers, the batches that are ready, and the batch in use."""
    workers = job.flag("dataloader_num_workers")
    prefetched = TORCH_PREFETCH_FACTOR if ignores_prefetch_factor(job) else job.flag("dataloader_prefetch_factor")
    # Each model chunk has a loader of its own, and a second one for evaluation.
    evaluates = any(map(job.flag, ("val_dataset", "cached_val_dataset", "split_dataset_ratio")))
    loaders = Layout.of(job).virtual_stages * (1 + evaluates)
    return loaders * (workers * WORKER_GIB + (workers * prefetched + 1) * _batch_gib(job, model, patches))


def _batch_gib(job: Job, model: Architecture, patches: Set[str]) -> float:
    size = pixel_bytes(job, model.tower) if model.tower else 0
    if "vision" in patches and not job.flag("use_megatron_fsdp"):
        size *= Tuning(job).element / PIXEL_BYTES
    if size and job.flag("dataloader_pin_memory"):
        size = 2 ** math.ceil(math.log2(size))  # as torch's pinned allocator rounds it
    return size / GIB
