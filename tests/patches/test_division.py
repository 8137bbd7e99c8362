"""How tokens are cut into tiles, and frames into groups."""

import random
from itertools import pairwise

import numpy as np
import pytest
import torch

from megatron_memfix.patches.moe_tiles.schedule import merge_blocks
from megatron_memfix.patches.vision.families import FAMILIES
from megatron_memfix.patches.vision.frames import Frames

GRIDS = FAMILIES[0].grids


@pytest.mark.parametrize("seed", range(20))
def test_tiles_fit_every_rank_and_none_could_take_another_block(seed):
    rng = np.random.default_rng(seed)
    costs, capacity = rng.integers(0, 50, (3, 40)) * rng.integers(0, 2, (3, 40)), rng.integers(20, 400, 3)
    bounds = merge_blocks(costs, capacity)
    assert bounds[0] == 0 and bounds[-1] == 40
    for first, last in pairwise(bounds):
        assert last == first + 1 or (costs[:, first:last].sum(1) <= capacity).all()
        assert last == 40 or (costs[:, first : last + 1].sum(1) > capacity).any()


@pytest.mark.parametrize("seed", range(20))
def test_groups_hold_every_frame_once_and_in_order(seed):
    rng, batch, rows = random.Random(seed), {}, 0
    for pixels, grids, most in (("pixel_values", "image_grid_thw", 1), ("pixel_values_videos", "video_grid_thw", 6)):
        grid = torch.tensor(
            [[rng.randint(1, most), rng.choice((2, 4)), rng.choice((2, 8))] for _ in range(rng.randint(1, 2))]
        )
        count = int(grid.prod(1).sum())
        batch |= {grids: grid, pixels: torch.arange(rows, rows := rows + count).float()[:, None]}
    ranks, limit = rng.choice((1, 2, 8)), rng.randint(1, 30)
    groups = Frames(batch, GRIDS, merge_size=2).groups(limit, ranks)
    assert len(groups) % ranks == 0 and max(group.tokens for group in groups) <= limit + 8
    filled = [group for group in groups if group.clips]
    loaded = [group.load(torch.device("cpu"), torch.float32) for group in filled]
    assert torch.cat([pixels for pixels, _ in loaded]).flatten().tolist() == list(range(rows))
    for group, (pixels, grid) in zip(filled, loaded, strict=True):
        assert len(pixels) == grid.prod(1).sum() == 4 * group.tokens and pixels[0] == 4 * group.first


def test_a_grid_that_does_not_match_its_pixels_is_named():
    with pytest.raises(ValueError, match="image_grid_thw describes 4 patches, but pixel_values holds 8"):
        Frames({"pixel_values": torch.zeros(8, 1), "image_grid_thw": torch.tensor([[1, 2, 2]])}, GRIDS, 2)
