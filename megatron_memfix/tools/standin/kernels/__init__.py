"""What is one CUDA kernel in Transformer Engine is one operator here, in the namespace `standin`.

A dispatch mode therefore sees a kernel's results and none of its scratch, and fake tensors pass through it without a
value being read. Each computes in fp32 or better and rounds once, as the kernels do.
"""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]

_library = torch.library.Library("standin", "DEF")


def kernel(
    shapes: Function, mutates: tuple[str, ...] = (), on_card: Callable[[Function], Function] | None = None
) -> Callable[[Function], Any]:
    """Make the function an operator. `shapes` takes the same arguments and returns empty results.

    `on_card` turns the function into the one for a GPU, where scratch memory would spoil a measured peak. Without it
    the same function runs there.
    """

    def define(function: Function) -> Any:
        name = function.__name__
        _library.define(name + _schema(function, mutates))
        _library.impl(name, function, "CPU")
        _library.impl(name, function if on_card is None else on_card(function), "CUDA")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"standin::{name}", shapes, lib=_library)
        return getattr(torch.ops.standin, name).default

    return define


def _schema(function: Function, mutates: tuple[str, ...]) -> str:
    """Torch 2.6 knows `typing.List[int]`, but not `list[int]`."""
    for name, kind in inspect.get_annotations(function, eval_str=True).items():
        if typing.get_origin(kind) is list:
            function.__annotations__[name] = typing.List[typing.get_args(kind)]  # type: ignore[misc]  # noqa: UP006
    return torch.library.infer_schema(function, mutates_args=mutates)


def compiled(function: Function) -> Function:
    """Fuses the function's steps, when it is first called."""
    fused = cache(lambda: torch.compile(function, dynamic=True))
    return lambda *args: fused()(*(value.detach() if isinstance(value, Tensor) else value for value in args))


def no_results(*arguments: Any) -> None:
    """The `shapes` of a kernel that only writes to its arguments."""


def wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])
