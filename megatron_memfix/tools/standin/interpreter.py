"""Makes Triton's interpreter round fp32 to bf16 to nearest, as a GPU does. By itself it truncates."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import wrapt


def _round_first(truncate: Callable[..., Any], _: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    source, target = args
    if target.scalar.is_bf16():
        source = type(source)(torch.tensor(source.data).bfloat16().float().numpy(), source.dtype)
    return truncate(source, target)


@cache
def install() -> None:
    wrapt.register_post_import_hook(
        lambda module: wrapt.wrap_function_wrapper(module, "InterpreterBuilder.create_fp_trunc", _round_first),
        "triton.runtime.interpreter",
    )
