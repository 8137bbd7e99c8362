"""Makes a unit of each layer's frozen matrices as it is built, and fetches the next one while a layer runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron_memfix.patches.common import compat, hooks, numeric_check, parking_check, recompute, structure
from megatron_memfix.patches.common.hooks import BUDGET, Call, Site
from megatron_memfix.patches.common.objects import override_attr
from megatron_memfix.patches.common.plan import LayerPlan
from megatron_memfix.patches.integrations import mcore, swift, swift4
from megatron_memfix.patches.weight_offload import checkpoints
from megatron_memfix.patches.weight_offload.checkpoints import PATCH
from megatron_memfix.rules import streaming, timing
from megatron_memfix.rules.conditions import SkipReason
from megatron_memfix.rules.streaming import Demand, Tier
from megatron_memfix.runtime import handshake, host_memory, parked, static_memory, stats
from megatron_memfix.runtime.parked import Block
from megatron_memfix.runtime.session import session
from megatron_memfix.runtime.static_memory import Unit

BUILD_LAYER = Site(f"{mcore.CORE}.transformer.transformer_block", "build_module", ("spec_or_module",))
# These hand their weights to compiled code, which would not fetch them.
ENGINE_LINEARS = tuple(
    Site(f"transformer_engine.pytorch.module.{module}", f"{name}.forward", ("inp",))
    for module, name in (
        ("linear", "Linear"),
        ("layernorm_linear", "LayerNormLinear"),
        ("grouped_linear", "GroupedLinear"),
    )
)
MATRIX_OWNERS = {
    *(site.class_name for site in ENGINE_LINEARS),
    *("torch.nn.modules.linear.Linear", "torch.nn.modules.sparse.Embedding"),
    *(
        f"{mcore.CORE}.tensor_parallel.layers.{name}"
        for name in ("ColumnParallelLinear", "RowParallelLinear", "VocabParallelEmbedding")
    ),
}
# These take their submodules' weights past the submodule, to a compiled function or to a fast path for plain tensors.
# A parked weight would split the first and turn off the second, so theirs stay on the card.
DIRECT_READERS = {
    f"{mcore.CORE}.transformer.hyper_connection.HyperConnectionModule",
    "torch.nn.modules.activation.MultiheadAttention",
    "torch.nn.modules.transformer.TransformerEncoderLayer",
}


@dataclass
class _Place:
    unit: Unit
    before: Sequence[Unit] = ()  # the model's other units, nearest first
    after: Sequence[Unit] = ()


@dataclass
class _State:
    places: WeakKeyDictionary[Any, _Place] = field(default_factory=WeakKeyDictionary)  # by layer or embedding
    blank: list[Block] | None = None  # while swift builds a model that it will load
    is_checked: bool = False
    has_told_cost: bool = False


def install() -> None:
    hooks.require(PATCH, *parked.NEEDS)
    mcore.require_scheduler(PATCH)
    hooks.hook(PATCH, swift4.BUILD_MODELS, None)
    hooks.hook(PATCH, BUILD_LAYER, _build_layer)
    hooks.hook(PATCH, mcore.REDUCER_INIT, _leave_trained_weights)
    for site in ENGINE_LINEARS:
        hooks.hook(PATCH, site, None)
    checkpoints.install()


def before_layer(plan: LayerPlan) -> None:
    """Start fetching the layer's weights, and in a forward pass also those of the next streamed layer."""
    if static_memory.has_moved():
        visit(plan.layer, "" if _is_recompute() else "after")


def after_layer(plan: LayerPlan, output: Tensor) -> None:
    """Start fetching the weights that backward needs next. Any earlier, they would hold up the layer's own copies."""
    if static_memory.has_moved() and _is_recompute():
        visit(plan.layer, "before")
    if static_memory.has_units() and output.grad_fn is not None:
        has_users_code = plan.state is None or bool(plan.state.structure.findings)
        if has_users_code or structure.saved_tensor_hooks_are_on():
            _fetch_before_backward(cast(nn.Module, plan.layer), output)


