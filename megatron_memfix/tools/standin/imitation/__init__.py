"""An imitation of Transformer Engine's modules in plain torch, for where its wheel is not installed."""

from __future__ import annotations

import contextlib
import types
from typing import Any

import torch

from ..kernels.gemm import matmul
from ..modules import publish, refuse
from . import attention, base, linear, norm, optimizer, permutation, rope

VERSION = "2.12.0"


class FP8GlobalStateManager:
    @staticmethod
    def is_fp8_enabled() -> bool:
        return False

    is_first_fp8_module = is_fp8_enabled


def fp8_autocast(enabled: bool = True, **options: Any) -> contextlib.AbstractContextManager[None]:
    refuse(FP8=enabled)
    return contextlib.nullcontext()


def activation_recompute_forward(*args: Any, **kwargs: Any) -> contextlib.AbstractContextManager[None]:
    """It only tells FP8 which pass is running."""
    return contextlib.nullcontext()


def general_gemm(
    A: torch.Tensor, B: torch.Tensor, out_dtype: Any = None, layout: str = "TN", bias: Any = None, **options: Any
) -> tuple[torch.Tensor, None, None, None]:
    """The router's GEMM. cuBLAS is column-major, so the result is B times A."""
    refuse(out=options.get("out") is not None, accumulate=options.get("accumulate"))
    out = matmul(B.t() if layout[1] == "T" else B, A.t() if layout[0] == "T" else A, out_dtype)
    return out if bias is None else out.add_(bias), None, None, None


def _absent(*names: str) -> dict[str, type]:
    """Classes and functions that Megatron imports, subclasses or tests against, and must not call."""

    def refuse(self: Any, *args: Any, **kwargs: Any) -> None:
        refuse(**{type(self).__name__: True})

    return {name: type(name, (), {"__init__": refuse}) for name in names}


def _members(module: types.ModuleType, *names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names}


def _modules() -> dict[str, dict[str, Any]]:
    fp8 = {"FP8GlobalStateManager": FP8GlobalStateManager, "fp8_autocast": fp8_autocast, "fp8_model_init": fp8_autocast}
    rotary = _members(rope, "apply_rotary_pos_emb")
    permutations = _members(permutation, *(name for name in vars(permutation) if name.startswith("moe_")))
    flash = types.SimpleNamespace(is_installed=True, v3_is_installed=False, v4_is_installed=False)
    return {
        "common": {},
        "common.recipe": _absent("DelayedScaling"),
        "pytorch": {
            **_members(linear, "Linear", "LayerNormLinear", "GroupedLinear"),
            **_members(norm, "RMSNorm", "LayerNorm"),
            **_members(attention, "DotProductAttention"),
            **_absent("LayerNormMLP"),
            **permutations,
            **fp8,
        },
        "pytorch.attention": {"_SplitAlongDim": attention.SplitAlongDim, **rotary},
        "pytorch.attention.dot_product_attention": {},
        "pytorch.attention.dot_product_attention.utils": {"FlashAttentionUtils": flash},
        "pytorch.attention.rope": rotary,
        "pytorch.cpp_extensions": {"general_gemm": general_gemm},
        "pytorch.distributed": {
            "activation_recompute_forward": activation_recompute_forward,
            **_absent("CudaRNGStatesTracker"),
        },
        "pytorch.fp8": fp8,
        "pytorch.module": {},
        "pytorch.module.base": _members(base, "TransformerEngineBaseModule", "get_dummy_wgrad"),
        "pytorch.ops": _absent("Sequential", "FusibleOperation"),
        "pytorch.optimizers": {**_members(optimizer, "FusedAdam"), **_absent("FusedSGD")},
        "pytorch.permutation": permutations,
        "pytorch.router": _absent(
            "fused_compute_score_for_moe_aux_loss", "fused_moe_aux_loss", "fused_topk_with_score_function"
        ),
        "pytorch.tensor": _absent("QuantizedTensor"),
        "pytorch.utils": {"SplitAlongDim": attention.SplitAlongDim, **_members(base, "clear_tensor_data")},
    }


def install() -> None:
    publish("transformer_engine", {"__version__": VERSION})
    for path, members in _modules().items():
        publish(f"transformer_engine.{path}", members)
