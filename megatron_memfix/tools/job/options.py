"""The command-line options that `memfix plan` and `memfix trace` share, and the job that they describe."""

import argparse
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_memfix.rules.errors import InputError
from megatron_memfix.tools.job import flags as megatron_flags
from megatron_memfix.tools.job import model_config, other_trainers, sources
from megatron_memfix.tools.job.flags import Flags
from megatron_memfix.tools.job.job import Job
from megatron_memfix.tools.job.launch import USUAL_GPUS_PER_NODE, Launch, Word, ask_for, cause_of, readable
from megatron_memfix.tools.job.ranges import LARGEST_SIZE, MOST_GPUS
from megatron_memfix.tools.job.releases import NEWEST, Version

DEFAULT_GPU_GIB = 79.6  # what an "80 GB" A100, H100 or H800 reports
DEFAULT_HOST_GIB = 1024.0
DEFAULT_VIDEO_SHARE = 0.9
_PARALLEL_KINDS = ("tensor_model", "pipeline_model", "context", "expert_model", "expert_tensor")


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", nargs="*", metavar="SCRIPT | -- MEGATRON_FLAGS", help="a launch script or YAML file, or the flags")
    add("--gpus", type=_within(int, 1, MOST_GPUS), metavar="N", help="GPUs in all (default: NNODES x NPROC_PER_NODE)")
    add("--gpu-memory", type=_within(float, 0.001, 1e6), metavar="GIB", help=f"of a card (default: {DEFAULT_GPU_GIB})")
    add("--host-memory", type=_within(float, 0.001, 1e6), metavar="GIB", help="of a node (default: 1024)")
    add("--model-config", type=Path, metavar="FILE", help="the model's config.json (default: found by its name)")
    add("--max-length", type=_within(int, 1, LARGEST_SIZE), metavar="N", help="replaces the job's max_length")
    add("--skew", type=_within(float, 1, 1e6), metavar="K", help="the busiest expert rank's rows over the mean")
    add("--video-share", type=_within(float, 0, 1), metavar="F", help="of a vision model's tokens (default: 0.9)")
    add("--json", action="store_true", help="print JSON")


def _within(kind: type, least: float, most: float) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            if least <= (value := kind(text)) <= most:
                return value
        except ValueError:
            pass
        noun = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"{text!r} is not {noun} from {least:,} to {most:,.0f}")

    return convert


def read(args: argparse.Namespace) -> Job:
    """The job that the parsed options describe. Raises InputError if it cannot be read."""
    launch = None
    try:
        launch = sources.read_launch(args.source, dict(os.environ), args.gpus)
        for repair in launch.repairs:
            print(f"memfix: {repair}", file=sys.stderr)
        return job_of(launch, args)
    except InputError as error:
        is_megatron = launch is None or launch.trainer == "megatron"
        raise InputError(f"{error} {sources.exact_way(args.source) * is_megatron}".rstrip()) from None


def job_of(launch: Launch, args: argparse.Namespace) -> Job:
    version: Version | None = getattr(args, "swift_version", None)
    if launch.trainer == "megatron":
        parsed = megatron_flags.parse(_with_length(launch.words, args.max_length), version or NEWEST)
    else:
        parsed = other_trainers.parse(launch, args.max_length)
    name, config = _model(args.model_config, parsed, launch)
    _carry_over(parsed, config)
    gpus, gpus_per_node = _cluster(launch, parsed, args.gpus)
    sees = "vision_config" in model_config.text_config(config) and not parsed.values.get("language_model_only")
    if args.video_share and not sees:
        raise InputError(f"--video-share needs a vision tower, and {name} has none here. Leave it out.")
    unknown = {"gpu_gib": args.gpu_memory, "host_gib": args.host_memory, "gpus": args.gpus or launch.gpus_per_node}
    return Job(
        trainer=launch.trainer,
        command=launch.command,
        flags=parsed.values,
        env={key: value for key, value in launch.env.items() if not cause_of(value)},
        model_name=name,
        config=config,
        gpus=gpus,
        gpus_per_node=gpus_per_node,
        gpu_gib=args.gpu_memory or DEFAULT_GPU_GIB,
        host_gib=args.host_memory or DEFAULT_HOST_GIB,
        length=_length(parsed, config),
        skew=args.skew or 1.0,
        video_share=DEFAULT_VIDEO_SHARE * sees if args.video_share is None else args.video_share,
        swift_version=version,
        assumed=frozenset(key for key, value in unknown.items() if value is None),
        parsed=parsed,
        launch=launch,
    )


