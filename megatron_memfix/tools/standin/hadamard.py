"""fast-hadamard-transform, with which sparse attention's indexer rotates its queries and keys."""

import torch
from torch import Tensor

from .modules import publish, refuse


def hadamard_transform(x: Tensor, scale: float = 1.0) -> Tensor:
    size = x.shape[-1]
    refuse(a_size_that_is_no_power_of_two=size & (size - 1))
    matrix, step = torch.ones(1, 1, device=x.device), torch.tensor([[1.0, 1.0], [1.0, -1.0]], device=x.device)
    while len(matrix) < size:
        matrix = torch.kron(matrix, step)
    return (x.float() @ (matrix * scale)).to(x.dtype)


def install() -> None:
    publish("fast_hadamard_transform", {"hadamard_transform": hadamard_transform})
