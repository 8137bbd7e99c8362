"""The budget's decisions, as functions of sizes in bytes. The runtime takes them, and the planner predicts them."""

from collections.abc import Set

from megatron_memfix.rules import sizing
from megatron_memfix.rules.sizing import GIB, MIB, LayerShape, total

# Of the memory that torch can get, the share left to the allocator's fragments and to errors in the estimates.
MARGIN = 0.10
# The share of a node's memory that may be pinned. The rest is for data loaders, the page cache and an optimizer.
HOST_SHARE = 0.5
# Pinning stops while this share of the host's memory is still available, for a longer batch or a save.
HOST_RESERVE = 0.05

# A rank's tokens are counted in this many blocks, and an MoE tile is a run of blocks.
TILE_BLOCKS = 256
# With fewer rows, launching an MoE tile's kernels takes about as long as running them.
SMALLEST_TILE_ROWS = 32_768
LOSS_CHUNK_BYTES = 512 * MIB
# Language-model tokens in a group of frames. A trained tower keeps the graph of all its blocks for one group.
FROZEN_GROUP_TOKENS = 8192
TRAINED_GROUP_TOKENS = 2048


def usable_bytes(limit_bytes: float, outside_torch_bytes: float) -> float:
    """What live tensors may take of a limit, when the CUDA context and NCCL hold `outside_torch_bytes`."""
    return (limit_bytes - outside_torch_bytes) * (1 - MARGIN)


def pinnable_bytes(node_bytes: float, chosen_gib: float | None) -> float:
    """What all the ranks of a node may pin."""
    return HOST_SHARE * node_bytes if chosen_gib is None else chosen_gib * GIB


def layers_at_once(granularity: str | None, method: str | None, layers: int | None) -> int:
    """How many layers' graphs one recompute holds, given Megatron's three recompute options."""
    return (layers or 1) if granularity == "full" and method != "block" else 1


def room_before_layer(shape: LayerShape, tokens: int, layer_bytes: int, tiled: Set[str], at_once: int) -> int:
    """The room that offload makes, given the patches that can tile this layer.

    The routed experts need their smallest tile, or without tiles all their rows under even routing.
    """
    rows = tokens * shape.top_k
    rows = min(rows, SMALLEST_TILE_ROWS) if "moe_tiles" in tiled else rows * shape.expert_tensor_parallel
    return at_once * (layer_bytes + sizing.tile_bytes(shape, rows))


def moe_tile_room(shape: LayerShape, headroom: float, layer_bytes: int, gradient_bytes: float, at_once: int) -> float:
    """What one MoE tile may take in its layer's backward pass, beside the experts' gradients."""
    return max(headroom / at_once - layer_bytes - gradient_bytes, sizing.tile_bytes(shape, SMALLEST_TILE_ROWS))


def room_before_stock_head(logits_bytes: float, gathered_input_bytes: float) -> float:
    return total(logits=logits_bytes, gathered_input=gathered_input_bytes, its_gradient=gathered_input_bytes)


def loss_chunk_tokens(shard_vocabulary: int, element_bytes: int, chosen: int | None) -> int:
    """Rows of logits at a time. By default it is a multiple of 256, which suits the GEMMs."""
    return chosen or max(LOSS_CHUNK_BYTES // (shard_vocabulary * element_bytes) // 256, 1) * 256


def frame_group_tokens(tower_trains: bool, chosen: int | None) -> int:
    return chosen or (TRAINED_GROUP_TOKENS if tower_trains else FROZEN_GROUP_TOKENS)


def largest_skew(experts: int, local_experts: float, top_k: int) -> float:
    """Skew is a rank's expert rows over the mean. It peaks when every token picks all it can of that rank's experts."""
    return min(top_k, local_experts) * experts / (top_k * local_experts) if experts else 1
