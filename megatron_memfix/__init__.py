"""Longer sequences for ms-swift's `megatron sft`, with the same training result."""

from megatron_memfix.switch import enable

__all__ = ["enable"]
__version__ = "0.1.0"
