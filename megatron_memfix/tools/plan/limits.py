"""Limits on a sample's length and on its images, where they are missing or contradict each other."""

from collections.abc import Iterator

from megatron_memfix.tools.job import Job
from megatron_memfix.tools.plan.architecture import Architecture, TowerShape
from megatron_memfix.tools.plan.result import Finding

# qwen-vl-utils' defaults.
VIDEO_MIN_TOKENS, VIDEO_MAX_TOKENS, IMAGE_MAX_TOKENS = 128, 768, 16384
FRAMES_A_PATCH = 2
# A frame is rounded to whole tokens a side: a 16:9 one at 128 tokens is 8 x 15, or 9 x 16.
FRAME_ROUNDING = 120 / 128, 144 / 128


def check(job: Job, model: Architecture) -> Iterator[Finding]:
    if not job.flags.get("max_length"):
        message = f"There is no --max_length, so a sample may fill the model's context of {job.length:,} tokens."
        yield Finding("warning", message, "Set it.")
    elif job.command != "pt" and job.flag("truncation_strategy") in (None, "delete"):
        message = f"--max_length {job.flags['max_length']} drops longer samples, so the job never trains beyond it."
        yield Finding("info", message, "Raise it to train on them.")
    if model.tower and model.model_type.startswith("qwen") and job.video_share:
        yield from _images(job, model.tower)
        yield from _videos(job)


def _number(job: Job, name: str) -> int | None:
    text = job.env.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 12 else None


def _images(job: Job, tower: TowerShape) -> Iterator[Finding]:
    token_pixels = tower.patches_per_token * tower.patch_values // (3 * FRAMES_A_PATCH)
    pixels = _number(job, "MAX_PIXELS") or job.flag("max_pixels")
    tokens = _number(job, "IMAGE_MAX_TOKEN_NUM") or (pixels and pixels // token_pixels)
    if not tokens:
        message = f"There is no image limit, so one image may take {IMAGE_MAX_TOKENS:,} tokens."
        yield Finding("warning", message, "Export IMAGE_MAX_TOKEN_NUM=1024, or MAX_PIXELS for models before Qwen3-VL.")
    elif tokens > job.length:
        message = f"The image limit allows {tokens:,} tokens, more than the {job.length:,} of a whole sample."
        yield Finding("warning", message, "Lower it, or large images are dropped with their samples.")


def _videos(job: Job) -> Iterator[Finding]:
    least = _number(job, "VIDEO_MIN_TOKEN_NUM") or VIDEO_MIN_TOKENS
    most, frames = _number(job, "VIDEO_MAX_TOKEN_NUM") or VIDEO_MAX_TOKENS, _number(job, "FPS_MAX_FRAMES")
    patches = (frames or 0) // FRAMES_A_PATCH
    if most < least:
        low, high = (round(patches * least * factor) for factor in FRAME_ROUNDING)
        made = f": {frames} frames make {low:,} to {high:,} tokens" * bool(frames)
        message = f"VIDEO_MAX_TOKEN_NUM={most} is under VIDEO_MIN_TOKEN_NUM ({least}) and has no effect{made}."
        yield Finding("warning", message, f"Export VIDEO_MIN_TOKEN_NUM={most} too.")
    elif patches * most > job.length:
        message = f"{frames} frames may make {patches * most:,} tokens, more than the {job.length:,} of a whole sample."
        yield Finding("warning", message, "Lower FPS_MAX_FRAMES or VIDEO_MAX_TOKEN_NUM, or long videos are dropped.")
