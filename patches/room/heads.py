"""Makes room for the logits of every head that the chunked loss leaves to stock, whatever the reason.

The room is made at each call of the output layer, so an MTP head gets its own, beside what the earlier ones saved.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from megatron_memfix.patches import cross_entropy
from megatron_memfix.patches.common import hooks
from megatron_memfix.rules import sizing
from megatron_memfix.runtime import offload


def install() -> None:
    module = "megatron.core.models.common.language_module.language_module"
    hooks.hook((), module, "LanguageModule.__call__", _call_model)


def _call_model(stock: Callable[..., Any], model: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """The hook is added per call, because a tuner may replace the head after the model is built."""
    from megatron.core.models.common.language_module.language_module import LanguageModule

    # `stock` is nn.Module's call, and a subclass may have another base in between.
    head, stock = getattr(model, "output_layer", None), super(LanguageModule, model).__call__
    if not isinstance(head, nn.Module):
        return stock(*args, **kwargs)
    has_labels = hooks.arguments(model.forward, args, kwargs).get("labels") is not None
    with head.register_forward_pre_hook(partial(_make_room, model, has_labels), with_kwargs=True):
        return stock(*args, **kwargs)


def _make_room(model: Any, has_labels: bool, head: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    if cross_entropy.defers(head):
        return
    config, hidden = model.config, (*args, *kwargs.values())[0]
    ranks = config.tensor_model_parallel_size
    gathered = ranks if config.sequence_parallel else 1
    rows = hidden.shape[:-1].numel() * gathered
    width = _shard_width(model, head)
    if kwargs.get("runtime_gather_output") or getattr(head, "gather_output", False):
        width *= ranks
    loss = sizing.loss_kind(config.cross_entropy_loss_fusion, config.cross_entropy_fusion_impl)
    each = sizing.logit_bytes(loss if has_labels else "caller", hidden.element_size(), _is_altered(model, head))
    offload.make_room(
        sizing.total(
            logits=rows * width * each, gathered_input=gathered * hidden.nbytes, its_gradient=gathered * hidden.nbytes
        )
    )


def _shard_width(model: Any, head: nn.Module) -> int:
    """A wrapper holds Megatron's head inside it, and a classifier is a plain linear layer."""
    for module in head.modules():
        if width := getattr(module, "output_size_per_partition", None):
            return width
    return getattr(head, "out_features", None) or model.vocab_size // model.config.tensor_model_parallel_size


def _is_altered(model: Any, head: nn.Module) -> bool:
    return cross_entropy.is_wrapped(head) or cross_entropy.changes_logits(model)
