"""Puts off a head's matrix product until a loss asks for it, for `cross_entropy`, `log_probs` and `distillation`.

Upstream's own code still runs, and still calls the output layer with DDP's hook and any peft wrapper. The layer returns
`LazyLogits`. With labels they reach the model's loss, and that is `cross_entropy`'s work. Without labels they may
leave the model, if the trainer's patch has said that it will take them. Any other code that reads them gets stock's.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megatron_memfix.kernels.chunked_head import chunked_head
from megatron_memfix.kernels.head import Head
from megatron_memfix.kernels.linear_cross_entropy import CrossEntropy
from megatron_memfix.kernels.transform import IDENTITY, Transform
from megatron_memfix.patches import integrations
from megatron_memfix.patches.common import compat, foreign_code, hooks, logit_transforms, protocols
from megatron_memfix.patches.common.gradient_sums import open_main_grad
from megatron_memfix.patches.common.hooks import Call, Site
from megatron_memfix.patches.common.objects import override_attr
from megatron_memfix.patches.common.protocols import LanguageModel
from megatron_memfix.patches.heads import logits as lazy
from megatron_memfix.patches.heads import loss_mask, losses, output_layer
from megatron_memfix.patches.heads.factors import Factors, keep_logits
from megatron_memfix.patches.heads.logits import LazyLogits
from megatron_memfix.patches.integrations import mcore
from megatron_memfix.patches.integrations.integration import Integration
from megatron_memfix.rules import support
from megatron_memfix.rules.conditions import SkipReason
from megatron_memfix.runtime import handshake, torch_compat
from megatron_memfix.runtime.torch_compat import Need

PRODUCT = Site(f"{mcore.CORE}.tensor_parallel.layers", "ColumnParallelLinear._forward_impl", ("input", "weight"))


def install(patch: str) -> None:
    hooks.require(patch, Need.HOOK_TABLES, Need.BACKWARD_PLAN, Need.STORE)
    mcore.watch_for_fsdp(patch)
    for checked in (PRODUCT, mcore.RANDOM_STATES):
        hooks.hook(patch, checked, None)
    for integration in integrations.INTEGRATIONS:
        for site in integration.heads:
            hooks.hook(patch, site, partial(_run_head, patch, integration), part=site.class_name)


@contextlib.contextmanager
def leaving(patch: str, model: Any, *found: SkipReason) -> Iterator[None]:
    """Let this model, which may be wrapped, return `LazyLogits` to the trainer, unless the patch is skipped."""
    chain = wrappers_of(model)
    reasons = [*found, *(support.HOOKED_MODULE.found(type(each).__name__) for each in chain if _is_hooked(each))]
    compat.check(patch, chain[-1].config, *reasons[:1])  # An earlier pipeline stage has no head to report them.
    lazy.close()
    with output_layer.owned_by(patch, chain[-1], reasons):
        yield


def wrappers_of(model: Any) -> list[Any]:
    """Return the chain of modules from the outermost, such as DDP, to the language model itself."""
    inner = next((child for name, child in model.named_children() if name in ("module", "language_model")), None)
    return [model] if inner is None else [model, *wrappers_of(inner)]


def with_chunked_loss(model: LanguageModel, **options: Any) -> contextlib.AbstractContextManager[None]:
    """Let the model's cross entropy take `LazyLogits` too."""
    return override_attr(
        model, "compute_language_model_loss", partial(_loss, model.compute_language_model_loss, **options)
    )


def _is_hooked(module: nn.Module) -> bool:
    """Return whether a hook of the user's sees the module's output or its gradient."""
    _, *tables = torch_compat.hook_tables(module)
    return any(foreign_code.is_foreign(hook, must_be_owners=True) for table in tables for hook in table.values())


