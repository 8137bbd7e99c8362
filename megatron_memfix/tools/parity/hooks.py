"""Wraps an upstream function without importing it early."""

from collections.abc import Callable
from typing import Any

import wrapt


def wrap(module: str, target: str, wrapper: Callable[..., Any]) -> None:
    wrapt.register_post_import_hook(lambda found: wrapt.wrap_function_wrapper(found, target, wrapper), module)
