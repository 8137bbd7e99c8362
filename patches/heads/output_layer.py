"""Finds the user's own code in a model's head, and makes room for the logits of every head that is left to stock.

The room is made at each call of the output layer, so an MTP head gets its own, beside what the earlier ones saved.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from torch import Tensor, nn

from megatron_memfix.kernels.transform import IDENTITY, Transform
from megatron_memfix.patches.common import compat, foreign_code, logit_transforms, peers, structure
from megatron_memfix.patches.common.objects import override_attr
from megatron_memfix.patches.common.protocols import Head, LanguageModel
from megatron_memfix.patches.integrations import mcore
from megatron_memfix.rules import policy, support
from megatron_memfix.rules.conditions import SkipReason
from megatron_memfix.rules.memory import loss_kind, total
from megatron_memfix.runtime import offload
from megatron_memfix.runtime.session import session

WITH_LABELS = "cross_entropy"
PATCHES = WITH_LABELS, "log_probs", "distillation"
LOSS = "compute_language_model_loss"


@dataclass
class _Calls:
    # The patch that takes the logits that a model returns, with what it has found in the trainer.
    owners: dict[LanguageModel, tuple[str, Sequence[SkipReason]]] = field(default_factory=dict)
    doubts: dict[LanguageModel, list[SkipReason]] = field(default_factory=dict)  # agreed for the running call


@dataclass
class _LazyHead:
    head: object = None
    stock_calls: int = 0


@contextlib.contextmanager
def lazy(head: object, stock_calls: int) -> Iterator[None]:
    """Let a patch take over this output layer's matrix product, except in its first `stock_calls` calls."""
    lazy_head = session.state(_LazyHead)
    lazy_head.head, lazy_head.stock_calls = head, stock_calls
    try:
        yield
    finally:
        lazy_head.head = None


def is_lazy(head: object) -> bool:
    return head is not None and session.state(_LazyHead).head is head


def claim_call() -> bool:
    """Return whether the running call of the output layer is a lazy one. Ask once per call."""
    lazy_head = session.state(_LazyHead)
    if lazy_head.stock_calls:
        lazy_head.stock_calls -= 1
        return False
    return True


def owned_by(patch: str, model: LanguageModel, found: Sequence[SkipReason]) -> contextlib.AbstractContextManager[None]:
    """Let this patch take the logits that the model returns, unless any rank has `found` a reason against it."""
    return override_attr(session.state(_Calls), "owners", {model: (patch, found)})


def owner(model: LanguageModel, has_labels: bool) -> str:
    """Return the patch that owns this call's head. If none takes the logits, `cross_entropy` reports why it is idle."""
    return WITH_LABELS if has_labels else session.state(_Calls).owners.get(model, (WITH_LABELS,))[0]


@contextlib.contextmanager
def inspected(model: Any) -> Iterator[list[SkipReason]]:
    """Check the head's structure for one call of the model, and yield why the TP ranks must leave it to stock.

    It is a collective, unless the same call has been here already, or the job's options leave every head to stock.
    """
    calls = session.state(_Calls)
    has_head = getattr(model, "post_process", False) and hasattr(model, "output_layer")
    if model in calls.doubts or not (has_head and any(compat.is_supported(each, model.config) for each in PATCHES)):
        yield calls.doubts.get(model, [])
        return
    found = [*_users_code(model), *calls.owners.get(model, ("", ()))[1]]
    doubts = peers.agreed(found, model.pg_collection.tp)
    with override_attr(calls, "doubts", {model: doubts}):
        yield doubts


def _users_code(model: Any) -> Iterator[SkipReason]:
    version = foreign_code.refresh()
    yield from structure.process_wide()
    if isinstance(model.output_layer, nn.Module):
        yield from structure.of(model.output_layer, version).outside()
    entries = frozenset({LOSS, "_postprocess" if hasattr(model, "_postprocess") else "forward"})
    yield from map(support.REPLACED_FUNCTION.found, foreign_code.replaced_methods(model, entries))
    observation = sys.modules.get(f"{mcore.CORE}.tensor_observation")
    if observation and any(map(observation.is_observing_tensor, ("output_logits", "mtp_logits"))):
        yield support.NEEDS_LOGITS.found("a tensor observer")


