"""Recognises a trainer in a command line, and the cluster that its launcher asks for."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from megatron_memfix.tools.job.launch import Launch, Word

# Matched against a word and the one after it, anywhere in a command: `nohup`, `srun` and the like come first.
_PROGRAMS = {
    re.compile(r"(?:^|/)megatron (sft|pt|rlhf)$"): ("megatron", 2),
    re.compile(r"(?:^|[/.])_megatron[/.](sft|pt|rlhf)(?:\.py)? "): ("megatron", 1),
    re.compile(r"(?:^|[/.])_megatron[/.]main(?:\.py)? (sft|pt|rlhf)$"): ("megatron", 2),
    re.compile(r"(?:^|/)(?:llamafactory-cli|lmf) (train)$"): ("llamafactory", 2),
    re.compile(r"(?:^|/)src/(train)(?:_bash)?\.py "): ("llamafactory", 1),
    re.compile(r"(?:^|/)internvl_chat_(finetune|pretrain)\.py "): ("internvl", 1),
    re.compile(r"(?:^|/)(?:swift|megatron) (export)$"): ("export", 2),
    re.compile(r"(?:^|/)swift (sft|pt|rlhf)$"): ("swift", 2),
}
_MAY_NAME_ONE = re.compile("megatron|llamafactory|lmf|train|internvl|swift")
_COUNTS = {"nnodes": "nodes", "num_nodes": "nodes", "nproc_per_node": "gpus_per_node", "num_gpus": "gpus_per_node"}


class Program(NamedTuple):
    trainer: str
    command: str
    place: int  # of its name
    first_argument: int


def find(words: list[Word]) -> Program | None:
    texts = [word.text[-200:] for word in words] + [""]
    for place, (text, following) in enumerate(pairwise(texts)):
        for pattern, (trainer, width) in _PROGRAMS.items() if _MAY_NAME_ONE.search(text) else ():
            if match := pattern.search(f"{text} {following}"):
                return Program(trainer, match[1], place, place + width)
    return None


def launch_of(words: list[Word], program: Program, env: Mapping[str, Word]) -> Launch:
    before = words[: program.first_argument]
    texts = {name: word.text for name, word in env.items()}
    launch = Launch(program.trainer, program.command, words[program.first_argument :], texts)
    launch.nodes, launch.gpus_per_node = env.get("NNODES"), env.get("NPROC_PER_NODE")
    for word, following in pairwise(before):
        name, equals, text = word.text.partition("=")
        if name.startswith("--") and (count := _COUNTS.get(name[2:].replace("-", "_"))):
            setattr(launch, count, Word(text, word.line) if equals else following)
    launch.uses_torchrun = any(re.search(r"torchrun$|torch\.distributed|deepspeed$", word.text) for word in before)
    return launch
