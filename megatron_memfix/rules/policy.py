"""The budget's estimates and decisions, as functions of sizes in bytes. The runtime and the planner both call them."""

from collections.abc import Sequence, Set
from dataclasses import replace
from functools import lru_cache
from typing import Any

from megatron_memfix.rules import memory, offsets, timing
from megatron_memfix.rules.cards import H800
from megatron_memfix.rules.measurements import Measurement
from megatron_memfix.rules.memory import GIB, MIB, Loss, total
from megatron_memfix.rules.memory.layer import ExpertTile, LayerMemory, LayerOptions
from megatron_memfix.rules.memory.shapes import MATRICES, LayerShape, Tiling
from megatron_memfix.rules.memory.tiled_layer import layer_memory

Rows = Any  # a count, or an array of counts

# The budget multiplies the memory model's count of a layer's tensors by this. Too high costs a few more tiles or
# copies, and too low costs the job, so measure on a GPU before lowering it.
SAFETY_FACTOR = 1.05
# Until it is measured, an unknown layer is taken to hold this many times the tensors of a known one of its widths.
UNKNOWN_LAYER_MULTIPLE = 2
# Of the memory that torch can get, the share left to the allocator's fragments and to errors in the estimates.
MARGIN = 0.10
# The share of the card that copies to and from the host may take of that margin.
TRAVEL_SHARE = 0.02
IDLE_SAFETY_FACTOR = 1.25  # It also covers the last layer's backward pass.
RECOMPUTE_IN_GRAPHS = 2  # A recomputed layer needs room for its graph, and as much again for the gradients.

# A rank's tokens are counted in this many blocks, and an MoE tile is a run of blocks.
TILE_BLOCKS = 256
# Narrow experts need gigabytes for a tile that runs at full speed. Without those, it may shrink to this many rows.
LAST_RESORT_TILE_ROWS = 32_768
# A dense MLP's or a projection's tile works on at least this much memory, so its kernels outlast their launches.
SMALLEST_TILE_BYTES = 2 * GIB
# Heads times tokens in a group of heads. FlashAttention then has 2,048 blocks of 128 queries for about 130 SMs.
# The delta rule's scan is sequential, so there each further group costs up to one more scan at any size.
SMALLEST_GROUP_ROWS = 2**18
# Beyond this many groups, the core's workspace is small beside what attention keeps. A kernel's limit overrides it.
MOST_HEAD_GROUPS = 16
# A tile of sparse attention reads all keys, which takes longer than its scores if it has fewer queries.
SMALLEST_TILE_QUERIES = 128
# Beyond these sizes, the look-up of a sequence's embeddings is tiled, and the warm-up before training is shortened.
LARGEST_EMBEDDINGS_BYTES = 4 * GIB
LARGEST_WARM_UP_BYTES = 8 * GIB
# Tiles' weight gradients that the allocator cannot reuse yet. Beyond this, the host waits for the device.
MOST_LATE_GRADIENT_BYTES = 128 * MIB
LOSS_CHUNK_BYTES = 600 * MIB
# Each chunk reads and writes a trained head's whole fp32 gradient. With this many rows, the GEMM hides that.
TRAINED_CHUNK_ROWS = 4096
# Language-model tokens in a group of frames. A trained tower keeps the graph of all its blocks for one group.
FROZEN_GROUP_TOKENS = 8192
TRAINED_GROUP_TOKENS = 2048

# The patches whose work is decided once per micro-batch, for all layers.
PLANNED_PATCHES = "recompute", "mlp_tiles", "attention_tiles"


def _costliest(shape: LayerShape, tokens: int, samples: int = 1, dropped: frozenset[str] = frozenset()) -> LayerMemory:
    """Return the layer in the costliest way to train it, which is what the budget assumes.

    Every matrix is both trained and adapted, Q and K have norms, V is as wide as K, and ETP does not narrow an expert.
    """
    attention = replace(shape.attention, normed=True)
    if attention.kind == "latent":
        attention = replace(attention, value_size=max(attention.value_size, attention.key_size))
    if attention.replicated:  # The model divides heads by TP.
        ranks = shape.tensor_parallel
        attention = replace(attention, heads=attention.heads * ranks, key_heads=attention.key_heads * ranks)
    width = shape.expert_width * shape.expert_tensor_parallel
    costliest = replace(shape, attention=attention, expert_width=width, trained=MATRICES, adapted=MATRICES)
    return layer_memory(costliest, tokens, samples, LayerOptions(recomputed=dropped))


