"""One record per family of towers that can run a group of frames at a time. The planner reads it too."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Family:
    classes: tuple[str, ...]  # Hugging Face's names of the tower
    model_types: tuple[str, ...]  # prefixes of `model_type` in config.json
    has_deepstack: bool = False  # It also returns features for the language model's first layers.
    attribute: str = "visual"  # where swift's wrapper keeps the tower
    # Each batch key that holds patches, with the key of their (frames, height, width) grids, in the tower's order.
    grids: dict[str, str] = field(
        default_factory=lambda: {"pixel_values": "image_grid_thw", "pixel_values_videos": "video_grid_thw"}
    )


FAMILIES = (
    Family(("Qwen2VisionTransformerPretrainedModel",), ("qwen2_vl",)),
    Family(("Qwen2_5_VisionTransformerPretrainedModel",), ("qwen2_5_vl",)),
    Family(("Qwen3VLVisionModel", "Qwen3VLMoeVisionModel"), ("qwen3_vl",), has_deepstack=True),
    Family(("Qwen3_5VisionModel", "Qwen3_5MoeVisionModel"), ("qwen3_5",)),
    Family(("Glm4vVisionModel", "Glm4vMoeVisionModel"), ("glm4v",)),
)
PIXEL_KEYS = tuple(dict.fromkeys(name for family in FAMILIES for name in family.grids))


def of_towers(classes: dict[str, str]) -> Family | None:
    """Given the class name of each module in swift's wrapper. A wrapper with a second tower has no family."""
    return next((each for each in FAMILIES if any(classes == {each.attribute: name} for name in each.classes)), None)


def of_model_type(model_type: str) -> Family | None:
    return next((family for family in FAMILIES if model_type.startswith(family.model_types)), None)
