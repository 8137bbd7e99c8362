"""Shortens the warm-up that compiles the activation function, which would need five copies of a whole MLP's width.

The warm-up draws random numbers, and the generators of TP ranks must stay in step. So the choice rests on sizes that
every rank shares, and never on a rank's free memory.
"""

from functools import partial
from typing import Any

import torch

from megatron_memfix.patches.common import hooks
from megatron_memfix.patches.common.hooks import Call
from megatron_memfix.patches.common.objects import shadow
from megatron_memfix.patches.hosts import megatron_lm, swift4
from megatron_memfix.rules import policy
from megatron_memfix.runtime import account


def install(patch: str) -> None:
    hooks.hook(patch, swift4.WARM_UP, partial(_after_the_model, patch))
    hooks.hook(patch, megatron_lm.WARM_UP, partial(_before_the_model, patch))


def _after_the_model(patch: str, call: Call[None]) -> Any:
    return _shortened(patch, call, call["args"], call["config"].ffn_hidden_size, policy.LARGEST_WARM_UP_BYTES)


def _before_the_model(patch: str, call: Call[None]) -> Any:
    """The initial weights are drawn after it, so it is shortened only where stock could not run at all."""
    from megatron.training import get_args

    return _shortened(patch, call, get_args(), get_args().ffn_hidden_size, torch.cuda.mem_get_info()[1])


def _shortened(patch: str, call: Call[None], args: Any, mlp_width: int, most_bytes: int) -> Any:
    ranks = args.tensor_model_parallel_size * args.context_parallel_size
    element_bytes = 2 if args.bf16 or args.fp16 else 4
    size = policy.warm_up_bytes(args.seq_length * args.micro_batch_size / ranks, mlp_width, element_bytes)
    if size <= most_bytes:
        return call()
    account.note(patch, "the kernels' warm-up is shortened, so later random draws differ from stock's")
    with shadow(args, "seq_length", max(int(args.seq_length * policy.SMALLEST_TILE_BYTES / size), ranks)):
        return call()
