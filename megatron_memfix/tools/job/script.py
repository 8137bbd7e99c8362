"""Finds the training command in a launch script, and the cluster that it asks for."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from megatron_memfix.rules.errors import InputError
from megatron_memfix.tools.job.files import read_text
from megatron_memfix.tools.job.launch import USUAL_GPUS_PER_NODE, Launch, Word, ask_for, hole, holes
from megatron_memfix.tools.job.shell.interpreter import Command, Interpreter
from megatron_memfix.tools.job.shell.source import Source
from megatron_memfix.tools.job.shell.state import Allowance, ShellState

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
_NOT_LAUNCHERS = ("grep", "pgrep", "pkill", "cat", "ls", "cp", "vim", "sed")
_MENTIONS_TRAINING = re.compile(r"megatron|torchrun|llamafactory|_size|length")
_COUNTS = {"nnodes": "nodes", "num_nodes": "nodes", "nproc_per_node": "gpus_per_node", "num_gpus": "gpus_per_node"}


def read_script(path: Path, arguments: list[Word], env: dict[str, str], gpus: int | None) -> Launch:
    try:
        script = _Script(path, arguments, env)
        launch = script.launch({})
        return launch if gpus is None else script.on_cluster(launch, gpus)
    except RecursionError:
        raise InputError(f"{path} nests or recurses too deeply. Give its training command alone.") from None


class _Script:
    def __init__(self, path: Path, arguments: list[Word], env: dict[str, str]) -> None:
        self.path, self.arguments, self.env = path, arguments, env
        self.source = Source(read_text(path))
        self.allowance = Allowance()

    def launch(self, platform: dict[str, str]) -> Launch:
        """Follows the script as if the platform had set these variables."""
        env = self.env | platform
        variables = {name: (Word(text),) for name, text in env.items()}
        itself = (Word(str(self.path)),)
        arguments = [*self.arguments, *(Word(text) for name, text in platform.items() if name.isdecimal())]
        state = ShellState(variables | {"@": tuple(arguments), "0": itself, "BASH_SOURCE": itself}, set(env))
        self.shell = shell = Interpreter(self.source, state, self.allowance, self.path.parent, _is_wanted)
        shell.run()
        for line, text in shell.unreadable.items():
            if _MENTIONS_TRAINING.search(text) or not shell.commands:
                raise InputError(f"line {line}: bash cannot parse this. Check its quotes, brackets and backslashes.")
        launch = self._choose(shell.commands)
        if damaged := sorted(self.source.damaged):
            launch.repairs.append(
                f"line {damaged[0]}: bash would end the command here, because a backslash is missing or has text after "
                f"it ({len(damaged)} in all). It is planned as one command: mend the script before you run it."
            )
        return launch

    def on_cluster(self, launch: Launch, gpus: int) -> Launch:
        """Finds the variable through which the platform tells the script its size, since flags may depend on it."""
        per_node = _whole(launch.gpus_per_node) or min(gpus, USUAL_GPUS_PER_NODE)
        if _size(launch) != gpus:
            for platform in self._platforms(gpus, per_node):
                try:
                    if _size(other := self.launch(platform)) == gpus:
                        return other
                except InputError:
                    continue  # not a variable that counts anything
        return launch

    def _platforms(self, gpus: int, per_node: int) -> Iterator[dict[str, str]]:
        tested = [name for name in self.shell.tested if name.isidentifier()]
        nodes = str(max(gpus // per_node, 1))
        for base in ({}, *({name: "set-by-the-platform"} for name in tested)):
            try:
                launch = self.launch(base)
            except InputError:
                continue
            for name in holes(launch.gpus_per_node.text) if launch.gpus_per_node else ():
                base = base | {name: str(per_node)}
            next_argument = str(len(self.arguments) + 1)
            names = [name for name in self.shell.unset if name.isidentifier() or name == next_argument]
            yield base
            for name in sorted(names, key=lambda name: not re.search(r"NODE|WORLD|WORKER|GPU|PROC", name))[:16]:
                yield from (base | {name: value} for value in dict.fromkeys((nodes, str(gpus))))

    def _choose(self, commands: list[Command]) -> Launch:
        found = [(command, _launch(command)) for command in commands]
        training = [(command, launch) for command, launch in found if launch.trainer not in ("export", "swift")]
        if not training:
            trainers = {launch.trainer for _, launch in found}
            cause = "`swift sft` is not Megatron's trainer" if "swift" in trainers else "no training command was found"
            raise InputError(f"{self.path}: {cause}. memfix reads `megatron sft`, LLaMA-Factory and InternVL jobs.")
        (command, launch), *others = training
        launch.exports = [other.words for _, other in found if other.trainer == "export"]
        different = [other for other, theirs in others if _texts(theirs) != _texts(launch)]
        for other in different:
            if shared := [name for name in command.depends_on if name in other.depends_on]:
                raise ask_for(Word(hole(shared[-1]), command.words[0].line), "the choice of training command")
        if different:
            lines = f"line {command.words[0].line}", f"line {different[0].words[0].line}"
            message = f"Only the first training command ({lines[0]}) is planned, not the next ({lines[1]})."
            launch.notes.append((message, "Plan each from a file of its own."))
        defaults = [name for name in self.shell.tested if name.isidentifier()]
        if defaults and _size(launch) is not None and re.search(r"MASTER|WORLD|NODE|RANK|JOB", " ".join(defaults)):
            message = f"{defaults[0]} is not set here, so line {self.shell.tested[defaults[0]]} chose"
            launch.guess = f"{message} {_size(launch)} GPUs."
        return launch


def _program(words: list[Word]) -> tuple[str, str, int] | None:
    """The trainer, its subcommand, and the index of its first argument."""
    texts = [word.text[-200:] for word in words] + [""]
    for index in range(len(words) if texts[0] not in _NOT_LAUNCHERS else 0):
        for pattern, (trainer, width) in _PROGRAMS.items():
            if match := pattern.search(f"{texts[index]} {texts[index + 1]}"):
                return trainer, match[1], index + width
    return None


def _is_wanted(words: list[Word]) -> bool:
    return _program(words) is not None


def _launch(command: Command) -> Launch:
    trainer, subcommand, start = _program(command.words) or ("", "", 0)
    env, before = dict(command.env), command.words[:start]
    launch = Launch(trainer, subcommand, command.words[start:], {}, unexported=command.unexported)
    for word, following in pairwise(before):
        name, equals, text = word.text.partition("=")
        if equals and name.isidentifier():  # after `env` or `docker run -e`
            env[name] = Word(text, word.line)
        elif count := _COUNTS.get(name.lstrip("-").replace("-", "_")):
            setattr(launch, count, Word(text, word.line) if equals else following)
    launch.env = {name: word.text for name, word in env.items()}
    for count, name in (("nodes", "NNODES"), ("gpus_per_node", "NPROC_PER_NODE")):
        setattr(launch, count, getattr(launch, count) or env.get(name) or command.unexported.get(name))
    launch.uses_torchrun = any(re.search(r"torchrun$|torch\.distributed|deepspeed$", word.text) for word in before)
    return launch


def _texts(launch: Launch) -> list[str]:
    return [word.text for word in launch.words]


def _whole(word: Word | None) -> int | None:
    return int(word.text) if word and word.text.isdecimal() and len(word.text) < 9 else None


def _size(launch: Launch) -> int | None:
    nodes, per_node = (_whole(word or Word("1")) for word in (launch.nodes, launch.gpus_per_node))
    return nodes * per_node if nodes and per_node else None
