"""A thread of the user's may use a parked tensor while it moves."""

import copy
import io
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


def _leave_first_during_a_slow_method(is_patient):
    weight, block, values = parkable(2048)
    if not is_patient:
        grace_period.ROUND_SECONDS, grace_period.MOST_ROUNDS = 0.02, 1
    with ThreadPoolExecutor(1, "reader") as pool:
        result = pool.submit(weight.polygamma, 5)
        while not result.running():
            time.sleep(0.001)
        time.sleep(0.01)
        has_left = block.leave()
        reused = [torch.zeros_like(values) for _ in range(2)]
        is_right = result.result().equal(values.polygamma(5))
    del reused
    notes = stats.local().notes.get("weight_offload", [])
    return has_left, is_right, block.leave(), notes == [parked.BUSY_THREAD.format("reader_0")]


def test_the_first_departure_waits_for_a_method_that_found_the_plain_class():
    assert warm.call(_leave_first_during_a_slow_method, True) == [(True, True, True, False)]


def test_a_tensor_stays_while_such_a_method_outlasts_the_wait_and_the_report_says_so():
    assert warm.call(_leave_first_during_a_slow_method, False) == [(False, True, True, True)]


def _rounds_beside_sleepers():
    def poll():
        while True:
            time.sleep(0.01)

    for target in (poll, threading.Event().wait, lambda: time.sleep(1000)):
        threading.Thread(target=target, daemon=True).start()
    time.sleep(0.1)
    one_round, rounds = grace_period._busy_for_a_round, []
    grace_period._busy_for_a_round = lambda calls, sleeping: rounds.append(len(calls)) or one_round(calls, sleeping)
    return all(parkable()[1].leave() for _ in range(30)), len(rounds)


def test_threads_that_sleep_keep_nothing_on_the_card_and_are_not_waited_for_again():
    ((have_left, rounds),) = warm.call(_rounds_beside_sleepers)
    assert have_left and 1 <= rounds <= 5  # The poller may be caught awake.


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
    for read in (weight.sum, lambda: in_a_thread(weight.sum)):
        assert block.leave()
        read()
    return seen


def test_a_thread_fetches_on_the_tensors_card_and_keeps_the_memory_for_its_stream():
    assert warm.call(_read_on_another_card_and_stream) == [["card", "fault", "card", "fault", "stream"]]
