"""Finds the training command in a launch script, and says which of the reader's assumptions it rests on."""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from megatron_memfix.rules.errors import InputError
from megatron_memfix.tools.job import flags, programs
from megatron_memfix.tools.job.files import read_text
from megatron_memfix.tools.job.launch import (
    READ_BY_PLANS,
    USUAL_GPUS_PER_NODE,
    Launch,
    Word,
    ask_for,
    cause_of,
    hole,
    without_unset,
)
from megatron_memfix.tools.job.shell import slurm
from megatron_memfix.tools.job.shell.interpreter import Command, Interpreter
from megatron_memfix.tools.job.shell.state import Allowance

MOST_NAMED = 6


def read_script(path: Path, arguments: list[Word], env: dict[str, str], gpus: int | None, exact_way: str) -> Launch:
    try:
        script = _Script(path, arguments, env)
        platform = {} if gpus is None else script.platform_for(gpus)
        launch = script.launch(platform)
        launch.notes += [(doubt, exact_way) for doubt in script.doubts(launch, platform, gpus is None)]
        return launch
    except RecursionError:
        raise InputError(f"{path} nests or recurses too deeply. Give its training command alone.") from None


class _Script:
    def __init__(self, path: Path, arguments: list[Word], env: dict[str, str]) -> None:
        self.path, self.arguments, self.env, self.text = path, arguments, env, read_text(path)

    def launch(self, platform: dict[str, str], allowance: Allowance | None = None) -> Launch:
        """A command that runs only where some file exists is still the job, so the wary reading is the fallback."""
        self.shell = self._follow(platform, allowance or Allowance(), trusting=True)
        if self.shell.assumptions and not any(_trains(each) for each in self.shell.commands):
            self.shell = self._follow(platform, allowance or Allowance(), trusting=False)
        launch = self._choose(self.shell)
        if damaged := sorted(set(self.shell.damaged)):
            launch.repairs.append(
                f"line {damaged[0]}: bash would end the command here, because a backslash is missing or has text after "
                f"it ({len(damaged)} in all). It is planned as one command: mend the script before you run it."
            )
        return launch

    def doubts(self, launch: Launch, platform: dict[str, str], counts_matter: bool) -> Iterator[str]:
        """Reads the script again without its assumptions. Whatever then becomes unknown depends on one of them."""
        if not (assumptions := self.shell.assumptions):
            return
        decided: dict[str, list[str]] = {}
        unknown_anyway = set(_unknown_parts(self.shell, launch, launch, counts_matter))
        try:
            wary = self._follow(platform, Allowance(), trusting=False)
            assumptions = wary.assumptions | assumptions
            for cause, part in _unknown_parts(wary, self._choose(wary), launch, counts_matter):
                if cause in assumptions or (cause, part) not in unknown_anyway:
                    decided.setdefault(cause, []).append(part)
        except InputError as error:
            decided[next((cause for cause in assumptions if cause in str(error)), "")] = ["the training command"]
        for cause, parts in list(decided.items())[:MOST_NAMED]:
            # A later unknown can hide which assumption it was.
            causes = [cause] if cause in assumptions else list(assumptions)[:MOST_NAMED]
            taken = " ".join(f"{each} {assumptions[each]}." for each in causes)
            yield f"{taken} That decides {', '.join(list(dict.fromkeys(parts))[:MOST_NAMED])}."

    def platform_for(self, gpus: int) -> dict[str, str]:
        """Finds the variable through which the platform tells the script its size, since flags may depend on it."""
        launch, allowance = self.launch({}), Allowance()
        per_node = _whole(launch.gpus_per_node) or min(gpus, USUAL_GPUS_PER_NODE)
        for platform in self._platforms(gpus, per_node, allowance) if _size(launch) != gpus else ():
            try:
                if _size(self.launch(platform, allowance)) == gpus:
                    return platform
            except InputError:
                continue  # not a variable that counts anything
        return {}

    def _platforms(self, gpus: int, per_node: int, allowance: Allowance) -> Iterator[dict[str, str]]:
        tested = [name for name in self.shell.tested if name.isidentifier()][:16]
        nodes = str(max(gpus // per_node, 1))
        yield {name: nodes for name in slurm.variables(self.text) if name.endswith("NODES")}
        for base in ({}, *({name: "set-by-the-platform"} for name in tested)):
            try:
                launch = self.launch(base, allowance)
            except InputError:
                continue
            if launch.gpus_per_node and (name := cause_of(launch.gpus_per_node.text)):
                base = base | {name: str(per_node)}
            next_argument = str(len(self.arguments) + 1)
            names = [name for name in self.shell.unset if name.isidentifier() or name == next_argument]
            yield base
            for name in sorted(names, key=lambda name: not re.search(r"NODE|WORLD|WORKER|GPU|PROC", name))[:16]:
                yield from (base | {name: value} for value in dict.fromkeys((nodes, str(gpus))))

    def _follow(self, platform: dict[str, str], allowance: Allowance, trusting: bool) -> Interpreter:
        shell = Interpreter(self.path, allowance, trusting, _trainer_at)
        env = {name: Word(text) for name, text in (self.env | platform).items() if name.isidentifier()}
        given = [Word(text) for name, text in platform.items() if name.isdecimal()]
        shell.run_script(self.text, env, [Word(str(self.path)), *self.arguments, *given])
        return shell

    def _choose(self, shell: Interpreter) -> Launch:
        found = [(command, self._launch(command)) for command in shell.commands]
        if not (training := [(command, launch) for command, launch in found if _trains(command)]):
            if shell.fault:
                raise shell.fault
            trainers = {launch.trainer for _, launch in found}
            cause = "`swift sft` is not Megatron's trainer" if "swift" in trainers else "no training command was found"
            unread = "".join(f" {name} {taken}." for name, taken in list(shell.assumptions.items())[:1])
            raise InputError(
                f"{self.path}: {cause}.{unread} memfix reads `megatron sft`, LLaMA-Factory and InternVL jobs."
            )
        (command, launch), *others = training
        launch.exports = [other.words for _, other in found if other.trainer == "export"]
        if different := next((other for other, theirs in others if _texts(theirs) != _texts(launch)), None):
            if command.depends_on:
                raise ask_for(Word(hole(command.depends_on), command.words[0].line), "the choice of training command")
            lines = f"line {command.words[0].line}", f"line {different.words[0].line}"
            message = f"Only the first training command ({lines[0]}) is planned, not the next ({lines[1]})."
            launch.notes.append((message, "Plan each from a file of its own."))
        defaults = [name for name in shell.tested if re.search(r"MASTER|WORLD|NODE|RANK|JOB", name)]
        if defaults and _size(launch) is not None:
            message = f"{defaults[0]} is not set here, so line {shell.tested[defaults[0]]} chose"
            launch.guess = f"{message} {_size(launch)} GPUs."
        return launch

    def _launch(self, command: Command) -> Launch:
        program = programs.find(command.words)
        assert program is not None
        launch = programs.launch_of(command.words, program, command.env)
        pairs = pairwise([Word(""), *launch.words])
        launch.words = [word for before, word in pairs if before.text.startswith("--") or not self._is_left_out(word)]
        launch.nodes = launch.nodes or command.unexported.get("NNODES")
        launch.gpus_per_node = launch.gpus_per_node or command.unexported.get("NPROC_PER_NODE")
        launch.unexported, launch.written = command.unexported, command.written
        launch.folders = Path(command.folder), self.path.parent
        return launch

    def _is_left_out(self, word: Word) -> bool:
        """A variable that the script sets only in a branch that it did not take is its own, and not the platform's."""
        return word.loose and not without_unset(word.text) and cause_of(word.text) in self._assigned

    @cached_property
    def _assigned(self) -> set[str]:
        return set(re.findall(r"\b(\w+)\+?=(?!\"?\$\{?\1\b)", self.text))


def _trainer_at(words: list[Word]) -> int | None:
    return program.place if (program := programs.find(words)) else None


def _trains(command: Command) -> bool:
    return (program := programs.find(command.words)) is not None and program.trainer not in ("export", "swift")


def _unknown_parts(shell: Interpreter, read: Launch, planned: Launch, counts_matter: bool) -> list[tuple[str, str]]:
    """The cause and the name of each part of one reading that is unknown, and that a plan depends on."""
    command = next(filter(_trains, shell.commands))
    parts = [(hole(command.doubt), "the training command")]
    for name, values in flags.group(read.words):
        if name.text and flags.affects_the_plan(name.text):
            parts += [(word.text, f"--{name.text}") for word in values]
        further = [name, *(word for word in values[bool(name.text) :] if word.loose or not name.text)]
        parts += [(word.text, "a word that may hold further flags") for word in further]
    parts += [(read.env.get(name, ""), f"${name}") for name in planned.env if READ_BY_PLANS.fullmatch(name)]
    if counts_matter:
        counts = (count.text if count else hole(command.unread) for count in (read.nodes, read.gpus_per_node))
        parts += [(text, "the count of GPUs") for text in counts]
    return [(cause_of(text), part) for text, part in parts if cause_of(text)]


def _texts(launch: Launch) -> list[str]:
    return [word.text for word in (launch.nodes, launch.gpus_per_node, *launch.words) if word]


def _whole(word: Word | None) -> int | None:
    return int(word.text) if word and word.text.isdecimal() and len(word.text) < 9 else None


def _size(launch: Launch) -> int | None:
    nodes, per_node = (_whole(word or Word("1")) for word in (launch.nodes, launch.gpus_per_node))
    return nodes * per_node if nodes and per_node else None
