"""Hooks swift's multimodal model, its batch loader and its collator, and Megatron-Bridge's tower."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_memfix.patches import integrations
from megatron_memfix.patches.common import compat, foreign_code, gradient_order, hooks, peers, structure, tiled_function
from megatron_memfix.patches.common.hooks import Call, Site
from megatron_memfix.patches.common.objects import override_attr
from megatron_memfix.patches.common.protocols import MultimodalModel
from megatron_memfix.patches.integrations import mcore
from megatron_memfix.patches.vision import checks, cuts, encoders, families, native
from megatron_memfix.patches.vision.families import PIXEL_KEYS, Family
from megatron_memfix.patches.vision.frames import FrameGroup, Frames
from megatron_memfix.patches.vision.groups import Placement, Tower, checkpointing
from megatron_memfix.patches.vision.pixel_cast import CastingCollator
from megatron_memfix.rules import support
from megatron_memfix.rules.conditions import SkipReason
from megatron_memfix.runtime import handshake, stats
from megatron_memfix.runtime.session import session

PATCH = "vision"


class _Models(weakref.WeakSet[MultimodalModel]):
    """The models that one batch may go to: the policy, a reference model and a teacher."""


def install() -> None:
    hooks.require(PATCH, *tiled_function.NEEDS)
    mcore.watch_for_fsdp(PATCH)
    hook = partial(hooks.hook, PATCH)
    hook(mcore.RANDOM_STATES, None)
    for integration in integrations.INTEGRATIONS:
        if module := integration.multimodal_model:
            hook(Site(module, "MultimodalGPTModel.__init__", uses=("visual",)), _note_model)
            hook(Site(module, "MultimodalGPTModel.forward", uses=("_patch_word_embeddings",)), _forward)
        for site in integration.native_towers:
            hook(site, partial(native.run, PATCH, site), part=site.class_name)
        for site in integration.batch_loaders:
            hook(site, _load_batch, part="keeping pixels on the host")
        for site in integration.collator_makers:
            hook(site, lambda call: CastingCollator(call(), _tower_dtype), part="casting pixels early")


def _family(model: MultimodalModel) -> Family | None:
    return families.of_towers({name: type(tower).__name__ for name, tower in model.visual.named_children()})


def _skip_reasons(model: MultimodalModel) -> list[SkipReason]:
    """Return what this rank finds in the towers: an unknown class, or else the first of the user's own code."""
    if model.visual is None:
        return []
    found = structure.of(model.visual, foreign_code.refresh())
    if (family := _family(model)) is None:
        return [support.UNKNOWN_TOWER.found(type(model.visual).__name__)]
    replaced = foreign_code.replaced_methods(model.visual, frozenset({"get_inputs_embeds"}))
    return [*map(support.REPLACED_FUNCTION.found, replaced), *found.outside(*family.others)][:1]


def _note_model(call: Call[MultimodalModel]) -> None:
    call()
    session.state(_Models).add(call.instance)


def _takes_host_pixels() -> bool:
    models = session.state(_Models)
    if not models or any(compat.skip_reasons(PATCH, model.config, *_skip_reasons(model)) for model in models):
        return False
    # Upstream's own code moves and casts the pixels of a tower without grids.
    return all(family.grids for model in models if model.visual is not None and (family := _family(model)))


def _tower_dtype() -> torch.dtype | None:
    """Return the dtype to which this rank's towers cast pixels. Later pipeline stages load them, but read none."""
    if not _takes_host_pixels():
        return None
    models = session.state(_Models)
    dtypes = {tower.dtype for model in models if model.visual is not None for tower in model.visual.children()}
    dtypes = dtypes or {model.config.params_dtype for model in models}
    return dtypes.pop() if len(dtypes) == 1 else None


def _load_batch(call: Call[None]) -> Any:
    if not _takes_host_pixels():
        return call()
    data = call["data"]
    pixels = {name: data.pop(name) for name in PIXEL_KEYS if isinstance(data.get(name), Tensor)}
    batch = call()
    data.update(pixels)
    batch.update(pixels)
    return batch


