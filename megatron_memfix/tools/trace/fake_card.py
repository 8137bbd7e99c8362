"""Puts the fake device where the job expects a CUDA card, and makes it allocate as CUDA does where the CPU differs."""

from __future__ import annotations

import functools
import math
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch import Tensor

from megatron_memfix.kernels import dispatch
from megatron_memfix.rules import offsets, pinning, timing
from megatron_memfix.runtime import host_copy, host_ledger, host_memory, pinned
from megatron_memfix.tools import standin
from megatron_memfix.tools.job import Job
from megatron_memfix.tools.plan import overflow
from megatron_memfix.tools.standin import extension as extension_module
from megatron_memfix.tools.standin import limits, memory, streams
from megatron_memfix.tools.trace import costs
from megatron_memfix.tools.trace.calls import DEVICE, HOST
from megatron_memfix.tools.trace.device import FakeDevice
from megatron_memfix.tools.trace.ledger import Ledger
from megatron_memfix.tools.trace.timeline import Timeline

ENGINES_LOSS = "transformer_engine.pytorch.triton.cross_entropy"


class _LedgerMeter(memory.Meter):
    def __init__(self, ledger: Ledger, card_bytes: int) -> None:
        self.ledger, self.card_bytes = ledger, card_bytes

    def allocated(self) -> int:
        return self.ledger.allocated

    def peak(self) -> int:
        return self.ledger.high

    def ever_allocated(self) -> int:
        return self.ledger.ever_allocated

    def reset_peak(self) -> None:
        self.ledger.high = self.ledger.allocated


def install(device: FakeDevice, card_bytes: int, outside_torch_bytes: int) -> None:
    """Install the stand-in on the fake device. Call it before Megatron is imported."""
    ledger = device.ledger
    standin.install(str(DEVICE))
    memory.use_meter(_LedgerMeter(ledger, card_bytes))
    _keep_literal_values()
    _pin_on(device)
    _count_waits(ledger)
    _time_events(ledger.timeline)
    _batch_launches(ledger.timeline)
    _fuse_as_on_cuda(ledger)
    wrapt.register_post_import_hook(functools.partial(_only_time_kernels, ledger.timeline), ENGINES_LOSS)
    torch.cuda.mem_get_info = lambda device=None: (
        max(card_bytes - outside_torch_bytes - ledger.allocated, 0),
        card_bytes,
    )
    torch.Tensor.is_cuda = property(lambda tensor: tensor.is_meta)  # type: ignore[assignment]
    for helpers in ("swift.utils.torch_utils", "mcore_bridge.utils.torch_utils"):  # they choose the current device
        wrapt.register_post_import_hook(
            lambda module: setattr(module, "is_torch_cuda_available", lambda: True), helpers
        )