def _fetch_before_backward(module: nn.Module, output: Tensor) -> None:
    """Fetch a module's weights for its backward pass. Under saved-tensor hooks, its graph does not hold them here."""
    reference = ref(module)

    def fetch(_: object) -> None:
        if static_memory.has_moved() and (own := reference()) is not None:
            visit(own, "before")
            parked.fetch(own.parameters())

    if output.grad_fn is not None:
        output.grad_fn.register_prehook(fetch)


def visit(module: object, direction: str) -> None:
    if (place := session.state(_State).places.get(module)) is not None:
        coming = (each for each in getattr(place, direction, ()) if each.is_streamed or each.away_bytes)
        static_memory.visit(place.unit, *filter(None, [next(coming, None)]))


def streams(layers: Sequence[object]) -> bool:
    """Return whether any of these layers' weights are streamed."""
    places = session.state(_State).places
    return static_memory.has_moved() and any(x in places and places[x].unit.is_streamed for x in layers)


def note_cost(layers: Sequence[object], demand: Demand) -> None:
    """Tell the report, the first time that a micro-batch is too short to hide its copies."""
    state = session.state(_State)
    streamed = sum(state.places[x].unit.size for x in layers if streams([x]))
    slowdown = timing.streaming_slowdown(streamed, demand.hidden)
    if slowdown > streaming.SLOWDOWN_WORTH_SAYING and not state.has_told_cost:
        state.has_told_cost = True
        cost = f"samples too short to hide the copies take at least {slowdown:.1f} times as long (modelled)"
        stats.warn_once(PATCH, f"{cost}: {streaming.CURE}")


def _is_recompute() -> bool:
    checkpoint = recompute.current()
    return checkpoint is not None and checkpoint.recomputing


def build_models(call: Call[None]) -> Any:
    """Run swift's builder of a model's chunks, and register their units."""
    if not compat.check(PATCH, call["config"], *swift.static_skip_reasons()):
        return call()
    handshake.verify()  # It finds the node's ranks, among which are the replicas.
    state = session.state(_State)
    with override_attr(state, "blank", []):
        try:
            models = call()
            for model in models:
                _link(model)
            static_memory.make_room(_adapter_bytes(models))
        finally:
            for block in state.blank or ():
                block.is_blank = False
    if static_memory.has_moved():
        torch.cuda.empty_cache()  # NCCL's first communicators allocate outside torch.
    return models


def _build_layer(call: Call[None]) -> Any:
    """Build a layer on the card, as stock does, so that every generator advances alike. Then make room for the next."""
    from megatron.core.transformer.transformer_block import get_num_layers_to_build

    module, blank, config = call(), session.state(_State).blank, call.get("config")
    if blank is None or call.get("layer_number") is None:
        return module
    unit = _register(module, [module], Tier.LAYER, streaming.layer_order(module.layer_number))
    if not config.perform_initialization:  # Such weights hold nothing yet, and so need no copy.
        blank += [block for block in unit.blocks if block.mark_blank()]
    head = config.padded_vocab_size * config.hidden_size * config.params_dtype.itemsize
    later = max(get_num_layers_to_build(config, call.get("vp_stage")) - call["layer_number"], 0) * unit.size
    step = min(unit.size, later)
    static_memory.make_room(step + head / config.tensor_model_parallel_size, margin=0, later=later - step)
    return module


def _link(model: Any) -> None:
    """Add the model's other units, and tell each of its units which ones run before and after it."""
    places, language = session.state(_State).places, getattr(model, "language_model", model)
    owners: list[Any] = mcore.layers_of(language)
    for layer in owners:
        if layer not in places:
            _register(layer, [layer], Tier.LAYER, streaming.layer_order(layer.layer_number))
    if (embedding := getattr(language, "embedding", None)) is not None:  # A tower runs inside its call.
        _register(embedding, [embedding, getattr(model, "visual", None)], Tier.END, 0)
        owners.insert(0, embedding)
    if (head := getattr(language, "output_layer", None)) is not None:
        _register(language, [head], Tier.END, 1)  # A tuner may replace the head.
        owners.append(language)
    units = [places[each].unit for each in owners]
    for number, owner in enumerate(owners):
        places[owner] = _Place(units[number], units[:number][::-1], units[number + 1 :])