def _run_head(patch: str, integration: Integration, call: Call[LanguageModel]) -> Any:
    model, labels = call.instance, call.get("labels")
    if not model.post_process or output_layer.owner(model, has_labels=labels is not None) != patch:
        return call()
    if output_layer.is_lazy(model.output_layer) or not hooks.covers(patch, model):  # A subclass has led to its base.
        return call()
    if not compat.check(patch, model.config, *_caller_skip_reasons(call, patch == output_layer.WITH_LABELS)):
        return call()
    with output_layer.inspected(model) as doubts:  # The scheduler has not been here if `forward` is called directly.
        if not compat.check(patch, None, *doubts or _model_skip_reasons(model)):
            return call()
        result = lazy.without_source(partial(_run_lazily, patch, integration, call))
        if patch == output_layer.WITH_LABELS:
            lazy.close(makes_kept=True)
        return result


def _run_lazily(patch: str, integration: Integration, call: Call[LanguageModel]) -> Any:
    model, labels = call.instance, call.get("labels")
    transforms, mtp_skip_reasons = logit_transforms.transforms(model), list(_mtp_skip_reasons(integration, model))
    if transforms is None:
        compat.check(patch, None, support.CHANGED_LOGITS.found(type(model).__name__))
        return call()
    handshake.verify()
    # MTP heads are called before the main one.
    mtp_heads = getattr(model.config, "mtp_unroll_steps", None) or model.config.mtp_num_layers or 0
    stock_calls = mtp_heads if mtp_skip_reasons and not compat.check(support.MTP_HEADS, None, *mtp_skip_reasons) else 0
    read_labels = None if labels is None else loss_mask.hide_rows(model, labels, call.get("loss_mask"))
    options = {"main_labels": labels, "read_labels": read_labels, **_mtp_options(integration, model)}
    with contextlib.ExitStack() as stack:
        stack.enter_context(output_layer.lazy(model.output_layer, stock_calls))
        stack.enter_context(with_chunked_loss(model, **options))
        for layer in output_layer.linear_layers(model.output_layer):
            product = partial(_product, patch, model, layer, layer._forward_impl)
            stack.enter_context(override_attr(layer, "_forward_impl", product))
        for name, step in logit_transforms.steps(model).items():
            after = partial(_transformed, step, transforms[name])
            method = partial(_through_head, model, after) if name == logit_transforms.AROUND_HEAD else after
            stack.enter_context(override_attr(model, name, method))
        return call()


def _caller_skip_reasons(call: Call[LanguageModel], needs_labels: bool) -> Iterator[SkipReason]:
    model, gather = call.instance, call.get("runtime_gather_output")
    is_language = getattr(model.config, "task_type", "causal_lm") == "causal_lm"
    conditions = {
        "no token labels": not is_language or (needs_labels and call.get("labels") is None),
        "gathered output": getattr(model.output_layer, "gather_output", False) if gather is None else gather,
        "inference": call.get("inference_context") or call.get("inference_params"),
        "an output processor": call.get("output_processor"),
    }
    yield from (support.NEEDS_LOGITS.found(condition) for condition, shows in conditions.items() if shows)


def _model_skip_reasons(model: LanguageModel) -> Iterator[SkipReason]:
    if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
        yield support.CASTING_HEAD.found()
    layers = output_layer.linear_layers(model.output_layer)
    if not layers:
        yield support.WRAPPED_HEAD.found(type(model.output_layer).__name__)
    if any(layer.disable_grad_reduce or getattr(layer, "gtp_remat_size", 1) > 1 for layer in layers):
        yield support.UNUSUAL_HEAD.found()


def _mtp_skip_reasons(integration: Integration, model: LanguageModel) -> Iterator[SkipReason]:
    if integration.mtp_rule and model.config.mtp_num_layers and getattr(model, "mtp_process", False):
        yield integration.mtp_rule.found()


def _mtp_options(integration: Integration, model: LanguageModel) -> dict[str, bool]:
    from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

    config = model.config
    skips_unlabelled = config.cross_entropy_loss_fusion and config.cross_entropy_fusion_impl != "native"
    return {
        "mtp_takes_every_row": not integration.masks_mtp_loss and not skips_unlabelled,
        "mtp_reads_largest": model.training and hasattr(MTPLossLoggingHelper, "save_metrics_to_tracker"),
    }


