"""Makes room among the weights and optimizer state for what swift allocates outside the layers.

It also refuses a job whose weights and state fit neither the cards nor the host, before the job loads.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from megatron_memfix.patches.common import compat, events, hooks
from megatron_memfix.patches.common.events import Event
from megatron_memfix.patches.common.hooks import BUDGET, Call, Site
from megatron_memfix.patches.integrations import mcore, swift, swift4
from megatron_memfix.patches.weight_offload import patch as weight_offload
from megatron_memfix.rules import policy, streaming, support
from megatron_memfix.rules.errors import InputError
from megatron_memfix.rules.memory import FP32_BYTES
from megatron_memfix.rules.streaming import Tier
from megatron_memfix.runtime import budget, host_ledger, parked, pinned, static_memory
from megatron_memfix.runtime.session import session

EMBEDDING = Site(
    f"{mcore.CORE}.models.common.embeddings.language_model_embedding", "LanguageModelEmbedding.forward", ("input_ids",)
)
# GRPO and GKD move a model or its optimizer out of a rollout's way, and back. They must leave what is parked to us.
SWIFTS_OFFLOADS = (
    *(("offload_megatron_model_to_cpu", "models"), ("load_megatron_model_to_gpu", "models")),
    *(("offload_megatron_optimizer", "optimizers"), ("load_megatron_optimizer", "optimizers")),
)


@dataclass
class _Built:
    coming_bytes: float = 0  # of gradients and optimizer state
    state_bytes: float = 0
    freed_bytes: dict[int, int] = field(default_factory=dict)  # by the `id` of what swift has offloaded
    models: WeakSet[nn.Module] = field(default_factory=WeakSet)


def install() -> None:
    hooks.hook(BUDGET, swift4.BUILD_MODELS, _build_models)
    hooks.hook(BUDGET, mcore.REDUCER_INIT, _before_buffers)
    hooks.hook(BUDGET, swift4.WARM_UP, _before_warm_up)
    hooks.hook(BUDGET, EMBEDDING, _before_embedding)
    for name, argument in SWIFTS_OFFLOADS:
        hooks.hook(BUDGET, Site("swift.megatron.trainers.utils", name, (argument,), optional=True), _move_around_parked)
    events.subscribe(BUDGET, Event.STEP, _settle_ledger)
    events.subscribe(BUDGET, Event.SAVE, _before_save)


def _before_buffers(call: Call[Any]) -> Any:
    config, built = call["ddp_config"], session.state(_Built)
    built.coming_bytes = built.state_bytes  # From now on, the gradients are among what is allocated.
    trained = [each for each in call["module"].parameters() if each.requires_grad]
    gradients = sum(each.numel() * FP32_BYTES if config.grad_reduce_in_fp32 else each.nbytes for each in trained)
    second_copy = config.use_distributed_optimizer * sum(each.nbytes for each in trained)
    static_memory.make_room(gradients + second_copy, margin=0)
    return call()


def _before_warm_up(call: Call[None]) -> Any:
    args, config = call["args"], call["config"]
    tokens = (
        args.seq_length * args.micro_batch_size / (config.tensor_model_parallel_size * config.context_parallel_size)
    )
    static_memory.make_room(
        policy.warm_up_bytes(tokens, config.ffn_hidden_size, config.params_dtype.itemsize), margin=0
    )
    return call()


def _before_embedding(call: Call[Any]) -> Any:
    """Make room for the embeddings and their transpose. The micro-batch is not planned until its first layer."""
    if static_memory.has_units():
        config = call.instance.config
        rows = call["input_ids"].numel() / (config.tensor_model_parallel_size if config.sequence_parallel else 1)
        weight_offload.visit(call.instance, "after")
        static_memory.make_room(2 * rows * config.hidden_size * config.params_dtype.itemsize)
    return call()


def _move_around_parked(call: Call[None]) -> Any:
    """Run one of swift's own offloads, or its return. A return first gets back the room that the offload gave."""
    if not static_memory.has_units():
        return call()
    freed, moved = session.state(_Built).freed_bytes, (*call.args, *call.kwargs.values())[0]
    static_memory.end_visits()
    static_memory.make_room(freed.pop(id(moved), 0), margin=0)
    before = _unparked_bytes()
    with parked.held_still():
        result = call()
    freed[id(moved)] = max(before - _unparked_bytes(), 0)
    static_memory.measure()
    return result


