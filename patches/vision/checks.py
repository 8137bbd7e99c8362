"""Compares a tower that runs in groups with the whole one, once a job, on a few small frames."""

import contextlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron_memfix.patches.common import compat, numeric_check
from megatron_memfix.patches.common.numeric_check import Pass, Probe, random_like
from megatron_memfix.patches.common.objects import override_attr
from megatron_memfix.patches.vision.groups import checkpointing
from megatron_memfix.rules.memory import MIB
from megatron_memfix.runtime.session import SharedHistory, session

GRADIENT_ROOM = 256 * MIB
# The frames, height and width of each image or video, in features.
GRIDS = {"pixel_values": ((1, 2, 2), (1, 2, 4)), "pixel_values_videos": ((3, 2, 2),)}
TOKEN_IDS = {"pixel_values": "image_token_id", "pixel_values_videos": "video_token_id"}
GROUP_TOKENS = 4
RATES = "drop_prob", "dropout", "attention_dropout", "activation_dropout"

# The input that takes a gradient, the whole pass and the grouped one.
Passes = tuple[Tensor, Pass, Pass]


@dataclass
class _Checked(SharedHistory):
    kinds: set[tuple] = field(default_factory=set)


def passes(
    patch: str, module: nn.Module, kind: Hashable, group: dist.ProcessGroup | None, make: Callable[[], Passes]
) -> bool:
    """Return whether the module may run in groups. The first call of each kind checks that, with all of `group`."""
    checked = session.state(_Checked).kinds
    shapes = tuple((each.shape, each.requires_grad) for each in module.parameters())
    key = numeric_check.scope(), type(module), kind, shapes
    if key not in checked:
        checked.add(key)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(checkpointing(module, allowed=True))
            stack.enter_context(
                override_attr(session, "settings", replace(session.settings, chunk_tokens=GROUP_TOKENS))
            )
            for part in module.modules():
                if any(isinstance(rate := vars(part).get(name), float) and rate for name in RATES):
                    stack.enter_context(override_attr(part, "training", False))  # Groups draw other masks.
            first, whole, grouped = make()
            failures = numeric_check.run(Probe(module, [first], group, GRADIENT_ROOM), whole, {patch: grouped})
        for reason in failures.values():
            compat.stop(patch, reason)
    return compat.check(patch, None)


def small_batch(
    wrapper: Any, tower: Any, grids: dict[str, str], real: dict[str, Any], like_BSD: Tensor
) -> tuple[Tensor, dict[str, Any]]:
    """Return random embeddings and a batch for `get_inputs_embeds`, with the kinds of media that the real one has."""
    whole = wrapper.hf_config if hasattr(wrapper, "hf_config") else wrapper.model_config  # swift 3's name
    config, merge = getattr(whole, "thinker_config", whole), tower.config.spatial_merge_size
    batch: dict[str, Any] = {}
    ids = [0]
    for name in (name for name in grids if real.get(name) is not None):
        tokens = sum(frames * height * width for frames, height, width in GRIDS[name])
        ids += [getattr(config, TOKEN_IDS[name])] * tokens + [0]
        batch[name] = random_like((tokens * merge**2, real[name].shape[1]), like_BSD, seed=tokens + len(name))
        grid = [(frames, merge * height, merge * width) for frames, height, width in GRIDS[name]]
        batch[grids[name]] = torch.tensor(grid).to(like_BSD.device)
    ranks = wrapper.config.context_parallel_size * getattr(wrapper.config, "tensor_model_parallel_size", 1)
    ids += [0] * (-len(ids) % (2 * ranks))
    batch["input_ids"] = torch.tensor([ids]).to(like_BSD.device)
    # swift 3.11 splits the features over CP ranks only by a packed batch's bounds.
    packed = real.get("packed_seq_params")
    batch["packed_seq_params"] = packed and type(packed)(qkv_format="thd", cu_seqlens_q=torch.tensor([0, len(ids)]))
    return random_like((1, len(ids), like_BSD.shape[2]), like_BSD), batch
