"""Sorts tokens by expert and back with one Triton pass each way, without atomics and with 64-bit offsets.

Rows come in Megatron's order, and a token's rows are summed in fp32. Transformer Engine and plain Megatron use
different row maps, so both halves of the pair are replaced. So is the chunk sort between the all-to-all and the
experts, which overflows at 2^31 elements in Transformer Engine before 2.9.

Stands aside for padded routing, padding to capacity, CUDA graphs and the DeepEP dispatcher.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from megatron_memfix.kernels import permutation
from megatron_memfix.patches.common import hooks
from megatron_memfix.runtime import report

PATCH = "unpermute"
UNSUPPORTED = {
    **hooks.PADDED_ROUTING,
    **hooks.CUDA_GRAPHS,
    "moe_pad_expert_input_to_capacity": "padding to capacity",
}
# The dispatchers' methods that call `permute` or sort chunks.
SORTING_METHODS = (
    "MoEAlltoAllTokenDispatcher.dispatch_preprocess",
    "MoEAlltoAllTokenDispatcher.dispatch_postprocess",
    "MoEAlltoAllTokenDispatcher.combine_preprocess",
    "MoEAllGatherTokenDispatcher.dispatch_postprocess",
)


@dataclass(frozen=True)
class RowMap:
    """Travels where Megatron keeps its `sorted_indices`."""

    rows_TK: Tensor
    experts_TK: Tensor


_top_k: int | None = None


@contextlib.contextmanager
def routing_of(config: Any) -> Iterator[None]:
    """The kernels need a bound on a token's experts, which `permute` is not told. Outside this, stock runs."""
    global _top_k
    outer = _top_k
    _top_k = None if hooks.stands_aside(PATCH, hooks.option_in_use(config, UNSUPPORTED)) else config.moe_router_topk
    try:
        yield
    finally:
        _top_k = outer


def install() -> None:
    hook, module = hooks.hook, hooks.DISPATCHER
    for method in SORTING_METHODS:
        hook(PATCH, module, method, _within_routing)
    hook(PATCH, module, "permute", _permute, parameters=("tokens", "routing_map", "probs", "num_out_tokens"))
    hook(
        PATCH,
        module,
        "unpermute",
        _unpermute,
        parameters=("permuted_tokens", "sorted_indices", "restore_shape", "probs"),
    )
    hook(
        PATCH, module, "sort_chunks_by_idxs", _sort_chunks, parameters=("input", "split_sizes", "sorted_idxs", "probs")
    )


def _within_routing(stock: Callable[..., Any], dispatcher: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    with routing_of(dispatcher.config):
        return stock(*args, **kwargs)


def _permute(stock: Callable[..., Any], _: None, args: tuple, kwargs: dict[str, Any]) -> Any:
    if _top_k is None:
        report.remark(PATCH, "this dispatcher's sort is left to stock")
        return stock(*args, **kwargs)
    tokens_TD, routing_map_TE = args[:2]
    probs_TE, num_rows = kwargs.get("probs"), int(kwargs["num_out_tokens"])
    row_map = RowMap(*permutation.build_row_map(routing_map_TE, min(_top_k, routing_map_TE.shape[1])))
    permuted_RD = permutation.permute(tokens_TD, row_map.rows_TK, num_rows)
    probs_R = None
    if probs_TE is not None:
        probs_R = permutation.permute_probs(probs_TE, row_map.rows_TK, row_map.experts_TK, num_rows)
    padding = (None, kwargs.get("tokens_per_expert")) if _can_pad(stock) else ()
    return permuted_RD, probs_R, row_map, *padding


@cache
def _can_pad(permute: Callable[..., Any]) -> bool:
    """From megatron-core 0.17, `permute` also returns pad offsets and padded counts."""
    return "align_size" in signature(permute).parameters


def _unpermute(stock: Callable[..., Any], _: None, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    permuted_RD, row_map = args[:2]
    if not isinstance(row_map, RowMap):
        return stock(*args, **kwargs)
    report.count(PATCH)
    probs_TE = kwargs.get("probs")
    probs_TK = None if probs_TE is None else probs_TE.gather(1, row_map.experts_TK.clamp(min=0))
    return permutation.unpermute(permuted_RD, row_map.rows_TK, probs_TK)


def _sort_chunks(stock: Callable[..., Any], _: None, args: tuple, kwargs: dict[str, Any]) -> Any:
    if _top_k is None:
        return stock(*args, **kwargs)
    input_RD, probs_R = args[0], kwargs.get("probs")
    sizes_C, order_C = (tensor.to(input_RD.device, non_blocking=True) for tensor in args[1:3])
    num_rows = len(input_RD)
    # Every row of a chunk moves by the same distance: from the chunk's old end to its new one.
    new_ends_C = torch.empty_like(sizes_C).scatter_(0, order_C, sizes_C[order_C].cumsum(0))
    distance_R = (new_ends_C - sizes_C.cumsum(0)).repeat_interleave(sizes_C, output_size=num_rows)
    rows_R = distance_R + torch.arange(num_rows, device=input_RD.device)
    sorted_RD = permutation.permute(input_RD, rows_R[:, None].int(), num_rows)
    return sorted_RD, None if probs_R is None else torch.empty_like(probs_R).scatter(0, rows_R, probs_R)
