"""Switches the CUDA allocator to expandable segments, unless the user has chosen or something in the job needs others.

The switch waits for the first step. By then the whole job is known, and the weights, gradient buffers and
communication buffers lie in ordinary segments, which CUDA IPC and NCCL can register. It goes through torch's API and
never through the environment: other processes would inherit that, and swift and Megatron read it as the user's choice.
"""

import os
import sys
from typing import Any

import torch

from megatron_memfix.patches.common import hooks
from megatron_memfix.rules import settings
from megatron_memfix.runtime import report

PATCH = "allocator"
COLOCATED_VLLM = "a colocated vLLM, whose sleep mode refuses them"
ASYNC_SAVES = "asynchronous saves, whose worker may read tensors through CUDA IPC"
MEMORY_POOL = "a torch.cuda.MemPool, as nccl_ub makes"
# Outside swift's trainer, these are the only sign that a rollout engine shares the card or its tensors.
ROLLOUT_MODULES = ("vllm", "sglang", "ray")

_ruled_out = _is_on = _has_trainer = False


def switch_on() -> None:
    global _is_on
    if choice := settings.allocator_choice(os.environ) or _runtime_choice():
        report.remark(PATCH, f"the allocator keeps your settings ({choice})")
        return
    if os.environ.get(settings.NCCL_REGISTRATION, "0") not in ("", "0"):
        rule_out(f"{settings.NCCL_REGISTRATION}, which registers whole segments")
    if not _has_trainer and (loaded := [name for name in ROLLOUT_MODULES if name in sys.modules]):
        rule_out(f"{loaded[0]} loaded, which may share the card")
    try:
        if (backend := torch.cuda.get_allocator_backend()) != "native":
            rule_out(f"the {backend} allocator")
        if not _ruled_out:
            _configure(True)
            _is_on = True
            _map_a_segment()
    except (AssertionError, AttributeError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        rule_out(f"this torch or driver ({cause})")


def rule_out(cause: str) -> None:
    """If they are on already, later allocations take ordinary segments again."""
    global _ruled_out, _is_on
    _ruled_out = True
    if not settings.allocator_choice(os.environ):
        report.remark(PATCH, f"expandable segments are off with {cause}")
    if _is_on:
        _configure(False)
        _is_on = False


def check_trainer(args: Any) -> None:
    """Swift switches them off around a rollout only if the user has set the variable."""
    global _has_trainer
    _has_trainer = True
    if getattr(args, "use_vllm", False) and getattr(args, "vllm_mode", None) == "colocate":
        rule_out(COLOCATED_VLLM)
    if getattr(args, "use_ray", False):
        rule_out("Ray, whose rollout workers may share the card")
    if getattr(args, "async_save", False):
        rule_out(ASYNC_SAVES)
    if getattr(args, "optimizer_cuda_graph", False):
        rule_out("CUDA graphs")


def check_model(config: Any) -> None:
    # NCCL registers the buffers of a captured graph, and faults on those in expandable segments.
    if hooks.option_in_use(config, hooks.CUDA_GRAPHS):
        rule_out("CUDA graphs")
    if getattr(config, "moe_token_dispatcher_type", None) == "flex":
        rule_out("DeepEP or HybridEP, which map device memory between ranks")


def _runtime_choice() -> str:
    """What the program has passed to torch's own setter. Setting one option would reset the others."""
    if hasattr(torch._C, "_accelerator_getAllocatorSettings"):
        return torch._C._accelerator_getAllocatorSettings()
    snapshot = torch.cuda.memory._snapshot() if torch.cuda.is_initialized() else {}
    return snapshot.get("allocator_settings", {}).get("PYTORCH_CUDA_ALLOC_CONF", "")


def _configure(expandable: bool) -> None:
    setter = getattr(torch._C, "_accelerator_setAllocatorSettings", None) or torch.cuda.memory._set_allocator_settings
    setter(f"expandable_segments:{expandable}")


def _map_a_segment() -> None:
    """Some virtual GPUs cannot map memory this way. Another stream has no cached blocks, so it needs a new segment."""
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.empty(1, device=torch.cuda.current_device())
