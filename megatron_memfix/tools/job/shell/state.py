"""A shell's variables, and the limits on how much reading one script may cost."""

from dataclasses import dataclass, replace

from megatron_memfix.rules.errors import InputError
from megatron_memfix.tools.job.launch import Word, hole
from megatron_memfix.tools.job.shell.syntax import Function

MOST_STEPS = 200_000
LONGEST_TEXT = 20_000_000
CHARACTERS_A_STEP = 1000

# State that no script can name as a variable. A function is kept under its name and `()`.
ARGUMENTS, EXPORT_ALL, UNREAD = "@", "-a", "*"

Value = tuple[Word, ...]  # an array; a scalar has one element


class Allowance:
    """Shared by every pass over a script, so that no loop or recursion outlasts it."""

    def __init__(self) -> None:
        self.steps: float = MOST_STEPS

    def spend(self, line: int | None, steps: float = 1, characters: int = 0) -> None:
        self.steps -= steps + characters / CHARACTERS_A_STEP
        if self.steps < 0 or characters > LONGEST_TEXT:
            cause = f"takes more than {MOST_STEPS:,} steps" if self.steps < 0 else "expands to more than 20 MB"
            raise InputError(f"line {line}: the script {cause} and may never end. Give its training command alone.")


@dataclass(frozen=True)
class Variable:
    value: Value | None = None  # None leaves it to the platform, and () is a variable that the script has unset
    attributes: frozenset[str] = frozenset()  # as `declare` spells them: x for exported, A for associative
    keys: tuple[str, ...] = ()  # of an associative array
    function: Function | None = None

    @property
    def content(self) -> object:
        return self.value and [word.text for word in self.value], self.keys, self.function


Changes = dict[str, Variable | None]


def unknown(cause: str, line: int | None) -> Value:
    return (Word(hole(cause), line, undecided=True, loose=True),)


class ShellState:
    """Changes are logged in layers, so that undoing a branch or a subshell costs only what it changed."""

    def __init__(self, env: dict[str, Word]) -> None:
        exported = frozenset("x")
        self.variables = {name: Variable((word,), exported) for name, word in env.items() if name != "IFS"}
        self._layers: list[Changes] = []  # each holds the values from before it

    def get(self, name: str) -> Variable:
        return self.variables.get(name) or Variable()

    def text(self, name: str, default: str = "") -> str:
        return value[0].text if (value := self.get(name).value) else default

    def put(self, name: str, variable: Variable | None) -> None:
        if self._layers:
            self._layers[-1].setdefault(name, self.variables.get(name))
        self._write({name: variable})

    def assign(self, name: str, value: Value | None, keys: tuple[str, ...] = ()) -> None:
        attributes = self.get(name).attributes
        if "r" not in attributes:
            exports = self.get(EXPORT_ALL).value and name.isidentifier()
            self.put(name, Variable(value, attributes | {"x"} if exports else attributes, keys))

    def mark(self, name: str, added: str = "", removed: str = "") -> None:
        variable = self.get(name)
        self.put(name, replace(variable, attributes=variable.attributes.union(added).difference(removed)))

    def scalars(self, exported: bool) -> dict[str, Word]:
        return {
            name: variable.value[0]
            for name, variable in self.variables.items()
            if variable.value and len(variable.value) == 1 and ("x" in variable.attributes) == exported
            if name.isidentifier()
        }

    def forget_all(self, cause: str, line: int) -> None:
        """After code that is not followed, which may have set any variable."""
        for name in [name for name in self.variables if name.isidentifier()]:
            if name not in ("PWD", "BASH_SOURCE", "IFS", "HOME"):
                self.assign(name, unknown(cause, line))
        self.assign(UNREAD, unknown(cause, line))

    def open_layer(self) -> int:
        self._layers.append({})
        return len(self._layers) - 1

    def changes_since(self, layer: int) -> Changes:
        return {name: self.variables.get(name) for each in self._layers[layer:] for name in each}

    def undo_layer(self) -> Changes:
        """Returns what it had changed."""
        before = self._layers.pop()
        changes = {name: now for name, old in before.items() if (now := self.variables.get(name)) != old}
        self._write(before)
        return changes

    def merge(self, ends: list[Changes], cause: str) -> None:
        """Applies one of several outcomes. What differs between them is known only through `cause`.

        Code that one of them skipped stays the cause of what it touched: settling the choice would not reveal that.
        """
        skipped = [unread.value for end in ends if (unread := end.get(UNREAD)) and unread.value]
        for name in dict.fromkeys(name for end in ends for name in end):
            options = [end.get(name, self.variables.get(name)) for end in ends]
            present = [option for option in options if option is not None]
            exported = {"x" in option.attributes for option in present}
            if all(option is options[0] for option in options) or (
                present == options and len(exported) == 1 and all(o.content == present[0].content for o in present)
            ):
                self.put(name, options[0])
            else:
                line = next((option.value[0].line for option in present if option.value), None)
                attributes = frozenset().union(*(option.attributes for option in present)) - {"r"}
                value = next((option.value for option in present if option.value in skipped), unknown(cause, line))
                self.put(name, Variable(value, attributes))

    def _write(self, changes: Changes) -> None:
        for name, variable in changes.items():
            if variable is None:
                self.variables.pop(name, None)
            else:
                self.variables[name] = variable
