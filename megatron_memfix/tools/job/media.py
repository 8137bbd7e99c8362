"""How much of a vision model's input is images and video, from a job's own data or from its variables."""

import csv
import io
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from megatron_memfix.tools.job.model_config import text_config

USUAL_SHARE = 0.9
# qwen-vl-utils' defaults.
VIDEO_MIN_TOKENS, VIDEO_MAX_TOKENS, IMAGE_MAX_TOKENS, MAX_FRAMES = 128, 768, 16384, 768
FRAMES_A_PATCH = 2
ROWS_READ, CHARACTERS_READ, FILES_READ = 100, 1_000_000, 16
BYTES_A_TOKEN = 4
# These have a tower whether or not it is wanted, so that it says nothing about the data.
GENERAL_MODELS = ("qwen3_5", "gemma4", "llama4")
_MEDIA_VARIABLE = re.compile(r"(?:VIDEO|IMAGE|FPS)_\w+|(?:MAX|MIN)_PIXELS|FPS|NFRAMES")
# A column may have any name, since `--columns` renames it.
_FILES = {
    "image": re.compile(r"\.(?:png|jpe?g|webp|bmp)\b", re.IGNORECASE),
    "video": re.compile(r"\.(?:mp4|avi|mov|mkv|webm)\b", re.IGNORECASE),
}
_BETWEEN_ROWS = re.compile(r"[\s,\[]*")


class Share(NamedTuple):
    value: float
    source: str
    is_guess: bool = True


def number(env: Mapping[str, str], name: str) -> int | None:
    text = env.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 12 else None


def image_tokens(config: dict[str, Any], flags: Mapping[str, Any], env: Mapping[str, str]) -> int | None:
    """The job's limit for one image, if it sets one."""
    pixels = number(env, "MAX_PIXELS") or flags.get("max_pixels")
    return number(env, "IMAGE_MAX_TOKEN_NUM") or (pixels and pixels // _token_pixels(config))


def video_tokens(config: dict[str, Any], env: Mapping[str, str]) -> int:
    """The most for one video."""
    pixels = number(env, "VIDEO_MAX_PIXELS")
    most = number(env, "VIDEO_MAX_TOKEN_NUM") or (pixels // _token_pixels(config) if pixels else VIDEO_MAX_TOKENS)
    least = number(env, "VIDEO_MIN_TOKEN_NUM") or VIDEO_MIN_TOKENS
    return (number(env, "FPS_MAX_FRAMES") or MAX_FRAMES) // FRAMES_A_PATCH * max(most, least)


def share(
    config: dict[str, Any], flags: Mapping[str, Any], env: Mapping[str, str], length: int, folders: Sequence[Path]
) -> Share:
    """`length` is the one that the job was written for, since whoever raises it raises the limits on video too."""
    image, video = image_tokens(config, flags, env), video_tokens(config, env)
    datasets = flags.get("dataset", [])
    samples = [_first_rows(name, folders) for name in datasets[:FILES_READ]]
    if samples and all(samples):
        value = max(_share_of(rows, min(image or IMAGE_MAX_TOKENS, length), min(video, length)) for rows in samples)
        is_all = len(datasets) <= FILES_READ and not flags.get("cached_dataset")
        return Share(value, "from the dataset's first rows", is_guess=not is_all)
    named = [name for name in env if _MEDIA_VARIABLE.fullmatch(name)]
    has_video = any(name.startswith(("VIDEO", "FPS", "NFRAMES")) for name in named)
    if (largest := max(image or 0, video * has_video)) and largest < USUAL_SHARE * length:
        return Share(largest / length, "from the job's limits on one image or video")
    if datasets and not (named or image) and str(config.get("model_type")).startswith(GENERAL_MODELS):
        return Share(0, "assumed, since the job sets no limit on images or video")
    return Share(USUAL_SHARE, "assumed")


def _token_pixels(config: dict[str, Any]) -> int:
    vision = text_config(config).get("vision_config")
    sizes = [vision.get(name) if isinstance(vision, dict) else None for name in ("patch_size", "spatial_merge_size")]
    patch, merge = (
        size if isinstance(size, int) and size > 0 else usual for size, usual in zip(sizes, (14, 2), strict=True)
    )
    return (patch * merge) ** 2


def _first_rows(dataset: str, folders: Sequence[Path]) -> list[dict[str, Any]]:
    """None of a dataset that is not a file here, or that cannot be read. swift will say what is wrong with it."""
    name = re.sub(r"#\d+$", "", dataset)
    path = next(filter(os.path.isfile, (folder / name for folder in folders)), None)
    if path is None or path.suffix.lower() not in (".jsonl", ".json", ".csv"):
        return []
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(CHARACTERS_READ)
        rows = csv.DictReader(io.StringIO(text)) if path.suffix.lower() == ".csv" else _json_rows(text)
        return [row for row in itertools.islice(rows, ROWS_READ) if isinstance(row, dict)]
    except (OSError, csv.Error):
        return []


def _json_rows(text: str) -> Iterator[Any]:
    """Of JSON Lines or of one array, up to the first row that is cut off."""
    decoder, place = json.JSONDecoder(), 0
    while gap := _BETWEEN_ROWS.match(text, place):
        try:
            row, place = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError):
            return
        yield row


def _share_of(rows: list[dict[str, Any]], image: int, video: int) -> float:
    """Each image and video counts at its limit, since none is opened."""
    media = text = 0.0
    for row in rows:
        spelt = json.dumps(row, ensure_ascii=False)
        media += _count(row, spelt, "image") * image + _count(row, spelt, "video") * video
        text += (
            len(re.sub(r"[A-Za-z0-9+/]{200,}", "", spelt).encode(errors="replace")) / BYTES_A_TOKEN
        )  # without base64
    return min(media / (media + text), 0.99)


def _count(row: dict[str, Any], spelt: str, kind: str) -> int:
    listed = row.get(kind + "s") or row.get(kind)
    inline = len(re.findall(rf'<{kind}>|"type": "{kind}', spelt))
    return max(len(listed) if isinstance(listed, list) else bool(listed), inline, len(_FILES[kind].findall(spelt)))
