"""Leaves out of the chunked loss the rows that a trainer hides with `loss_mask`, although they have a label.

Such a row's loss is multiplied by zero, so it adds nothing to the sum or to a gradient. That holds only if the
trainer's own loss function is all that reads the losses, which is checked for each micro-batch.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from megatron_memfix.kernels.labelled_rows import IGNORE_INDEX
from megatron_memfix.patches import integrations
from megatron_memfix.patches.common import compat, foreign_code, hooks, peers, structure
from megatron_memfix.patches.common.hooks import Call, Site
from megatron_memfix.patches.common.objects import class_name, override_attrs
from megatron_memfix.patches.common.protocols import LanguageModel
from megatron_memfix.patches.integrations import mcore
from megatron_memfix.rules import support
from megatron_memfix.runtime.session import session

STEP = Site(mcore.SCHEDULES, "forward_step", ("forward_step_func", "model"))


@dataclass
class _Step:
    model: Any = None  # with its wrappers, while a trainer that masks its losses runs a forward step
    is_trainers_own: bool = False


def install(patch: str) -> None:
    hooks.hook(patch, STEP, _run_step, part=support.MASKED_ROWS)


def _run_step(call: Call[None]) -> Any:
    for integration in integrations.INTEGRATIONS:
        if integration.masks_losses and (is_own := integration.masks_losses(call["forward_step_func"])) is not None:
            with override_attrs(session.state(_Step), model=call["model"], is_trainers_own=is_own):
                return call()
    return call()


def hide_rows(model: LanguageModel, labels_BS: Tensor, mask_BS: Tensor | None) -> Tensor:
    """Return the labels, with -100 in each row whose loss nothing will read. It may be a collective of the TP ranks."""
    step = session.state(_Step)
    if step.model is None:
        return labels_BS
    foreign_code.refresh()
    has_mask = mask_BS is not None and mask_BS.shape == labels_BS.shape
    reader = _reader_among(step.model, model) if step.is_trainers_own and has_mask else "the forward step"
    # The TP ranks must cut the same chunks, and one alone may have a hook.
    if peers.largest(bool(reader), model.pg_collection.tp):
        compat.check(support.MASKED_ROWS, None, support.OWN_LOSS.found(reader or "on another rank"))
        return labels_BS
    assert mask_BS is not None
    return labels_BS.masked_fill(mask_BS == 0, IGNORE_INDEX)


def _reader_among(module: Any, model: LanguageModel) -> str:
    """Return the first module from this one down to the language model that may read its losses, or else ""."""
    is_listed = any(class_name(module) in integration.loss_carriers for integration in integrations.INTEGRATIONS)
    if not is_listed or structure.has_own_call(module):
        return type(module).__name__
    if module is model:
        return ""
    children = dict(module.named_children())
    return _reader_among(children.get("module", children.get("language_model")), model)
