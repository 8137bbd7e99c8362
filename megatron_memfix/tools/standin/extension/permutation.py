"""Launchers for the stand-in's permutations, in place of those for Transformer Engine's Triton kernels.

Triton's interpreter takes a tenth of a second per token over those, and fake tensors cannot pass through it.
"""

import inspect
from collections.abc import Callable
from typing import Any

import wrapt
from torch import Tensor

from ..kernels import permutation as kernels
from ..modules import refuse

LAUNCHERS = "transformer_engine.pytorch.triton.permutation"


def make_row_id_map(routing_map: Tensor, **sizes: int) -> Tensor:
    return kernels.make_row_map(routing_map)


def permute_with_mask_map(
    inp: Tensor, row_id_map: Tensor, probs: Tensor | None, scale: Tensor | None, num_out_tokens: int, **sizes: int
) -> tuple[Tensor, None, Tensor | None]:
    refuse(quantised_permutation=scale is not None)
    count = int(num_out_tokens)
    permuted_probs = None if probs is None else kernels.permute_probs(probs, row_id_map, count)
    return kernels.permute_rows(inp, row_id_map, count, None), None, permuted_probs


def unpermute_with_mask_map(
    inp: Tensor, row_id_map: Tensor, merging_probs: Tensor | None, permuted_probs: Tensor | None, **sizes: int
) -> tuple[Tensor, Tensor | None]:
    probs = None if permuted_probs is None else kernels.unpermute_probs(permuted_probs, row_id_map)
    return kernels.unpermute_rows(inp, row_id_map, merging_probs), probs


def unpermute_with_mask_map_bwd_with_merging_probs(
    fwd_output_grad: Tensor, row_id_map: Tensor, fwd_input: Tensor, merging_probs: Tensor, **sizes: int
) -> tuple[Tensor, Tensor]:
    return (
        kernels.permute_rows(fwd_output_grad, row_id_map, len(fwd_input), merging_probs),
        kernels.merging_probs_gradient(fwd_output_grad, fwd_input, row_id_map, merging_probs),
    )


def make_chunk_sort_map(split_sizes: Tensor, sorted_indices: Tensor, num_tokens: int, **sizes: int) -> Tensor:
    return kernels.make_chunk_map(split_sizes, sorted_indices, num_tokens)


def sort_chunks_by_map(
    inp: Tensor, row_id_map: Tensor, probs: Tensor | None, is_forward: bool = False, **sizes: int
) -> tuple[Tensor, Tensor | None]:
    """Where a release has `sort_chunks_by_idx` for the forward pass, this serves only backward."""
    sorted_probs = None if probs is None else kernels.sort_rows(probs, row_id_map, not is_forward)
    return kernels.sort_rows(inp, row_id_map, not is_forward), sorted_probs


def sort_chunks_by_idx(inp: Tensor, probs: Tensor | None, **order: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    row_id_map = make_chunk_sort_map(**order)
    sorted_rows, sorted_probs = sort_chunks_by_map(inp, row_id_map, probs, is_forward=True)
    return sorted_rows, row_id_map, sorted_probs


def _launch(stock: Callable[..., Any], _: None, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Releases differ in the order of the arguments, and agree on their names."""
    call = dict(zip(stock.__code__.co_varnames, args, strict=False)) | kwargs
    refuse(padded_permutation=call.pop("pad_offsets", None) is not None)
    return globals()[stock.__name__](**call)


def install(launchers: Any) -> None:
    for name, own in list(globals().items()):
        if inspect.isfunction(own) and own.__module__ == __name__ and hasattr(launchers, name):
            wrapt.wrap_function_wrapper(launchers, name, _launch)