def _forward(call: Call[MultimodalModel]) -> Any:
    from megatron.core import parallel_state

    model = call.instance
    if model.visual is None:
        return call()
    family, found = _family(model), [*structure.process_wide(), *_skip_reasons(model)]
    trained = (name for name in (*PIXEL_KEYS, "input_features") if getattr(call.get(name), "requires_grad", False))
    found += map(support.TRAINED_TENSOR.found, trained)  # Groups give their inputs no gradient.
    doubts = peers.agreed(found, parallel_state.get_tensor_and_context_parallel_group())
    if compat.check(PATCH, model.config, *doubts):
        assert family is not None
        with in_groups(family, model.visual):
            return call()
    # The loader may have left the pixels on the host.
    device, pixels = torch.cuda.current_device(), {name: call.get(name) for name in PIXEL_KEYS}
    on_device = {name: each.to(device, non_blocking=True) for name, each in pixels.items() if isinstance(each, Tensor)}
    is_sharded = any(reason.rule is support.FSDP for reason in compat.skip_reasons(PATCH, model.config))
    keeps_order = gradient_order.matters(model.visual) and not is_sharded
    with _whole(family, model.visual) if family and keeps_order else contextlib.nullcontext():
        return call.replacing(**on_device)()


@contextlib.contextmanager
def in_groups(family: Family, wrapper: Any) -> Iterator[None]:
    """Make the wrapper's `get_inputs_embeds` run its towers in groups."""
    state = structure.of(wrapper, foreign_code.refresh()).state()
    with contextlib.ExitStack() as stack:
        if family.grids:
            embed = partial(_embed, family, wrapper, wrapper.get_inputs_embeds, state)
            stack.enter_context(override_attr(wrapper, "get_inputs_embeds", embed))
        else:
            stack.enter_context(encoders.in_groups(PATCH, getattr(wrapper, family.attribute), cuts.IMAGES, state))
        if family.audio and compat.check(PATCH, None, *_audio_skip_reasons(getattr(wrapper, family.audio))):
            stack.enter_context(encoders.in_groups(PATCH, getattr(wrapper, family.audio), cuts.WINDOWS, state))
        yield


@contextlib.contextmanager
def _whole(family: Family, wrapper: Any) -> Iterator[None]:
    """Leave the towers to stock, with their gradients in the order of a data-parallel peer that runs them in groups."""
    tower = getattr(wrapper, family.attribute)
    with contextlib.ExitStack() as stack:
        if family.grids:
            embed = partial(_embed_as_stock, tower, wrapper.get_inputs_embeds, True)
            stack.enter_context(override_attr(wrapper, "get_inputs_embeds", embed))
        else:
            stack.enter_context(encoders.whole(tower))
        if family.audio:
            stack.enter_context(encoders.whole(getattr(wrapper, family.audio)))
        yield


def _audio_skip_reasons(encoder: Any) -> Iterator[SkipReason]:
    """Yield a reason if only flash attention would see the audio's windows, as where Qwen3-Omni builds no mask."""
    is_unmasked = type(encoder).__name__ == "Qwen3OmniMoeAudioEncoder" and hasattr(encoder, "_prepare_attention_mask")
    if is_unmasked and "flash" not in (kind := str(encoder.config._attn_implementation)):
        yield support.UNMASKED_AUDIO.found(kind)


def _embed(
    family: Family,
    wrapper: Any,
    stock: Callable[..., Any],
    state: structure.State,
    embeddings_BSD: Tensor,
    **batch: Any,
) -> Any:
    pixels = {name: batch[name] for name in family.grids if batch.get(name) is not None}
    tower, device = Tower(getattr(wrapper, family.attribute)), embeddings_BSD.device
    if not pixels:
        return _embed_as_stock(tower.module, stock, False, embeddings_BSD, **batch)
    handshake.verify()
    groups = Frames(batch, family.grids, tower.merge_size).groups(tower.group_tokens, tower.sharing_ranks)
    is_one_graph = tower.trains and len(groups) == 1
    make_passes = partial(_passes, family, wrapper, stock, embeddings_BSD, batch)
    if is_one_graph or not checks.passes(PATCH, wrapper, tuple(pixels), tower.peers, make_passes):
        if is_one_graph:
            stats.mark_ready(PATCH)
        on_device = {name: rows.to(device, non_blocking=True) for name, rows in pixels.items()}
        return _embed_as_stock(tower.module, stock, not is_one_graph, embeddings_BSD, **batch | on_device)
    stats.count(PATCH, len(groups))
    tiled_function.warn_of_dropout(PATCH, tower.module)
    with structure.running(state):
        return _embed_in_groups(family, wrapper, stock, embeddings_BSD, batch, groups)


