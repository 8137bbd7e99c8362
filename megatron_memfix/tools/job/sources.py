"""Finds the training command in what the user gave: a script, a settings file or bare flags."""

import os
from pathlib import Path

from megatron_memfix.rules.errors import InputError
from megatron_memfix.tools.job.files import SETTINGS_SUFFIXES, read_settings
from megatron_memfix.tools.job.launch import Launch, Word, ask_for, holes

MEGATRON_COMMANDS = ("sft", "pt", "rlhf")


def read_launch(source: list[str], env: dict[str, str], gpus: int | None) -> tuple[Launch, Path]:
    """The launch, and the folder that its relative paths may start from."""
    words = [Word(word) for word in source if word != "--"]
    if words and words[0].text == "megatron":
        words = words[1:]
    if not words:
        raise InputError("give a launch script, or the flags after `--`: memfix plan train.sh")
    first, folder = words[0].text, Path()
    if first in MEGATRON_COMMANDS:
        launch = Launch("megatron", first, words[1:], env)
    elif first.startswith("-") or first.lower().endswith(SETTINGS_SUFFIXES):
        launch = Launch("megatron", "sft", words, env)
    else:
        from megatron_memfix.tools.job.script import read_script  # the shell parser is needed only here

        launch, folder = read_script(Path(first), words[1:], env, gpus), Path(first).parent
    _inline_settings(launch, folder)
    _count_gpus(launch)
    return launch, folder


def _inline_settings(launch: Launch, folder: Path) -> None:
    """Flags override a file given first (swift 4), and a file given by `--config` overrides flags (swift 3.12)."""
    words = launch.words
    if words and words[0].text.lower().endswith(SETTINGS_SUFFIXES) and not words[0].text.startswith("-"):
        overrides = words[1:]
        settings = _settings(launch, words[0], folder)
        if any(word.text == "--model_name_or_path" for word in settings) and launch.trainer == "megatron":
            launch.trainer = "llamafactory"
        if launch.trainer == "llamafactory":  # which takes its overrides as name=value
            overrides = [Word("--" + w.text, w.line) if "=" in w.text and w.text[0] != "-" else w for w in overrides]
        words = settings + overrides
    for index, word in enumerate(words):
        name, equals, file = word.text.partition("=")
        if name == "--config":
            end = index + (1 if equals else 2)
            if end > len(words):
                raise InputError(f"{word.place}--config has no file. Give it one, or remove it.")
            path = Word(file, word.line) if equals else words[index + 1]
            words = words[:index] + words[end:] + _settings(launch, path, folder)
            break
    launch.words = words


def _settings(launch: Launch, file: Word, folder: Path) -> list[Word]:
    places = [Path(file.text), folder / file.text, folder / Path(file.text).name]
    path = next(filter(os.path.isfile, places), None)
    if path is None and holes(file.text):
        raise ask_for(file, "the settings file")
    words, env = read_settings(path or places[0], file.line)
    launch.env = env | launch.env
    return words


def _count_gpus(launch: Launch) -> None:
    env = launch.env
    if launch.nodes is None and "NNODES" in env:
        launch.nodes = Word(env["NNODES"])
    if launch.gpus_per_node is None and "NPROC_PER_NODE" in env:
        launch.gpus_per_node = Word(env["NPROC_PER_NODE"])
    devices = env.get("CUDA_VISIBLE_DEVICES") or env.get("ASCEND_RT_VISIBLE_DEVICES")
    every_device = launch.gpus_per_node is not None and launch.gpus_per_node.text in ("auto", "gpu")
    if devices and not holes(devices) and (every_device or launch.gpus_per_node is None):
        # swift starts one process unless it is told a number; LLaMA-Factory starts one for each device.
        count = devices.count(",") + 1 if every_device or launch.trainer != "megatron" else 1
        launch.gpus_per_node = Word(str(count))
