"""Lets a rank give up anywhere in a numeric check's pass, without leaving its peers inside a collective.

A collective cannot be taken back once it is launched. So before each one its ranks *meet* in torch.distributed's store,
and launch it only if all of them have come. A meeting uses no communicator, so it cannot disturb NCCL's order.
A collective with ranks outside the check is never launched, since those may be anywhere in their own work.
"""

import contextlib
import functools
import itertools
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch.utils.module_tracker import ModuleTracker

from megatron_memfix.patches.common import peers
from megatron_memfix.patches.common.objects import override_attr
from megatron_memfix.patches.common.peers import Peers
from megatron_memfix.runtime import torch_compat
from megatron_memfix.runtime.torch_compat import Need

# What every rank of a group calls at once, by module and class. A release may lack any of these names. A send or a
# receive involves only some ranks of its group, so those are met in the functions that make a whole exchange.
COLLECTIVES = {
    ("torch.distributed", "ProcessGroup"): (
        *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "barrier", "gather", "gather_single", "scatter"),
        *("allgather", "allgather_coalesced", "allgather_into_tensor_coalesced", "_allgather_base"),
        *("all_gather_single", "all_gather_single_coalesced", "alltoall", "alltoall_base", "all_to_all_single"),
        *("reduce_scatter", "reduce_scatter_tensor_coalesced", "_reduce_scatter_base"),
        *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
    ),
    # These go to the backend through the dispatcher, and so past the methods above.
    ("torch.distributed._functional_collectives", ""): ("_resolve_group_name", "_resolve_group"),
    ("transformer_engine.pytorch.attention.dot_product_attention.context_parallel", ""): (
        "flash_attn_p2p_communicate",
    ),
    ("megatron.core.transformer.experimental_attention_variant.csa_utils.cp_utils", "_LeftBoundaryExchange"): (
        "forward",
        "backward",
    ),
    ("deep_ep", "Buffer"): ("__init__", "dispatch", "combine"),
}
GAVE_UP, GO, STOP = "gave up", "go", "stop"
# A waiting rank sleeps for this share of the time that it has waited, so that a slow peer does not flood the store.
PAUSE_SHARE, LONGEST_PAUSE_SECONDS = 1 / 8, 0.1
# After this long it launches the collective all the same, so that the backend's timeout can end a job with a dead rank.
PATIENCE_SECONDS = 600


class PeerGaveUp(Exception):
    """Another rank has left the pass, so the collective that this one was about to launch would never end."""


class ReachesOutside(BaseException):
    """The pass has a collective with ranks outside the check. An `except Exception` around it must not hide that."""


class Lockstep:
    """One check's passes. Making it is a collective, and all ranks must then run the same number of passes."""

    def __init__(self, ranks: Peers) -> None:
        self._links = {frozenset(dist.get_process_group_ranks(each)) for each in peers.groups_of(ranks)}
        self._passes, self._number = itertools.count(), None
        self._is_possible = dist.is_initialized() and torch_compat.is_available(Need.STORE)
        if self._is_possible and self._links and dist.get_backend() != "fake":
            # The store never gives a number twice, so no other check has this one.
            self._number = peers.largest(torch_compat.default_store().add("megatron_memfix/checks", 1), ranks)

    @contextlib.contextmanager
    def one_pass(self) -> Iterator[None]:
        """Once the enclosed code has raised on any rank, raise PeerGaveUp in place of the others' collectives."""
        if not self._is_possible:
            yield
            return
        prefix = f"megatron_memfix/checks/{self._number}/{next(self._passes)}"
        store = None if self._number is None else dist.PrefixStore(prefix, torch_compat.default_store())
        try:
            with _Meetings(store, self._links).before_each_collective():
                yield
        except BaseException:
            if store is not None:
                store.set(GAVE_UP, "yes")
            raise


class _Meetings:
    def __init__(self, store: dist.Store | None, links: set[frozenset[int]]) -> None:
        self._store, self._links = store, links
        self._counts = Counter[frozenset[int]]()
        self._is_launching, self._thread = False, threading.current_thread()

    @contextlib.contextmanager
    def before_each_collective(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for (module, path), names in COLLECTIVES.items():
                owner = getattr(sys.modules.get(module), path, None) if path else sys.modules.get(module)
                for name in getattr(owner, "__dict__", {}).keys() & names:
                    stack.callback(setattr, owner, name, vars(owner)[name])
                    setattr(owner, name, self._after_a_meeting(getattr(owner, name)))
            yield

    def _after_a_meeting(self, collective: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(collective)
        def launch(*args: Any, **kwargs: Any) -> Any:
            # Backward runs on autograd's threads. Any other, such as a checkpoint's saver, is no part of the pass.
            if threading.current_thread() is not self._thread and not ModuleTracker().is_bw:
                return collective(*args, **kwargs)
            # The group is an argument, or the first argument holds it, as DeepEP's buffer and an autograd context do.
            held = (getattr(first, name, None) for first in args[:1] for name in ("group", "cp_group"))
            groups = (each for each in (*args, *kwargs.values(), *held) if isinstance(each, dist.ProcessGroup))
            if not self._is_launching and (group := next(groups, None)) is not None:
                self._meet(group)
            # What has begun must end. DeepEP's buffer cannot even be freed before its constructor's last gather.
            with override_attr(self, "_is_launching", True):
                return collective(*args, **kwargs)

        return launch

    def _meet(self, group: dist.ProcessGroup) -> None:
        """Return once all ranks of the group have come, or raise PeerGaveUp on all that do come."""
        ranks = frozenset(dist.get_process_group_ranks(group) if torch_compat.has_store(group) else ())
        if len(ranks) > 1 and not any(ranks <= link for link in self._links):
            raise ReachesOutside
        if len(ranks) < 2 or self._store is None:
            return
        self._counts[ranks] += 1
        store, key, start = self._store, f"{sorted(ranks)}/{self._counts[ranks]}", time.monotonic()
        come, verdict = store.add(key, 1), GO
        while come < len(ranks) and (waited := time.monotonic() - start) < PATIENCE_SECONDS:
            if store.check([GAVE_UP]):
                verdict = STOP
                break
            time.sleep(min(PAUSE_SHARE * waited, LONGEST_PAUSE_SECONDS))
            come = store.add(key, 0)
        # One rank may see the last one come just after another has seen a third give up. The first verdict stands.
        if store.compare_set(f"{key}/verdict", "", verdict) != GO.encode():
            raise PeerGaveUp
