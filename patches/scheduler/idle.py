"""Lets a short micro-batch run its layers exactly as stock does, without a plan.

A card finishes short layers faster than the host can launch them, so all that the scheduler does for a layer would add
to the step. A micro-batch is *idle* if it is that short, has room under any routing, and has no recompute to skip.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from megatron_memfix.patches.common import gradient_order, peers
from megatron_memfix.patches.common.peers import Peers
from megatron_memfix.patches.common.protocols import LanguageModel
from megatron_memfix.rules import cards, policy, timing
from megatron_memfix.rules.memory.shapes import LayerShape
from megatron_memfix.runtime import budget, learning, offload, static_memory, stats
from megatron_memfix.runtime.session import session
from megatron_memfix.runtime.usage import Usage


class _Model(NamedTuple):
    shapes: Counter[LayerShape]
    group: Peers
    card: cards.Card


@dataclass
class _Known:
    models: WeakKeyDictionary[LanguageModel, _Model | None] = field(default_factory=WeakKeyDictionary)


def learn(model: LanguageModel, shapes: Iterable[LayerShape], group: Peers) -> None:
    """Find out from a model's first plan whether it can ever be idle. That call may be a collective."""
    known, config = session.state(_Known).models, model.config
    if model in known:
        return
    known[model] = None
    if config.recompute_granularity != "full" and config.pipeline_model_parallel_size == 1:
        card, counts = cards.of_device(torch.cuda.get_device_name()), Counter(shapes)
        is_unknown = card is None or not all(shape.known for shape in counts)
        if not peers.largest(is_unknown, group) and card is not None:
            known[model] = _Model(counts, group, card)


def enter(model: LanguageModel, hidden: Tensor, head_bytes: Callable[[], float]) -> bool:
    """Return whether this micro-batch is idle on all ranks that share its collectives. It may be a collective."""
    known = session.state(_Known).models.get(model)
    if known is None or session.settings.chunk_tokens is not None:
        return False
    tokens, samples, ranks = hidden.shape[:2].numel(), hidden.shape[1], model.config.expert_model_parallel_size
    need = sum(count * policy.idle_bytes(shape, tokens, samples, ranks) for shape, count in known.shapes.items())
    is_idle = (
        all(timing.is_host_bound(shape, tokens, samples, known.card) for shape in known.shapes)
        and learning.most_in_flight() == 1
        and not static_memory.has_moved()
        and not gradient_order.matters(model)  # type: ignore[arg-type]  # A data-parallel peer may tile.
        and need + max(head_bytes(), learning.room_for_program()) <= budget.headroom()
    )
    if peers.largest(not is_idle, known.group):
        return False
    stats.local().totals.latest = Usage(learning.steps())
    offload.make_room(need)
    return True
