"""How far one figure of a job can go before it no longer fits."""

import bisect
import math
from collections.abc import Callable
from dataclasses import replace

from megatron_memfix.rules import policy
from megatron_memfix.tools.job import Job
from megatron_memfix.tools.plan import memory
from megatron_memfix.tools.plan.architecture import Architecture
from megatron_memfix.tools.plan.layout import Layout

LONGEST = 2**24
LENGTH_STEP, MEAN_STEP, HOST_STEP_GIB = 1024, 64, 16


def longest_length(job: Job, model: Architecture, patched: bool) -> int:
    """0 if none fits."""

    def fits(steps: int) -> bool:
        return memory.estimate(job.with_length(steps * LENGTH_STEP), model, patched).fits

    return LENGTH_STEP * _largest(fits, LONGEST // LENGTH_STEP)


def longest_mean(job: Job, model: Architecture, patched: bool) -> int:
    def fits(steps: int) -> bool:
        return memory.estimate(replace(job, mean_length=steps * MEAN_STEP), model, patched).fits

    return MEAN_STEP * _largest(fits, max(job.length // MEAN_STEP, 1))


def least_host_gib(job: Job, model: Architecture, patched: bool) -> int:
    """For a job that fits with any amount. Only a share of a node's memory may be pinned, so it is searched for."""

    def falls_short(steps: int) -> bool:
        return not memory.estimate(replace(job, host_gib=steps * HOST_STEP_GIB), model, patched).fits

    used_gib = memory.estimate(replace(job, host_gib=math.inf), model, patched).host_gib
    return HOST_STEP_GIB * (1 + _largest(falls_short, math.ceil(4 * used_gib / HOST_STEP_GIB)))


def most_workers(job: Job, model: Architecture) -> int | None:
    """Data-loader workers for each rank, under memfix. None if it does not fit even with none."""

    def fits(count: int) -> bool:
        return memory.estimate(job.with_flags({"dataloader_num_workers": count}), model, patched=True).fits

    return _largest(fits, job.flag("dataloader_num_workers")) if fits(0) else None


def bearable_skew(job: Job, model: Architecture, patched: bool) -> float:
    """To a tenth. 0 if even routing does not fit, and infinite if any does."""
    most = math.ceil(10 * policy.largest_skew(model.experts, model.experts / Layout.of(job).ep, model.top_k))
    tenths = _largest(lambda n: memory.estimate(replace(job, skew=max(n / 10, 1)), model, patched).fits, max(most, 10))
    return math.inf if tenths >= max(most, 10) else tenths / 10


def _largest(holds: Callable[[int], bool], most: int) -> int:
    """The last number from 1 to `most` that holds, or 0. All numbers after one that does not hold must fail too."""
    return bisect.bisect_left(range(1, most + 1), True, key=lambda number: not holds(number))
