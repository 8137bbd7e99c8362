"""Skips a kernel's forward pass in a recompute, by keeping its output and its graph, but not its inputs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_memfix.patches.common import aliases
from megatron_memfix.runtime import torch_compat


class Store(Protocol):
    """Holds tensors until backward, as a pair of saved-tensor hooks would."""

    def pack(self, tensor: Tensor) -> Any: ...

    def unpack(self, packed: Any) -> Tensor: ...


class _InputView(NamedTuple):
    place: int
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int  # from the input's first element


class KeptGraph:
    """The graph of one call of a function of tensors. The recompute must make the same inputs again."""

    def __init__(self, store: Store | None = None) -> None:
        # The graph holds the hooks, so they must not hold `self`.
        self._hooks = _Hooks(store)

    def run(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """Call the function, keep its graph, and return its output without one."""
        # A kernel that had to copy its inputs would save the copies, which no recompute could replace.
        inputs = self._hooks.inputs = [tensor.detach().contiguous() for tensor in inputs]
        self._handles = [aliases.nans_like(tensor).requires_grad_() for tensor in inputs]
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(self._hooks.pack, self._hooks.unpack):
            output = function(*map(aliases.filled, self._handles, inputs))
            self._root = aliases.hollow(output)
        self._hooks.inputs = []
        self._output = self._hooks.pack(output)
        return output.detach()

    def replay(self, inputs: Sequence[Tensor]) -> Tensor:
        """Return the same output, as a differentiable function of these inputs. It may be called once."""
        return _Replay.apply(self, *inputs)

    def needed(self, inputs: Sequence[Tensor]) -> list[Any]:
        """Return the inputs that backward reads, with None for those that the function has copied or not saved."""
        return [each.contiguous() if place in self._hooks.viewed else None for place, each in enumerate(inputs)]

    def take_output(self) -> Tensor:
        packed, self._output = self._output, None
        return self._hooks.unpack(packed).detach()

    def gradients(self, inputs: Sequence[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
        self._hooks.inputs = inputs
        grads = torch.autograd.grad(self._root, self._handles, grad)
        self._hooks.inputs = []
        return grads


class _Hooks:
    """Saved-tensor hooks that save a view of an input as its place. `inputs` is set only while the function runs."""

    def __init__(self, store: Store | None) -> None:
        self.store = store
        self.inputs: Sequence[Tensor] = ()
        self.viewed: set[int] = set()

    def pack(self, tensor: Tensor) -> Any:
        for place, source in enumerate(self.inputs):
            if _lies_in(tensor, source):
                self.viewed.add(place)
                offset = int(tensor.storage_offset() - source.storage_offset())
                return _InputView(place, tensor.shape, tensor.stride(), offset)
        # Integers are few, such as the samples' bounds. Unfused attention's masks are not.
        if self.store is None or not (tensor.is_floating_point() or tensor.dtype == torch.bool):
            return tensor.detach()
        return self.store.pack(tensor)

    def unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, _InputView):
            source = self.inputs[packed.place]
            return source.as_strided(packed.shape, packed.stride, source.storage_offset() + packed.offset)
        return packed if self.store is None or isinstance(packed, Tensor) else self.store.unpack(packed)


def _lies_in(view: Tensor, source: Tensor) -> bool:
    with torch_compat.as_plain_tensors():  # A parked weight that is asked for its storage stays on the card.
        if view.untyped_storage() is not source.untyped_storage() or view.dtype != source.dtype:
            return False
    first = view.storage_offset() - source.storage_offset()
    last = first + sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
    return bool(first >= 0 and last < source.numel())


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kept: KeptGraph, *inputs: Tensor) -> Tensor:
        ctx.kept = kept
        ctx.save_for_backward(*kept.needed([each.detach() for each in inputs]))
        return kept.take_output()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.kept.gradients(ctx.saved_tensors, grad)
