"""Recomputes layers that the job's flags would keep, when a micro-batch is too long for their graphs to fit.

A layer gives the same result the second time, from the same input and random state. The last layers keep their graphs
as far as they fit, since backward frees those first. Megatron's own checkpoint would refuse `autograd.grad`, and would
fire DDP's hook once per forward pass, so the layer runs as a `TiledFunction` of one tile instead.

It needs no knowledge of a layer's insides, so it takes any of upstream's layers that passes both checks.

It composes with TP, CP, EP and PP. The ranks that share a layer's collectives agree on the number of layers.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from torch import Tensor, nn

from megatron_memfix.patches import checkpoint_offload
from megatron_memfix.patches.common import (
    compat,
    gradient_order,
    hooks,
    quantisation,
    recompute,
    structure,
    tiled_function,
)
from megatron_memfix.patches.common.gradient_sums import GradientSums
from megatron_memfix.patches.common.hooks import Call
from megatron_memfix.patches.common.plan import LayerPlan
from megatron_memfix.patches.common.protocols import Layer
from megatron_memfix.patches.integrations import mcore
from megatron_memfix.patches.integrations.layer_shapes import is_moe
from megatron_memfix.rules import support
from megatron_memfix.rules.conditions import SkipReason
from megatron_memfix.runtime import stats

PATCH = "recompute"


def install() -> None:
    hooks.require(PATCH, *tiled_function.NEEDS)
    mcore.require_scheduler(PATCH)
    mcore.watch_for_fsdp(PATCH)
    for site in (
        mcore.RANDOM_STATES,
        mcore.QUANTISED_CHECKPOINT,
        mcore.CHECKPOINT_WITHOUT_OUTPUT,
        mcore.DISCARD_OUTPUT,
    ):
        hooks.hook(PATCH, site, None)


def takes(layer: Layer) -> bool:
    """Return whether this layer could be recomputed. If not, the report gets the reasons."""
    if not hooks.is_on(PATCH) or not compat.check(PATCH, layer.config, *_skip_reasons(layer)):
        return False
    if mcore.recomputes_every_layer(layer.config):
        stats.mark_ready(PATCH)
        stats.note(PATCH, "not needed: the job recomputes every layer itself")
        return False
    return True


def can_run(call: Call[Layer], plan: LayerPlan) -> bool:
    """Return whether this call of a layer can be recomputed, and has a backward pass to be recomputed for."""
    layer = call.instance
    # A layer with no backward pass keeps no graph anyway, and its router counts tokens only with gradients on.
    has_backward = call["hidden_states"].requires_grad or any(each.requires_grad for each in layer.parameters())
    return plan.all_can(PATCH, has_backward and compat.check(PATCH, None, *compat.unrepeatable(call)))


def run(call: Call[Layer], plan: LayerPlan, run_layer: Callable[[Call[Layer]], Any]) -> Any:
    """Run the layer without a graph now, and again in backward. Until then only its input is kept."""
    stats.count(PATCH)
    stats.local().totals.mark(plan.usage, PATCH, plan.number)
    layer, hidden = call.instance, call["hidden_states"]
    emptied = call.replacing(hidden_states=None)  # Holding the input would keep it on the device.
    packing = call.get("packed_seq_params")
    with structure.running(plan.state):
        result = checkpointed(
            cast(nn.Module, layer), lambda own: run_layer(emptied.replacing(hidden_states=own)), hidden, packing
        )
    checkpoint_offload.register_input(result[0] if isinstance(result, tuple) else result, hidden, layer.config)
    return result


def checkpointed(module: nn.Module, function: Callable[[Tensor], Any], hidden: Tensor, packing: Any = None) -> Any:
    """Return `function(hidden)`, and call it again in backward. Only its first result may depend on `hidden`."""
    whole = _WholeLayer(module, function)
    whole.packing = packing
    (output,) = whole(hidden)
    return output if whole.further_results is None else (output, *whole.further_results)


def as_if_recomputed(plan: LayerPlan) -> Callable[[Any], Any]:
    """Return a function for the result of a layer that keeps its graph here, while a data-parallel peer may not.

    Call this before the layer. The function makes the layer's gradients reach DDP in that peer's order.
    """
    if PATCH not in plan.possible or recompute.current() is not None:
        return lambda result: result
    join = gradient_order.as_if_tiled(cast(nn.Module, plan.layer), not plan.shape.known or PATCH not in plan.patches)
    return lambda result: (join(result[0]), *result[1:]) if isinstance(result, tuple) else join(result)


def _skip_reasons(layer: Layer) -> Iterator[SkipReason]:
    if gradient_order.matters(cast(nn.Module, layer)):
        yield from map(support.CHECKPOINTS_IN_LAYER.found, mcore.checkpointed_weights(layer))
    if quantisation.is_configured(layer.config) and not quantisation.scales_are_known(layer):
        yield support.UNKNOWN_SCALES.found()
    if quantisation.is_delayed(layer.config):
        yield from map(support.CHECKPOINTS_UPDATE_SCALES.found, mcore.checkpointed_weights(layer))
    yield from quantisation.engine_skip_reasons(layer.config, is_moe(layer))


class _WholeLayer(tiled_function.TiledFunction):
    replays_random_state = True  # FP4 rounds gradients at random, and those draws must stay new.

    def __init__(self, layer: nn.Module, run: Callable[[Tensor], Any]) -> None:
        from megatron.core.tensor_parallel import random

        self.module, self._random, self._rotary = layer, random, mcore.rotary_as_it_is()
        # Attention dropout draws from Megatron's tracked generators, which a `TiledFunction` does not replay.
        self._random_states = random._get_all_rng_states()
        self._scales = quantisation.LayerScales(layer)
        self._checkpoint = recompute.Checkpoint(run, has_backward=True, is_ours=True)
        self.further_results: tuple | None = None  # None if the layer returns a bare tensor

    def __len__(self) -> int:
        return 1

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with self._scales.first_pass():
            result = self._checkpoint(*inputs)
        self.further_results = result[1:] if isinstance(result, tuple) else None
        return result[:1] if isinstance(result, tuple) else (result,)

    def backward(
        self, sums: GradientSums, inputs: Sequence[Tensor], needs_grad: Sequence[bool], grads: Sequence[Any]
    ) -> Sequence[Tensor | None]:
        return tiled_function.differentiate(self._recompute, sums, inputs, needs_grad, grads)

    def _recompute(self, hidden: Tensor) -> tuple[Tensor, ...]:
        with self._random._fork_rng(), self._rotary(), self._scales.recompute(), recompute.unobserved():
            self._random._set_all_rng_states(*self._random_states)
            result = self._checkpoint(hidden)
        return result[:1] if isinstance(result, tuple) else (result,)
