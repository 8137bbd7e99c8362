"""The numeric check of the patches that park tensors on the host. Their results must be stock's bit for bit."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megatron_memfix.patches.common import numeric_check
from megatron_memfix.rules import support
from megatron_memfix.rules.conditions import SkipReason
from megatron_memfix.runtime import host_copy, host_ledger
from megatron_memfix.runtime.parked import Block


def compare(name: str, run: Callable[[bool], Sequence[Tensor]]) -> SkipReason | None:
    """Return the reason to skip the patch, unless `run(True)`, which parks, gives the same bits as `run(False)`."""
    try:
        with torch.inference_mode(False), torch.no_grad():
            pairs = list(zip(run(False), run(True), strict=True))
            wrong = sum((host_copy.as_bytes(x) != host_copy.as_bytes(y)).sum() for x, y in pairs)
    except host_ledger.HostFull:  # The patch will say so itself, and can move nothing.
        return None
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Upstream's code raises whatever it likes.
        return support.FAILED_CHECK.found(f"{name}: {numeric_check.describe(error)}")
    ((count, *_),) = numeric_check.read_back(torch.as_tensor(wrong).view(1, 1))
    return support.FAILED_CHECK.found(f"{name}: {count:.0f} bytes differ") if count else None


def park(block: Block) -> None:
    if not block.leave():
        raise RuntimeError("a tensor that nothing else holds would not leave the device")
