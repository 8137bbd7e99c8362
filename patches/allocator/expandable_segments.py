"""Switches the CUDA allocator to expandable segments, unless the user has chosen or something in the job needs others.

The switch waits for the first step. By then the whole job is known, and the weights, gradient buffers and
communication buffers lie in ordinary segments, which CUDA IPC and NCCL can register. It goes through torch's API and
never through the environment: other processes would inherit that, and swift and Megatron read it as the user's choice.
"""

import os
import sys
from dataclasses import dataclass

import torch

from megatron_memfix.patches.common import standing
from megatron_memfix.patches.hosts import loop
from megatron_memfix.rules import settings, support
from megatron_memfix.rules.signs import Cause
from megatron_memfix.runtime import account, private
from megatron_memfix.runtime.session import session

PATCH = "allocator"
# Outside a known trainer, these are the only sign that a rollout engine shares the card or its tensors.
ROLLOUT_MODULES = ("vllm", "sglang", "ray")


@dataclass
class _Segments:
    are_on: bool = False


def switch_on() -> None:
    try:
        # Setting one option would reset the others.
        if choice := settings.allocator_choice(os.environ) or private.allocator_settings():
            account.note(PATCH, f"the allocator keeps your settings ({choice})")
            return
        _look_for_obstacles()
        if standing.applies(support.SEGMENTS, None):
            _configure(True)
            _map_a_segment()
    except (AssertionError, AttributeError, RuntimeError) as error:
        rule_out(support.OTHER_ALLOCATOR.found(str(error).partition("\n")[0]))
        standing.applies(support.SEGMENTS, None)


def rule_out(cause: Cause) -> None:
    """If they are on already, later allocations take ordinary segments again."""
    standing.declare(cause)
    if session.state(_Segments).are_on and not standing.applies(support.SEGMENTS, None):
        _configure(False)


def _look_for_obstacles() -> None:
    if settings.registers_segments(os.environ):
        rule_out(support.NCCL_REGISTRATION.found(settings.NCCL_REGISTRATION))
    if not loop.current().trainer and (loaded := [name for name in ROLLOUT_MODULES if name in sys.modules]):
        rule_out(support.ROLLOUT_ENGINE.found(f"{loaded[0]} is loaded"))
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        rule_out(support.OTHER_ALLOCATOR.found(backend))


def _configure(expandable: bool) -> None:
    private.set_allocator_settings(f"expandable_segments:{expandable}")
    session.state(_Segments).are_on = expandable


def _map_a_segment() -> None:
    """Some virtual GPUs cannot map memory this way. Another stream has no cached blocks, so it needs a new segment."""
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.empty(1, device=torch.cuda.current_device())