@lru_cache(maxsize=1024)
def layer_bytes(shape: LayerShape, tokens: int, samples: int = 1, measured: Measurement | None = None) -> int:
    """Return the room for a layer's recompute and backward pass, without its routed experts' rows."""
    counted = int(SAFETY_FACTOR * _costliest(shape, tokens, samples).upper_bound())
    if shape.known:
        return counted
    estimate = UNKNOWN_LAYER_MULTIPLE * counted
    if measured is None:
        return estimate
    # swift pads the samples for Hugging Face's delta net to the longest, so one batch does not bound the next.
    floor = estimate if shape.attention.replicated else counted
    return max(floor, int(measured.correct(estimate, tokens)))


@lru_cache(maxsize=1024)
def modelled_room(shape: LayerShape, tokens: int, samples: int, tiled: frozenset[str], at_once: int) -> int:
    """Return `room_before_layer` for the layer as it is trained, without the safety factor."""
    layer = layer_memory(shape, tokens, samples, LayerOptions(untraced=False))
    return room_before_layer(shape, tokens, int(layer.upper_bound()), tiled, at_once)


@lru_cache(maxsize=1024)
def kept_bytes(shape: LayerShape, tokens: int, samples: int, dropped: frozenset[str]) -> int:
    """Return the room for a layer's graph from its forward pass until its backward pass, under even routing.

    `dropped` names what the graph does not hold: Megatron's `recompute_modules`, or "experts" for their rows.
    """
    layer = _costliest(shape, tokens, samples, dropped & {"core_attn", "moe" if shape.experts else "mlp"})
    kept = layer.kept.total if "experts" not in dropped else layer.kept.activations + layer.routing_kept
    return int(SAFETY_FACTOR * kept) * (1 if shape.known else UNKNOWN_LAYER_MULTIPLE)


@lru_cache(maxsize=1024)
def graph_bytes(shape: LayerShape, tokens: int, samples: int) -> float:
    """Return the size of a graph that `skip_recompute` keeps, under even routing. Its output stands for its input.

    This is no bound, since a graph that turns out larger can be dropped.
    """
    return layer_memory(shape, tokens, samples, LayerOptions(untraced=False)).whole.total


@lru_cache(maxsize=1024)
def cached_output_bytes(shape: LayerShape, tokens: int, samples: int) -> float:
    return layer_memory(shape, tokens, samples, LayerOptions()).core_output


@lru_cache(maxsize=1024)
def _row_bytes(shape: LayerShape) -> tuple[int, int]:
    """Return the room for one row that a rank sends, and for one that its experts receive, with dropout."""
    layer, sent = _costliest(replace(shape, dropout=True), 1), shape.hidden * shape.element_bytes
    return int(SAFETY_FACTOR * sent), int(SAFETY_FACTOR * layer.tile_bytes(ExpertTile(rows=1)))


def rows_bytes(shape: LayerShape, sent: Rows, received: Rows) -> Rows:
    """Return the room for an MoE tile's backward pass."""
    sent_bytes, received_bytes = _row_bytes(shape)
    return sent * sent_bytes + received * received_bytes


def tile_bytes(shape: LayerShape, rows: int) -> int:
    """Return the room for an MoE tile in which this rank sends and receives `rows` rows."""
    return rows_bytes(shape, rows, rows)


def overlapped_rows_bytes(shape: LayerShape, sent: Rows, received: Rows) -> Rows:
    """Return the room for an MoE tile between two neighbours of no greater cost, whose rows are travelling.

    A neighbour holds one buffer of its sent rows and one of its received rows, which is at most a quarter of this.
    """
    return 2 * rows_bytes(shape, 2 * sent, received)


def logit_bytes(loss: Loss, element_bytes: int, altered: bool) -> int:
    """Return the room for one logit of a stock head. It is `altered` if a soft cap, an adapter or a hook follows."""
    gradient = element_bytes * (loss != "native")  # The compiled loss frees its copy of the softmax first.
    return memory.logit_bytes(loss, element_bytes) + gradient + memory.soft_cap_bytes(element_bytes) * altered


def usable_bytes(limit_bytes: float, outside_torch_bytes: float) -> float:
    """Return what live tensors may take of a limit, when the CUDA context and NCCL hold `outside_torch_bytes`."""
    return (limit_bytes - outside_torch_bytes) * (1 - MARGIN)


def layers_at_once(granularity: str | None, method: str | None, layers: int | None) -> int:
    """Return how many layers' graphs one recompute holds, given Megatron's three recompute options."""
    return (layers or 1) if granularity == "full" and method != "block" else 1