def _with_length(words: list[Word], length: int | None) -> list[Word]:
    """Replaces the values themselves, so that a length that only the platform knows is never asked for."""
    if length is None:
        return words
    (_, kept), *groups = megatron_flags.group(words)
    for name, values in [*groups, (Word("max_length"), [])]:
        replaced = name.text in ("max_length", "packing_length")
        kept += [Word(f"--{name.text}", name.line), *([Word(str(length))] if replaced else values)]
    return kept


def _model(file: Path | None, parsed: Flags, launch: Launch) -> tuple[str, dict[str, Any]]:
    names = [name for name in ("model", "mcore_model") if parsed.values.get(name)]
    if file is not None:
        return (file.resolve().parent.name if file.name == "config.json" else file.stem), model_config.load(file)
    if not names:
        raise InputError("the job names no model. Add --model to its flags, or pass --model-config FILE.")
    written = next((parsed.written[key] for key in (names[0], "load") if key in parsed.written), Word(""))
    name, config = model_config.find(Word(parsed.values[names[0]], written.line), launch.env, launch.folders)
    return readable(name), config


def _carry_over(parsed: Flags, config: dict[str, Any]) -> None:
    """Swift 3 flags whose successor takes another kind of value."""
    values, removed = parsed.values, parsed.removed
    if removed.get("use_flash_attn"):
        values.setdefault("attention_backend", "flash")
    if minutes := removed.get("distributed_timeout_minutes"):
        values.setdefault("ddp_timeout", minutes * 60)
    layers = model_config.text_config(config).get("num_hidden_layers")
    if (per_stage := removed.get("num_layers_per_virtual_pipeline_stage")) and isinstance(layers, int):
        stages = layers // values.get("pipeline_model_parallel_size", 1) // per_stage
        values.setdefault("virtual_pipeline_model_parallel_size", max(stages, 1))


def _length(parsed: Flags, config: dict[str, Any]) -> int:
    packed = parsed.values.get("packing") and parsed.values.get("packing_length")
    length = packed or parsed.values.get("max_length")
    length = length or model_config.text_config(config).get("max_position_embeddings")
    if not isinstance(length, int) or length < 1:
        raise InputError("neither the job nor the model's config gives a length. Pass --max-length N.")
    return length


def _cluster(launch: Launch, parsed: Flags, gpus: int | None) -> tuple[int, int]:
    if gpus is not None:
        known = launch.gpus_per_node and launch.gpus_per_node.text.isdecimal()
        per_node = _count(launch.gpus_per_node, "NPROC_PER_NODE") if known else USUAL_GPUS_PER_NODE
        return gpus, min(per_node, gpus)
    if launch.gpus_per_node is None and launch.nodes is None:
        tp, pp, cp, ep, etp = (parsed.values.get(f"{kind}_parallel_size", 1) for kind in _PARALLEL_KINDS)
        fewest = min(pp * math.lcm(tp * cp, ep * etp), MOST_GPUS)
        return fewest, min(fewest, USUAL_GPUS_PER_NODE)
    per_node = _count(launch.gpus_per_node, "NPROC_PER_NODE")
    if (total := per_node * _count(launch.nodes, "NNODES")) > MOST_GPUS:
        raise InputError(f"NNODES x NPROC_PER_NODE is {total:,}, and plans stop at {MOST_GPUS:,} GPUs. Correct them.")
    return total, per_node


def _count(word: Word | None, name: str) -> int:
    if word is None:
        return 1
    if cause_of(word.text):
        raise ask_for(word, name, "pass --gpus N")
    if not (word.text.isdecimal() and len(word.text) < 6 and 1 <= int(word.text) <= MOST_GPUS):
        raise InputError(f"{word.place}{name} is {word.text[:80]!r}, not a count. Correct it, or pass --gpus N.")
    return int(word.text)
