"""Transformer Engine in plain torch and CUDA on the CPU, so that the real `megatron sft` runs without a GPU.

It serves the tests, the demo and the traces. It is as unforgiving as what it replaces: see docs/testing.md.
"""

from __future__ import annotations

TE_VERSION = "2.12.0"


def install(device: str = "cpu", te_version: str = TE_VERSION) -> None:
    """Replace `torch.cuda`, Transformer Engine, flash-linear-attention and apex, for the life of this process.

    Call it before Megatron is imported. What asks for a CUDA device gets `device`. A second call does nothing.
    """
    from . import cuda, linear_attention, te

    cuda.install(device)
    te.install(te_version)
    linear_attention.install()
