"""What Transformer Engine's modules share: parameters, collectives, and the way a weight gradient is delivered."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..kernels import rows
from ..kernels.gemm import gemm, matmul
from ..modules import refuse

_dummy_wgrads: dict[tuple[Any, ...], Tensor] = {}


def clear_tensor_data(*tensors: Tensor | None) -> None:
    """Free tensors in place. Whoever else holds the same Python object is left with an empty one."""
    for tensor in tensors:
        if tensor is not None and not hasattr(tensor, "_do_not_clear"):
            tensor.data = tensor.new_empty(0)


def get_dummy_wgrad(shape: list[int], dtype: torch.dtype, zero: bool = False) -> Tensor:
    """One shared buffer for each shape. TE leaves it uninitialised; NaN makes any use of it show."""
    key = (*shape, dtype)
    if key not in _dummy_wgrads:
        _dummy_wgrads[key] = torch.empty(shape, dtype=dtype, device=torch.cuda.current_device())
    return _dummy_wgrads[key].fill_(0 if zero else float("nan")).detach()


def weight_gradient(
    grad_xO: Tensor, x_xI: Tensor, weight: Any, saved_weight: Any, fused: bool, is_first_microbatch: bool | None
) -> Tensor | None:
    """What backward returns for a weight. With `fused`, the real gradient goes straight into `weight.main_grad`.

    `saved_weight` is what autograd unpacked. A saved-tensor hook strips it of the flag that Megatron's DDP reads.
    """
    if not fused:
        return matmul(rows(grad_xO).t(), rows(x_xI))
    gemm(weight.main_grad, rows(grad_xO).t(), rows(x_xI), not is_first_microbatch)
    saved_weight.main_grad = weight.main_grad
    if not hasattr(saved_weight, "grad_added_to_main_grad"):
        return None
    saved_weight.grad_added_to_main_grad = True
    return get_dummy_wgrad(list(weight.shape), weight.dtype, zero=getattr(saved_weight, "zero_out_wgrad", False))


def unpack_once(ctx: Any) -> tuple[Any, ...]:
    """The saved tensors. TE frees them during backward, so `retain_graph` does not allow a second one."""
    if getattr(ctx, "unpacked", False):
        raise RuntimeError("Transformer Engine's modules cannot run backward twice through one forward")
    ctx.unpacked = True
    return ctx.saved_tensors


def all_gather(x: Tensor, group: Any) -> Tensor:
    out = x.new_empty((len(x) * group.size(), *x.shape[1:]))
    dist.all_gather_into_tensor(out, x.contiguous(), group=group)
    return out


def reduce_scatter(x: Tensor, group: Any) -> Tensor:
    if len(x) % group.size():
        raise RuntimeError(f"{len(x)} rows cannot be split between {group.size()} ranks")
    out = x.new_empty((len(x) // group.size(), *x.shape[1:]))
    dist.reduce_scatter_tensor(out, x.contiguous(), group=group)
    return out


class TransformerEngineBaseModule(torch.nn.Module):
    fp8 = fp8_calibration = primary_weights_in_fp8 = False

    def __init__(self) -> None:
        super().__init__()
        self.fp8_meta = {"fp8_checkpoint": False}

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """There is none without FP8."""

    def get_extra_state(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state: Any) -> None:
        """Only FP8 has any."""


class Projection(TransformerEngineBaseModule):
    """The constructor of `Linear`, `LayerNormLinear` and `GroupedLinear`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: Callable[[Tensor], Any] | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: Any = "cuda",
        ub_name: str | None = None,
        name: str | None = None,
        save_original_input: bool = False,
        **unsupported: Any,
    ) -> None:
        super().__init__()
        refuse(**unsupported)
        self.tp_group, self.tp_size = tp_group, tp_size if tp_group is None else tp_group.size()
        self.parallel_mode, self.sequence_parallel = parallel_mode, sequence_parallel and self.tp_size > 1
        self.in_features = in_features // (self.tp_size if parallel_mode == "row" else 1)
        self.out_features = out_features // (self.tp_size if parallel_mode == "column" else 1)
        self.use_bias, self.return_bias, self.apply_bias = bias, return_bias, bias and not return_bias
        self.fuse_wgrad_accumulation, self.save_original_input = fuse_wgrad_accumulation, save_original_input
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name
        self.ub_name, self.name = ub_name, name
        self._init_method = init_method or (lambda weight: torch.nn.init.normal_(weight, std=0.023))
        self._placement: dict[str, Any] = {"dtype": params_dtype, "device": device}

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        self.tp_group = tp_group

    def _add_weight_and_bias(self, suffix: str = "") -> None:
        weight: Any = torch.nn.Parameter(torch.empty(self.out_features, self.in_features, **self._placement))
        names = [self.rng_tracker_name] if self.rng_tracker_name else []
        with self.get_rng_state_tracker().fork(*names) if self.get_rng_state_tracker else contextlib.nullcontext():
            self._init_method(weight)
        _mark_split(weight, dim=int(self.parallel_mode == "row"))  # TE marks even a weight that is whole
        bias: Any = torch.zeros(self.out_features * self.use_bias, **self._placement)
        if self.use_bias:
            bias = torch.nn.Parameter(bias)
            if self.parallel_mode == "column":
                _mark_split(bias, dim=0)
            elif self.parallel_mode == "row":
                bias.sequence_parallel = self.sequence_parallel
        setattr(self, f"weight{suffix}", weight)
        setattr(self, f"bias{suffix}", bias)

    def _checked(self, x: Tensor) -> Tensor:
        for name, parameter in self.named_parameters():
            if parameter.dtype != x.dtype:
                raise AssertionError(f"the input is {x.dtype} and {name} is {parameter.dtype}: they must match")
        return x.contiguous()


def _mark_split(parameter: Any, dim: int) -> None:
    parameter.tensor_model_parallel, parameter.partition_dim, parameter.partition_stride = True, dim, 1
