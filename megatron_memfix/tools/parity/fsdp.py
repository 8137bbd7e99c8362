"""Shows the recorder a model under Megatron's FSDP, where each rank holds only a shard of each gradient."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Shard:
    """This rank's part of a parameter, with the attributes that the parameter would have under DDP."""

    dtype: torch.dtype
    main_grad: torch.Tensor
    grad_added_to_main_grad: bool


def shard(weight: Any) -> Shard:
    """Before the optimizer's step, FSDP swaps each parameter for a DTensor. An empty shard has no gradient."""
    whole = weight.orig_param
    gradient = weight.grad.to_local() if weight.to_local().numel() else torch.empty(0)
    return Shard(whole.dtype, gradient, getattr(whole, "grad_added_to_main_grad", False))
