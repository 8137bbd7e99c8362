"""Chooses which weights and optimizer state wait on the host, from the room that the card lacks at each moment.

Nothing is decided at start-up. Units leave when something needs their room, and stay on the card again once samples are
short. Each rank decides for itself, since a move takes no collective. `rules/streaming.py` defines the terms.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from megatron_memfix.rules import policy, streaming
from megatron_memfix.rules.streaming import Demand, Tier
from megatron_memfix.runtime import budget, handshake, host_ledger, parked, stats
from megatron_memfix.runtime.parked import Block
from megatron_memfix.runtime.session import session
from megatron_memfix.runtime.usage import ON_HOST, Measure, Usage


@dataclass(eq=False)
class Unit:
    blocks: list[Block]
    tier: Tier
    order: float  # within its tier
    may_move: Callable[[], bool]  # asked just before it would become streamed
    is_streamed: bool = False
    unmade_bytes: int = 0  # of state that Adam will make in its first step. Until then it counts as away.

    @property
    def size(self) -> int:
        return self.unmade_bytes + sum(block.size for block in self.blocks)

    @property
    def away_bytes(self) -> int:
        return self.unmade_bytes + sum(block.size for block in self.blocks if block.is_away)

    def leave(self, waits: bool = True) -> None:
        """Move it to the host, as far as that can be done. Without `waits`, its memory is not freed yet."""
        try:
            for block in self.blocks:
                (block.leave if waits else block.start_leaving)()
        except host_ledger.HostFull as reason:
            self.is_streamed = False
            stats.warn_once(block.patch, str(reason))


@dataclass
class _State:
    units: WeakKeyDictionary[object, list[Unit]] = field(default_factory=WeakKeyDictionary)  # by their owner
    demands: WeakKeyDictionary[object, Demand] = field(default_factory=WeakKeyDictionary)  # of micro-batches in flight
    at_once: int = 1
    in_use: Collection[Unit] = ()
    has_moved: bool = False
    has_planned: bool = False


def register(owner: object, unit: Unit) -> None:
    """Allow a unit to leave the card, for as long as its owner lives."""
    session.state(_State).units.setdefault(owner, []).append(unit)
    for block in unit.blocks:
        block.before_fault = _before_fault


def units() -> list[Unit]:
    """Return the units that hold anything, in the order in which they are streamed."""
    found = (unit for owned in session.state(_State).units.values() for unit in owned if unit.size)
    return sorted(found, key=lambda unit: (unit.tier, unit.order))


def measure() -> None:
    """Count every unit again, after other code has taken some tensors or moved them."""
    for block in (block for owned in session.state(_State).units.values() for unit in owned for block in unit.blocks):
        block.measure()


def has_units() -> bool:
    return bool(session.state(_State).units)


def has_moved() -> bool:
    """Return whether any unit has ever been streamed. Until then, a job skips the work of bringing them back."""
    return session.state(_State).has_moved


def is_lacking(size: float, margin: float = policy.MARGIN) -> bool:
    """Return whether the card cannot hold this much more, even with the share that the budget leaves free."""
    return streaming.is_lacking(size, budget.free_bytes(_limit_bytes()), margin)


def make_room(size: float, margin: float = policy.MARGIN, later: float = 0) -> None:
    """Stream units until the budget can hold `size` more bytes, if the card cannot hold those and the `later` ones.

    A job that has had to stream in its start-up keeps to the budget for the rest of that.
    """
    state = session.state(_State)
    if not state.units or not ((state.has_moved and not state.has_planned) or is_lacking(size + later, margin)):
        return
    for unit in units():
        if budget.headroom_within(_limit_bytes()) >= size:
            break
        if not unit.is_streamed and unit.may_move():
            _start_streaming(unit)
        if unit.away_bytes < unit.size:
            _dismiss([unit])


def plan(owner: object, demand: Demand, reclaimable: float, at_once: int) -> None:
    """Stream what the largest micro-batch in flight needs, and no more. This one is in flight while `owner` lives.

    Activations on the device will give up `reclaimable` bytes by themselves.
    """
    state = session.state(_State)
    state.demands[owner], state.at_once, state.in_use, state.has_planned = demand, at_once, (), True
    demand = max(state.demands.values())
    away = sum(unit.away_bytes for owned in state.units.values() for unit in owned)
    chosen: Sequence[Unit] = ()
    if streaming.is_lacking(demand.modelled, budget.free_bytes(_limit_bytes()) + reclaimable - away):
        budget.reserve_for_weights(0)
        headroom = budget.headroom_within(_limit_bytes()) + reclaimable - away
        able = [unit for unit in units() if unit.may_move()]
        chosen = able[: streaming.streamed_count([(x.tier, x.size) for x in able], demand, headroom, at_once)]
    if chosen or state.has_moved:
        parked.forget_addresses()
        newly = [unit for unit in chosen if not unit.is_streamed]
        for unit in units():
            unit.is_streamed = False
        for unit in chosen:
            _start_streaming(unit)
        _dismiss([unit for unit in chosen if unit.tier.is_state or unit in newly])
        for block in (block for unit in units() if not unit.is_streamed for block in unit.blocks):
            block.drop_stale_copy()


def account(usage: Usage) -> None:
    """Tell the report what waits on the host during the micro-batch that has just been planned."""
    totals = stats.local().totals
    for unit in (unit for unit in (units() if has_moved() else ()) if unit.is_streamed):
        measure = Measure.STATE if unit.tier.is_state else Measure.WEIGHTS
        totals.add(measure.value, unit.size)
        totals.add(ON_HOST, unit.unmade_bytes + sum(block.size / block.sharers for block in unit.blocks))
        totals.need(usage, measure)


def visit(*visitors: Unit, leaving: Sequence[Unit] = ()) -> None:
    """Start bringing these units to the card. Other streamed ones make way, but for those that are still `leaving`."""
    session.state(_State).in_use = *visitors, *leaving
    if any(unit.away_bytes for unit in visitors):
        _dismiss(units())
        for block in (block for unit in visitors for block in unit.blocks if block.is_away):
            block.start_returning()
            stats.count(block.patch)
        _reserve()


def end_visits() -> None:
    session.state(_State).in_use = ()
    _dismiss(units())


def _limit_bytes() -> float:
    return streaming.limit_bytes(session.settings)


def _start_streaming(unit: Unit) -> None:
    handshake.verify()  # The ledger needs to know the node's ranks.
    unit.is_streamed = session.state(_State).has_moved = True


def _before_fault(blocks: Sequence[Block]) -> None:
    _dismiss([unit for unit in units() if set(unit.blocks).isdisjoint(blocks)])


def _dismiss(candidates: Sequence[Unit]) -> None:
    for unit in candidates:
        if unit.is_streamed and unit not in session.state(_State).in_use:
            unit.leave()
    _reserve()


def _reserve() -> None:
    """Keep the room of the weights that are due back from the budget, which would spend it on activations."""
    weights = [unit for unit in units() if not unit.tier.is_state]
    streamed = [unit.size for unit in weights if unit.is_streamed]
    visiting = min(streaming.visiting_bytes(max(streamed, default=0), session.state(_State).at_once), sum(streamed))
    budget.reserve_for_weights(max(visiting + sum(unit.away_bytes for unit in weights) - sum(streamed), 0))
