"""Makes gloo take the calls that NCCL takes, and run them in NCCL's order."""

import functools
import os
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def install() -> None:
    _use_one_thread()
    _accept_split_tensors()
    _accept_uneven_parts()
    _accept_second_waits()


def _use_one_thread() -> None:
    """Give each group one worker thread, in place of two for each network interface.

    After each collective, torch's `ProcessGroupGloo::runLoop` stores its name without a lock. Two threads that do so
    at once corrupt the heap if the name is long enough to be allocated, as those of coalesced collectives are.
    """
    gloo: Any = dist.ProcessGroupGloo
    construct = gloo.__init__

    def with_one_thread(backend: Any, store: Any, rank: int, size: int, timeout: timedelta, **others: Any) -> None:
        options, interfaces = gloo._Options(), filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
        devices = [gloo.create_device(interface=name) for name in interfaces] or [gloo.create_default_device()]
        for name, value in {"_threads": 1, "_devices": devices, "_timeout": timeout, **others}.items():
            setattr(options, name, value)
        construct(backend, store, rank, size, options)

    gloo.__init__ = with_one_thread


def _accept_split_tensors() -> None:
    """Let an all-to-all take its split sizes as tensors, which Megatron converts only when they are on a GPU."""
    exchange: Any = dist.all_to_all_single

    @functools.wraps(exchange)
    def all_to_all_single(
        output: Any, input: Any, output_split_sizes: Any = None, input_split_sizes: Any = None, *args: Any, **kw: Any
    ) -> Any:
        sizes = (s.tolist() if isinstance(s, torch.Tensor) else s for s in (output_split_sizes, input_split_sizes))
        return exchange(output, input, *sizes, *args, **kw)

    dist.all_to_all_single = all_to_all_single


def _accept_uneven_parts() -> None:
    """Let gloo gather and scatter parts of different sizes, as NCCL does for expert tensor parallelism."""

    def all_gather(parts: list[torch.Tensor], own: torch.Tensor, group: Any = None, async_op: bool = False) -> None:
        assert not async_op
        parts[dist.get_rank(group)].detach().copy_(own.detach())
        for rank, part in zip(dist.get_process_group_ranks(group or dist.group.WORLD), parts, strict=True):
            dist.broadcast(part, rank, group=group)

    def reduce_scatter(own: torch.Tensor, parts: list[torch.Tensor], group: Any = None) -> None:
        totals = torch.cat(parts)
        dist.all_reduce(totals, group=group)
        own.copy_(totals.split([len(part) for part in parts])[dist.get_rank(group)])

    def gather_flat(
        stock: Any, output_tensor: torch.Tensor, input_tensor: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """Gather flattened tensors, since NCCL compares only their sizes and gloo their shapes."""
        return stock(output_tensor.view(-1), input_tensor.reshape(-1), *args, **kwargs)

    vars(dist).update(all_gather=all_gather, reduce_scatter=reduce_scatter)
    for name in {"all_gather_into_tensor", "all_gather_single"} & vars(dist).keys():
        setattr(dist, name, functools.partial(gather_flat, getattr(dist, name)))


def _accept_second_waits() -> None:
    """Make a second wait for a transfer return at once, as in NCCL. Transformer Engine's ring would hang on gloo."""
    wait, finished = dist.Work.wait, weakref.WeakSet[dist.Work]()

    def wait_once(work: dist.Work, *args: Any, **kwargs: Any) -> bool:
        if work not in finished and wait(work, *args, **kwargs):
            finished.add(work)
        return work in finished

    dist.Work.wait = wait_once  # type: ignore[method-assign, assignment]
