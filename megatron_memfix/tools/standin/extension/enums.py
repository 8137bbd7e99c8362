"""The extension's enums and classes. Releases differ in their members, so each member exists once it is named."""

from typing import Any

import torch

TORCH_DTYPES = {
    "kByte": torch.uint8,
    "kInt32": torch.int32,
    "kFloat32": torch.float32,
    "kFloat16": torch.float16,
    "kBFloat16": torch.bfloat16,
    "kFloat8E4M3": torch.float8_e4m3fn,
    "kFloat8E5M2": torch.float8_e5m2,
}


class OpenEnum(type):
    members: list[str]

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(cls, name, cls(len(cls.members)))
        cls.members.append(name)
        return getattr(cls, name)


def open_enum(name: str, *first_members: str) -> Any:
    made = OpenEnum(name, (int,), {"members": [], "__module__": "transformer_engine_torch"})
    for member in first_members:
        getattr(made, member)
    return made


DTYPE = open_enum("DType", *TORCH_DTYPES)
QKV_FORMAT = open_enum("NVTE_QKV_Format")
SCALE_FORMAT = open_enum("Float8BlockScaleTensorFormat")
# These two index the scales of delayed scaling, so their order matters.
FORWARD_TENSORS = open_enum(
    "FP8FwdTensors", *(f"GEMM{gemm}_{part}" for gemm in (1, 2, 3) for part in ("INPUT", "WEIGHT", "OUTPUT"))
)
BACKWARD_TENSORS = open_enum(
    "FP8BwdTensors", *(f"GRAD_{part}{gemm}" for gemm in (1, 2, 3) for part in ("OUTPUT", "INPUT"))
)


def torch_dtype(dtype: Any) -> Any:
    return None if dtype is None else TORCH_DTYPES[DTYPE.members[int(dtype)]]
