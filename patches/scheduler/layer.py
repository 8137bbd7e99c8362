"""Runs one transformer layer. This is the plugin's only wrapper on a layer's call."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megatron_memfix.patches import layer_recompute, moe_offload, unpermute
from megatron_memfix.patches.attention_cache import patch as attention_cache
from megatron_memfix.patches.attention_tiles import patch as attention_tiles
from megatron_memfix.patches.common import events, first_passes, hooks, recompute, structure
from megatron_memfix.patches.common.events import Event
from megatron_memfix.patches.common.hooks import BUDGET, Call
from megatron_memfix.patches.common.objects import override_attr
from megatron_memfix.patches.common.plan import LayerPlan
from megatron_memfix.patches.common.protocols import Layer
from megatron_memfix.patches.integrations import mcore
from megatron_memfix.patches.mlp_tiles import patch as mlp_tiles
from megatron_memfix.patches.moe_tiles import patch as moe_tiles
from megatron_memfix.patches.scheduler import accounts, kernel_limits, layer_checks, micro_batch, unknown_layers
from megatron_memfix.patches.skip_recompute import patch as skip_recompute
from megatron_memfix.patches.weight_offload import patch as weight_offload
from megatron_memfix.runtime import offload, oom, stats
from megatron_memfix.runtime.session import session


@dataclass
class _Running:
    plan: LayerPlan | None = None


def install() -> None:
    for site in (mcore.LAYER_CALL, mcore.MAMBA_CALL):
        hooks.hook(BUDGET, site, run_layer)


def run_layer(call: Call[Layer]) -> Any:
    """Plan the layer, choose whether to recompute it, fetch its weights, make room, apply its tiles and run it."""
    layer, hidden = call.instance, call["hidden_states"]
    mcore.start_job(layer)
    if micro_batch.is_idle(hidden):
        with unpermute.idle():
            return call()

    # A micro-batch is planned as a whole when its first layer gets here. A recompute gets its forward pass's plan.
    plan = micro_batch.plan_layer(call)

    while plan.unchecked:
        # Once a job, each patch must give stock's numbers on this kind of layer. One that does not is skipped.
        group, voters = micro_batch.check_group(layer), micro_batch.voters_of(layer)
        failures = layer_checks.run(call, plan, group, voters, patches_applied)
        micro_batch.note_checks(layer, hidden, failures)
        plan = micro_batch.plan_layer(call)

    if plan.recomputed and layer_recompute.can_run(call, plan):
        # Each of its two passes comes back to this function, inside a checkpoint, and makes its own room.
        return layer_recompute.run(call, plan, run_layer)

    oom.note_layer(layer.config, plan.shape, plan.tokens, plan.samples, plan.layer_bytes)
    kernel_limits.before_layer(plan)
    weight_offload.before_layer(plan)
    offload.make_room(plan.room_bytes, plan.modelled_bytes)

    # With room to spare, the job's own checkpoint keeps the graph of its first pass, and its recompute hands that back.
    if recompute.is_running():
        first_passes.before_recompute(call)
        graph = skip_recompute.take(call, plan)
        return _run_patched(call, plan) if graph is None else graph.replay(hidden)
    with contextlib.nullcontext() if plan.first_passes is None else plan.first_passes.noting(call, plan.state):
        keep = skip_recompute.start(call, plan)
        return _run_patched(call, plan) if keep is None else keep(_run_patched)


def _run_patched(call: Call[Layer], plan: LayerPlan) -> Any:
    """Run one pass through the layer with its patches applied, and announce that pass and its backward pass."""
    hidden = call["hidden_states"]
    accounts.note_pass(plan)
    events.emit(Event.BEFORE_FORWARD, plan)
    join = layer_recompute.as_if_recomputed(plan)
    measurement = unknown_layers.start_measuring(plan, hidden)
    with patches_applied(plan):
        result = call()

    output = result[0] if isinstance(result, tuple) else result
    weight_offload.after_layer(plan, output)
    if measurement is not None:
        measurement.end_forward(hidden, output)
    events.emit_around_backward(plan, hidden, output)
    return join(result)


@contextlib.contextmanager
def patches_applied(plan: LayerPlan) -> Iterator[None]:
    """Apply each patch to the layer's own modules, and take it off again afterwards."""
    running = session.state(_Running)
    outer, running.plan = running.plan, plan
    try:
        with (
            structure.running(plan.state),
            override_attr(stats.local(), "running", (plan.usage, plan.number)),
            attention_tiles.apply(plan),
            attention_cache.apply(plan),
            mlp_tiles.apply(plan),
            moe_tiles.apply(plan),
            moe_offload.apply(plan),
        ):
            yield
    finally:
        running.plan = outer


def running_plan() -> LayerPlan | None:
    """Return the plan of the layer that is running, for the checkpoints of selective recompute inside it."""
    return session.state(_Running).plan
