"""A thread of the user's may use a parked tensor while it moves."""

import copy
import io
import logging
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from megatron_memfix.rules.streaming import Tier
from megatron_memfix.runtime import grace_period, parked, static_memory, stats
from megatron_memfix.runtime.parked import Block
from megatron_memfix.runtime.session import session
from megatron_memfix.tools.standin import memory
from tests.utils import warm

pytestmark = pytest.mark.slow


def parkable(side=32):
    weight = nn.Parameter(torch.arange(1.0, side * side + 1).view(side, side), requires_grad=False)
    return weight, Block("weight_offload", lambda: [weight]), weight.clone()


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


class Zero:
    """An argument that runs `action` inside a method, once torch has chosen whether to run `__torch_function__`."""

    def __init__(self, action):
        self.action = action

    def __index__(self):
        self.result = self.action()
        return 0


def _leave_first_during_slow_methods(loops):
    weights, blocks, values = zip(*(parkable(1024) for _ in range(3)), strict=True)
    grace_period.ROUND_SECONDS, grace_period.MOST_ROUNDS = 0.05, 1000
    with ThreadPoolExecutor(1) as pool:
        pool.submit(time.sleep, 0.3)  # The pool is first seen asleep, at the instruction that will call a method.
        time.sleep(0.05)
        assert parkable()[1].leave()
        if loops:
            result = pool.submit(lambda: [each.polygamma(5) for each in weights][-1])
        else:
            result = pool.submit(weights[2].polygamma, 5)
        while not (result.running() or result.done()):
            time.sleep(0.001)
        for block in blocks[1:] if loops else blocks[2:]:
            time.sleep(0.02)
            while not block.leave():
                time.sleep(0.001)
            torch.zeros_like(values[0])  # This takes the freed memory.
        return result.result().equal(values[2].polygamma(5))


@pytest.mark.parametrize("loops", [False, True])
def test_the_first_departure_waits_for_a_method_that_found_the_plain_class(loops):
    assert warm.call(_leave_first_during_slow_methods, loops) == [True]


def _leave_beside_other_threads():
    def poll():
        while True:
            time.sleep(0.01)

    def spin():
        while True:
            pass

    one_round, rounds = grace_period._busy_for_a_round, []
    grace_period.ROUND_SECONDS, grace_period.MOST_ROUNDS = 0.3, 3
    grace_period._busy_for_a_round = lambda calls, sleeping: rounds.append(calls) or one_round(calls, sleeping)
    for target in (poll, threading.Event().wait, spin):
        threading.Thread(target=target, name=target.__name__, daemon=True).start()
    time.sleep(0.1)
    assert parkable()[1].leave()
    first = len(rounds)
    assert parkable()[1].leave()
    sleepers = {code.co_name for _, code, _ in session.state(grace_period._Places).sleeping}
    return first, len(rounds) - first, "wait" in sleepers, "spin" in sleepers, stats.local().notes["weight_offload"]


def test_other_threads_keep_nothing_on_the_card_and_the_report_names_one_that_delays_it():
    assert warm.call(_leave_beside_other_threads) == [(3, 1, True, False, [parked.BUSY_THREAD.format("spin")])]


def _leave_during_a_later_method(meanwhile):
    weight, block, values = parkable()
    assert block.leave()
    {"nothing": bool, "step": block.forget, "deepcopy": lambda: copy.deepcopy(weight)}[meanwhile]()
    zero = Zero(block.leave)
    is_right = in_a_thread(weight.sum, [zero]).equal(values.sum(0))
    return zero.result, is_right, block.leave()


@pytest.mark.parametrize("meanwhile", ["nothing", "step", "deepcopy"])
def test_a_tensor_stays_until_another_threads_call_has_ended(meanwhile):
    assert warm.call(_leave_during_a_later_method, meanwhile) == [(False, True, True)]


def _fetch_during_the_trainers_method(use):
    weights, blocks, values = zip(*(parkable() for _ in range(4)), strict=True)
    for order, block in enumerate(blocks):
        static_memory.register(block, static_memory.Unit([block], Tier.LAYER, order, bool, is_streamed=True))
    static_memory.end_visits()
    blocks[0].forget()

    def read_the_others():
        in_a_thread(lambda: [use(each) for each in weights[1:]])
        return [block.is_away for block in blocks]

    zero = Zero(read_the_others)
    return weights[0].sum([zero]).equal(values[0].sum(0)), zero.result


@pytest.mark.parametrize("use", [torch.norm, copy.deepcopy])
def test_a_thread_sends_off_what_it_has_fetched_but_not_what_the_trainer_is_using(use):
    assert warm.call(_fetch_during_the_trainers_method, use) == [(True, [False, True, True, False])]


def _use_while_it_moves():
    weight, block, values = parkable()
    sys.setswitchinterval(1e-6)

    def use():
        weight.data.add_(1)
        torch.save(weight, file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        return float((weight - values).sum()), type(saved) is type(copy.deepcopy(weight)) is nn.Parameter

    assert block.leave()
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(lambda: [use() for _ in range(200)])
        while not results.done():
            block.leave()
            with parked.read_by_extension([weight]):
                time.sleep(0.0001)
    return results.result()


def test_another_thread_may_read_write_save_and_copy_while_it_moves():
    assert warm.call(_use_while_it_moves) == [[(1024.0 * count, True) for count in range(1, 201)]]


def _warn_during_a_move():
    (weight, block, _), free = parkable(), []

    def is_free():
        if taken := parked._LOCK.acquire(blocking=False):
            parked._LOCK.release()
        return taken

    class Handler(logging.Handler):
        def emit(self, record):
            free.append(in_a_thread(is_free))

    stats.logger.addHandler(Handler())
    memory.register = lambda address, size, flags: 2  # This makes the move warn.
    assert block.leave()
    block.before_fault = lambda blocks: stats.warn("the host is full")
    weight.sum()
    return free


def test_no_warning_is_logged_under_the_lock_that_a_thread_needs_to_log_a_weight():
    assert warm.call(_warn_during_a_move) == [[True, True]]


def _read_while_swift_offloads():
    weight, block, values = parkable()
    assert block.leave()
    with parked.held_still():
        return in_a_thread(lambda: torch.tensor(weight.data)).equal(values)


def test_swifts_own_offload_leaves_another_threads_reads_alone():
    assert warm.call(_read_while_swift_offloads) == [True]


def _read_on_another_card_and_stream():
    (weight, block, _), seen = parkable(), []

    class Card(torch.cuda.device_of):
        def __init__(self, tensor):
            super().__init__(tensor)
            seen.append("card" if tensor is weight else "another card")

    torch.cuda.device_of, torch.Tensor.is_cuda = Card, True
    torch.Tensor.record_stream = lambda tensor, stream: seen.append("stream")
    block.before_fault = lambda blocks: seen.append("fault")
    with torch.cuda.stream(own := torch.cuda.Stream()):  # The stand-in has one current stream for all threads.
        own.wait_stream = lambda stream: seen.append("wait")
        for read in (weight.sum, lambda: in_a_thread(weight.sum)):
            assert block.leave()
            read()
    return seen


def test_a_thread_fetches_on_the_tensors_card_and_keeps_the_memory_for_its_stream():
    assert warm.call(_read_on_another_card_and_stream) == [["card", "fault", "card", "fault", "wait", "stream"]]
