"""A swift plugin for stock and patched runs alike. Each rank appends a line a step: its tokens, time and peaks."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import wrapt

_tokens = 0


@wrapt.patch_function_wrapper("swift.megatron.trainers.base", "BaseMegatronTrainer._prepare_batch")
def _count(stock: Callable[..., Any], trainer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    global _tokens
    _tokens = args[0]["input_ids"].shape[-1]
    return stock(*args, **kwargs)


@wrapt.patch_function_wrapper("swift.megatron.trainers.base", "BaseMegatronTrainer.train_step")
def _time(stock: Callable[..., Any], trainer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = stock(*args, **kwargs)
    torch.cuda.synchronize()
    step = {
        "seconds": time.perf_counter() - start,
        "sample_tokens": _tokens,
        "samples": trainer.args.global_batch_size,
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
        "reserved_gib": torch.cuda.max_memory_reserved() / 2**30,
    }
    with Path(trainer.args.output_dir, f"steps-rank{os.environ['RANK']}.jsonl").open("a") as lines:
        print(json.dumps(step), file=lines)
    return result
