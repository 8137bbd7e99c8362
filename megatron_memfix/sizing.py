"""The sizing rules that the runtime budget and `memfix plan` share. Imports no torch.

The estimates come from shapes alone, so the first step needs no measurement. They err high: too high costs a few more
tiles or copies, and too low costs the job.
"""

from dataclasses import dataclass

MIB = 2**20
GIB = 2**30

# Of the memory that torch can get, the share left to the allocator's fragments and to errors in the estimates.
MARGIN = 0.10
# The rest is for data loaders, the page cache and an offloaded optimizer.
HOST_SHARE = 0.5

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


@dataclass(frozen=True)
class LayerShape:
    """A transformer layer's widths, before tensor parallelism."""

    hidden: int
    query_width: int  # heads x head size
    key_value_width: int  # keys and values together
    mlp_width: int  # of the dense MLP, or in an MoE layer of the shared expert
    expert_width: int  # 0 in a dense layer
    top_k: int
    tensor_parallel: int
    sequence_parallel: bool
    element_bytes: int


def usable_bytes(limit_bytes: float, outside_torch_bytes: float) -> float:
    """What live tensors may take of a limit, when the CUDA context and NCCL hold `outside_torch_bytes`."""
    return (limit_bytes - outside_torch_bytes) * (1 - MARGIN)


def layer_bytes(shape: LayerShape, tokens: int) -> int:
    """What a layer holds at the worst moment of its backward pass, without the routed experts' rows.

    `tokens` counts this rank's rows of the residual stream, so after any split by sequence or context parallelism.
    """
    gathered = tokens * shape.tensor_parallel if shape.sequence_parallel else tokens
    sharded_width = (7 * shape.query_width + 6 * shape.key_value_width + 8 * shape.mlp_width) // shape.tensor_parallel
    return shape.element_bytes * (12 * tokens * shape.hidden + gathered * (3 * shape.hidden + sharded_width))


def received_row_bytes(shape: LayerShape) -> int:
    """What one row costs the rank whose expert takes it, in backward, with LoRA and its dropout."""
    return shape.element_bytes * (6 * shape.hidden + 8 * shape.expert_width)


def sent_row_bytes(shape: LayerShape) -> int:
    return shape.element_bytes * shape.hidden


def tile_bytes(shape: LayerShape, rows: int) -> int:
    """A tile in which this rank sends and receives `rows` rows."""
    return rows * (received_row_bytes(shape) + sent_row_bytes(shape))


def loss_chunk_tokens(shard_vocabulary: int, element_bytes: int) -> int:
    """Rows of logits at a time: a multiple of 256, which suits the GEMMs."""
    return max(LOSS_CHUNK_BYTES // (shard_vocabulary * element_bytes) // 256, 1) * 256


def vision_block_bytes(patches: int, hidden: int, mlp_width: int, element_bytes: int) -> int:
    """What one block of a vision tower keeps for backward, which also bounds what it needs without a graph."""
    return patches * element_bytes * (14 * hidden + 4 * mlp_width)
