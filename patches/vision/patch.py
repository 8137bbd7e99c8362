"""Runs the vision tower on a group of frames at a time, and keeps the pixels on the host until their group's turn.

In the towers below no frame attends to another, so the features are stock's. A frozen tower keeps no graph, and the TP
and CP ranks, which hold the same frames, share the groups out. A trained tower is made again in backward, a group at
a time, on every rank: upstream averages its gradients over TP.

Upstream still decides where each feature goes. Its `get_inputs_embeds` runs on the features' row numbers, one integer
wide, and the real features then follow those numbers.

Stands aside for other towers, and for a trained one whose frames make a single group.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_memfix.patches.common import hooks, parts
from megatron_memfix.patches.vision.frames import GRIDS, Frames
from megatron_memfix.patches.vision.groups import Placement, Tower
from megatron_memfix.patches.vision.pixel_cast import CastingCollator
from megatron_memfix.runtime import handshake, report

PATCH = "vision"
SWIFT3_SFT = "swift.megatron.train.sft"
DEEPSTACK_TOWERS = ("Qwen3VLVisionModel", "Qwen3VLMoeVisionModel")
TOWERS = (
    *DEEPSTACK_TOWERS,
    *("Qwen2VisionTransformerPretrainedModel", "Qwen2_5_VisionTransformerPretrainedModel"),
    *("Qwen3_5VisionModel", "Qwen3_5MoeVisionModel", "Glm4vVisionModel", "Glm4vMoeVisionModel"),
)

# For each multimodal model built, whether it can take its pixels from the host.
_takes_host_pixels: list[bool] = []
_models: weakref.WeakSet[Any] = weakref.WeakSet()


def install() -> None:
    for module in hooks.MULTIMODAL_MODELS:
        hooks.hook(PATCH, module, "MultimodalGPTModel.__init__", _note_model)
        hooks.hook(PATCH, module, "MultimodalGPTModel.forward", _forward, uses=("_patch_word_embeddings",))
    hooks.hook(PATCH, "swift.megatron.trainers.utils", "get_batch_on_this_pp_rank", _load_batch, optional=True)
    hooks.hook(PATCH, hooks.TRAINER, "get_batch_on_this_tp_rank", _load_batch, optional=True)  # swift 3
    hooks.hook(PATCH, hooks.TRAINER, "BaseMegatronTrainer._get_data_collator", _make_collator, optional=True)
    hooks.hook(PATCH, SWIFT3_SFT, "MegatronSft._get_data_collator", _make_collator, optional=True)


def _reason_to_stand_aside(model: Any) -> str | None:
    towers = dict(model.visual.named_children())
    if list(towers) != ["visual"] or type(towers["visual"]).__name__ not in TOWERS:
        return f"unknown vision tower ({type(model.visual).__name__}), which runs as stock"
    return hooks.option_in_use(model.config, hooks.FSDP)


def _note_model(stock: Callable[..., Any], model: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    stock(*args, **kwargs)
    _takes_host_pixels.append(model.visual is None or not _reason_to_stand_aside(model))
    _models.add(model)


def _make_collator(stock: Callable[..., Any], _: Any, args: tuple, kwargs: dict[str, Any]) -> CastingCollator:
    return CastingCollator(stock(*args, **kwargs), _tower_dtype)


def _tower_dtype() -> torch.dtype | None:
    """What every tower on this rank casts its pixels to. Later pipeline stages load them, and never read them."""
    if not all(_takes_host_pixels):
        return None
    dtypes = {model.visual.visual.dtype for model in _models if model.visual is not None}
    dtypes = dtypes or {model.config.params_dtype for model in _models}
    return dtypes.pop() if len(dtypes) == 1 else None


def _load_batch(stock: Callable[..., Any], _: None, args: tuple, kwargs: dict[str, Any]) -> Any:
    if not _takes_host_pixels or not all(_takes_host_pixels):
        return stock(*args, **kwargs)
    data = hooks.arguments(stock, args, kwargs)["data"]
    pixels = {name: data.pop(name) for name in GRIDS if isinstance(data.get(name), Tensor)}
    batch = stock(*args, **kwargs)
    data.update(pixels)
    batch.update(pixels)
    return batch


def _forward(stock: Callable[..., Any], model: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if model.visual is None or hooks.stands_aside(PATCH, _reason_to_stand_aside(model)):
        return stock(*args, **kwargs)
    with hooks.shadow(model.visual, "get_inputs_embeds", partial(_embed, model.visual, model.visual.get_inputs_embeds)):
        return stock(*args, **kwargs)


def _embed(wrapper: Any, stock: Callable[..., Any], embeddings_BSD: Tensor, **batch: Any) -> Any:
    pixels = {name: batch[name] for name in GRIDS if batch.get(name) is not None}
    tower, device = Tower(wrapper.visual), embeddings_BSD.device
    if not pixels:
        return _embed_as_stock(tower, stock, embeddings_BSD, batch)
    handshake.verify()
    frames = Frames(batch, wrapper.visual.config.spatial_merge_size)
    groups = frames.groups(tower.group_tokens, tower.sharing_ranks)
    if tower.trains and len(groups) == 1:
        report.count(PATCH, 0)
        on_device = {name: rows.to(device, non_blocking=True) for name, rows in pixels.items()}
        return _embed_as_stock(tower, stock, embeddings_BSD, batch | on_device)
    report.count(PATCH, len(groups))
    parts.remark_on_dropout(PATCH, tower.module)

    no_pixels = {name: torch.empty(len(rows), 0, device=device) for name, rows in pixels.items()}
    with hooks.shadow(wrapper, "visual", _RowNumbers(wrapper.visual, frames.tokens)):
        numbered = stock(torch.full((*embeddings_BSD.shape[:2], 1), -1, device=device), **batch | no_pixels)
    if not isinstance(numbered, dict):
        return tower.embed(embeddings_BSD, groups, Placement(numbered, None, frames.tokens))[0]
    placement = Placement(numbered["inputs_embeds"], numbered["deepstack_visual_embeds"], frames.tokens)
    merged_BSD, deepstack = tower.embed(embeddings_BSD, groups, placement)
    return numbered | {"inputs_embeds": merged_BSD, "deepstack_visual_embeds": deepstack if tower.levels else None}


def _embed_as_stock(tower: Tower, stock: Callable[..., Any], embeddings_BSD: Tensor, batch: dict[str, Any]) -> Any:
    with tower.checkpointing(allowed=True), parts.run_whole(tower.module) as join:
        result = stock(embeddings_BSD, **batch)
    return result | {"inputs_embeds": join(result["inputs_embeds"])} if isinstance(result, dict) else join(result)


class _RowNumbers:
    """A tower whose every feature is its own row number."""

    def __init__(self, tower: Any, tokens: int) -> None:
        self.dtype, self.tokens, self.has_deepstack = tower.dtype, tokens, type(tower).__name__ in DEEPSTACK_TOWERS

    def __call__(self, pixels: Tensor, grid_thw: Tensor) -> Any:
        numbers = torch.arange(self.tokens, device=pixels.device)[:, None]
        return (numbers, [numbers]) if self.has_deepstack else numbers
