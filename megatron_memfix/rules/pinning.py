"""Says how much of a node's memory may be pinned, and in what slabs. The runtime and the planner both follow it."""

from megatron_memfix.rules.memory import GIB

# The share of a node's memory that activations may pin. The rest is for data loaders, the page cache and an optimizer.
HOST_SHARE = 0.5
# The share that may be pinned in all, once weights or optimizer state have no other place.
HOST_SHARE_WITH_PARKED = 0.9
# Pinning stops while this share of the host's memory is still available, for a longer batch or a save.
HOST_RESERVE = 0.05
# Pinning for cached attention outputs stops at this larger share, since the data loaders may still grow.
HOST_RESERVE_BESIDE_CACHE = 0.25
# Host memory is pinned in slabs of up to this size. One may exceed the need by this share of what is pinned already.
LARGEST_SLAB_BYTES = GIB
SLAB_GROWTH = 1 / 16


def parkable_bytes(node_bytes: float, chosen_gib: float | None) -> float:
    """Return what all the ranks of a node may pin together. Weights and optimizer state may take all of it."""
    return HOST_SHARE_WITH_PARKED * node_bytes if chosen_gib is None else chosen_gib * GIB


def pinnable_bytes(node_bytes: float, chosen_gib: float | None, parked: float = 0) -> float:
    """Return what a node's activations may pin, beside its `parked` weights and optimizer state."""
    left = max(parkable_bytes(node_bytes, chosen_gib) - parked, 0)
    return min(HOST_SHARE * node_bytes, left) if chosen_gib is None else left


def slab_bytes(missing: int, pinned: int, most: float) -> int:
    """Return the size of the next slab to pin. It is a power of two, since torch rounds pinned allocations to one."""
    return 1 << int(min(max(missing, pinned * SLAB_GROWTH), most)).bit_length() - 1
