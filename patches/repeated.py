"""Backward through a module that ran in several parts, each of which is made again just before its turn.

DDP's hook must fire once a parameter, after its whole gradient is there. So only the last part reaches the
parameters through autograd. The others' gradients are added by hand, by the rule of that hook.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megatron_memfix import report


def backward_part(
    module: nn.Module, outputs: Sequence[Tensor], grads: Sequence[Tensor], inputs: Sequence[Tensor], last: bool
) -> list[Tensor | None]:
    """Adds this part's gradients to the module's parameters, and returns those of `inputs`, which are leaves."""
    if last:
        torch.autograd.backward(outputs, grads)
        return [leaf.grad for leaf in inputs]
    wanted = [leaf for leaf in inputs if leaf.requires_grad]
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    found = iter(torch.autograd.grad(outputs, [*wanted, *parameters], grads, allow_unused=True))
    results = [next(found) if leaf.requires_grad else None for leaf in inputs]
    for parameter, grad in zip(parameters, found, strict=True):
        if grad is not None:
            _accumulate(parameter, grad)
    return results


def anchor(module: nn.Module) -> Tensor:
    """An input that makes autograd call a Function's backward if the module trains.

    The parameters cannot be the inputs themselves: DDP's hook would fire for them a second time.
    """
    return torch.empty(0, requires_grad=any(parameter.requires_grad for parameter in module.parameters()))


def remark_on_dropout(patch: str, module: nn.Module) -> None:
    if any(isinstance(part, nn.Dropout) and part.p and part.training for part in module.modules()):
        report.remark(patch, "dropout keeps its rate, but draws other masks than stock")


def _accumulate(parameter: Tensor, grad: Tensor) -> None:
    main_grad = getattr(parameter, "main_grad", None)
    if main_grad is None:
        parameter.grad = grad if parameter.grad is None else parameter.grad + grad
    elif not getattr(parameter, "grad_added_to_main_grad", False) or getattr(parameter, "zero_out_wgrad", False):
        main_grad.add_(grad)  # otherwise a fused kernel has added it, and `grad` is an uninitialised dummy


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
