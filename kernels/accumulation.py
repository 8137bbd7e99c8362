"""Whether a backward pass may add a gradient to `main_grad` itself, in place of handing it to autograd."""

import torch
from torch import Tensor


def will_accumulate(parameter: Tensor) -> bool:
    """Whether the running backward pass hands this leaf's gradient, unchanged, to the hook that accumulates it.

    It does not under `autograd.grad`, with `backward(inputs=...)` that leave it out, or past a tensor hook.
    """
    if not (parameter.is_leaf and parameter.requires_grad) or parameter._backward_hooks:
        return False
    try:
        return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(parameter).node)
    except RuntimeError:  # torch refuses the question for a leaf whose gradient `autograd.grad` returns.
        return False
