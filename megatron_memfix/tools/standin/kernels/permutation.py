"""The fused permutations of `--moe_permute_fusion`.

The row map is int32, [tokens, 2 * experts + 1]: a token's permuted rows, the experts they go to, and how many they are.
"""

import torch
from torch import Tensor

from . import kernel, wide


@kernel(lambda routing: routing.new_empty(len(routing), 2 * routing.shape[1] + 1, dtype=torch.int32))
def make_row_map(routing_TE: Tensor) -> Tensor:
    routed_TE = routing_TE.bool()
    row_TE = (routed_TE.t().flatten().cumsum(0) - 1).view(routed_TE.shape[::-1]).t()
    experts_TE = routed_TE.logical_not().to(torch.uint8).argsort(dim=1, stable=True)
    return torch.cat((row_TE.gather(1, experts_TE), experts_TE, routed_TE.sum(1, keepdim=True)), 1).int()


def _pairs(row_map: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The token and the expert of each of the `count` permuted rows."""
    experts = row_map.shape[1] // 2
    token_R, slot_R = (torch.arange(experts) < row_map[:, -1:]).nonzero(as_tuple=True)
    if len(token_R) != count:
        raise RuntimeError(f"the routing map selects {len(token_R)} rows, and the permuted tensor has {count}")
    order_R = row_map[token_R, slot_R].argsort()
    return token_R[order_R], row_map[token_R, experts + slot_R][order_R].long()


@kernel(lambda x, row_map, count, weights: x.new_empty(count, x.shape[1]))
def permute_rows(x_TD: Tensor, row_map: Tensor, count: int, weights_TE: Tensor | None) -> Tensor:
    token_R, expert_R = _pairs(row_map, count)
    return x_TD[token_R] if weights_TE is None else (x_TD[token_R] * weights_TE[token_R, expert_R, None]).to(x_TD.dtype)


@kernel(lambda x, row_map, weights: x.new_empty(len(row_map), x.shape[1]))
def unpermute_rows(x_RD: Tensor, row_map: Tensor, weights_TE: Tensor | None) -> Tensor:
    token_R, expert_R = _pairs(row_map, len(x_RD))
    terms_RD = wide(x_RD) if weights_TE is None else wide(x_RD) * weights_TE[token_R, expert_R, None]
    return terms_RD.new_zeros(len(row_map), x_RD.shape[1]).index_add_(0, token_R, terms_RD).to(x_RD.dtype)


@kernel(lambda probs, row_map, count: probs.new_empty(count))
def permute_probs(probs_TE: Tensor, row_map: Tensor, count: int) -> Tensor:
    return probs_TE[_pairs(row_map, count)]


@kernel(lambda probs, row_map: probs.new_empty(len(row_map), row_map.shape[1] // 2))
def unpermute_probs(probs_R: Tensor, row_map: Tensor) -> Tensor:
    return probs_R.new_zeros(len(row_map), row_map.shape[1] // 2).index_put_(_pairs(row_map, len(probs_R)), probs_R)


@kernel(lambda grad, x, row_map, weights: torch.empty_like(weights))
def merging_probs_gradient(grad_TD: Tensor, x_RD: Tensor, row_map: Tensor, weights_TE: Tensor) -> Tensor:
    token_R, expert_R = _pairs(row_map, len(x_RD))
    products_R = (wide(grad_TD[token_R]) * x_RD).sum(1).to(weights_TE.dtype)
    return torch.zeros_like(weights_TE).index_put_((token_R, expert_R), products_R)


@kernel(lambda sizes, order, count: sizes.new_empty(count, dtype=torch.int32))
def make_chunk_map(sizes: Tensor, order: Tensor, count: int) -> Tensor:
    chunks = torch.arange(count, dtype=torch.int32).split(sizes.tolist())
    return torch.cat([chunks[index] for index in order.tolist()])


@kernel(lambda x, *rest: x.new_empty(x.shape))
def sort_rows(x: Tensor, source_R: Tensor, inverse: bool) -> Tensor:
    return x[source_R.argsort() if inverse else source_R]
