"""Keeps the CUDA allocator's cache from taking room that the job needs. No tensor's value depends on it.

Expandable segments let tensors of ever new sizes reuse the same memory. NCCL allocates outside torch when it first
uses a communicator, and fails if torch's cache has filled the card, so the cache is handed back at those moments.
Before torch 2.8, NCCL also keeps each collective's buffers from reuse until the device has caught up with the host.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from megatron_memfix.patches.allocator import expandable_segments
from megatron_memfix.patches.allocator.expandable_segments import PATCH
from megatron_memfix.patches.common import hooks
from megatron_memfix.runtime import report

AVOID_RECORD_STREAMS = "TORCH_NCCL_AVOID_RECORD_STREAMS"
CHECKPOINTING = "megatron.core.dist_checkpointing"
# Each is the first user of some communicator: those of the loss, the gradients, their norm and the metrics.
WITHIN_THE_SCHEDULE = (
    (hooks.SCHEDULES, "forward_step_calc_loss"),
    ("megatron.core.distributed.param_and_grad_buffer", "_ParamAndGradBucketGroup.start_grad_sync"),
)
AFTER_THE_SCHEDULE = (
    ("megatron.core.distributed.distributed_data_parallel", "DistributedDataParallel.finish_grad_sync"),
    ("megatron.core.optimizer.optimizer", "ChainedOptimizer.step"),
    (hooks.TRAINER, "BaseMegatronTrainer.evaluate"),
)
SAVES = (
    (hooks.TRAINER, "BaseMegatronTrainer.save_checkpoint"),
    (f"{CHECKPOINTING}.serialization", "save_preprocess"),  # for callers that have imported `save` by value
)

_passed: set[str] = set()


def install() -> None:
    hook = partial(hooks.hook, PATCH)
    hook(hooks.TRAINER, "BaseMegatronTrainer.__init__", _note_trainer, parameters=("args",))
    hook(hooks.LAYER, "TransformerLayer.__init__", _note_layer)
    hook(f"{CHECKPOINTING}.strategies.async_utils", "AsyncCallsQueue.__init__", _note_save_queue, optional=True)
    hook("torch.cuda.memory", "MemPool.__init__", _note_memory_pool, optional=True)
    hook(hooks.TRAINER, "BaseMegatronTrainer.train_step", _start)
    hook(hooks.LAYER, "TransformerLayer.__call__", _start)
    for module, target in (*WITHIN_THE_SCHEDULE, *AFTER_THE_SCHEDULE):
        hook(module, target, partial(_before_first_call, target), optional=True)
    for module, target in SAVES:
        hook(module, target, _before_save, optional=True)
    if hooks.is_on(PATCH) and torch.__version__ < "2.8":
        _avoid_record_streams()


def release_cache_once(moment: str) -> None:
    if moment not in _passed and hooks.is_on(PATCH):
        _passed.add(moment)
        _release_cache()


def _release_cache() -> None:
    torch.cuda.empty_cache()
    report.count(PATCH)


def _avoid_record_streams() -> None:
    """A process group reads the variable when it is made. The tensors are then kept until the collective's wait."""
    parallel_state = sys.modules.get("megatron.core.parallel_state")
    stranded = "all-to-all buffers are reused late"
    if (chosen := os.environ.get(AVOID_RECORD_STREAMS)) is not None:
        if chosen != "1":
            report.remark(PATCH, f"your {AVOID_RECORD_STREAMS}={chosen} is kept: unless it is on, {stranded}")
    elif parallel_state is not None and parallel_state.model_parallel_is_initialized():
        report.remark(PATCH, f"the process groups were made first, so {stranded} (export {AVOID_RECORD_STREAMS}=1)")
    else:
        os.environ[AVOID_RECORD_STREAMS] = "1"


def _start(stock: Callable[..., Any], _: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if "start" not in _passed:
        release_cache_once("start")  # or the step's tensors would fill the ordinary segments that loading left idle
        expandable_segments.switch_on()
    return stock(*args, **kwargs)


def _before_first_call(target: str, stock: Callable[..., Any], _: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    release_cache_once(target)
    return stock(*args, **kwargs)


def _before_save(stock: Callable[..., Any], _: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    _release_cache()
    return stock(*args, **kwargs)


def _note_trainer(stock: Callable[..., Any], _: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    expandable_segments.check_trainer(hooks.arguments(stock, args, kwargs)["args"])
    stock(*args, **kwargs)


def _note_layer(stock: Callable[..., Any], layer: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    stock(*args, **kwargs)
    config = layer.config
    expandable_segments.check_model(config)
    # Freeing waits for the whole device. That is illegal in a graph's capture, and could hang on a posted receive.
    overlaps = config.pipeline_model_parallel_size > 1 and config.overlap_p2p_comm
    if overlaps or hooks.option_in_use(config, hooks.CUDA_GRAPHS):
        _passed.update(target for _, target in WITHIN_THE_SCHEDULE)


def _note_save_queue(stock: Callable[..., Any], queue: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    stock(*args, **kwargs)
    if getattr(queue, "persistent", False):
        expandable_segments.rule_out(expandable_segments.ASYNC_SAVES)


def _note_memory_pool(stock: Callable[..., Any], _: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    expandable_segments.rule_out(expandable_segments.MEMORY_POOL)
    stock(*args, **kwargs)
