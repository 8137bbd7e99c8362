"""Transformer Engine 2.x in plain torch: the parts that `megatron sft` uses, under their own import paths."""

from __future__ import annotations

import contextlib
import importlib.machinery
import sys
import types
from typing import Any

import torch

from . import attention, base, kernels, linear, norm, optimizer, permutation, rope


class FP8GlobalStateManager:
    @staticmethod
    def is_fp8_enabled() -> bool:
        return False

    is_first_fp8_module = is_fp8_enabled


def fp8_autocast(enabled: bool = True, **options: Any) -> contextlib.AbstractContextManager[None]:
    base.refuse(FP8=enabled)
    return contextlib.nullcontext()


def activation_recompute_forward(*args: Any, **kwargs: Any) -> contextlib.AbstractContextManager[None]:
    """It only tells FP8 which pass is running."""
    return contextlib.nullcontext()


def general_gemm(
    A: torch.Tensor, B: torch.Tensor, out_dtype: Any = None, layout: str = "TN", bias: Any = None, **options: Any
) -> tuple[torch.Tensor, None, None, None]:
    """The router's GEMM. cuBLAS is column-major, so the result is B times A."""
    base.refuse(out=options.get("out") is not None, accumulate=options.get("accumulate"))
    out = kernels.matmul(B.t() if layout[1] == "T" else B, A.t() if layout[0] == "T" else A, out_dtype)
    return out if bias is None else out.add_(bias), None, None, None


def _absent(*names: str) -> dict[str, type]:
    """Classes and functions that Megatron imports, subclasses or tests against, and must not call."""

    def refuse(self: Any, *args: Any, **kwargs: Any) -> None:
        base.refuse(**{type(self).__name__: True})

    return {name: type(name, (), {"__init__": refuse}) for name in names}


def _members(module: types.ModuleType, *names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names}


def _modules(release: tuple[int, ...]) -> dict[str, dict[str, Any]]:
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
        "pytorch.module.base": {
            **_members(base, "TransformerEngineBaseModule", "get_dummy_wgrad"),
            # Without it, megatron-core 0.16 and earlier compute the router's logits in torch.
            **({"get_workspace": lambda: None} if release < (2, 10) else {}),
        },
        "pytorch.ops": _absent("Sequential", "FusibleOperation"),
        "pytorch.optimizers": {**_members(optimizer, "FusedAdam"), **_absent("FusedSGD")},
        "pytorch.permutation": permutations,
        "pytorch.router": _absent(
            "fused_compute_score_for_moe_aux_loss", "fused_moe_aux_loss", "fused_topk_with_score_function"
        ),
        "pytorch.tensor": _absent("QuantizedTensor"),
        "pytorch.utils": {"SplitAlongDim": attention.SplitAlongDim, **_members(base, "clear_tensor_data")},
    }


def publish(name: str, members: dict[str, Any]) -> None:
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(members, __path__=[], __spec__=importlib.machinery.ModuleSpec(name, None, is_package=True))
    if "." in name:
        parent, _, leaf = name.rpartition(".")
        setattr(sys.modules[parent], leaf, module)


def install(version: str) -> None:
    if getattr(sys.modules.get("transformer_engine"), "is_standin", False):
        return
    if imported := {"transformer_engine", "megatron.core"} & sys.modules.keys():
        raise RuntimeError(f"install the stand-in before {min(imported)} is imported")
    release = tuple(int(number) for number in version.split(".")[:2])
    permutation.element_limit = 2**31 if release < (2, 9) else None
    publish("transformer_engine", {"__version__": version, "is_standin": True})
    for path, members in _modules(release).items():
        publish(f"transformer_engine.{path}", members)
    apex = dict.fromkeys(("wgrad_gemm_accum_fp32", "wgrad_gemm_accum_fp16"), base.accumulate_wgrad)
    publish("fused_weight_gradient_mlp_cuda", apex)
