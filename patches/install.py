"""Registers every hook. Nothing upstream is imported here: each hook waits for its module."""

from collections.abc import Callable
from typing import Any

from megatron_memfix.patches import checkpoint_offload, cross_entropy, dispatcher_leak, moe_offload, unpermute
from megatron_memfix.patches.allocator import patch as allocator
from megatron_memfix.patches.common import hooks, recompute
from megatron_memfix.patches.hosts import swift
from megatron_memfix.patches.moe_tiles import patch as moe_tiles
from megatron_memfix.patches.room import backward_order, host, layers
from megatron_memfix.patches.vision import patch as vision
from megatron_memfix.runtime import handshake


def install() -> None:
    # Of two hooks on one function, the later one runs outside the earlier.
    patches = dispatcher_leak, cross_entropy, vision, unpermute, moe_tiles, moe_offload, checkpoint_offload
    for part in (recompute, layers, host, backward_order, *patches, allocator, swift):
        part.install()
    hooks.hook((), "megatron.core.parallel_state", "initialize_model_parallel", _join_job)
    handshake.publish()


def _join_job(stock: Callable[..., Any], _: None, args: tuple, kwargs: dict[str, Any]) -> Any:
    hooks.retry_hooks()
    handshake.publish()
    return stock(*args, **kwargs)
