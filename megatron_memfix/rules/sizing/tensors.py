"""The units in which a layer's tensors are counted. Sizes are bytes."""

from dataclasses import replace
from typing import NamedTuple, TypeVar

from megatron_memfix.rules.sizing.shapes import WHOLE, LayerShape

Size = TypeVar("Size", int, float)

FP32_BYTES = 4
MASK_BYTES = 1
INDEX_BYTES = 8
# The base matrix's output, the adapter's, and the adapter's once scaled are alive together.
LORA_OUTPUTS = 3


class Footprint(NamedTuple):
    """One part of a layer."""

    saved: int  # from its forward pass until its backward pass
    workspace: int  # on top of that, at its worst moment in either pass


def tile_of(shape: LayerShape, tokens: int, tiles: int) -> tuple[LayerShape, int]:
    """One tile, as a whole layer of fewer tokens."""
    return replace(shape, tiling=WHOLE), -(-tokens // tiles)


def total(**tensors: Size) -> Size:
    """A sum whose terms are named."""
    return sum(tensors.values())


class Tensors:
    """Sizes on one rank, for `tokens` rows of the residual stream that belong to `samples` samples of one length."""

    def __init__(self, shape: LayerShape, tokens: int, samples: int = 1) -> None:
        self.shape, self.tokens = shape, tokens
        self.gathered_tokens = shape.gathered_tokens(tokens)
        self.keys_per_query = self.gathered_tokens * shape.context_parallel // samples
        self.hidden = tokens * shape.hidden * shape.element_bytes
        self.gathered_hidden = self.whole(shape.hidden)

    def whole(self, width: int) -> int:
        """A [gathered tokens, width] tensor that every TP rank holds."""
        return self.gathered_tokens * width * self.shape.element_bytes

    def sharded(self, width: int) -> int:
        """The same, with its width divided between the TP ranks."""
        return self.whole(width) // self.shape.tensor_parallel

    def fp32(self, size: int) -> int:
        """The fp32 copy of a tensor of this size."""
        return size * FP32_BYTES // self.shape.element_bytes

    def dropout(self, size: int) -> int:
        """What LoRA's dropout saves of an input of this size: its output and its mask."""
        return size + size * MASK_BYTES // self.shape.element_bytes if self.shape.dropout else 0

    def normed_input(self, size: int) -> int:
        """What a norm and the adapted matrix after it save."""
        return total(norm_input=size, norm_output=size, dropout=self.dropout(size))
