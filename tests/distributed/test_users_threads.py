"""A thread of the user's may use a tensor while it moves, and otherwise runs as it does under stock."""

import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from megatron_memfix import enable
from megatron_memfix.patches.common import users_threads
from megatron_memfix.rules.streaming import Tier
from megatron_memfix.runtime import parked, static_memory, thread_calls
from megatron_memfix.runtime.parked import Block
from tests.utils import warm

pytestmark = pytest.mark.slow


def parkable():
    """A weight, its block and its values, with the patches installed."""
    enable()
    weight = nn.Parameter(torch.arange(1024.0).view(32, 32), requires_grad=False)
    return weight, Block("weight_offload", lambda: [weight]), weight.clone()


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def modes():
    return [type(each).__name__ for each in torch.overrides._get_current_function_mode_stack()]


class Paused:
    """Runs a method in another thread, and stops it where torch has chosen to run no `__torch_function__`."""

    def __init__(self, method):
        self.has_begun, self.may_end = threading.Event(), threading.Event()
        self.result = ThreadPoolExecutor(1).submit(method, self)
        assert self.has_begun.wait(60)

    def __index__(self):  # torch asks several times as it parses the arguments, before and after it runs a mode.
        if not modes():
            self.has_begun.set()
            assert self.may_end.wait(60)
        return 0

    def finish(self):
        self.may_end.set()
        return self.result.result()


def _leave_during_a_method(before):
    weight, block, values = parkable()
    if before != "nothing":
        assert block.leave()
    if before == "step":
        block.forget()
    if before == "deepcopy":
        copy.deepcopy(weight)
    if before == "extension":
        with parked.read_by_extension([weight]):
            call = Paused(lambda zero: weight.sum([zero]))
    else:
        call = Paused(lambda zero: weight.sum([zero]))
    return block.leave(), call.finish().equal(values.sum(0)), block.leave()


@pytest.mark.parametrize("before", ["nothing", "step", "deepcopy", "extension"])
def test_a_tensor_stays_until_another_threads_method_has_ended(before):
    assert warm.call(_leave_during_a_method, before) == [(False, True, True)]


def _begin_as_the_class_changes():
    (weight, block, values), calls = parkable(), []
    watch = block.watch

    def watch_late(tensor):
        calls.append(Paused(lambda zero: weight.sum([zero])))
        watch(tensor)

    block.watch = watch_late
    has_left = block.leave()
    del block.watch
    return has_left, calls[0].finish().equal(values.sum(0)), block.leave()


def test_a_call_that_begins_just_before_the_class_changes_is_seen():
    assert warm.call(_begin_as_the_class_changes) == [(False, True, True)]


def _fetch_during_the_trainers_method():
    weights, blocks, values = zip(*(parkable() for _ in range(4)), strict=True)
    for order, block in enumerate(blocks):
        static_memory.register(block, static_memory.Unit([block], Tier.LAYER, order, bool, is_streamed=True))
    static_memory.end_visits()
    blocks[0].forget()

    class Zero:
        def __index__(self):
            in_a_thread(lambda: [each.add_(0).shape for each in weights[1:]])
            away.append([block.is_away for block in blocks])
            return 0

    away = []
    return weights[0].sum([Zero()]).equal(values[0].sum(0)), away[-1]


def test_a_thread_sends_off_what_it_has_fetched_but_not_what_the_trainer_may_be_using():
    assert warm.call(_fetch_during_the_trainers_method) == [(True, [False, True, True, False])]


WRITES = (
    lambda weight: weight.data.add_(1),
    lambda weight: torch._foreach_add_([weight], 1),
    lambda weight: torch.add(weight + 0, 1, out=weight),
)


def _write_beside_an_extension():
    (weight, block, values), other = parkable(), torch.ones(1)
    for write in WRITES:
        assert block.leave()
        with parked.read_by_extension([weight]):
            in_a_thread(write, weight)
    assert block.leave()
    with parked.read_by_extension([weight]):
        in_a_thread(other.sum)
    return parked.block_of(weight) is block, weight.equal(values + len(WRITES))


def test_a_write_is_kept_while_an_extension_has_the_plain_tensor():
    assert warm.call(_write_beside_an_extension) == [(True, True)]


def _use_while_it_moves():
    weight, block, values = parkable()
    sys.setswitchinterval(1e-6)

    def use():
        sums = []
        for _ in range(300):
            weight.data.add_(1)
            sums.append(float((weight - values).sum()))
        return sums

    with ThreadPoolExecutor(1) as pool:
        sums = pool.submit(use)
        while not sums.done():
            block.leave()
            with parked.read_by_extension([weight]):
                pass
    return sums.result()


def test_another_thread_may_read_and_write_while_it_moves():
    assert warm.call(_use_while_it_moves) == [[1024.0 * count for count in range(1, 301)]]


def _read_while_swift_offloads():
    weight, block, values = parkable()
    assert block.leave()
    with parked.held_still():
        return in_a_thread(lambda: torch.tensor(weight.data)).equal(values)


def test_swifts_own_offload_leaves_another_threads_reads_alone():
    assert warm.call(_read_while_swift_offloads) == [True]


def _run_ordinary_code():
    module, inputs = nn.Linear(4, 4), torch.ones(2, 4)

    def run():
        with torch.device("meta"):
            device = torch.empty(1).device.type
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            inputs @ inputs
        compiled = torch.compile(module, fullgraph=True, backend="eager")
        gradient = torch.autograd.grad(compiled(inputs).sum(), module.weight)[0]
        return device, gradient.tolist(), copy.deepcopy(module)(inputs).tolist()

    expected = in_a_thread(run)
    enable()
    return in_a_thread(run) == expected, in_a_thread(modes), thread_calls.in_use()


def test_a_recorded_thread_computes_what_it_would_have():
    assert warm.call(_run_ordinary_code) == [(True, ["Recorder"], set())]


def _modes_by_thread():
    enable()

    def train():
        with torch.overrides.BaseTorchFunctionMode():
            users_threads.note_trainer()
            return modes()

    upstreams = type(in_a_thread)(in_a_thread.__code__, globals() | {"__name__": "megatron.core"})
    return modes(), upstreams(modes), in_a_thread(train)


def test_the_trainer_and_upstreams_threads_are_not_recorded():
    assert warm.call(_modes_by_thread) == [([], [], ["BaseTorchFunctionMode"])]


def _reasons_beside_an_early_thread():
    with ThreadPoolExecutor(1, "monitor") as pool:
        pool.submit(int).result()
        enable()
        users_threads.note_trainer()
        reason = users_threads.skip_reason()
    return reason.detail, users_threads.skip_reason()


def test_a_thread_that_began_too_soon_is_a_reason_while_it_lives():
    assert warm.call(_reasons_beside_an_early_thread) == [("monitor_0", None)]