def linear_layers(head: Any) -> list[Head]:
    """Return Megatron's own output layers, one of which gives this head's whole result, or none if it does more."""
    from megatron.core.tensor_parallel import ColumnParallelLinear

    if getattr(type(head), "forward", None) is ColumnParallelLinear.forward:
        return [cast(Head, head)]
    if type(head).__name__ != "ModulesToSaveWrapper":
        return []
    copies = [linear_layers(each) for each in (head.original_module, *head.modules_to_save.values())]
    return [layer for copy in copies for layer in copy] if all(copies) else []


def _transforms(model: LanguageModel, head: nn.Module) -> dict[str, Transform] | None:
    """Return what lies between Megatron's own layer and the loss, or None if that is unknown or in doubt."""
    is_plain = linear_layers(head) and not session.state(_Calls).doubts.get(model)
    return logit_transforms.transforms(model) if is_plain else None


def _is_altered(model: LanguageModel, head: nn.Module) -> bool:
    """Return whether anything works on the logits between Megatron's own layer and the loss."""
    transforms = _transforms(model, head)
    return transforms is None or any(each != IDENTITY for each in transforms.values())


def expected_room(model: LanguageModel, hidden: Tensor, has_labels: bool) -> float:
    """Return what the heads will need after the last layer, with the final norm's input and output."""
    head = getattr(model, "output_layer", None)
    if not isinstance(head, nn.Module):
        return 0
    patch = owner(model, has_labels)
    is_taken = compat.is_supported(patch, model.config) and (has_labels or patch != WITH_LABELS)
    mtp_heads = model.config.mtp_num_layers or 0  # Whether they take chunks depends on the release.
    is_taken &= getattr(head, "output_dtype", None) in (None, hidden.dtype)
    if is_taken and _transforms(model, head) is not None:
        own = policy.room_before_chunked_head(hidden.nbytes)
    else:
        own = _stock_room(model, head, hidden, has_labels, False)
    mtp = mtp_heads and mtp_heads * _stock_room(model, head, hidden, True, False)
    return total(own=own, mtp=mtp, final_norm=2 * hidden.nbytes)


def stock_bytes(model: LanguageModel, hidden: Tensor, has_labels: bool) -> float:
    """Return what stock's head and loss would hold for these hidden states, or 0 on a stage without a head."""
    head = getattr(model, "output_layer", None)
    return _stock_room(model, head, hidden, has_labels, False) if isinstance(head, nn.Module) else 0


def making_room(model: LanguageModel, has_labels: bool) -> contextlib.AbstractContextManager[Any]:
    """Make room before each call of the head that is left to stock, during one call of the model."""
    head = getattr(model, "output_layer", None)  # A tuner may replace it after the model is built.
    if not isinstance(head, nn.Module):
        return contextlib.nullcontext()
    return head.register_forward_pre_hook(partial(_make_room, model, has_labels), with_kwargs=True)


def _make_room(model: LanguageModel, has_labels: bool, head: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    if session.state(_LazyHead) == _LazyHead(head, stock_calls=0):
        return
    hidden = (*args, *kwargs.values())[0]
    offload.make_room(_stock_room(model, head, hidden, has_labels, bool(kwargs.get("runtime_gather_output"))))


def make_stock_room(model: LanguageModel, hidden: Tensor, has_labels: bool) -> None:
    """Make room for the logits of a lazy call, which turn out to be needed."""
    offload.make_room(_stock_room(model, cast(nn.Module, model.output_layer), hidden, has_labels, False))


def _stock_room(model: LanguageModel, head: nn.Module, hidden: Tensor, has_labels: bool, gathers: bool) -> float:
    config = model.config
    ranks = config.tensor_model_parallel_size
    gathered = ranks if config.sequence_parallel else 1
    rows = hidden.shape[:-1].numel() * gathered
    width = _shard_width(model, head)
    if gathers or getattr(head, "gather_output", False):
        width *= ranks
    loss = loss_kind(config.cross_entropy_loss_fusion, config.cross_entropy_fusion_impl)
    each = policy.logit_bytes(loss if has_labels else "caller", hidden.element_size(), _is_altered(model, head))
    return policy.room_before_stock_head(rows * width * each, gathered * hidden.nbytes)


def _shard_width(model: LanguageModel, head: nn.Module) -> int:
    """Return this rank's columns of logits. A wrapper holds Megatron's head, and a classifier is a plain layer."""
    for module in head.modules():
        if width := getattr(module, "output_size_per_partition", None):
            return width
    return getattr(head, "out_features", None) or model.vocab_size // model.config.tensor_model_parallel_size