def _unparked_bytes() -> int:
    return torch.cuda.memory_allocated() + sum(unit.away_bytes for unit in static_memory.units())


def _before_save() -> None:
    """Make room for a merge's deltas and for the export's concatenated experts, each about a layer's weights."""
    if static_memory.has_moved():
        static_memory.end_visits()
        layers = (unit.size for unit in static_memory.units() if unit.tier is Tier.LAYER)
        static_memory.make_room(2 * max(layers, default=0))


def _settle_ledger() -> None:
    """Give back the idle pages of activations whose room another rank has since taken for its weights or state."""
    if static_memory.has_units() and pinned.pool().pinned_bytes:
        host_ledger.refresh()
        pinned.pool().keep_to_budget()


def _build_models(call: Call[None]) -> Any:
    models = weight_offload.build_models(call)
    if not swift.static_skip_reasons() and any(compat.is_supported(each, call["config"]) for each in support.STATIC):
        _refuse_what_cannot_fit(models)
    return models


def _refuse_what_cannot_fit(models: Sequence[nn.Module]) -> None:
    built = session.state(_Built)
    if not built.models:  # Any later model is a reference or a teacher.
        gradients, built.state_bytes = _least_training_bytes(models, swift.job_arguments())
        built.coming_bytes = gradients + built.state_bytes
    built.models.update(models)
    units = static_memory.units()
    capacity = budget.free_bytes() + torch.cuda.memory_allocated()
    needed = _unparked_bytes() + built.coming_bytes
    if needed > capacity:
        movable: list[tuple[float, int]] = [(block.size, block.sharers) for unit in units for block in unit.blocks]
        movable += [(built.state_bytes, 1)] * compat.is_supported("optimizer_offload", None)
        on_node = host_ledger.foresee(int(streaming.least_parked(needed - capacity, movable)))
        spare = sum(size for size, _ in movable) - (needed - capacity)
        if refusal := streaming.refusal(needed, capacity, spare, on_node, host_ledger.parkable_bytes()):
            raise InputError(f"megatron-memfix: {refusal}")


def _least_training_bytes(models: Sequence[nn.Module], args: Any) -> tuple[float, float]:
    """Return lower bounds on this rank's gradients and optimizer state. Adapters count for nothing."""
    from megatron.core import parallel_state
    from swift.utils import freeze_parameters

    if args.tuner_type != "full" or not swift.is_training():
        return 0, 0
    weights = [each for model in models for each in model.parameters() if each.requires_grad]
    for model in models:  # swift does this only after the load.
        freeze_parameters(model, args.freeze_parameters_ratio, args.freeze_parameters, args.freeze_parameters_regex)
    trained = [each for each in weights if each.requires_grad]
    for each in weights:
        each.requires_grad_(True)
    gradients = sum(x.numel() * FP32_BYTES if args.accumulate_allreduce_grads_in_fp32 else x.nbytes for x in trained)
    if compat.skip_reasons("optimizer_offload", None):
        return gradients, 0
    shards = {
        True: parallel_state.get_data_parallel_world_size(with_context_parallel=True),
        False: parallel_state.get_expert_data_parallel_world_size(),
    }
    moments = args.exp_avg_dtype.itemsize + args.exp_avg_sq_dtype.itemsize
    master = 2 if args.use_precision_aware_optimizer else FP32_BYTES
    sizes = ((x.numel() / shards[getattr(x, "allreduce", True)], x.element_size() < FP32_BYTES) for x in trained)
    return gradients, sum(elements * (moments + master * is_half) for elements, is_half in sizes)