def layers_recomputed_as_asked(layers: int, granularity: str | None, method: str | None, count: int | None) -> int:
    """Return how many of a stage's first layers Megatron recomputes by itself."""
    return 0 if granularity != "full" else min(count or 1, layers) if method == "block" else layers


def room_beside_kept_layers(layer_need: float, last_kept: float, head_need: float, pipeline_stages: int) -> float:
    """Return the room that the kept graphs must leave free, for the head or for the last layer's backward pass.

    That layer's graph is part of its need, except in a pipeline, where another micro-batch's layer may run.
    """
    return max(head_need, layer_need if pipeline_stages > 1 else layer_need - last_kept)


def layers_to_recompute(kept_bytes: Sequence[float], input_bytes: float, room: float) -> int:
    """Return how many of the first layers must keep only their inputs, so that the other layers' graphs fit."""
    held = sum(kept_bytes)
    for count, size in enumerate(kept_bytes):
        if held <= room:
            return count
        held += input_bytes - size
    return len(kept_bytes)


@lru_cache(maxsize=1024)
def tilings(shape: LayerShape, tokens: int, patches: frozenset[str], chunk_tokens: int | None) -> Sequence[LayerShape]:
    """Return a layer's ways to run, from whole to its smallest parts. The MLP is tiled first, which adds no pass.

    A way that hands a kernel more than it can index is left out, unless every way does.
    """
    too_large = offsets.overflows(shape, tokens)

    def count(patch: str, size: float) -> int:
        wanted = -(-tokens // chunk_tokens) if chunk_tokens else int(size) // SMALLEST_TILE_BYTES
        return max(wanted, 1, *(2 * n // offsets.LIMIT for kernel, n in too_large.items() if kernel.patch == patch))

    layer = _costliest(shape, tokens)
    mlp_tiles = count("mlp_tiles", layer.mlp_bound) if "mlp_tiles" in patches and shape.mlp_width else 1
    ways = [Tiling(), Tiling(mlp_tiles)]
    if "attention_tiles" in patches and shape.attention.index_heads:
        most = tokens if chunk_tokens else max(shape.gathered_tokens(tokens) // SMALLEST_TILE_QUERIES, 1)
        ways.append(Tiling(mlp_tiles, query_tiles=min(count("attention_tiles", layer.sparse_scores), most)))
    elif "attention_tiles" in patches and (tiles := count("attention_tiles", layer.projection_bound)) > 1:
        ways += _by_head_groups(replace(shape, tiling=Tiling(mlp_tiles, tiles)), tokens, chunk_tokens)
    return _indexable([replace(shape, tiling=tiling) for tiling in dict.fromkeys(ways)], tokens)


def _indexable(ways: list[LayerShape], tokens: int) -> list[LayerShape]:
    """Return the ways that overflow the fewest kernels' 32-bit offsets."""
    counts = [len(offsets.overflows(way, tokens)) for way in ways]
    return [way for way, count in zip(ways, counts, strict=True) if count == min(counts)]


def _by_head_groups(shape: LayerShape, tokens: int, chunk_tokens: int | None) -> list[Tiling]:
    """Return the shape's tiling with each count of head groups that runs at full speed, or else with the fewest.

    A group holds whole key heads, or a share of one key head's queries. A delta net's CP ranks divide its heads.
    """
    attention, ranks = shape.attention, shape.tensor_parallel
    heads, key_heads = attention.heads // ranks, max(attention.key_heads // ranks, 1)
    if attention.kind == "linear":
        counts = [n for n in range(1, key_heads + 1) if key_heads % (n * shape.context_parallel) == 0]
    else:
        counts = [n for n in range(1, heads + 1) if heads % n == 0 and (key_heads % n == 0 or n % key_heads == 0)]
    ways = [replace(shape, tiling=replace(shape.tiling, head_groups=n)) for n in counts or [1]]
    possible = [way.tiling for way in _indexable(ways, tokens)]
    at_full_speed = heads if chunk_tokens else heads * shape.gathered_tokens(tokens) // SMALLEST_GROUP_ROWS
    return [tiling for tiling in possible if tiling.head_groups <= min(at_full_speed, MOST_HEAD_GROUPS)] or possible[:1]


def embedding_tiles(gathered_bytes: float, tokens: int, chunk_tokens: int | None) -> int:
    if chunk_tokens:
        return -(-tokens // chunk_tokens)
    return int(gathered_bytes // SMALLEST_TILE_BYTES) if gathered_bytes > LARGEST_EMBEDDINGS_BYTES else 1


def warm_up_bytes(tokens: float, mlp_width: int, element_bytes: int) -> float:
    """Return what swift's or Megatron-LM's warm-up takes. It runs the activation function at the job's full length."""
    return tokens * mlp_width * element_bytes * total(input=1, biased_inputs=2, activations_and_outputs=2)


def first_that_fits(needs: Sequence[float], room: float) -> int:
    """Return the index of the first need that fits the room, or of the smallest if none does."""
    return next((place for place, need in enumerate(needs) if need <= room), needs.index(min(needs)))


def smallest_tile_rows(shape: LayerShape) -> int:
    """Return the rows of the smallest MoE tile that runs at full speed: its FLOPs take as long as its launches."""
    return int(timing.moe_tile_seconds(shape) * H800.gemm_flops / timing.expert_flops(shape, 1)) if shape.experts else 0


def _last_resort_rows(shape: LayerShape) -> int:
    """Return the rows of a tile on a full card. Many local experts make it slow, but take no more memory."""
    return min(smallest_tile_rows(replace(shape, local_experts=0)), LAST_RESORT_TILE_ROWS)


def room_before_layer(
    shape: LayerShape, tokens: int, layer_bytes: int, tiled: Set[str], at_once: int, at_full_speed: bool = False
) -> int:
    """Return the least room for a layer, given the patches that can tile it. Offload makes that for its full speed.

    The routed experts need their smallest tile, or without tiles all their rows under even routing.
    """
    rows = tokens * shape.top_k
    tile = smallest_tile_rows(shape) if at_full_speed else _last_resort_rows(shape)
    rows = min(rows, tile) if "moe_tiles" in tiled else rows * shape.expert_tensor_parallel
    return at_once * (layer_bytes + tile_bytes(shape, rows))


def idle_bytes(shape: LayerShape, tokens: int, samples: int, ranks: int) -> float:
    """Return a bound on what a layer keeps under stock, with its experts as popular as they can be."""
    rows = room_beside_spare(shape, tokens, samples, ranks, is_tiled=False) - layer_bytes(shape, tokens, samples)
    return IDLE_SAFETY_FACTOR * graph_bytes(shape, tokens, samples) + rows


def room_beside_spare(shape: LayerShape, tokens: int, samples: int, ranks: int, is_tiled: bool) -> int:
    """Return the room for a layer that kept graphs and cached attention outputs leave free.

    Stock may need all that they take, so it holds the experts' rows under even routing, or without tiles the most.
    """
    skew = 1 if is_tiled else largest_skew(shape.experts, shape.experts / ranks, shape.top_k)
    rows = int(tokens * shape.top_k * shape.expert_tensor_parallel * skew)
    return layer_bytes(shape, tokens, samples) + tile_bytes(shape, rows)


def moe_tile_room(shape: LayerShape, headroom: float, card_headroom: float, beside: float, at_once: int) -> float:
    """Return what one MoE tile may take in backward, `beside` the rest of its layer and the experts' gradients.

    It takes what the budget has left, or more to run at full speed, as far as the card has that.
    """
    at_full_speed = min(tile_bytes(shape, smallest_tile_rows(shape)), card_headroom / at_once - beside)
    return max(headroom / at_once - beside, at_full_speed, tile_bytes(shape, _last_resort_rows(shape)))


def has_room_to_overlap(shape: LayerShape, room: float) -> bool:
    """Return whether the room holds overlapped MoE tiles that are large enough to run at full speed."""
    return room >= overlapped_rows_bytes(shape, *[smallest_tile_rows(shape)] * 2)


def room_before_chunked_head(hidden_bytes: float) -> float:
    return total(logits_and_gradient=2 * LOSS_CHUNK_BYTES, rows_and_gradient=2 * hidden_bytes)


def room_before_stock_head(logits_bytes: float, gathered_input_bytes: float) -> float:
    return total(logits=logits_bytes, gathered_input=gathered_input_bytes, its_gradient=gathered_input_bytes)


def loss_chunk_tokens(shard_vocabulary: int, element_bytes: int, chosen: int | None) -> int:
    """Return the rows of logits in one chunk. By default it is a power of two, whose GEMMs fill whole waves."""
    return chosen or 1 << max(LOSS_CHUNK_BYTES // (shard_vocabulary * element_bytes), 256).bit_length() - 1


def frame_group_tokens(tower_trains: bool, chosen: int | None) -> int:
    return chosen or (TRAINED_GROUP_TOKENS if tower_trains else FROZEN_GROUP_TOKENS)


def largest_skew(experts: int, local_experts: float, top_k: int) -> float:
    """Return the most rows that a rank's experts can get, over the mean: every token picks all it can of them."""
    return min(top_k, local_experts) * experts / (top_k * local_experts) if experts else 1