def _passes(
    family: Family, wrapper: Any, stock: Callable[..., Any], like_BSD: Tensor, real: dict[str, Any]
) -> checks.Passes:
    """Return the numeric check's passes, which include upstream's placing of the features."""
    tower = Tower(getattr(wrapper, family.attribute))
    small_BSD, batch = checks.small_batch(wrapper, tower.module, family.grids, real, like_BSD)
    groups = Frames(batch, family.grids, tower.merge_size).groups(tower.group_tokens, tower.sharing_ranks)

    def tensors(result: Any) -> Any:
        return tuple(result[name] for name in sorted(result)) if isinstance(result, dict) else result

    return (
        small_BSD,
        lambda embeddings_BSD: tensors(stock(embeddings_BSD, **batch)),
        lambda embeddings_BSD: tensors(_embed_in_groups(family, wrapper, stock, embeddings_BSD, batch, groups)),
    )


def _embed_in_groups(
    family: Family,
    wrapper: Any,
    stock: Callable[..., Any],
    embeddings_BSD: Tensor,
    batch: dict[str, Any],
    groups: list[FrameGroup],
) -> Any:
    pixels = {name: batch[name] for name in family.grids if batch.get(name) is not None}
    tower, device = Tower(getattr(wrapper, family.attribute)), embeddings_BSD.device
    features = sum(group.tokens for group in groups)
    no_pixels = {name: torch.empty(len(rows), 0, device=device) for name, rows in pixels.items()}
    numbers_N1 = torch.arange(features, device=device)[:, None]
    unnumbered_BS1 = torch.full((*embeddings_BSD.shape[:2], 1), -1, device=device)
    with override_attr(wrapper, family.attribute, _FixedFeatures(tower.module.dtype, numbers_N1, family.has_deepstack)):
        numbered = _without_audio(family, wrapper, stock, unnumbered_BS1, batch | no_pixels)
    results = numbered if isinstance(numbered, dict) else {"inputs_embeds": numbered}
    placement = Placement(results["inputs_embeds"].long(), results.get("deepstack_visual_embeds"), features)
    merged_BSD, deepstack = tower.embed(embeddings_BSD, groups, placement)
    if family.audio:
        merged_BSD = _only_audio(family, wrapper, stock, merged_BSD, batch)
    if not isinstance(numbered, dict):
        return merged_BSD
    return numbered | {"inputs_embeds": merged_BSD, "deepstack_visual_embeds": deepstack if tower.levels else None}


def _without_audio(family: Family, wrapper: Any, stock: Callable[..., Any], rows: Tensor, batch: dict[str, Any]) -> Any:
    """Hide the audio tower. Upstream then adds zero times a dummy's features, which fp64 row numbers survive."""
    if not family.audio:
        return stock(rows, **batch)
    with override_attr(wrapper, "get_audio_features", lambda *_: rows.new_zeros(1, 1, dtype=torch.float64)):
        return stock(rows.double(), **batch | {"input_features": None})


def _only_audio(
    family: Family, wrapper: Any, stock: Callable[..., Any], merged_BSD: Tensor, batch: dict[str, Any]
) -> Tensor:
    """Hide the vision tower. Upstream then adds zero times a dummy image's features."""
    unseen = dict.fromkeys((*family.grids, "mm_token_type_ids"))
    nothing = _FixedFeatures(merged_BSD.dtype, merged_BSD.new_zeros(1, 1), family.has_deepstack)
    with override_attr(wrapper, family.attribute, nothing):
        result = stock(merged_BSD, **batch | unseen)
    return result["inputs_embeds"] if isinstance(result, dict) else result


def _embed_as_stock(
    tower: Any, stock: Callable[..., Any], is_opaque: bool, embeddings_BSD: Tensor, **batch: Any
) -> Any:
    join = gradient_order.as_if_tiled(tower, is_opaque)
    with checkpointing(tower, allowed=True):
        result = stock(embeddings_BSD, **batch)
    return result | {"inputs_embeds": join(result["inputs_embeds"])} if isinstance(result, dict) else join(result)


class _FixedFeatures:
    """Stands in for a tower, and gives these features whatever the pixels."""

    def __init__(self, dtype: torch.dtype, features: Tensor, has_deepstack: bool) -> None:
        self.dtype, self.features, self.has_deepstack = dtype, features, has_deepstack

    def __call__(self, pixels: Tensor, grid_thw: Tensor) -> Any:
        return (self.features, [self.features]) if self.has_deepstack else self.features
