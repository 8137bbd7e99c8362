"""Edits the few modules of Megatron that build a CUDA device by name, since `torch.device` cannot be wrapped."""

import sys
from importlib.machinery import PathFinder

from .edited_source import Finder

MODULES = "megatron.core.distributed.fsdp", "megatron.core.models.common.embeddings.rotary_pos_embedding"
CURRENT = "torch.cuda.current_device()"
EDITS = {
    r'torch\.device\("cuda", torch\.cuda\.current_device\(\)\)': CURRENT,
    r"""torch\.device\(f["']cuda:\{torch\.cuda\.current_device\(\)\}["']\)""": CURRENT,
    r'device_type="cuda"': f"device_type={CURRENT}.type",
}


def install() -> None:
    # It goes behind wrapt's finder, which must see an import to run its hooks.
    sys.meta_path.insert(sys.meta_path.index(PathFinder), Finder(MODULES, EDITS))
