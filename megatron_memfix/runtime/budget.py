"""How much device and host memory this rank may still take. Nothing here waits for the device."""

import math

import torch

from megatron_memfix.rules import policy
from megatron_memfix.rules.sizing import GIB
from megatron_memfix.runtime import host_memory
from megatron_memfix.runtime.session import session


def headroom() -> float:
    """Bytes that live tensors may grow by within the budget. Negative once it is exceeded."""
    gib = session.settings.gpu_gib
    return _headroom(math.inf if gib is None else gib * GIB)


def card_headroom() -> float:
    """The same for the whole card, whatever lower budget the user has set."""
    return _headroom(math.inf)


def _headroom(limit_bytes: float) -> float:
    try:
        free, total = torch.cuda.mem_get_info()
    except (AssertionError, RuntimeError, ValueError):  # torch has no CUDA device, so only the user's limit holds
        return policy.usable_bytes(limit_bytes, 0) - torch.cuda.memory_allocated()
    outside_torch = total - free - torch.cuda.memory_reserved()
    return policy.usable_bytes(min(limit_bytes, total), outside_torch) - torch.cuda.memory_allocated()


def node_host_bytes() -> float:
    """Pinned memory that all the ranks of this node may take."""
    return policy.pinnable_bytes(host_memory.limit_bytes(), session.settings.host_gib)


def rank_host_bytes() -> float:
    return node_host_bytes() / host_memory.ranks_per_node()


def spare_host_bytes() -> float:
    """What this rank may pin at this moment, if all the ranks of its node do the same at once."""
    spare = host_memory.available_bytes() - policy.HOST_RESERVE * host_memory.limit_bytes()
    return spare / host_memory.ranks_per_node()