def _register(owner: nn.Module, modules: Sequence[nn.Module | None], tier: Tier, order: float) -> Unit:
    from megatron.core import parallel_state

    parts = [each for module in modules if module is not None for each in module.modules()]
    staying = {each for part in parts if _is_any(part, DIRECT_READERS) for each in part.modules()}
    tables = [each._parameters for each in parts if _is_any(each, MATRIX_OWNERS) and each not in staying]

    def block(of_experts: bool, replicas: dist.ProcessGroup) -> Block:
        def frozen() -> Iterator[Tensor]:
            for weight in (each for table in tables for each in table.values() if each is not None):
                # Only DDP shows what is trained, since every weight requires a gradient until the tuner has run.
                is_frozen = weight.dim() == 2 and not hasattr(weight, "main_grad")
                if is_frozen and getattr(weight, "allreduce", True) != of_experts:
                    yield weight

        return Block(PATCH, frozen, host_memory.count_on_node(dist.get_process_group_ranks(replicas), dist.get_rank()))

    dense = block(False, parallel_state.get_data_parallel_group(with_context_parallel=True))
    unit = Unit([dense, block(True, parallel_state.get_expert_data_parallel_group())], tier, order, _may_move)
    static_memory.register(owner, unit)
    session.state(_State).places[owner] = _Place(unit)
    return unit


def _is_any(module: nn.Module, classes: set[str]) -> bool:
    return any(f"{each.__module__}.{each.__name__}" in classes for each in type(module).__mro__)


def _adapter_bytes(models: Sequence[nn.Module]) -> int:
    """Return the size of adapters on all the layers' matrices. It errs high if the job targets only some of them."""
    args = swift.job_arguments()
    if args.tuner_type == "full":
        return 0
    layers: list[Any] = [layer for model in models for layer in mcore.layers_of(model)]
    matrices = (each for layer in layers for each in layer.parameters() if each.dim() == 2)
    return sum(args.lora_rank * sum(each.shape) * each.element_size() for each in matrices)


def _leave_trained_weights(call: Call[Any]) -> None:
    call()
    if static_memory.has_moved():
        parked.release(each for each in call["module"].parameters() if hasattr(each, "main_grad"))
    static_memory.measure()
    if any(place.unit.size for place in session.state(_State).places.values()):
        stats.mark_ready(PATCH)


def _may_move() -> bool:
    state = session.state(_State)
    if not state.is_checked and compat.is_supported(PATCH, None):
        state.is_checked = True
        for site in ENGINE_LINEARS:  # Only a job that parks weights pays for these hooks, which are never off again.
            hooks.hook(BUDGET, site, _fetch_for_engine)
        if failure := _check():
            compat.stop(PATCH, failure)
    return compat.is_supported(PATCH, None)


def _fetch_for_engine(call: Call[nn.Module]) -> Any:
    with parked.read_by_extension(call.instance._parameters.values()):
        result = call()
    if torch.is_grad_enabled() and structure.saved_tensor_hooks_are_on():
        _fetch_before_backward(call.instance, result[0] if isinstance(result, tuple) else result)
    return result


def _check() -> SkipReason | None:
    """Change and read a few weights that leave the device after each use."""

    def run(parks: bool) -> list[Tensor]:
        like = torch.empty(0, dtype=torch.bfloat16, device=torch.cuda.current_device())
        weights = [nn.Parameter(numeric_check.random_like((rows, 33), like, rows), False) for rows in (7, 64)]
        block, results = Block(PATCH, lambda: weights), []
        for use in (lambda x: x.data.add_(1), lambda x: x, lambda x: x.mul_(3), lambda x: x):
            if parks:
                parking_check.park(block)
            results += [use(each).clone() for each in weights]
        block.close()
        return results

    return parking_check.compare("a parked weight", run)
