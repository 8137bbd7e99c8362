"""Searches for what would make a job fit, and for how far a job can go."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from megatron_memfix.rules import policy
from megatron_memfix.tools.job import Job
from megatron_memfix.tools.job.flags import to_words
from megatron_memfix.tools.plan import layout, memory, overhead
from megatron_memfix.tools.plan.architecture import Architecture
from megatron_memfix.tools.plan.layout import FLAGS, UNEVEN_STAGES, Layout
from megatron_memfix.tools.plan.result import Memory, Suggestion

SHOWN = 3
MOST_ESTIMATES = 1000
PROBED_LAYOUTS = 24
LONGEST = 2**24
LENGTH_STEP = 1024
FULL_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
OFFLOAD = {"optimizer_cpu_offload": True, "use_precision_aware_optimizer": True, "optimizer_offload_fraction": 1.0}
# Roughly what a doubling costs in step time, as a share. Only the order that they give matters.
DOUBLING_COST = {"tp": 0.10, "pp": 0.08, "cp": 0.12, "ep": 0.04}
CHANGE_COST = 0.05


@dataclass(frozen=True, eq=False)
class Change:
    flags: dict[str, Any]
    cost: float = 0
    note: str = ""


def fits_surely(job: Job, planned: Memory) -> bool:
    return planned.fits and not overhead.is_tight(job, planned.needed_gib)


def suggest(job: Job, model: Architecture) -> list[Suggestion]:
    """Changes with which the job fits under memfix, cheapest first, and no worse version of an earlier one."""
    found = _fitting(job, model, SHOWN)
    for factor in (2, 4, 8, 16):
        if found:
            break
        larger = replace(job, gpus=job.gpus * factor, gpus_per_node=max(job.gpus_per_node, min(job.gpus * factor, 8)))
        found = [replace(each, note=f"on {larger.gpus} GPUs: {each.note}") for each in _elsewhere(larger, model)]
    if job.flag("tuner_type") == "full" and not (found and not found[0].note.startswith("on ")):
        for each in _elsewhere(job.with_flags({"tuner_type": "lora"}), model):
            name = "tuner_type" if job.version >= (4,) else "train_type"
            found.append(
                Suggestion(f"--{name} lora {each.flags}".strip(), each.reserved_gib, "LoRA, which trains less")
            )
    return found


def _elsewhere(job: Job, model: Architecture) -> list[Suggestion]:
    """One suggestion for an altered job. Its most divided layouts tell quickly whether to search at all."""
    divided = sorted(_layouts(job, model), key=lambda change: -change.cost)
    valid = (each for each in divided if not next(layout.faults(job.with_flags(each.flags), model), None))
    hopeful = any(_could_fit(job, model, each) for each in itertools.islice(valid, PROBED_LAYOUTS))
    return _fitting(job, model, 1) if hopeful else []


def _could_fit(job: Job, model: Architecture, split: Change) -> bool:
    """Whether the layout fits the card once every saving is on. If it does not, no choice of savings can help it."""
    for change in (split, *_savings(job)):
        job = job.with_flags(change.flags)
    if next(layout.faults(job, model), None) or memory.lasting_gib(job, model) > job.gpu_gib:
        return False
    return memory.estimate(job, model, patched=True, saving_all=True).needed_gib <= job.gpu_gib


def _fitting(job: Job, model: Architecture, wanted: int) -> list[Suggestion]:
    options = [list(_layouts(job, model)), *([Change({}), each] for each in _savings(job))]
    candidates = sorted(itertools.product(*options), key=lambda changes: sum(change.cost for change in changes))
    could_fit = cache(partial(_could_fit, job, model))
    found: list[tuple[set[str], Suggestion]] = []
    tight: list[Suggestion] = []
    estimates = 0
    for changes in candidates:
        asked = {name: value for change in changes for name, value in change.flags.items()}
        flags = {name: value for name, value in asked.items() if job.flag(name) != value or name == FLAGS["etp"]}
        if any(earlier <= flags.keys() for earlier, _ in found) or not could_fit(changes[0]):
            continue
        changed = job.with_flags(flags)
        if memory.lasting_gib(changed, model) > job.gpu_gib or next(layout.faults(changed, model), None):
            continue
        planned = memory.estimate(changed, model, patched=True)
        note = ", ".join(change.note for change in changes if change.note)
        suggestion = Suggestion(" ".join(to_words(flags)), planned.reserved_gib, note)
        if fits_surely(job, planned):
            found.append((set(flags), suggestion))
        elif planned.fits and flags:
            tight.append(replace(suggestion, note=f"{note} (tight)"))
        if len(found) == wanted or (estimates := estimates + 1) == MOST_ESTIMATES:
            break
    return [suggestion for _, suggestion in found] or tight[:1]


def _savings(job: Job) -> Iterator[Change]:
    if any(job.flag(name) != value for name, value in FULL_RECOMPUTE.items()):
        yield Change(FULL_RECOMPUTE, 0.1 if job.flag("recompute_granularity") == "full" else 0.3, "full recompute")
    if job.flag("micro_batch_size") > 1:
        yield Change({"micro_batch_size": 1}, CHANGE_COST, "micro-batch 1")
    if job.flag("tuner_type") == "full" and job.version >= (3, 6) and any(job.flag(n) != v for n, v in OFFLOAD.items()):
        yield Change(OFFLOAD, 0.6, "optimizer on the host")


def _divisors(number: int, most: int) -> list[int]:
    return [size for size in range(1, min(number, most) + 1) if number % size == 0]


def _layouts(job: Job, model: Architecture) -> Iterator[Change]:
    now, layers = Layout.of(job), len(model.layers)
    fixed = job.flag("pipeline_model_parallel_layout") or now.virtual_stages > 1 or job.flag(UNEVEN_STAGES[0])
    for tp in _divisors(math.gcd(job.gpus, model.key_value_heads), max(job.gpus_per_node, now.tp)):
        for pp in [now.pp] if fixed else _divisors(job.gpus // tp, min(layers, 32)):
            most_cp = now.cp if model.has_linear_attention else 16
            for cp in _divisors(max(job.gpus // (tp * pp), 1), most_cp):
                for ep in _divisors(math.gcd(max(job.gpus // pp, 1), model.experts or 1), job.gpus):
                    yield _layout_change(job, now, replace(now, tp=tp, pp=pp, cp=cp, ep=ep, etp=1), model)


def _layout_change(job: Job, now: Layout, new: Layout, model: Architecture) -> Change:
    sizes = {kind: getattr(new, kind) for kind in DOUBLING_COST}
    flags: dict[str, Any] = {FLAGS[kind]: size for kind, size in sizes.items()}
    cost = 0.0
    for kind, size in sizes.items():
        doublings = math.log2(size / getattr(now, kind))
        cost += CHANGE_COST * bool(doublings) + DOUBLING_COST[kind] * max(doublings, 0)
    if model.experts and job.version >= (3, 7) and (now.etp > 1 or (job.version < layout.OWN_ETP_SINCE and new.tp > 1)):
        flags[FLAGS["etp"]] = 1
    if new.tp > 1:
        flags["sequence_parallel"] = True
    layers = len(model.layers)
    if new.pp > 1 and (layers % new.pp or (new.pp != now.pp and job.flag(UNEVEN_STAGES[1]))):
        flags[UNEVEN_STAGES[1]] = layout.last_stage_layers(layers, new.pp)
    unit = job.flag("micro_batch_size") * new.dp
    if (batch := job.flag("global_batch_size")) % unit:  # another batch trains differently
        flags["global_batch_size"], cost = -(-batch // unit) * unit, cost + 1
    note = " x ".join(f"{kind.upper()} {size}" for kind, size in sizes.items() if size > 1)
    return Change(flags, cost, note or "no model parallelism")


def longest_length(job: Job, model: Architecture, patched: bool) -> int:
    """0 if none fits."""

    def fits(steps: int) -> bool:
        return memory.estimate(job.with_length(steps * LENGTH_STEP), model, patched).fits

    return LENGTH_STEP * _largest(fits, LONGEST // LENGTH_STEP)


def bearable_skew(job: Job, model: Architecture, patched: bool) -> float:
    """To a tenth. 0 if even routing does not fit, and infinite if any does."""
    most = math.ceil(10 * policy.largest_skew(model.experts, model.experts / Layout.of(job).ep, model.top_k))
    tenths = _largest(lambda n: memory.estimate(replace(job, skew=max(n / 10, 1)), model, patched).fits, max(most, 10))
    return math.inf if tenths >= max(most, 10) else tenths / 10


def _largest(holds: Callable[[int], bool], most: int) -> int:
    """The last number from 1 to `most` that holds, or 0. All numbers after one that does not hold must fail too."""
    return bisect.bisect_left(range(1, most + 1), True, key=lambda number: not holds(number))
