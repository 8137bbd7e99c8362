"""Checks each contender's result, and then times them in turns, so that a drifting clock speed reaches all alike."""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from megatron_memfix.rules.sizing import GIB

Run = Callable[[], Sequence[Tensor]]


@dataclass(frozen=True)
class Scale:
    """The sizes and the patience of a whole run. The defaults are the reference job's."""

    dtype: torch.dtype = torch.bfloat16
    hidden: int = 4096
    experts: int = 128
    top_k: int = 8
    vocabulary: int = 151_936
    tokens: int = 32_768
    rounds: int = 5
    # Calls are queued back to back for this long, which hides the launch of the first and the wait for the last.
    sample_seconds: float = 0.05

    @property
    def layer_tokens(self) -> int:
        """What one rank holds under the reference job's sequence parallelism."""
        return self.tokens // 2


# Triton's interpreter has no bf16 arithmetic, which the peers use.
TOY = Scale(torch.float16, hidden=128, experts=4, top_k=2, vocabulary=256, tokens=20, rounds=2, sample_seconds=0)


@dataclass
class Case:
    """One problem. `error` compares a contender's results with a more precise reference."""

    kind: str
    size: dict[str, int]
    contenders: dict[str, Callable[[], Run]]  # each sets itself up, and returns the call to time
    error: Callable[[Sequence[Tensor]], float]
    tolerance: float
    # What the hardware allows, as calls that move as many bytes or do as much arithmetic. They have no result to check.
    yardsticks: dict[str, Callable[[], Run]] = field(default_factory=dict)


def relative_error(actual: Tensor, exact: Tensor) -> float:
    """NaN counts as infinite, so that it cannot slip through a `max`."""
    error = ((actual.to(exact.dtype) - exact).norm() / exact.norm()).item()
    return math.inf if math.isnan(error) else error


def measure(case: Case, scale: Scale) -> dict[str, Any]:
    """A contender that is missing, fails or is wrong gets a `problem` and no time."""
    records: dict[str, dict[str, Any]] = {}
    ready: dict[str, tuple[Run, int]] = {}
    for name, set_up in (case.contenders | case.yardsticks).items():
        record = records[name] = {}
        try:
            run = set_up()
            if name in case.contenders:
                record["error"] = _checked(case, run)
            record["extra_gib"] = _extra_bytes(run) / GIB
            ready[name] = run, max(math.ceil(scale.sample_seconds / seconds_per_call(run, 1)), 1)
        except Exception as error:  # Peers fail in their own ways, and one must not cost the others' figures.
            record["problem"] = describe(error)
        torch.cuda.empty_cache()
    shuffle = random.Random(0)
    for _ in range(scale.rounds):
        for name in shuffle.sample(list(ready), len(ready)):
            run, calls = ready[name]
            run()  # to refill the allocator's cache with this contender's blocks
            records[name].setdefault("ms", []).append(1000 * seconds_per_call(run, calls))
    return {"kind": case.kind, "size": case.size, "contenders": records}


def describe(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[-1].strip()[:160]}" if lines else type(error).__name__


def _checked(case: Case, run: Run) -> float:
    error = case.error(run())
    if not error <= case.tolerance:
        raise ValueError(f"wrong result, with a relative error of {error:.2g} where {case.tolerance:.2g} is allowed")
    return error


def _extra_bytes(run: Run) -> int:
    """The peak beyond the inputs and the results."""
    torch.cuda.reset_peak_memory_stats()
    results = run()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    return extra


def seconds_per_call(run: Run, calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls
