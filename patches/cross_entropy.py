"""Computes the head and its loss a chunk of labelled tokens at a time, so that [tokens, vocabulary] never exists.

Upstream's `_postprocess` still runs, and still calls the output layer, hooks included. Only the layer's matrix product
is put off until the loss asks for it. Each token's loss and gradient are stock's. A row labelled -100 gets a loss of
zero, where stock computes one for the trainer to mask.

It composes with TP, with or without sequence parallelism. CP and EP do not reach the head.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_memfix.kernels.linear_cross_entropy import linear_cross_entropy
from megatron_memfix.patches import hosts
from megatron_memfix.patches.common import hooks, standing
from megatron_memfix.patches.common.gradient_sums import open_main_grad
from megatron_memfix.patches.common.hooks import Call, Site
from megatron_memfix.patches.common.objects import shadow
from megatron_memfix.patches.common.protocols import Head, LanguageModel
from megatron_memfix.patches.hosts import mcore
from megatron_memfix.patches.hosts.host import Host
from megatron_memfix.patches.room import heads
from megatron_memfix.rules import policy, support
from megatron_memfix.rules.signs import Cause
from megatron_memfix.runtime import account, handshake, offload
from megatron_memfix.runtime.private import Need
from megatron_memfix.runtime.session import session

PATCH = "cross_entropy"
PRODUCT = Site(f"{mcore.CORE}.tensor_parallel.layers", "ColumnParallelLinear._forward_impl", ("input", "weight"))


@dataclass(frozen=True)
class DeferredLogits:
    hidden_SBD: Tensor
    weight_VD: Tensor
    group: dist.ProcessGroup
    sequence_parallel: bool


def install() -> None:
    hooks.require(PATCH, Need.HOOK_TABLES, Need.BACKWARD_PLAN, Need.STORE)
    mcore.watch_for_fsdp(PATCH)
    for host in hosts.HOSTS:
        if host.language_model:
            takes, uses = ("hidden_states", "labels"), ("output_layer", "compute_language_model_loss")
            hooks.hook(PATCH, Site(host.language_model, "GPTModel._postprocess", takes, uses), partial(_head, host))
    hooks.hook(PATCH, PRODUCT, _defer_product)


def _head(host: Host, call: Call[LanguageModel]) -> Any:
    model = call.instance
    if not model.post_process:
        return call()
    mtp_causes = list(_mtp_causes(host, model))
    if not standing.applies(PATCH, model.config, *_caller_causes(call), *_model_causes(call), *mtp_causes):
        return call()
    handshake.verify()
    # MTP heads are called before the main one.
    mtp_heads = getattr(model.config, "mtp_unroll_steps", None) or model.config.mtp_num_layers or 0
    stock_calls = 0 if standing.applies(support.MTP_HEADS, model.config, *mtp_causes) else mtp_heads
    loss = partial(_loss, model.compute_language_model_loss)
    with heads.deferring(model.output_layer, stock_calls), shadow(model, "compute_language_model_loss", loss):
        return call()


def _caller_causes(call: Call[LanguageModel]) -> Iterator[Cause]:
    model, gather = call.instance, call.get("runtime_gather_output")
    observation = sys.modules.get(f"{mcore.CORE}.tensor_observation")
    signs = {
        "no token labels": call.get("labels") is None or getattr(model.config, "task_type", "causal_lm") != "causal_lm",
        "gathered output": getattr(model.output_layer, "gather_output", False) if gather is None else gather,
        "inference": call.get("inference_context"),
        "an output processor": call.get("output_processor"),
        "a tensor observer": observation and observation.is_observing_tensor("output_logits"),
    }
    yield from (support.NEEDS_LOGITS.found(sign) for sign, shows in signs.items() if shows)


def _model_causes(call: Call[LanguageModel]) -> Iterator[Cause]:
    from megatron.core.models.common.language_module.language_module import LanguageModule

    model, head = call.instance, call.instance.output_layer
    if heads.changes_logits(model):
        yield support.CHANGED_LOGITS.found(type(model).__name__)
    if getattr(model.compute_language_model_loss, "__func__", None) is not LanguageModule.compute_language_model_loss:
        yield support.OWN_LOSS.found(type(model).__name__)
    if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
        yield support.CASTING_HEAD.found()
    if heads.is_wrapped(head):
        yield support.WRAPPED_HEAD.found(type(head).__name__)
        return  # It may lack the attributes below.
    if head.bias is not None or head.disable_grad_reduce or getattr(head, "gtp_remat_size", 1) > 1:
        yield support.UNUSUAL_HEAD.found()
    weight = model.shared_embedding_or_output_weight() if model.share_embeddings_and_output_weights else head.weight
    dtypes = {call["hidden_states"].dtype, weight.dtype, getattr(head, "output_dtype", None) or weight.dtype}
    if len(dtypes) > 1:
        yield support.CASTING_HEAD.found(" and ".join(sorted(map(str, dtypes))))


def _mtp_causes(host: Host, model: LanguageModel) -> Iterator[Cause]:
    from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

    has_heads = getattr(model, "mtp_process", False)
    # megatron-core computes the MTP losses on the last stage, even if the MTP layers lie on an earlier one.
    if host.mtp_rule and model.config.mtp_num_layers and (has_heads or host is mcore.HOST):
        yield host.mtp_rule.found()
    elif has_heads and model.training and hasattr(MTPLossLoggingHelper, "save_metrics_to_tracker"):
        yield support.MTP_METRICS.found()


def _defer_product(call: Call[Head]) -> Any:
    if not heads.claim_call(call.instance):
        return call()
    return DeferredLogits(call["input"], call["weight"], call.instance.tp_group, call["sequence_parallel"])


def _loss(stock: Callable[..., Tensor], labels_BS: Tensor, logits: Tensor | DeferredLogits) -> Tensor:
    if not isinstance(logits, DeferredLogits):
        return stock(labels_BS, logits)
    account.count(PATCH)
    hidden_TD, weight_VD = logits.hidden_SBD.flatten(0, 1), logits.weight_VD
    offload.make_room(policy.room_before_chunked_head(hidden_TD.nbytes))
    loss_T = linear_cross_entropy(
        hidden_TD,
        weight_VD,
        labels_BS.T.flatten(),
        chunk_tokens=policy.loss_chunk_tokens(len(weight_VD), weight_VD.element_size(), session.settings.chunk_tokens),
        group=logits.group,
        sequence_parallel=logits.sequence_parallel,
        find_main_grad=open_main_grad,
    )
    return loss_T.view(labels_BS.shape[::-1]).T.contiguous()
