"""Follows a branch that cannot be decided here both ways, and joins the ways again wherever they meet."""

from collections.abc import Callable
from dataclasses import dataclass, field

from megatron_memfix.tools.job.shell.state import Changes, ShellState

Outcome = bool | str  # a string names the unknown that decides
Step = Callable[[], Outcome]


def negate(outcome: Outcome) -> Outcome:
    return outcome if isinstance(outcome, str) else not outcome


def either(first: Outcome, second: Outcome) -> Outcome:
    return first is True or second is True or first or second


def both(first: Outcome, second: Outcome) -> Outcome:
    return negate(either(negate(first), negate(second)))


@dataclass
class Jump(Exception):
    kind: str  # exit, return, break or continue
    outcome: Outcome = True
    levels: int = 1


@dataclass
class _Landing:
    """Where jumps of some kinds end. `early` holds the state of each way that has jumped there already."""

    kinds: tuple[str, ...]
    layer: int
    early: list[Changes] = field(default_factory=list)
    cause: str = ""


class Flow:
    def __init__(self, state: ShellState, depends_on: str = "") -> None:
        self.state = state
        self.changed = False  # whether the step that landed last changed a variable
        self._branches = [depends_on] * bool(depends_on)
        self._landings: list[_Landing] = []

    @property
    def depends_on(self) -> str:
        """An unknown that decides whether the present command runs, if there is one."""
        return self._branches[-1] if self._branches else next((each.cause for each in self._landings if each.cause), "")

    def branch(self, outcome: Outcome, taken: Step, skipped: Step) -> Outcome:
        if isinstance(outcome, bool):
            return (taken if outcome else skipped)()
        ways: list[tuple[Outcome | Jump, Changes]] = []
        self._branches.append(outcome)
        for side in (taken, skipped):
            self.state.open_layer()
            result: Outcome | Jump
            try:
                result = side()
            except Jump as jump:
                result = jump
                self._note_early(jump, outcome)
            ways.append((result, self.state.undo_layer()))
        self._branches.pop()
        going_on = [(result, changes) for result, changes in ways if not isinstance(result, Jump)]
        if not going_on:
            last, changes = max(ways, key=lambda way: isinstance(way[0], Jump) and way[0].kind != "exit")
            self.state.merge([changes], outcome)
            assert isinstance(last, Jump)
            raise last
        self.state.merge([changes for _, changes in going_on], outcome)
        return going_on[0][0] if going_on[0][0] == going_on[-1][0] else outcome

    def land(self, kinds: tuple[str, ...], step: Step, apart: bool = False) -> Outcome:
        """Runs a step that such jumps leave. `apart` then undoes it, as a subshell's end does."""
        landing = _Landing(kinds, self.state.open_layer())
        self._landings.append(landing)
        try:
            outcome = step()
        except Jump as jump:
            jump.levels -= jump.kind in kinds
            if jump.levels > 0 and not apart:
                raise
            outcome = jump.outcome
        finally:
            self._landings.pop()
            changes = self.state.undo_layer()
            self.changed = bool(changes)
            if not apart:
                self.state.merge([changes, *landing.early], landing.cause)
        return landing.cause or outcome

    def _note_early(self, jump: Jump, cause: str) -> None:
        """A way that ends the whole script starts no training later, so nothing is kept of it."""
        targets = [each for each in reversed(self._landings) if jump.kind in each.kinds][: jump.levels]
        if targets and (jump.kind != "exit" or targets[-1] is not self._landings[0]):
            targets[-1].early.append(self.state.changes_since(targets[-1].layer))
            targets[-1].cause = cause
