"""Imported once by the fork server: half a minute of imports that every run would otherwise repeat on every rank."""

import os

os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", TRITON_INTERPRET="1", TOKENIZERS_PARALLELISM="false")

from megatron_memfix import standin

standin.install()

import swift.megatron.trainers.base  # noqa: E402
from swift.megatron import megatron_sft_main  # noqa: E402, F401

__all__ = ["swift"]