def _product(
    patch: str, model: LanguageModel, layer: protocols.Head, stock: Callable[..., Tensor], **arguments: Any
) -> Any:
    hidden_SBD, weight_VD, bias_V = arguments["input"], arguments["weight"], arguments["bias"]
    if not output_layer.claim_call() or hidden_SBD.ndim != 3:
        return stock(**arguments)
    dtypes = {each.dtype for each in (hidden_SBD, weight_VD, bias_V) if each is not None}
    dtypes.add(arguments.get("output_dtype") or getattr(layer, "output_dtype", None) or weight_VD.dtype)
    make_room = partial(output_layer.make_stock_room, model, hidden_SBD, has_labels=patch == output_layer.WITH_LABELS)
    if len(dtypes) > 1:
        compat.check(patch, None, support.CASTING_HEAD.found(" and ".join(sorted(map(str, dtypes)))))
        make_room()
        return stock(**arguments)
    if not torch.is_grad_enabled():
        # GRPO's old policy takes its log-probabilities after `no_grad` has ended, and they must have no graph.
        hidden_SBD, weight_VD, bias_V = map(_without_graph, (hidden_SBD, weight_VD, bias_V))
    group, is_split = layer.tp_group, arguments["sequence_parallel"]
    keep = partial(keep_logits, patch, hidden_SBD.nbytes, weight_VD)
    head = Head(weight_VD, bias_V, IDENTITY, group, is_split, open_main_grad, keep)
    inputs = [each for each in (hidden_SBD, weight_VD, bias_V) if each is not None]
    length, samples, _ = hidden_SBD.shape
    return lazy.put_off(
        lazy.Product(patch, partial(stock, **arguments), inputs, group, make_room),
        (length * (group.size() if is_split else 1), samples, len(weight_VD)),
        Factors(hidden_SBD.flatten(0, 1), head, samples),
    )


def _without_graph(tensor: Any) -> Any:
    """Detach a tensor. A frozen parameter stays itself, so that it can be followed if its model is offloaded."""
    return tensor.detach() if tensor is not None and tensor.requires_grad else tensor


def _through_head(model: Any, after: Callable[[Any], Any], *args: Any, **kwargs: Any) -> Any:
    return after(model.output_layer(*args, **kwargs)[0])


def _transformed(stock: logit_transforms.Step, transform: Transform, logits: Tensor) -> Tensor:
    return logits.then(stock, transform) if isinstance(logits, LazyLogits) else stock(logits)


def _loss(
    stock: Callable[..., Tensor],
    labels: Tensor,
    logits: Any,
    *,
    main_labels: Tensor | None = None,
    read_labels: Tensor | None = None,
    mtp_takes_every_row: bool = False,
    mtp_reads_largest: bool = False,
) -> Tensor:
    """Compute the cross entropy in chunks. An MTP head's labels are a shifted copy, so identity tells it apart.

    `read_labels` are the main head's, without the rows whose loss nothing reads.
    """
    loss = losses.Loss(
        "cross entropy",
        samples_first=False,
        stock=lambda whole_SBV, labels_BS: (stock(labels_BS, whole_SBV),),
        chunked=lambda factors, labels_BS: _cross_entropy(factors, labels_BS)[:1],
    )
    factors = losses.factors_for(loss, logits)
    if factors is None:
        return stock(labels, logits)
    logits.note(partial(stock, labels))  # It may overwrite the logits, which later code would see.
    is_mtp = labels is not main_labels
    if not is_mtp and read_labels is not None:
        labels = read_labels
    loss_BS, logits.largest_SB = _cross_entropy(
        factors, labels, every_row=is_mtp and mtp_takes_every_row, finds_largest=is_mtp and mtp_reads_largest
    )
    return loss_BS


def _cross_entropy(
    factors: Factors, labels_BS: Tensor, every_row: bool = False, finds_largest: bool = False
) -> tuple[Tensor, tuple[Tensor, ...] | None]:
    """Return each token's loss, and on request its largest logit in this shard with that logit's column."""
    rows = factors.rows(labels_BS, every_row=every_row, may_grow=True)
    loss = CrossEntropy(factors.head, rows, finds_largest)
    loss_T = chunked_head(factors.hidden_TD, factors.head, rows, loss)
    largest_SB = loss.largest and tuple(rows.spread_loss(each).view(-1, factors.samples) for each in loss.largest)
    return factors.by_sample(loss_T), largest_SB
