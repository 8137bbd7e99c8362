"""Spares a kernel its forward pass in a recompute, by keeping its output and its graph, but not its inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_memfix.patches.common import aliases


class KeptGraph:
    """For one call of a function of tensors. The recompute must make the same inputs, in the same layouts."""

    def __init__(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> None:
        """Runs the function."""
        # The hooks outlive this call, so they must hold neither the inputs nor `self`.
        places = {id(tensor.untyped_storage()): place for place, tensor in enumerate(inputs)}
        supplied: list[Tensor] = []

        def pack(tensor: Tensor) -> Tensor | tuple:
            place = places.get(id(tensor.untyped_storage()))
            return tensor.detach() if place is None else (place, tensor.shape, tensor.stride(), tensor.storage_offset())

        def unpack(packed: Tensor | tuple) -> Tensor:
            return packed if isinstance(packed, Tensor) else supplied[packed[0]].as_strided(*packed[1:])

        self._supplied = supplied
        self._handles = [aliases.nans_like(tensor).requires_grad_() for tensor in inputs]
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            self._output = function(*map(aliases.filled, self._handles, inputs))

    @property
    def output(self) -> Tensor:
        return self._output.detach()

    def replay(self, inputs: Sequence[Tensor]) -> Tensor:
        """The same output, as a differentiable function of these inputs. Its backward pass may run once."""
        return _Replay.apply(self, *inputs)

    def gradients(self, inputs: Sequence[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
        self._supplied += [tensor.detach() for tensor in inputs]
        grads = torch.autograd.grad(self._output, self._handles, grad)
        self._supplied.clear()
        del self._output
        return grads


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kept: KeptGraph, *inputs: Tensor) -> Tensor:
        ctx.kept = kept
        ctx.save_for_backward(*inputs)
        return kept.output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.kept.gradients(ctx.saved_tensors, grad)
