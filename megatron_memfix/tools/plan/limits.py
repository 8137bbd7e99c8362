"""Limits on a sample's length and on its images, where they are missing or contradict each other."""

from collections.abc import Iterator

from megatron_memfix.tools.job import Job, media
from megatron_memfix.tools.job.media import FRAMES_A_PATCH, IMAGE_MAX_TOKENS, VIDEO_MAX_TOKENS, VIDEO_MIN_TOKENS, number
from megatron_memfix.tools.plan.architecture import Architecture
from megatron_memfix.tools.plan.result import Finding

# A frame is rounded to whole tokens a side: a 16:9 one at 128 tokens is 8 x 15, or 9 x 16.
FRAME_ROUNDING = 120 / 128, 144 / 128


def check(job: Job, model: Architecture) -> Iterator[Finding]:
    if not job.flags.get("max_length"):
        message = f"There is no --max_length, so a sample may fill the model's context of {job.length:,} tokens."
        yield Finding("warning", message, "Set it.")
    if model.tower and model.model_type.startswith("qwen") and job.video_share:
        yield from _images(job)
        yield from _videos(job)


def _images(job: Job) -> Iterator[Finding]:
    tokens = media.image_tokens(job.config, job.flags, job.env)
    if not tokens:
        message = f"There is no image limit, so one image may take {IMAGE_MAX_TOKENS:,} tokens."
        yield Finding("warning", message, "Export IMAGE_MAX_TOKEN_NUM=1024, or MAX_PIXELS for models before Qwen3-VL.")
    elif tokens > job.length:
        message = f"The image limit allows {tokens:,} tokens, more than the {job.length:,} of a whole sample."
        yield Finding("warning", message, "Lower it, or large images are dropped with their samples.")


def _videos(job: Job) -> Iterator[Finding]:
    least = number(job.env, "VIDEO_MIN_TOKEN_NUM") or VIDEO_MIN_TOKENS
    most, frames = number(job.env, "VIDEO_MAX_TOKEN_NUM") or VIDEO_MAX_TOKENS, number(job.env, "FPS_MAX_FRAMES")
    patches = (frames or 0) // FRAMES_A_PATCH
    low, high = (round(patches * max(least, most) * factor) for factor in FRAME_ROUNDING)
    if most < least:
        made = f": {frames} frames make {low:,} to {high:,} tokens" * bool(frames)
        message = f"VIDEO_MAX_TOKEN_NUM={most} is under VIDEO_MIN_TOKEN_NUM ({least}) and has no effect{made}."
        yield Finding("warning", message, f"Export VIDEO_MIN_TOKEN_NUM={most} too.")
    if high > job.length and job.flags.get("max_length") and job.flag("truncation_strategy") in (None, "delete"):
        limit = f"--max_length {job.flags['max_length']} drops longer samples"
        message = f"{limit}, and one video of {frames} frames may make {high:,} tokens."
        yield Finding("warning", message, "Raise it, or lower FPS_MAX_FRAMES or VIDEO_MAX_TOKEN_NUM.")
