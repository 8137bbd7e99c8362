"""Computes the head and its loss a chunk of labelled tokens at a time, so that [tokens, vocabulary] never exists.

Upstream's `_postprocess` still runs, and still calls the output layer, hooks included. Only the layer's matrix product
is put off until the loss asks for it. Each token's loss and gradient are stock's. A row labelled -100 gets a loss of
zero, where stock computes one for the trainer to mask.

Stands aside whenever something other than the loss reads the logits, the head is more than a matrix product, or its
input and weight are cast on the way in.
Composes with TP, with or without sequence parallelism. CP and EP do not reach the head.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_memfix.kernels.linear_cross_entropy import linear_cross_entropy
from megatron_memfix.patches.common import hooks
from megatron_memfix.rules import settings, sizing
from megatron_memfix.runtime import handshake, offload, report

PATCH = "cross_entropy"
GPT_MODULES = (hooks.CORE_GPT, hooks.BRIDGE_GPT, hooks.SWIFT3_GPT)
UNSUPPORTED = {
    **hooks.FSDP,
    **hooks.CUDA_GRAPHS,
    "defer_embedding_wgrad_compute": "a deferred head gradient",
    "config_logger_dir": "logged logits",
    "use_mup": "scaled logits",
}


@dataclass(frozen=True)
class DeferredLogits:
    hidden_SBD: Tensor
    weight_VD: Tensor
    group: dist.ProcessGroup
    sequence_parallel: bool


def install() -> None:
    for module in GPT_MODULES:
        uses = ("output_layer", "compute_language_model_loss")
        hooks.hook(PATCH, module, "GPTModel._postprocess", partial(_postprocess, module), uses=uses)
    layers = "megatron.core.tensor_parallel.layers"
    hooks.hook(PATCH, layers, "ColumnParallelLinear._forward_impl", _defer_product, parameters=("input", "weight"))


# The output layer of the `_postprocess` that is running, and how many of its calls are still to be left to stock.
_head: Any = None
_stock_calls = 0


def defers(head: Any) -> bool:
    """Whether this output layer's next call leaves its product to the chunked loss."""
    return head is _head and not _stock_calls


def is_wrapped(head: Any) -> bool:
    from megatron.core.tensor_parallel import ColumnParallelLinear

    return (
        type(head).forward is not ColumnParallelLinear.forward or "forward" in vars(head) or bool(head._forward_hooks)
    )


def changes_logits(model: Any) -> bool:
    """A model caps or scales its logits by overriding this method of mcore-bridge's."""
    method = getattr(model, "_forward_output_layer", None)
    return method is not None and method.__module__ not in GPT_MODULES


def _postprocess(module: str, stock: Callable[..., Any], model: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    global _head, _stock_calls
    if not model.post_process or hooks.stands_aside(
        PATCH, _reason_to_stand_aside(module, model, hooks.arguments(stock, args, kwargs))
    ):
        return stock(*args, **kwargs)
    handshake.verify()
    _head, _stock_calls = model.output_layer, _stock_mtp_heads(module, model)
    try:
        with hooks.shadow(model, "compute_language_model_loss", partial(_loss, model.compute_language_model_loss)):
            return stock(*args, **kwargs)
    finally:
        _head = None


def _reason_to_stand_aside(module: str, model: Any, call: dict[str, Any]) -> str | None:
    from megatron.core.models.common.language_module.language_module import LanguageModule

    head, gather = model.output_layer, call.get("runtime_gather_output")
    if call.get("labels") is None or getattr(model.config, "task_type", "causal_lm") != "causal_lm":
        return "a call without token labels needs the logits"
    if is_wrapped(head):
        return f"the head is wrapped or hooked ({type(head).__name__})"
    if changes_logits(model):
        return f"{type(model).__name__} changes its logits"
    if getattr(model.compute_language_model_loss, "__func__", None) is not LanguageModule.compute_language_model_loss:
        return f"{type(model).__name__} has a loss of its own"
    if (
        (head.gather_output if gather is None else gather)
        or call.get("inference_context")
        or call.get("output_processor")
    ):
        return "the caller asks for the logits"
    if head.bias is not None or head.disable_grad_reduce or getattr(head, "gtp_remat_size", 1) > 1:
        return "the head is more than a matrix product"
    if module == hooks.CORE_GPT and model.config.mtp_num_layers:
        return "megatron-core's own MTP loss reads the logits"
    return _reason_dtypes_differ(model, call["hidden_states"]) or hooks.option_in_use(model.config, UNSUPPORTED)


def _reason_dtypes_differ(model: Any, hidden: Tensor) -> str | None:
    if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
        return "left to stock under autocast, which chooses the head's dtypes"
    tied = model.share_embeddings_and_output_weights
    weight = model.shared_embedding_or_output_weight() if tied else model.output_layer.weight
    if hidden.dtype != weight.dtype:
        return f"the head's input is {hidden.dtype} and its weight is {weight.dtype}"
    return None


def _stock_mtp_heads(module: str, model: Any) -> int:
    """MTP heads are called before the main one."""
    from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

    if not getattr(model, "mtp_process", False):
        return 0
    if module == hooks.SWIFT3_GPT:
        report.remark(PATCH, "MTP heads are left to stock: swift 3 trains them on unlabelled rows too")
        return model.config.mtp_num_layers
    if model.training and hasattr(MTPLossLoggingHelper, "save_metrics_to_tracker"):
        report.remark(PATCH, "MTP heads are left to stock: this megatron-core reads their logits again")
        return model.config.mtp_unroll_steps
    return 0


def _defer_product(stock: Callable[..., Any], layer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    global _stock_calls
    if layer is not _head:
        return stock(*args, **kwargs)
    if _stock_calls:
        _stock_calls -= 1
        return stock(*args, **kwargs)
    call = hooks.arguments(stock, args, kwargs)
    return DeferredLogits(call["input"], call["weight"], layer.tp_group, call["sequence_parallel"])


def _loss(stock: Callable[[Tensor, Tensor], Tensor], labels_BS: Tensor, logits: Tensor | DeferredLogits) -> Tensor:
    if not isinstance(logits, DeferredLogits):
        return stock(labels_BS, logits)
    report.count(PATCH)
    hidden_TD, weight_VD = logits.hidden_SBD.flatten(0, 1), logits.weight_VD
    chunk_tokens = settings.current.chunk_tokens or sizing.loss_chunk_tokens(len(weight_VD), weight_VD.element_size())
    offload.make_room(
        sizing.total(logits_and_gradient=2 * sizing.LOSS_CHUNK_BYTES, rows_and_gradient=2 * hidden_TD.nbytes)
    )
    loss_T = linear_cross_entropy(
        hidden_TD,
        weight_VD,
        labels_BS.T.flatten(),
        chunk_tokens=chunk_tokens,
        group=logits.group,
        sequence_parallel=logits.sequence_parallel,
    )
    return loss_T.view(labels_BS.shape[::-1]).T.contiguous()