def _keep_literal_values() -> None:
    """Build tensors from lists on the host first. On `meta`, torch drops the data before a dispatch mode sees it."""

    def through_host(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(make)
        def call(data: Any, *args: Any, device: Any = None, **kwargs: Any) -> Tensor:
            if device is None or str(device) == "cpu" or isinstance(data, Tensor):
                return make(data, *args, device=device, **kwargs)
            if isinstance(data, list):  # KTO's metrics hold scalars that are on the device.
                data = [each.item() if isinstance(each, Tensor) else each for each in data]
            return make(data, *args, device=HOST, **kwargs).to(DEVICE)

        return call

    def new_tensor(like: Tensor, data: Any, dtype: Any = None, device: Any = None, **kwargs: Any) -> Tensor:
        return torch.tensor(data, dtype=dtype or like.dtype, device=device or like.device, **kwargs)

    torch.tensor, torch.as_tensor = through_host(torch.tensor), through_host(torch.as_tensor)
    torch.Tensor.new_tensor = new_tensor  # type: ignore[assignment, method-assign]


def _pin_on(device: FakeDevice) -> None:
    """Book pinned memory on the device's ledger, whether it comes from `pin_memory()` or from `pin_memory=True`."""
    mark_pinned = memory.mark_pinned

    def pin_memory(tensor: Tensor) -> Tensor:
        return tensor if memory.is_pinned(tensor) else memory.mark_pinned(tensor)

    memory.mark_pinned = lambda tensor: mark_pinned(device.pin(tensor))
    torch.Tensor.pin_memory = pin_memory  # type: ignore[assignment, method-assign]

    def book_copy(start: Callable[..., None], copy: host_copy.HostCopy, args: tuple, kwargs: dict[str, Any]) -> None:
        """Book this rank's share of a copy of weights or state. Its memory is mapped, and never touched."""
        start(*args, **kwargs)
        device.ledger.pin(copy.size // copy.sharers)
        weakref.finalize(copy, device.ledger.unpin, copy.size // copy.sharers)

    wrapt.wrap_function_wrapper(host_copy.HostCopy, "__init__", book_copy)
    wrapt.wrap_function_wrapper(host_copy, "_part", lambda part, _, args, kwargs: device.hollow(part(*args)))


def use_the_jobs_host(spare_bytes: Callable[[float], float]) -> None:
    """Give the budget the job's host memory, and not this machine's. `spare_bytes(reserve)` is what a rank may pin."""

    def spare_host_bytes(reserve: float = pinning.HOST_RESERVE) -> float:
        """Limit only optional pinning. What the job needs is always granted, so that the trace shows how much."""
        taken = pinned.pool().pinned_bytes + host_ledger.most_parked_bytes() / host_memory.ranks_per_node()
        return math.inf if reserve == pinning.HOST_RESERVE else spare_bytes(reserve) - taken

    host_ledger.spare_bytes = spare_host_bytes


def use_the_jobs_kernels(job: Job, patched: bool) -> None:
    """Lifts the limits that the job's own kernels do not have. Stock is traced to its end even where it overflows."""
    if not patched:
        limits.lifted.update(limits.KERNELS)
    if not overflow.has_limit(job, offsets.FLASH_ATTENTION):
        limits.mend_flash_attention()
    if not overflow.has_limit(job, offsets.LINEAR_ATTENTION):
        limits.mend_linear_attention()


def _count_waits(ledger: Ledger) -> None:
    """Count the host's waits for the device. A stream's `synchronize` goes through an event, so it counts too."""
    streams.Event.synchronize = lambda event: ledger.synchronize(_time_of(event, ledger.timeline))  # type: ignore[assignment, method-assign]
    torch.cuda.synchronize = lambda device=None: ledger.synchronize()


def _time_of(event: Any, timeline: Timeline) -> float:
    return getattr(event, "times", {}).get(timeline.epoch, 0)


def _batch_launches(timeline: Timeline) -> None:
    """Launch a grouped GEMM's or a multi-tensor call's kernels from one call, as the compiled extension does."""
    extension = vars(sys.modules[extension_module.NAME])

    def batched(each_launch: float, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with timeline.batched(each_launch):
            return function(*args, **kwargs)

    launches = {name: timing.MULTI_TENSOR_LAUNCH for name in extension if name.startswith("multi_tensor_")}
    for name, each_launch in (launches | {"te_general_grouped_gemm": timing.GROUPED_GEMM_LAUNCH}).items():
        extension[name] = functools.partial(batched, each_launch, extension[name])


def _time_events(timeline: Timeline) -> None:
    def record(stock: Callable[..., None], event: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        stock(*args, **kwargs)
        event.times = {timeline.epoch: timeline.reached(event.stream)}

    def wait(event: Any, stream: streams.Stream | None = None) -> None:
        timeline.wait_for(_time_of(event, timeline), stream)

    wrapt.wrap_function_wrapper(streams.Event, "record", record)
    streams.Event.wait = wait  # type: ignore[assignment, method-assign]


def _as_one_kernel(timeline: Timeline, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    with timeline.fused():
        result = function(*args, **kwargs)
    timeline.kernel(costs.tensor_bytes([args, kwargs, result]), launch=timing.LIBRARY_LAUNCH)
    return result


def _only_time_kernels(timeline: Timeline, module: ModuleType) -> None:
    """Replace a module's Triton kernels, which allocate nothing and cannot take fake tensors, by their time."""

    def launch(*args: Any, **kwargs: Any) -> None:
        timeline.kernel(costs.tensor_bytes([args, kwargs]), launch=timing.LIBRARY_LAUNCH)

    for name in [name for name in vars(module) if name.endswith("_kernel")]:
        setattr(module, name, defaultdict(lambda: launch))  # A kernel is indexed by its grid.


def _fuse_as_on_cuda(ledger: Ledger) -> None:
    dropout = torch.nn.functional.dropout

    def fused_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        """Run dropout with CUDA's one-byte mask. Other devices keep a mask in the input's own dtype."""
        if training and 0 < p < 1 and not inplace and input.numel():
            return torch.native_dropout(input, p, True)[0]
        return dropout(input, p, training, inplace)

    def compiled(function: Any = None, **options: Any) -> Any:
        if function is None:
            return compiled

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with ledger.kernel():
                result = _as_one_kernel(ledger.timeline, function, args, kwargs)
            if f"{function.__module__}.{function.__name__}".endswith("fused_cross_entropy.calculate_gradients"):
                # The compiled kernel edits a copy of the fp32 softmax: 10 bytes a logit in all, where eager takes 6.
                ledger.workspace(args[0].nbytes, function.__module__)
            return result

        return call

    wrapt.wrap_function_wrapper(
        dispatch.Kernel,
        "__call__",
        lambda reference, _, *arguments: _as_one_kernel(ledger.timeline, reference, *arguments),
    )
    torch.nn.functional.dropout = fused_dropout
    torch.compile = compiled  # type: ignore[assignment]
