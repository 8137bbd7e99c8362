"""What the allocator's counters show of a program's own tensors, and how that carries over to later micro-batches."""

import math

import pytest

from megatron_memfix.rules.measurements import Counters, ProgramNeed

START = Counters(live=100, peak=500, ever=1000)


@pytest.mark.parametrize(
    ("end", "most", "floor"),
    [
        (Counters(100, 700, 9000), 600, 600),
        (Counters(100, 500, 9000), 400, 0),
        (Counters(100, 500, 1030), 30, 30),
        (Counters(100, 100, 1900), 900, 900),
        (Counters(100, 500, 20), 400, 0),
        (Counters(100, 100, 20), math.inf, 0),
    ],
    ids=["a new peak", "under an old peak", "little was allocated", "peak reset", "sum reset", "both reset"],
)
def test_an_interval_gives_the_tightest_bound_that_still_holds(end, most, floor):
    assert ProgramNeed(64).with_interval(START, end) == ProgramNeed(64, most, floor)


def test_an_allocator_that_keeps_no_sum_is_not_taken_to_have_allocated_nothing():
    assert ProgramNeed(64).with_interval(Counters(100, 500), Counters(100, 500)).most == 400


def test_a_micro_batch_needs_the_most_of_its_intervals():
    need = ProgramNeed(64).with_interval(START, Counters(100, 700, 9000))
    assert need.with_interval(START, START) == need


@pytest.mark.parametrize(("tokens", "room"), [(1, 64), (64, 64), (72, 81), (73, math.inf)])
def test_a_need_never_shrinks_with_the_length_and_covers_only_a_slightly_longer_one(tokens, room):
    assert ProgramNeed(64, most=64).room(tokens) == room


@pytest.mark.parametrize(
    ("later", "merged"),
    [
        (ProgramNeed(64, 70), ProgramNeed(64, 70, 50)),
        (ProgramNeed(64, 0), ProgramNeed(64, 50, 50)),
        (ProgramNeed(64, 900), ProgramNeed(64, 400, 50)),
        (ProgramNeed(64, 900, 900), ProgramNeed(64, 900, 900)),
        (ProgramNeed(8, 900, 900), ProgramNeed(64, 400, 50)),
        (ProgramNeed(128, 900), ProgramNeed(128, 900, 50)),
    ],
    ids=["tighter", "without its own tensor", "looser", "a larger own tensor", "much shorter", "much longer"],
)
def test_later_measurements_tighten_the_bound_but_keep_what_the_program_has_shown(later, merged):
    assert ProgramNeed(64, 400, 50).merged(later) == merged
