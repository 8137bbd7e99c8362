"""flash-attn 2's interface, as Transformer Engine calls it, so that its `DotProductAttention` and its ring run."""

import copy
import os
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
import wrapt
from packaging.version import Version
from torch import Tensor

from ..kernels.flash import backward_scratch, flash_backward, flash_backward_into, flash_forward
from ..modules import refuse

FLASH_ATTN = Version("2.7.4")  # Every release from 2.5 on accepts it.


class _Options(NamedTuple):
    """The kernels' last arguments."""

    query_bounds: Tensor | None
    key_bounds: Tensor | None
    longest: list[int]
    window: list[int]
    scale: float


def _options(
    q: Tensor,
    k: Tensor,
    packing: tuple,
    softmax_scale: float | None,
    causal: bool,
    dropout_p: float = 0.0,
    window_size: tuple[int, int] = (-1, -1),
    window_size_left: int | None = None,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    **hints: Any,
) -> _Options:
    """`packing` is empty, or holds the samples' bounds and the longest sample, for the queries and for the keys."""
    refuse(attention_dropout=dropout_p, attention_softcap=softcap, alibi=alibi_slopes is not None)
    if any(bounds.dtype != torch.int32 for bounds in packing[:2]):
        raise RuntimeError("cu_seqlens must have dtype int32")
    behind, ahead = window_size if window_size_left is None else (window_size_left, window_size_right)
    query_bounds, key_bounds, *longest = packing or (None, None, q.shape[1], k.shape[1])
    window, scale = [behind, 0 if causal else ahead], softmax_scale or q.shape[-1] ** -0.5
    return _Options(query_bounds, key_bounds, [int(length) for length in longest], window, scale)


def _batched(options: _Options, *tensors: Tensor) -> list[Tensor]:
    return [x if options.query_bounds is None else x[None] for x in tensors]


def _unbatched(options: _Options, *tensors: Tensor) -> list[Tensor]:
    return [x if options.query_bounds is None else x[0] for x in tensors]


def _forward(q: Tensor, k: Tensor, v: Tensor, *packing: Any, **kwargs: Any) -> tuple[Tensor | None, ...]:
    options = _options(q, k, packing, **kwargs)
    return *_unbatched(options, *flash_forward(*_batched(options, q, k, v), *options)), None, None


def _backward(*args: Any, **kwargs: Any) -> None:
    inputs, gradients, packing = args[:6], args[6:9], args[9:]
    options, scratch = _options(inputs[1], inputs[2], packing, **kwargs), backward_scratch(*inputs[1:4])
    flash_backward_into(*_batched(options, *gradients), _batched(options, *inputs), *options)
    del scratch


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, options: _Options) -> Tensor:
        inputs = _batched(options, q, k, v)
        out, logsumexp = flash_forward(*inputs, *options)
        ctx.save_for_backward(*inputs, out, logsumexp)
        ctx.options = options
        return _unbatched(options, out)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        options, saved = ctx.options, ctx.saved_tensors
        scratch = [] if grad.device.type == "cuda" else backward_scratch(*saved[:3])  # A real kernel takes its own.
        gradients = flash_backward(*_batched(options, grad.contiguous()), *saved, *options)
        del scratch
        return *_unbatched(options, *gradients), None


def _attend(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **kwargs: Any) -> Tensor:
    *packing, dropout_p = rest
    return _Flash.apply(q, k, v, _options(q, k, tuple(packing), dropout_p=dropout_p, **kwargs))


def _choose_backend(stock: Callable[..., Any], _: None, args: tuple, kwargs: dict[str, Any]) -> Any:
    """This flash attention also takes fp32, and runs wherever cuDNN's attention would be allowed to."""
    call = copy.copy(args[0])
    if call.qkv_dtype == torch.float32:
        call.qkv_dtype = torch.bfloat16
    if os.environ.get("NVTE_FUSED_ATTN") == "0":
        return stock(call)
    call.head_dim_v = call.head_dim_qk
    with mock.patch.dict(os.environ, NVTE_FLASH_ATTN="1", NVTE_FUSED_ATTN="0"):
        return stock(call)


def install() -> None:
    from transformer_engine.pytorch.attention.dot_product_attention import backends, utils

    backends.flash_attn_func = backends.flash_attn_varlen_func = _attend
    backends._flash_attn_fwd = backends._flash_attn_varlen_fwd = _forward
    backends._flash_attn_bwd = backends._flash_attn_varlen_bwd = _backward
    installed = utils.FlashAttentionUtils
    installed.version, installed.v3_is_installed, installed.v4_is_installed = FLASH_ATTN, False, False
    installed.set_flash_attention_version()
    wrapt.wrap_function_wrapper(utils, "get_attention_backend", _choose_backend)
