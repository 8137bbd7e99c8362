"""Follows a script's lists, branches and loops."""

from abc import abstractmethod
from functools import partial

from megatron_memfix.tools.job.launch import Word, cause_of, hole
from megatron_memfix.tools.job.shell import builtins, conditions, syntax
from megatron_memfix.tools.job.shell.flow import Outcome, Step, either, negate
from megatron_memfix.tools.job.shell.shell import Input, Shell
from megatron_memfix.tools.job.shell.state import Variable
from megatron_memfix.tools.job.shell.syntax import Block, Statement

ALL_JUMPS = ("exit", "return", "break", "continue")


class Statements(Shell):
    outcome: Outcome = True  # of the last statement
    in_guard = False  # in a branch that was chosen by what this machine lacks

    @abstractmethod
    def command(self, command: syntax.Simple) -> Outcome: ...

    @abstractmethod
    def redirected(self, redirects: list[syntax.Redirect], step: Step) -> Outcome: ...

    def block(self, block: Block) -> Outcome:
        outcome: Outcome = True
        for statement in block:
            outcome = self.statement(statement)
            if outcome is False and statement is not block[-1] and not isinstance(statement, syntax.Chain):
                self.write(hole(f"`set -e`, if it is on at line {self.line}"))
        return outcome

    def statement(self, statement: Statement) -> Outcome:
        self.allowance.spend(self.line)
        self.outcome = self._statement(statement)
        return self.outcome

    def apart(self, step: Step) -> Outcome:
        """As in a subshell."""
        hidden, self.hidden = self.hidden, [{} for _ in self.hidden[-1:]]
        try:
            return self.flow.land(ALL_JUMPS, step, apart=True)
        finally:
            self.hidden = hidden

    def output_of(self, block: Block) -> str:
        output: list[str] = []
        with self.streams(self.input, output):
            self.outcome = self.apart(lambda: self.block(block))
        return "".join(output)

    def elements(self, name: str) -> tuple[Word, ...]:
        if name == "?":
            return (Word(hole(self.outcome) if isinstance(self.outcome, str) else str(int(not self.outcome))),)
        return super().elements(name)

    def _statement(self, statement: Statement) -> Outcome:
        match statement:
            case syntax.Simple():
                return self.command(statement)
            case syntax.Redirected(inner, redirects):
                return self.redirected(redirects, partial(self.statement, inner))
            case syntax.Pipeline(commands, negated):
                outcome = self._pipeline(commands) if commands[1:] else self.statement(commands[0])
                return negate(outcome) if negated else outcome
            case syntax.Chain(links):
                return self._chain(links, 0, True)
            case syntax.Group(body, apart):
                return self.apart(lambda: self.block(body)) if apart else self.block(body)
            case syntax.If(condition, then, otherwise):
                return self._choose(
                    lambda: self.block(condition), partial(self.block, then), partial(self.block, otherwise)
                )
            case syntax.Case(subject):
                self.last_unset.clear()
                return self._case(statement, self.word(subject).text, 0, bool(self.last_unset))
            case syntax.For():
                return self.flow.land(("break",), lambda: self._for(statement))
            case syntax.While():
                return self.flow.land(("break",), lambda: self._while(statement))
            case syntax.Test(tokens, line):
                self.line = line
                self.last_unset.clear()
                return self.tested_unset(conditions.double_brackets(self, tokens))
            case syntax.Calculate(expression, line):
                self.line = line
                return builtins.is_nonzero(self, self.text(expression))
            case syntax.Function(name):
                self.state.put(name + "()", Variable(function=statement))
        return True

    def tested_unset(self, outcome: Outcome) -> Outcome:
        """Records the unset variables that the test which has just ended read."""
        for name in self.last_unset:
            self.tested.setdefault(name, self.line)
            self.guesses += 1
        return outcome

    def _branch(self, outcome: Outcome, taken: Step, skipped: Step, guessed: bool) -> Outcome:
        outer, self.in_guard = self.in_guard, self.in_guard or guessed
        written = len(self.output or ())
        try:
            return self.flow.branch(outcome, taken, skipped)
        finally:
            self.in_guard = outer
            if isinstance(outcome, str) and self.output is not None and (self.flow.depends_on or self.output[written:]):
                self.output[written:] = [hole(outcome)]

    def _choose(self, condition: Step, taken: Step, skipped: Step) -> Outcome:
        guesses, outcome = self.guesses, condition()
        return self._branch(outcome, taken, skipped, self.guesses > guesses)

    def _chain(self, links: list[tuple[str, Statement]], start: int, outcome: Outcome) -> Outcome:
        """Where a link is undecided, each way takes the rest of the chain, so that `a && B=1 && train` knows B."""
        guesses, outer = self.guesses, self.in_guard
        try:
            for place in range(start, len(links)):
                operator, statement = links[place]
                self.in_guard = outer or self.guesses > guesses
                if isinstance(outcome, str):
                    rest = partial(self._chain, links, place)
                    return self._branch(outcome, partial(rest, True), partial(rest, False), False)
                if outcome == (operator != "||"):
                    outcome = self.statement(statement)
            return outcome
        finally:
            self.in_guard = outer

    def _pipeline(self, commands: list[Statement]) -> Outcome:
        source = self.input
        for command in commands:
            output = self.output if command is commands[-1] else []
            with self.streams(source, output):
                outcome = self.apart(partial(self.statement, command))
            source = Input("" if command is commands[-1] else "".join(output or ()))
        return outcome

    def _case(self, case: syntax.Case, text: str, start: int, guessed: bool) -> Outcome:
        for place in range(start, len(case.items)):
            outcome: Outcome = False
            for pattern in case.items[place][0]:
                outcome = either(outcome, conditions.matches(self, text, self.pattern(pattern.parts)))
            if outcome is not False:
                rest = partial(self._case, case, text, place + 1, guessed)
                return self._branch(outcome, partial(self._case_body, case, text, place), rest, guessed)
        return True

    def _case_body(self, case: syntax.Case, text: str, place: int) -> Outcome:
        _, body, closer = case.items[place]
        outcome = self.block(body)
        if closer == ";&" and case.items[place + 1 :]:
            return self._case_body(case, text, place + 1)
        return self._case(case, text, place + 1, False) if closer == ";;&" else outcome

    def _turn(self, body: Block) -> Outcome:
        return self.flow.land(("continue",), lambda: self.block(body))

    def _for(self, loop: syntax.For) -> Outcome:
        def turn(word: Word) -> Outcome:
            self.state.assign(loop.name, (Word(word.text, word.line),))
            return self._turn(loop.body)

        outcome: Outcome = True
        for word in self.words(loop.values, lists_files=True):
            step = partial(turn, word)
            outcome = self._repeat(partial(cause_of, word.text), step) if word.loose else step()
        return outcome

    def _while(self, loop: syntax.While) -> Outcome:
        def condition() -> Outcome:
            known = len(self.assumptions)
            outcome = self.block(loop.condition)
            # A file that is missing here may be one that the loop waits for.
            return next(reversed(self.assumptions)) if outcome is True and len(self.assumptions) > known else outcome

        def turn() -> Outcome:
            self._turn(loop.body)
            return self.block(loop.update)

        return self._repeat(condition, turn)

    def _repeat(self, condition: Step, turn: Step) -> Outcome:
        """Ends once a turn changes nothing, as when waiting or retrying. An undecided loop soon makes only holes."""
        undecided = ""

        def step() -> Outcome:
            nonlocal undecided
            outcome = condition()
            undecided = undecided or (outcome if isinstance(outcome, str) else "")
            self._branch(outcome and (undecided or True), turn, lambda: True, False)
            return outcome is not False

        while True:
            position = self.input.at
            if not self.flow.land((), step) or not (self.flow.changed or self.input.at != position):
                return True
