"""One account of a node's pinned memory, for all of its ranks.

Weights and optimizer state come first, and are counted for the whole node in torch.distributed's store. The ranks
share equally what those leave, for layer inputs first and for cached attention outputs last.
"""

from dataclasses import dataclass

import torch.distributed as dist

from megatron_memfix.rules import pinning, settings
from megatron_memfix.rules.memory import GIB
from megatron_memfix.runtime import host_memory, torch_compat
from megatron_memfix.runtime.session import session


class HostFull(Exception):
    """No more pinned memory can be had. The message says why, for the report."""


@dataclass
class _Ledger:
    parked: int = 0  # by the whole node, as last read
    most_parked: int = 0
    foreseen: int = 0


def store() -> dist.Store | None:
    """Return this node's part of the job's store, or None if this rank has no peers to reach."""
    if not dist.is_initialized() or dist.get_backend() == "fake" or host_memory.ranks_per_node() == 1:
        return None
    if not torch_compat.is_available(torch_compat.Need.STORE):
        return None
    return dist.PrefixStore(f"megatron_memfix/{host_memory.node_name()}", torch_compat.default_store())


def parkable_bytes() -> float:
    """Return what the node's weights and optimizer state may take."""
    return pinning.parkable_bytes(host_memory.limit_bytes(), session.settings.host_gib)


def node_bytes() -> float:
    """Return what the node's activations may take."""
    return pinning.pinnable_bytes(host_memory.limit_bytes(), session.settings.host_gib, session.state(_Ledger).parked)


def rank_bytes() -> float:
    return node_bytes() / host_memory.ranks_per_node()


def spare_bytes(reserve: float = pinning.HOST_RESERVE) -> float:
    """Return what this rank may pin at this moment, if all the ranks of its node do the same at once."""
    spare = host_memory.available_bytes() - reserve * host_memory.limit_bytes()
    return spare / host_memory.ranks_per_node()


def check(size: float, in_budget: float, sharers: int = 1) -> float:
    """Return the bytes that may be pinned now, and raise HostFull if those are fewer than `size`."""
    if size > in_budget:
        allowed = min(parkable_bytes(), node_bytes() + session.state(_Ledger).parked)
        raise HostFull(
            f"the host budget of {allowed / GIB:.4g} GiB per node is spent, so the rest stays on "
            f"the device (raise {settings.HOST_GIB} if the node has more)"
        )
    # Pinning too much raises no error: the kernel kills a process instead.
    if size > (available := spare_bytes() * sharers):
        raise HostFull(
            "the host has too little memory available, so the rest stays on the device "
            "(use fewer data-loader workers, or give the job more memory)"
        )
    return min(in_budget, available)


def claim(size: int, sharers: int) -> None:
    """Book one copy of weights or state for this many of the node's ranks, or raise HostFull."""
    ledger = session.state(_Ledger)
    _book(size, sharers)  # Booking first keeps two ranks from taking the same room.
    try:
        check(size, parkable_bytes() - ledger.parked + size, sharers)
    except HostFull:
        release(size, sharers)
        raise
    ledger.most_parked = max(ledger.most_parked, ledger.parked)


def release(size: int, sharers: int) -> None:
    _book(-size, sharers)


def refresh() -> None:
    """Read what the node's other ranks have parked. It takes a round trip to the store, and waits for no rank."""
    _book(0, 1)


def most_parked_bytes() -> int:
    """Return the most that this rank has seen parked on its node."""
    return session.state(_Ledger).most_parked


def foresee(size: int) -> int:
    """Declare the least that this rank will have to park, and return the sum over the node's ranks so far."""
    ledger = session.state(_Ledger)
    more, ledger.foreseen = size - ledger.foreseen, size
    node = store()
    return size * host_memory.ranks_per_node() if node is None else node.add("foreseen", more)


def _book(size: int, sharers: int) -> None:
    ledger, node = session.state(_Ledger), store()
    if node is None:  # The node's other ranks are taken to do the same.
        ledger.parked += size * (host_memory.ranks_per_node() // sharers)
    else:
        ledger.parked = node.add("parked", size)
