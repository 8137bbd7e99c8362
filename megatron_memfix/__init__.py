"""Longer sequences for ms-swift's `megatron sft`, with the same training result."""

from megatron_memfix.rules.version import __version__
from megatron_memfix.switch import enable

__all__ = ["__version__", "enable"]
