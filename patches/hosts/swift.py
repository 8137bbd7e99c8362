"""Joins swift's training loop: to report, to log the peak and the skew, and to explain running out of memory."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from megatron_memfix.patches import dispatcher_leak
from megatron_memfix.patches.allocator import patch as allocator
from megatron_memfix.patches.common import hooks
from megatron_memfix.runtime import handshake, out_of_memory, report


def install() -> None:
    hook, module = hooks.hook, hooks.TRAINER
    hook((), module, "BaseMegatronTrainer.train", _train)
    hook((), module, "BaseMegatronTrainer.train_step", _train_step)
    hook((), module, "BaseMegatronTrainer.on_log", _on_log, optional=True)
    hook((), module, "BaseMegatronTrainer.training_log", _swift3_log, optional=True)
    for dispatcher in dispatcher_leak.DISPATCHERS:
        hook((), hooks.DISPATCHER, f"{dispatcher}.dispatch_postprocess", _count_rows)


def _train(stock: Callable[..., Any], trainer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    try:
        result = stock(*args, **kwargs)
    except torch.OutOfMemoryError as error:
        print(out_of_memory.explain(error), file=sys.stderr, flush=True)
        raise
    _publish(trainer)
    return result


def _train_step(stock: Callable[..., Any], trainer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    handshake.verify()
    out_of_memory.note_step()
    return stock(*args, **kwargs)


def _on_log(stock: Callable[..., Any], trainer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Every rank comes here after the first step, and then every `logging_steps`. Evaluation comes with a prefix."""
    call = hooks.arguments(stock, args, kwargs)
    if call.get("prefix"):
        return stock(*args, **kwargs)
    metrics, send = _publish(trainer), trainer.call_event

    def send_with_metrics(event: str, **values: Any) -> Any:
        # Added here, because swift first divides what it is given by the number of steps.
        values.get("logs", {}).update(metrics)
        return send(event, **values)

    with hooks.shadow(trainer, "call_event", send_with_metrics):
        return stock(*args, **kwargs)


def _swift3_log(stock: Callable[..., Any], trainer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Every rank comes here after every step. Swift 3 logs each entry of `loss_dict` as a mean over the interval."""
    from megatron.training import get_args

    call = hooks.arguments(stock, args, kwargs)
    if call["iteration"] % get_args().log_interval == 0 or not _latest:
        _latest.update(_publish(trainer))
    device = torch.cuda.current_device()
    call["loss_dict"].update({name: torch.full((1,), value, device=device) for name, value in _latest.items()})
    return stock(*args, **kwargs)


_latest: dict[str, float] = {}


def _publish(trainer: Any) -> dict[str, float]:
    allocator.release_cache_once("report")
    summary, skew = report.gather()
    report.publish(summary, getattr(trainer.args, "save", None) or trainer.args.output_dir)
    return {"memfix_peak_gib": summary["peak_gib"], "memfix_skew": skew}


def _count_rows(stock: Callable[..., Any], dispatcher: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    result = stock(*args, **kwargs)
    rows = len(result[0])
    report.count_expert_rows(rows, dispatcher.ep_group)
    out_of_memory.note_rows(rows, rows)
    return result
