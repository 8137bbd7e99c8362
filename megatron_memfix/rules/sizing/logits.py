"""What a head that is left to stock costs per logit."""

from typing import Literal

from megatron_memfix.rules.sizing.tensors import FP32_BYTES, total

# Megatron's three cross-entropies, or a caller that takes the logits and computes a loss of its own.
Loss = Literal["native", "te", "unfused", "caller"]


def loss_kind(fused: bool, implementation: str) -> Loss:
    if not fused:
        return "unfused"
    return "te" if implementation == "te" else "native"


def logit_bytes(loss: Loss, element_bytes: int, altered: bool) -> int:
    """At the loss's worst moment. A head is `altered` if a soft cap, an adapter or a hook works on its output."""
    logits = element_bytes
    by_loss = {
        "te": total(logits=logits, gradient=logits),
        "unfused": total(logits=logits, softmax=FP32_BYTES, gradient=logits),
        "native": total(logits=logits, softmax=FP32_BYTES, compiled_softmax_copy=FP32_BYTES),
        "caller": total(
            logits=logits, transposed=logits, widened=FP32_BYTES, log_softmax=FP32_BYTES, gradient=FP32_BYTES
        ),
    }
    return by_loss[loss] + (total(saved_tanh=logits, intermediate=logits) if altered else 0)
