"""Measures each micro-batch from its first layer to the end of its backward pass, and corrects the budget by that.

It learns two figures. The *excess* is how far a measured peak has been above the prediction, and every later decision
leaves that much more free. The *program's need* is what code outside the model takes while a backward pass is due,
such as a loss or a reward model. Memory that is spent on speed leaves that free, and none is spent until it is known.

Both are rises above the live memory of the time, so what the plugin holds by choice never counts as need. Each rank
learns for itself, from the allocator's counters on the host. The peak that the trainer reports is never reset.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch import Tensor

from megatron_memfix.rules.measurements import Counters, ProgramNeed
from megatron_memfix.runtime import torch_compat
from megatron_memfix.runtime.session import session


@dataclass(eq=False)
class Watch:
    """One micro-batch, which its graph keeps alive. It keeps no tensor alive in turn."""

    model: ref[object]
    need: ProgramNeed  # as measured so far
    room: float  # what earlier micro-batches have shown that the program needs
    has_own_code: bool = False  # The model holds code of the user's, whose need at this length is not known yet.
    predicted: float = 0
    peak: int = 0  # It stays 0 under an earlier high-water mark.


@dataclass
class _State:
    excess: float = 0
    needs: WeakKeyDictionary[object, ProgramNeed] = field(default_factory=WeakKeyDictionary)
    steps: int = 0  # that a trainer has begun
    watches: WeakSet[Watch] = field(default_factory=WeakSet)
    room: float = 0  # the most of theirs
    most_in_flight: int = 1
    latest_size: float = 0
    live: int = 0  # the latest reading
    is_fresh: bool = False  # No prediction has used that reading yet.
    # The rest describes the interval since the counters were last compared.
    start: Counters = field(default_factory=Counters)
    is_outside_the_model: bool = False
    predicted: float = 0
    unplaced: float = 0  # the largest size that was expected without a fresh reading. It waits for the next.


def excess() -> float:
    """Return the most bytes by which a micro-batch's peak has exceeded its prediction."""
    return session.state(_State).excess


def room_for_program() -> float:
    """Return the headroom that anything spent on speed must leave free. It is infinite until that has been measured."""
    state = session.state(_State)
    return state.room - state.excess  # The headroom already lacks the excess.


def steps() -> int:
    """Return how many steps a trainer has begun in this process."""
    return session.state(_State).steps


def has_measured() -> bool:
    """Return whether any micro-batch has come after the measured ones, and so could spend memory on speed."""
    state = session.state(_State)
    return bool(state.needs) and state.steps != 1


def is_watching() -> bool:
    return bool(session.state(_State).watches)


def most_in_flight() -> int:
    """Return the most calls of a model that have waited for their backward passes at once, as in a pipeline."""
    return session.state(_State).most_in_flight


def live_bytes() -> int:
    """Return `memory_allocated`, without its flattening and sorting of all counters, which is ten times slower."""
    state, counters = session.state(_State), torch.cuda.memory_stats_as_nested_dict()
    state.live = counters["allocated_bytes"]["all"]["current"] if counters else torch.cuda.memory_allocated()
    state.is_fresh = True
    return state.live


def expect(size: float) -> None:
    """Predict that live memory will rise by at most `size`. Inside the model, this reads no counter of its own."""
    state = session.state(_State)
    if state.is_outside_the_model and state.watches:
        _end_interval(is_outside_the_model=True)
    if not state.is_fresh:
        state.unplaced = max(state.unplaced, size)
    state.predicted = max(state.predicted, state.live + size)
    state.is_fresh, state.latest_size = False, size


def start_step() -> None:
    """Note that a trainer begins a step. All of its first step then counts as unmeasured."""
    state = session.state(_State)
    state.steps += 1
    state.watches.clear()  # A graph that the last step has left behind gets no backward pass.


def enter_model() -> None:
    _end_interval(is_outside_the_model=False)


def watch(model: object, tokens: int) -> Watch:
    """Start measuring a micro-batch that will have a backward pass."""
    state = session.state(_State)
    known = None if state.steps == 1 else state.needs.get(model)
    new = Watch(ref(model), ProgramNeed(tokens), math.inf if known is None else known.room(tokens))
    _end_interval(is_outside_the_model=False)
    state.watches.add(new)
    state.most_in_flight = max(state.most_in_flight, len(state.watches))
    state.room = max(state.room, new.room)
    return new


def leave_model(watched: Watch | None, output: Tensor | None) -> None:
    """Measure the program until backward reaches the model's `output`, and learn when that backward pass ends."""
    _end_interval(is_outside_the_model=True)
    if watched is None or output is None or not torch_compat.is_available(torch_compat.Need.BACKWARD_PLAN):
        return

    def start_backward(_: object) -> None:
        enter_model()
        torch_compat.call_after_backward(lambda: _learn(watched))

    if (node := torch_compat.lasting_node(output)) is not None:
        node.register_prehook(start_backward)


@contextlib.contextmanager
def unmeasured() -> Iterator[None]:
    """Leave the enclosed work, which is no part of a step, out of all measurements."""
    state = session.state(_State)
    _end_interval(state.is_outside_the_model)
    try:
        with session.set_aside(_State):
            yield
    finally:
        state.start = _read_counters()
        state.live = state.start.live


def _learn(watched: Watch) -> None:
    state = session.state(_State)
    # The last layer's backward ran beside the gradients that the others had left.
    state.unplaced = max(state.unplaced, state.latest_size)
    _end_interval(is_outside_the_model=True)
    state.watches.discard(watched)
    state.room = max((each.room for each in state.watches), default=0)
    state.excess = max(state.excess, watched.peak - watched.predicted)
    if (model := watched.model()) is not None:
        state.needs[model] = state.needs.get(model, watched.need).merged(watched.need)


def _end_interval(is_outside_the_model: bool) -> None:
    """Add what the counters show since they were last compared to every micro-batch in flight."""
    state, now = session.state(_State), _read_counters()
    for each in state.watches:
        each.predicted = max(each.predicted, state.predicted, now.live + state.unplaced)
        if now.peak > state.start.peak:
            each.peak = max(each.peak, now.peak)
        if state.is_outside_the_model:
            each.need = each.need.with_interval(state.start, now)
        elif each.has_own_code and now.peak == state.start.peak and each.peak < now.peak:
            each.need = each.need.with_floor(now.peak - state.start.live)  # All that is known is that it stayed below.
    state.room = max((each.room for each in state.watches), default=0)
    state.start, state.is_outside_the_model = now, is_outside_the_model
    state.live, state.is_fresh = now.live, True
    state.predicted = state.unplaced = 0


def _read_counters() -> Counters:
    if counters := torch.cuda.memory_stats_as_nested_dict():
        return Counters(*(counters["allocated_bytes"]["all"][name] for name in ("current", "peak", "allocated")))
    ever = torch.cuda.memory_stats().get("allocated_bytes.all.allocated", 0)
    return Counters(torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated(), ever)
