"""The sizing rules that the runtime budget and `memfix plan` share. Imports no torch.

The estimates come from shapes alone, so the first step needs no measurement. They err high: too high costs a few more
tiles or copies, and too low costs the job. Each is a sum of named tensors for the costliest way to train, which is LoRA
with dropout on every matrix.
"""

from megatron_memfix.rules.sizing.attention import attention_footprint
from megatron_memfix.rules.sizing.layer import Measurement, layer_bytes
from megatron_memfix.rules.sizing.logits import logit_bytes, loss_kind
from megatron_memfix.rules.sizing.mlp import mlp_footprint, received_row_bytes, sent_row_bytes, tile_bytes
from megatron_memfix.rules.sizing.shapes import AttentionShape, LayerShape, runs_unfused
from megatron_memfix.rules.sizing.tensors import Footprint, total

__all__ = [
    "AttentionShape",
    "Footprint",
    "LayerShape",
    "Measurement",
    "attention_footprint",
    "layer_bytes",
    "logit_bytes",
    "loss_kind",
    "mlp_footprint",
    "received_row_bytes",
    "runs_unfused",
    "sent_row_bytes",
    "tile_bytes",
]

MIB = 2**20
GIB = 2**30

# Of the memory that torch can get, the share left to the allocator's fragments and to errors in the estimates.
MARGIN = 0.10
# The rest is for data loaders, the page cache and an offloaded optimizer.
HOST_SHARE = 0.5
# Pinning stops while this share of the host's memory is still available, for a longer batch or a save.
HOST_RESERVE = 0.05

# A rank's tokens are counted in this many blocks, and a tile is a run of blocks.
TILE_BLOCKS = 256
# With fewer rows, launching a tile's kernels takes about as long as running them.
SMALLEST_TILE_ROWS = 32_768
LOSS_CHUNK_BYTES = 512 * MIB
# Language-model tokens in a group of frames. A trained tower keeps the graph of all its blocks for one group.
FROZEN_GROUP_TOKENS = 8192
TRAINED_GROUP_TOKENS = 2048
# A power of two, since torch's pinned allocator rounds each request up to one.
PAGE_BYTES = 8 * MIB


def usable_bytes(limit_bytes: float, outside_torch_bytes: float) -> float:
    """What live tensors may take of a limit, when the CUDA context and NCCL hold `outside_torch_bytes`."""
    return (limit_bytes - outside_torch_bytes) * (1 - MARGIN)


def least_expert_bytes(shape: LayerShape, tokens: int, tiled: bool) -> int:
    """What the routed experts cannot do without: the smallest tile, or else all their rows under even routing."""
    rows = tokens * shape.top_k
    return tile_bytes(shape, min(rows, SMALLEST_TILE_ROWS) if tiled else rows * shape.expert_tensor_parallel)


def loss_chunk_tokens(shard_vocabulary: int, element_bytes: int) -> int:
    """Rows of logits at a time: a multiple of 256, which suits the GEMMs."""
    return max(LOSS_CHUNK_BYTES // (shard_vocabulary * element_bytes) // 256, 1) * 256


def vision_block_bytes(patches: int, hidden: int, mlp_width: int, element_bytes: int) -> int:
    """What one block of a vision tower keeps for backward, which also bounds what it needs without a graph."""
    width = total(
        norm_inputs=2 * hidden,
        norm_outputs=2 * hidden,
        query_key_value=3 * hidden,
        query_and_key_in_fp32=2 * 2 * hidden,
        rotated_query_and_key=2 * hidden,
        attention_output=hidden,
        gate_and_up=2 * mlp_width,
        activation=mlp_width,
        product=mlp_width,
    )
    return patches * element_bytes * width
