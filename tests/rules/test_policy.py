"""The sizes of tiles and groups of heads, on every bundled model."""

import pytest

from megatron_memfix.rules import policy, sizing
from megatron_memfix.tools.plan.moe_tile import Tile
from megatron_memfix.tools.plan.tiled_layer import TiledLayer
from tests.sizing.test_estimates import LAYOUTS, MODELS, TUNERS, job_of, layers_of

BOTH = frozenset({"mlp_tiles", "attention_tiles"})


def ways(model, flags, tokens):
    for layer in layers_of(job_of(model, flags, f"--gpus 64 --max-length {tokens}")):
        yield from ((layer, shape) for shape in policy.tilings(layer.shape, int(layer.tokens), BOTH, None))


@pytest.mark.parametrize("tokens", [2048, 32768, 2**20])
@pytest.mark.parametrize("model", MODELS)
def test_no_part_is_too_small_for_full_speed(model, tokens):
    for layer, shape in ways(model, LAYOUTS[2], tokens):
        tiling, own = shape.tiling, int(layer.tokens)
        for size, tiles in ((sizing.dense_bytes, tiling.mlp_tiles), (sizing.projection_bytes, tiling.attention_tiles)):
            assert tiles == 1 or size(layer.shape, own // tiles) >= 0.99 * policy.SMALLEST_TILE_BYTES
        rows = shape.attention.heads // shape.tensor_parallel // tiling.head_groups * tokens
        assert tiling.query_tiles == 1 or tokens // tiling.query_tiles >= policy.SMALLEST_TILE_QUERIES
        assert tiling.head_groups == 1 or rows >= policy.SMALLEST_GROUP_ROWS


@pytest.mark.parametrize("model", MODELS)
def test_the_budget_of_a_tiled_layer_is_at_least_the_plan(model):
    for flags in (f"{layout} {tuner}" for layout in LAYOUTS for tuner in TUNERS):
        for layer, shape in ways(model, flags, 524288):
            tiled = TiledLayer(layer, shape.tiling)
            assert tiled.budgeted >= tiled.worst(Tile()).total + tiled.hidden, (flags, shape.tiling)


@pytest.mark.parametrize(("room", "count"), [(30, 0), (29, 1), (21, 1), (20, 2), (12, 2), (11, 3), (0, 3)])
def test_a_recomputed_layer_still_keeps_its_input(room, count):
    assert policy.layers_to_recompute([10, 10, 10], 1, room) == count
