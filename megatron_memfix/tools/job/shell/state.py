"""A shell's variables, and the limits on how much reading one script may cost."""

from dataclasses import dataclass, field, replace

from megatron_memfix.rules.errors import InputError
from megatron_memfix.tools.job.launch import Word, hole

MOST_STEPS = 200_000
MOST_TEXT = 20_000_000  # characters expanded, in all

Value = tuple[Word, ...]  # an array; a scalar has one element


class Allowance:
    """Shared by every pass over a script, so that no loop or recursion outlasts it."""

    def __init__(self) -> None:
        self.steps, self.text = MOST_STEPS, MOST_TEXT

    def spend(self, line: int | None, characters: int = 0) -> None:
        self.steps -= 1
        self.text -= characters
        if self.steps < 0 or self.text < 0:
            cause = f"takes more than {MOST_STEPS:,} steps" if self.steps < 0 else "expands to more than 20 MB"
            raise InputError(f"line {line}: the script {cause} and may never end. Give its training command alone.")


@dataclass
class ShellState:
    variables: dict[str, Value] = field(default_factory=dict)  # "@" holds the positional arguments
    exported: set[str] = field(default_factory=set)
    export_all: bool = False

    def copy(self) -> "ShellState":
        return replace(self, variables=dict(self.variables), exported=set(self.exported))

    def assign(self, name: str, value: Value) -> None:
        self.variables[name] = value
        if self.export_all:
            self.exported.add(name)

    def environment(self) -> dict[str, Word]:
        return {name: value[0] for name in self.exported if len(value := self.variables.get(name, ())) == 1}

    def merged(self, other: "ShellState", cause: str) -> "ShellState":
        """The state after a branch that cannot be decided here: what differs is known only through `cause`."""
        variables = {}
        for name in self.variables | other.variables:
            ours, theirs = self.variables.get(name), other.variables.get(name)
            same = ours is not None and theirs is not None and [w.text for w in ours] == [w.text for w in theirs]
            either = ours or theirs or ()
            variables[name] = either if same else (Word(hole(cause), either[0].line if either else None, True),)
        return ShellState(variables, self.exported | other.exported, self.export_all)
