"""Reads what two runs left in their folders, and says how far apart they are."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from megatron_memfix import report

LOSS_TOLERANCE = 1e-5
GRADIENT_TOLERANCE = 1e-4  # relative, in the L2 norm
# A gradient that is zero in exact arithmetic, as a key bias's is, holds only rounding. It is measured against this
# share of the step's largest one.
NOISE_SHARE = 1e-5


@dataclass(frozen=True)
class Difference:
    loss: float
    gradient: float
    worst: str  # the gradient that differs most
    gradients: int  # how many were compared

    @property
    def is_same(self) -> bool:
        return self.loss <= LOSS_TOLERANCE and self.gradient <= GRADIENT_TOLERANCE

    def verdict(self) -> str:
        apart = f"losses within {self.loss:.0e}, and {self.gradients:,} gradients within {self.gradient:.0e}"
        return f"Same result: {apart}." if self.is_same else f"DIFFERENT: {apart}. The worst is {self.worst}."


def read_lines(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def losses(folder: Path, name: str = "loss") -> list[float]:
    names = name, name.replace("loss", "lm loss")  # the second is swift 3's
    return [value for line in read_lines(folder / "logging.jsonl") for key, value in line.items() if key in names]


def peak_bytes(folder: Path) -> int:
    """The highest of any rank in any training step."""
    return max(step["peak"] for file in folder.glob("memory-rank*.jsonl") for step in read_lines(file))


def summary(folder: Path) -> dict[str, Any]:
    return json.loads((folder / report.FILE_NAME).read_text())


def compare(stock: Path, patched: Path) -> Difference:
    """Raises ValueError if the runs cannot prove anything, because one lacks a part or all gradients are zero."""
    pairs = [
        pair for name in ("loss", "eval_loss") for pair in zip(losses(stock, name), losses(patched, name), strict=True)
    ]
    names = [sorted(file.name for file in folder.glob("gradients-*.pt")) for folder in (stock, patched)]
    if not pairs or not names[0] or names[0] != names[1]:
        raise ValueError(f"{stock} and {patched} do not hold the same steps and ranks")
    errors = {}
    for name in names[0]:
        expected, actual = (torch.load(folder / name, mmap=True) for folder in (stock, patched))
        norms = {key: float(gradient.norm()) for key, gradient in expected.items()}
        if expected.keys() != actual.keys() or not any(norms.values()):
            raise ValueError(f"{name}: the gradients are all zero, or are not of the same parameters")
        floor = NOISE_SHARE * max(norms.values())
        for key, norm in norms.items():
            errors[f"{name}: {key}"] = _nan_as_inf(float((actual[key] - expected[key]).norm()) / max(norm, floor))
    worst = max(errors, key=errors.__getitem__)
    return Difference(max(_nan_as_inf(abs(a - b)) for a, b in pairs), errors[worst], worst, len(errors))


def _nan_as_inf(error: float) -> float:
    return math.inf if math.isnan(error) else error
