"""cuBLAS's matrix product, which sums in fp32 and can add to a total of another dtype."""

import torch
from torch import Tensor

from megatron_memfix.kernels.weight_gradient import add_weight_gradient_

from . import kernel, no_results, rows, wide


def _on_tensor_cores(out_MN: Tensor, a_MK: Tensor, b_KN: Tensor, accumulate: bool) -> None:
    out_MN, a_MK, b_KN = out_MN.detach(), a_MK.detach(), b_KN.detach()
    if out_MN.dtype == a_MK.dtype and not accumulate:
        torch.mm(a_MK, b_KN, out=out_MN)
        return
    if not accumulate:
        out_MN.zero_()
    if a_MK.numel():  # An expert without tokens adds nothing.
        add_weight_gradient_(a_MK.T, b_KN, out_MN)


@kernel(no_results, mutates=("out_MN",), on_card=lambda _: _on_tensor_cores)
def gemm(out_MN: Tensor, a_MK: Tensor, b_KN: Tensor, accumulate: bool) -> None:
    if a_MK.dtype != b_KN.dtype or out_MN.shape != (len(a_MK), b_KN.shape[1]):
        operands = ", ".join(f"{tensor.dtype} {tuple(tensor.shape)}" for tensor in (a_MK, b_KN, out_MN))
        raise RuntimeError(f"GEMM not possible: {operands}")
    product_MN = wide(a_MK) @ wide(b_KN)
    out_MN.copy_(product_MN + out_MN if accumulate else product_MN)


def matmul(a_xK: Tensor, b_KN: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    out_xN = a_xK.new_empty((*a_xK.shape[:-1], b_KN.shape[1]), dtype=dtype)
    gemm(rows(out_xN), rows(a_xK), b_KN, False)
    return out_xN
