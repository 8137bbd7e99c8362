"""Unpins idle pages before stock makes a large host allocation of its own, which would otherwise get a rank killed.

Pinning checks what is available at the time. An offloaded optimizer makes its state later, in its first step, and a
save copies the rank's tensors to the host. Between steps every page is idle.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from megatron_memfix.patches.allocator import patch as allocator
from megatron_memfix.patches.common import hooks
from megatron_memfix.runtime import budget, offload

OFFLOADED_OPTIMIZER = "megatron.core.optimizer.cpu_offloading.hybrid_optimizer"

_stepped: weakref.WeakSet[Any] = weakref.WeakSet()


def install() -> None:
    hooks.hook((), OFFLOADED_OPTIMIZER, "HybridDeviceOptimizer.step", _before_step, optional=True)
    for module, target in allocator.SAVES:
        hooks.hook((), module, target, _before_save, optional=True)


def _before_step(stock: Callable[..., Any], optimizer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if optimizer not in _stepped:
        _stepped.add(optimizer)
        offload.pool.unpin_idle()
    return stock(*args, **kwargs)


def _before_save(stock: Callable[..., Any], _: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if offload.pool.free and budget.spare_host_bytes() < torch.cuda.memory_allocated():
        offload.pool.unpin_idle()
    return stock(*args, **kwargs)
