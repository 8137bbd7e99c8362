"""Lets the ranks that share a module's collectives agree on numbers. With peers, that waits for the device."""

from typing import NamedTuple, TypeAlias

import numpy as np
import torch
import torch.distributed as dist

from megatron_memfix.kernels.host_read import read_on_host
from megatron_memfix.rules import support
from megatron_memfix.rules.conditions import SkipReason


class Chain(NamedTuple):
    """The ranks that two overlapping kinds of group link, as CP groups of 2 and EP groups of 3 link 6 ranks.

    No process group has just these. They reach each other by reducing in both kinds in turn.
    """

    outer: dist.ProcessGroup  # the larger of the two
    inner: dist.ProcessGroup
    stage: dist.ProcessGroup  # It holds them all, and perhaps others that take no part.
    crossings: int  # the most inner groups that a message must cross


Peers: TypeAlias = dist.ProcessGroup | Chain | None


def linked(outer: dist.ProcessGroup, inner: dist.ProcessGroup, stage: dist.ProcessGroup) -> Chain:
    """Return the ranks that these groups link. It is a collective, which finds how far apart those ranks are."""
    longest = Chain(outer, inner, stage, stage.size() // outer.size() - 1)  # No path enters an outer group twice.
    heard, crossings = largest_of_each((torch.arange(stage.size()) == stage.rank()).int(), outer), 0
    for step in range(1, longest.crossings + 1):
        before, heard = heard.clone(), largest_of_each(largest_of_each(heard, inner), outer)
        crossings = crossings if heard.equal(before) else step
    return longest._replace(crossings=largest(crossings, longest))


def groups_of(peers: Peers) -> list[dist.ProcessGroup]:
    """Return the groups to reduce in, in order, for every rank to hear from all others. A lone rank has none."""
    if isinstance(peers, Chain):
        return [peers.outer, *[peers.inner, peers.outer] * peers.crossings]
    return [] if peers is None or peers.size() == 1 else [peers]


def enclosing(peers: Peers) -> dist.ProcessGroup | None:
    """Return the smallest process group that holds all of these ranks."""
    return peers.stage if isinstance(peers, Chain) else peers


def largest(number: int, peers: Peers) -> int:
    """Return the largest number that any of the ranks passes."""
    return int(largest_of_each(torch.tensor([int(number)]), peers)) if groups_of(peers) else number


def gathered(numbers: list[int], peers: dist.ProcessGroup | Chain) -> np.ndarray:
    """Return a row of numbers for each rank of the enclosing group. Those of ranks that take no part repeat this one's.

    No number may be negative.
    """
    own = torch.tensor(numbers)
    if isinstance(peers, Chain):
        table = own.new_full((peers.stage.size(), len(own)), -1)
        table[peers.stage.rank()] = own
        table = largest_of_each(table, peers)
        return table.where(table >= 0, own).numpy()
    own = own.to(torch.cuda.current_device(), non_blocking=True)
    table = own.new_empty(peers.size() * len(own))
    dist.all_gather_into_tensor(table, own, group=peers)
    return read_on_host(table).view(peers.size(), -1).numpy()


def agreed(reasons: list[SkipReason], peers: Peers) -> list[SkipReason]:
    """Return this rank's first reason, or else one that says that another rank has one, or else none."""
    return (reasons[:1] or [support.OTHER_RANK.found()]) if largest(len(reasons), peers) else []


def largest_of_each(numbers: torch.Tensor, peers: Peers) -> torch.Tensor:
    """Return, on the host, the largest that any of the ranks passes in each place."""
    numbers = numbers.to(torch.cuda.current_device(), non_blocking=True)
    for group in groups_of(peers):
        dist.all_reduce(numbers, dist.ReduceOp.MAX, group=group)
    return read_on_host(numbers)
