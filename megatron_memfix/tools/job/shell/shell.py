"""What the commands of a script share: its variables, its input and output, and its view of the disk."""

import os
from abc import ABC
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from megatron_memfix.tools.job.files import read_text
from megatron_memfix.tools.job.launch import cause_of, hole, readable
from megatron_memfix.tools.job.shell.flow import Flow
from megatron_memfix.tools.job.shell.state import Allowance, Changes, ShellState
from megatron_memfix.tools.job.shell.words import Expander


@dataclass
class Input:
    text: str
    at: int = 0

    def take_all(self) -> str:
        rest = self.text[self.at :]
        self.at += 0 if cause_of(rest) else len(rest)
        return rest


class Shell(Expander, ABC):
    """A trusting shell takes this machine's files to be the job's, and records that. A wary one makes holes instead."""

    def __init__(self, state: ShellState, allowance: Allowance, script_folder: Path, trusting: bool) -> None:
        super().__init__(allowance)
        self.flow, self.script_folder, self.trusting = Flow(state), script_folder, trusting
        self.first_folder = state.text("PWD")
        self.assumptions: dict[str, str] = {}  # what was taken, by the cause that a wary shell's hole has
        self.doubt = ""  # one of those that may change any later command
        self.tested: dict[str, int] = {}  # the unset variables that a condition read
        self.guesses = 0  # conditions that were decided by what this machine lacks
        self.written: dict[str, str] = {}  # by absolute path
        self.hidden: list[Changes] = []  # for each running function, what its local variables hide
        self.input = Input(hole("`the script's input`"))
        self.output: list[str] | None = None  # None discards it

    @property
    def state(self) -> ShellState:
        return self.flow.state

    def write(self, text: str) -> None:
        if self.output is not None:
            self.allowance.spend(self.line, 0, 20 * len(text))
            self.output.append(text)

    @contextmanager
    def streams(self, source: Input, output: list[str] | None) -> Iterator[None]:
        outer, self.input, self.output = (self.input, self.output), source, output
        try:
            yield
        finally:
            self.input, self.output = outer

    def assume(self, spelling: str, taken: str) -> str:
        """Records a guess, and returns the cause that stands for it."""
        cause = f"`{readable(spelling)[:60]}` on line {self.line}"
        self.assumptions.setdefault(cause, taken)
        return cause

    def skip_code(self, spelling: str, taken: str = "was not followed") -> None:
        cause = self.assume(spelling, taken)
        if not self.trusting:
            self.allowance.spend(self.line, len(self.state.variables) / 4)
            self.state.forget_all(cause, self.line)

    def absolute(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.state.text("PWD"), name))

    def locate(self, name: str) -> str | None:
        """Until a script changes folder, it may have been started in this folder or in its own."""
        places = [self.absolute(name)]
        if self.state.text("PWD") == self.first_folder:
            places.append(os.path.abspath(self.script_folder / name))
        return next((place for place in places if place in self.written or os.path.exists(place)), None)

    def read_file(self, name: str) -> str | None:
        path = self.locate(name)
        if path in self.written:
            return self.written[path]
        if path is None or not os.path.isfile(path):
            return "" if name == os.devnull else None
        text = read_text(Path(path))
        self.allowance.spend(self.line, len(text) / 100)
        return text

    def write_file(self, name: str, text: str, appends: bool = False) -> None:
        path = self.absolute(name)
        if appends:  # What a file of the job held before is not known here.
            text = self.written.get(path, hole(self.not_followed(f">> {name}"))) + text
        self.allowance.spend(self.line, 1, len(text))
        cause = self.flow.depends_on
        self.written[path] = hole(cause) if cause and self.written.get(path) != text else text
