"""A command line as a script would run it, with holes for the values that only the platform knows."""

import re
from dataclasses import dataclass, field

from megatron_memfix.rules.errors import InputError

USUAL_GPUS_PER_NODE = 8

# Private-use characters bracket the name of a missing value, so that it survives quoting and concatenation.
_HOLE = re.compile("\ue000([^\ue001]*)\ue001")


def hole(name: str) -> str:
    """Stands for a variable that is not set here, or for the output of a command that is never run."""
    return f"\ue000{''.join(name.split(maxsplit=1)[:1])}\ue001"


def holes(text: str) -> list[str]:
    return _HOLE.findall(text)


def is_hole(text: str) -> bool:
    return _HOLE.fullmatch(text) is not None


def readable(text: str) -> str:
    return _HOLE.sub(lambda match: match[1] if match[1].startswith("$(") else f"${{{match[1]}}}", text)


@dataclass(frozen=True)
class Word:
    text: str
    line: int | None = None
    undecided: bool = False  # its hole stands for whatever one of two branches put here

    @property
    def place(self) -> str:
        return f"line {self.line}: " if self.line else ""


def ask_for(word: Word, needed_by: str, other_way: str = "") -> InputError:
    """The error for a value that the plan depends on and that only the platform knows."""
    name = holes(word.text)[0]
    if name.startswith("$("):
        cause, fix = f"the output of `{name}`, and scripts are never run", "Write the value into the script"
    elif name.isdecimal():
        cause, fix = f"the script's argument ${name}", "Give it after the script's name"
    else:
        cause, fix = f"${name}, which is not set here", f"Set it ({name}=... memfix ...)"
    return InputError(f"{word.place}{needed_by} needs {cause}. {fix}{other_way and ', or ' + other_way}.")


@dataclass
class Launch:
    """One training command, and what the script around it did."""

    trainer: str  # megatron, llamafactory or internvl
    command: str  # sft, pt or rlhf
    words: list[Word]
    env: dict[str, str]
    nodes: Word | None = None
    gpus_per_node: Word | None = None
    unexported: dict[str, Word] = field(default_factory=dict)
    exports: list[list[Word]] = field(default_factory=list)  # the words of each `swift export`
    notes: list[tuple[str, str]] = field(default_factory=list)  # (what the reader had to assume, the fix)
    repairs: list[str] = field(default_factory=list)  # damage from pasting, which changes no plan
    guess: str = ""  # how a branch on an unset platform variable chose the cluster's size
    uses_torchrun: bool = False  # itself, so that swift reads no NNODES or NPROC_PER_NODE
