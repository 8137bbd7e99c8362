"""Registers every hook. Nothing upstream is imported here: each hook waits for its module."""

from collections.abc import Callable
from typing import Any

from megatron_memfix import handshake
from megatron_memfix.patches import (
    allocator,
    backward_order,
    checkpoint_offload,
    cross_entropy,
    dispatcher_leak,
    host_room,
    layers,
    moe_offload,
    moe_tiles,
    segments,
    trainer,
    unpermute,
    upstream,
    vision,
)


def install() -> None:
    # Of two hooks on one function, the later one runs outside the earlier.
    patches = dispatcher_leak, cross_entropy, vision, unpermute, moe_tiles, moe_offload, checkpoint_offload
    for part in (segments, layers, host_room, backward_order, *patches, allocator, trainer):
        part.install()
    upstream.hook((), "megatron.core.parallel_state", "initialize_model_parallel", _join_job)
    handshake.publish()


def _join_job(stock: Callable[..., Any], _: None, args: tuple, kwargs: dict[str, Any]) -> Any:
    upstream.retry_hooks()
    handshake.publish()
    return stock(*args, **kwargs)
