"""Runs a module in parts that keep no graph, and recomputes each part just before its backward pass.

To autograd the parts are one node, whose inputs include the module's parameters. So `autograd.grad`, `retain_graph`
and `backward(inputs=...)` behave as in stock, and DDP's hook fires once per parameter and backward pass, however many
forward passes feed it. Every parameter that requires a gradient must be used, since its hook fires in any case.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from megatron_memfix.patches.common.gradient_sums import GradientSums
from megatron_memfix.runtime import report


class Parts(ABC):
    """One call of `module`, cut into `len(self)` parts. It outlives its backward pass, so it holds no large tensor."""

    module: nn.Module
    keeps_inputs = True  # Otherwise backward is given none.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Runs without a graph."""

    @abstractmethod
    def backward(
        self, sums: GradientSums, inputs: Sequence[Tensor], needs_grad: Sequence[bool], grads: Sequence[Any]
    ) -> Sequence[Tensor | None]:
        """Recomputes each part, passes it to `sums.backward`, and returns the inputs' gradients.

        The gradient of an output that nothing used is None.
        """

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        parameters = _trained(self.module)
        return _Recomputed.apply(self, parameters, *inputs, *_in_fixed_order(parameters))


@contextlib.contextmanager
def run_whole(module: nn.Module) -> Iterator[Callable[[Tensor], Tensor]]:
    """For a module that this rank runs whole, while its data-parallel peers may run it in parts.

    Call the module inside, and pass its output through the function. Its gradients then reach DDP in the peers' order.
    """
    entries = _in_fixed_order(_trained(module))
    yield lambda output: _Join.apply(output, *entries) if entries else output


def remark_on_dropout(patch: str, module: nn.Module) -> None:
    if any(isinstance(part, nn.Dropout) and part.p and part.training for part in module.modules()):
        report.remark(patch, "dropout keeps its rate, but draws other masks than stock")


def _trained(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad and torch.is_grad_enabled()]


def _in_fixed_order(parameters: Sequence[nn.Parameter]) -> list[Tensor]:
    """Views whose backward comes after the module's, last parameter first, since autograd runs newer nodes first.

    DDP starts a bucket's reduction when its last gradient arrives. If ranks filled two buckets in different orders,
    they would pair one bucket's collective with the other's.
    """
    return [parameter.view_as(parameter) for parameter in parameters]


class _Join(torch.autograd.Function):
    """Makes each parameter's accumulation wait for its view, and adds nothing to it."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, *entries: Tensor) -> Tensor:
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Parts, parameters: list[nn.Parameter], *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = tensors[: len(tensors) - len(parameters)]
        ctx.parts, ctx.parameters, ctx.input_count = parts, parameters, len(inputs)
        ctx.random, ctx.autocast = RandomState.now(), _autocast_dtypes()
        ctx.save_for_backward(*inputs if parts.keeps_inputs else ())
        ctx.set_materialize_grads(False)
        with _autocast(ctx.autocast):
            return parts.forward(*inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        sums, needs_grad = GradientSums(ctx.parameters), ctx.needs_input_grad[2 : 2 + ctx.input_count]
        with ctx.random.replayed(), _autocast(ctx.autocast), sums.collecting(len(ctx.parts)):
            input_grads = ctx.parts.backward(sums, ctx.saved_tensors, needs_grad, grads)
        return None, None, *input_grads, *sums.results()


def _autocast_dtypes() -> dict[str, torch.dtype]:
    return {kind: torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu") if torch.is_autocast_enabled(kind)}


@contextlib.contextmanager
def _autocast(dtypes: dict[str, torch.dtype]) -> Iterator[None]:
    """Without the cache, where a weight that was cast with no graph would deny a later call its gradient."""
    with contextlib.ExitStack() as stack:
        for kind, dtype in dtypes.items():
            stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
        yield


@dataclass(frozen=True)
class RandomState:
    """The generators that dropout draws from. Megatron's tracked ones only ever stand in for these, inside a fork."""

    host: Tensor
    device: Tensor

    @classmethod
    def now(cls) -> "RandomState":
        return cls(torch.get_rng_state(), torch.cuda.get_rng_state())

    def restore(self) -> None:
        torch.set_rng_state(self.host)
        torch.cuda.set_rng_state(self.device)

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        before = RandomState.now()
        self.restore()
        try:
            yield
        finally:
            before.restore()
