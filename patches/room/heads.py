"""Makes room for the logits of every head that no patch computes in chunks, whatever the reason.

The room is made at each call of the output layer, so an MTP head gets its own, beside what the earlier ones saved.
"""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from megatron_memfix.patches import hosts
from megatron_memfix.patches.common import hooks, standing
from megatron_memfix.patches.common.hooks import BUDGET, Call
from megatron_memfix.patches.common.protocols import LanguageModel
from megatron_memfix.patches.hosts import mcore
from megatron_memfix.rules import policy, sizing
from megatron_memfix.rules.sizing import total
from megatron_memfix.runtime import offload, private
from megatron_memfix.runtime.private import Need
from megatron_memfix.runtime.session import session


@dataclass
class _Deferral:
    head: object = None
    stock_calls: int = 0


@contextlib.contextmanager
def deferring(head: object, stock_calls: int) -> Iterator[None]:
    """Inside, a patch takes over this output layer's matrix product, except in its first `stock_calls` calls."""
    deferral = session.state(_Deferral)
    deferral.head, deferral.stock_calls = head, stock_calls
    try:
        yield
    finally:
        deferral.head = None


def claim_call(layer: object) -> bool:
    """Whether the running call of this linear layer is a deferred one. Ask once per call."""
    deferral = session.state(_Deferral)
    if layer is deferral.head and deferral.stock_calls:
        deferral.stock_calls -= 1
        return False
    return layer is deferral.head


def is_wrapped(head: object) -> bool:
    from megatron.core.tensor_parallel import ColumnParallelLinear

    if getattr(type(head), "forward", None) is not ColumnParallelLinear.forward or "forward" in vars(head):
        return True
    return not private.is_available(Need.HOOK_TABLES) or private.has_forward_hooks(head)


def changes_logits(model: LanguageModel) -> bool:
    """A model caps or scales its logits by overriding this method of mcore-bridge's."""
    method = getattr(model, "_forward_output_layer", None)
    return method is not None and all(method.__module__ != host.language_model for host in hosts.HOSTS)


def model_arguments(call: Call[Any]) -> dict[str, Any]:
    names = inspect.signature(call.instance.forward).parameters if call.args else ()
    return dict(zip(names, call.args, strict=False)) | call.kwargs


def expected_room(model: LanguageModel, hidden: Tensor, has_labels: bool) -> float:
    """What the heads will need after the last layer, with the final norm's input and output."""
    head = getattr(model, "output_layer", None)
    if not isinstance(head, nn.Module):
        return 0
    is_on = standing.would_apply("cross_entropy", model.config)
    mtp_heads = model.config.mtp_num_layers or 0  # Whether they take chunks depends on the release.
    if is_on and has_labels and not is_wrapped(head) and not changes_logits(model):
        own = policy.room_before_chunked_head(hidden.nbytes)
    else:
        own = _stock_room(model, head, hidden, has_labels, False)
    return total(own=own, mtp=mtp_heads * _stock_room(model, head, hidden, True, False), final_norm=2 * hidden.nbytes)


def install() -> None:
    hooks.hook(BUDGET, mcore.MODEL_CALL, _call_model)


def _call_model(call: Call[Any]) -> Any:
    """The hook is added per call, because a tuner may replace the head after the model is built."""
    from megatron.core.models.common.language_module.language_module import LanguageModule

    model = call.instance
    # The stock function is nn.Module's call, and a subclass may have another base in between.
    head, stock = getattr(model, "output_layer", None), super(LanguageModule, model).__call__
    if not isinstance(head, nn.Module):
        return stock(*call.args, **call.kwargs)
    make_room = partial(_make_room, model, model_arguments(call).get("labels") is not None)
    with head.register_forward_pre_hook(make_room, with_kwargs=True):
        return stock(*call.args, **call.kwargs)


def _make_room(model: LanguageModel, has_labels: bool, head: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    if session.state(_Deferral) == _Deferral(head, stock_calls=0):
        return
    hidden = (*args, *kwargs.values())[0]
    offload.make_room(_stock_room(model, head, hidden, has_labels, bool(kwargs.get("runtime_gather_output"))))


def _stock_room(model: LanguageModel, head: nn.Module, hidden: Tensor, has_labels: bool, gathers: bool) -> float:
    config = model.config
    ranks = config.tensor_model_parallel_size
    gathered = ranks if config.sequence_parallel else 1
    rows = hidden.shape[:-1].numel() * gathered
    width = _shard_width(model, head)
    if gathers or getattr(head, "gather_output", False):
        width *= ranks
    loss = sizing.loss_kind(config.cross_entropy_loss_fusion, config.cross_entropy_fusion_impl)
    is_altered = is_wrapped(head) or changes_logits(model)
    each = sizing.logit_bytes(loss if has_labels else "caller", hidden.element_size(), is_altered)
    return policy.room_before_stock_head(rows * width * each, gathered * hidden.nbytes)


def _shard_width(model: LanguageModel, head: nn.Module) -> int:
    """A wrapper holds Megatron's head inside it, and a classifier is a plain linear layer."""
    for module in head.modules():
        if width := getattr(module, "output_size_per_partition", None):
            return width
    return getattr(head, "out_features", None) or model.vocab_size // model.config.tensor_model_parallel_size
