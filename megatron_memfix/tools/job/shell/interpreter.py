"""Follows a script's commands, and lists those that would start a trainer."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from megatron_memfix.tools.job.launch import Word, cause_of, hole, is_hole, without_unset
from megatron_memfix.tools.job.shell import assignments, slurm, syntax, utilities, wrappers
from megatron_memfix.tools.job.shell.builtins import BUILTINS
from megatron_memfix.tools.job.shell.fences import unfence
from megatron_memfix.tools.job.shell.flow import Flow, Jump, Outcome, Step
from megatron_memfix.tools.job.shell.parser import DECLARATIONS, Parser
from megatron_memfix.tools.job.shell.scanner import SyntaxFault
from megatron_memfix.tools.job.shell.shell import Input
from megatron_memfix.tools.job.shell.state import ARGUMENTS, UNREAD, Allowance, Changes, ShellState, Variable
from megatron_memfix.tools.job.shell.statements import ALL_JUMPS, Statements

# These prepare a job and are written to succeed. They start no trainer, and rewrite no settings.
_CHORES = re.compile(
    r"mkdir|rm|ln|ls|touch|chmod|sleep|wait|trap|ulimit|umask|sync|date|pip3?|apt|apt-get|module|ml|pkill|kill|hash"
    r"|alias|cat|head|tail|deactivate|wandb|modelscope|huggingface-cli|hf"
)
_NEVER_LAUNCH = ("grep", "pgrep", "cp", "mv", "vim", "sed", "echo", "tee", "logger")
# Scripts that choose a Python or a driver. They are taken to set paths, and nothing that a plan depends on.
_ACTIVATES = re.compile(
    r"(?:^|/)(?:activate|conda\.sh|mamba\.sh|\.bashrc|\.bash_profile|\.?profile|modules\.sh)$|/Ascend/"
)
_ACTIVATING_OUTPUT = ("$(conda...)", "$(mamba...)", "$(micromamba...)", "$(pyenv...)", "$(ssh-agent...)")
_COMMENT, _COSTS_PARSING = re.compile(r"(?m)^[ \t]*#.*"), re.compile(r"\w+|[\n;&|$'\"\\`]")
_READ_LATER = (".yaml", ".yml", ".json", ".sh", ".env")


@dataclass(frozen=True)
class Command:
    words: list[Word]
    env: dict[str, Word]
    unexported: dict[str, Word]
    depends_on: str  # an unknown that decides whether it runs
    doubt: str  # an assumption that may change all of it
    unread: str  # code that was not followed, and may have exported any variable
    folder: str
    written: dict[str, str]


class Interpreter(Statements):
    """`trainer_at` gives the place of a trainer's name among a command's words. Only such commands are kept."""

    def __init__(
        self, path: Path, allowance: Allowance, trusting: bool, trainer_at: Callable[[list[Word]], int | None]
    ) -> None:
        super().__init__(ShellState({"PWD": Word(os.getcwd())}), allowance, path.parent, trusting)
        self.trainer_at = trainer_at
        self.commands: list[Command] = []
        self.damaged: list[int] = []
        self.fault: SyntaxFault | None = None

    def run_script(self, text: str, env: dict[str, Word], arguments: list[Word], first_line: int = 1) -> Outcome:
        """In a shell of its own. The first argument is its name."""
        given = {name: Word(value) for name, value in slurm.variables(text).items()}
        state = ShellState(given | env | {"PWD": Word(self.state.text("PWD"))})
        for name, value in (("0", arguments[:1]), ("BASH_SOURCE", arguments[:1]), (ARGUMENTS, arguments[1:])):
            state.put(name, Variable(tuple(value)))
        state.put("OPTIND", Variable((Word("1"),)))
        self.allowance.spend(self.line, len(self.state.variables) / 20)
        for name, variable in self.state.variables.items():
            if name == UNREAD or (variable.function and "x" in variable.attributes):
                state.put(name, variable)
        outer, self.flow = (self.flow, self.in_function), Flow(state, self.flow.depends_on)
        self.in_function = False
        try:
            return self.apart(partial(self._run_text, text, first_line))
        finally:
            self.flow, self.in_function = outer

    def _run_text(self, text: str, first_line: int) -> Outcome:
        self.allowance.spend(self.line, len(_COSTS_PARSING.findall(_COMMENT.sub("", text))) / 2, len(text))
        block, faulty_line, damaged = _parse(text, first_line)
        self.damaged += damaged
        outcome = self.block(block)
        if faulty_line is not None:
            self.line, self.fault = faulty_line, self.fault or SyntaxFault(faulty_line)
            self.skip_code(text.split("\n")[max(faulty_line - first_line, 0)].strip(), "cannot be parsed")
        return outcome

    def redirected(self, redirects: list[syntax.Redirect], step: Step) -> Outcome:
        source, output, file = self.input, self.output, None
        for redirect in redirects:
            operator, is_output = redirect.operator, redirect.descriptor in ("", "1") and ">" in redirect.operator
            if operator.startswith("<") and redirect.descriptor in ("", "0"):
                source = Input(self._input_of(redirect))
            elif is_output:
                output, name = None, self.word(redirect.target).text
                if name != os.devnull and not re.fullmatch(r"\d*-?", name):
                    output, file = [], (name, ">>" in operator)
        with self.streams(source, output):
            outcome = step()
        if file:
            self.write_file(file[0], "".join(output or ()), file[1])
        return outcome

    def _piped(self, body: syntax.Block) -> str:
        """Unlike `$(...)`, `<(...)` leaves `$?` as it was."""
        outcome, text = self.outcome, self.output_of(body)
        self.outcome = outcome
        return text

    def _input_of(self, redirect: syntax.Redirect) -> str:
        if redirect.operator == "<" and redirect.target.piped:
            return self._piped(redirect.target.piped)
        text = self.word(redirect.target).text
        if redirect.operator == "<":
            return hole(cause_of(text)) if is_hole(text) else utilities.data_file(self, text)
        return (
            text + "\n" * (redirect.operator == "<<<") if "<<" in redirect.operator else hole(self.not_followed("<&"))
        )

    def command(self, command: syntax.Simple) -> Outcome:
        self.line = command.line
        first = command.words[0] if command.words else None
        if isinstance(first, syntax.Token) and first.bare in DECLARATIONS:
            assignments.declare(self, first.bare, command.words[1:])
            return True
        match command:
            case syntax.Simple(_, [], [syntax.Token(bare="source" | "."), syntax.Token(piped=list(body))]):
                run = partial(self._eval, self._piped(body), "source")
                return self.redirected(command.redirects, partial(self.flow.land, ("return",), run))
            case syntax.Simple(words=[syntax.Token(parts=[syntax.Text(text, quoted=False), *_]), *_]):
                # A hole is parsed as plain text only in code that the script has built, where it may be any command.
                if cause_of(without_unset(text)):
                    self._skip_unknown_code("eval", text)
        self.last_unset.clear()
        words = self.words(word for word in command.words if isinstance(word, syntax.Token))
        hidden: Changes = {}
        self.outcome = self.outcome if words or _reads_status(command) else True
        for assignment in command.assignments:
            hidden.setdefault(assignment.name, self.state.variables.get(assignment.name))
            assignments.assign(self, assignment, assignments.expanded(self, assignment))
            self.state.mark(assignment.name, "x" * bool(words))
        if not words:
            return self.redirected(command.redirects, partial(self._bare_redirect, command))
        try:
            self.line = words[0].line or command.line
            return self.redirected(command.redirects, partial(self._start, words))
        finally:
            for name, variable in hidden.items():
                self.state.put(name, variable)

    def _bare_redirect(self, command: syntax.Simple) -> Outcome:
        if not command.assignments and any(redirect.operator == "<" for redirect in command.redirects):
            self.write(self.input.take_all())  # `$(< file)`
        return self.outcome

    def _start(self, words: list[Word], may_be_function: bool = True) -> Outcome:
        name, arguments = words[0].text, words[1:]
        if may_be_function and (defined := self.state.variables.get(name + "()")):
            if defined.function:
                return self._call(defined.function, arguments)
            self.skip_code(name, "has more than one definition, and was not followed")
        if name in ALL_JUMPS:
            return self._jump(name, arguments)
        if name in BUILTINS:
            outcome = BUILTINS[name](self, arguments)
            return self.tested_unset(outcome) if name in ("[", "test") else outcome
        if name in DECLARATIONS:
            tokens = [syntax.Token((syntax.Text(word.text, True),), self.line) for word in arguments]
            assignments.declare(self, name, list(tokens))
            return True
        if name in ("command", "builtin") and arguments and not arguments[0].text.startswith("-"):
            return self._start(arguments, may_be_function=False)
        if name == "eval":
            return self._eval(" ".join(word.text for word in arguments))
        if name in ("source", ".") and arguments:
            return self._source(arguments[0].text, arguments[1:])
        outcome = self._program(words)
        if name == "exec" and arguments:
            raise Jump("exit", outcome)
        return outcome

    def _jump(self, kind: str, arguments: list[Word]) -> Outcome:
        if kind == "exit" and self.in_guard and not self.commands and self.output is None:
            return True  # a guard against a variable or a file that the platform provides
        number = self.calculate(arguments[0].text) if arguments else ""
        if kind in ("exit", "return"):
            raise Jump(kind, cause_of(number) or (number == "0" if number else self.outcome))
        raise Jump(kind, levels=int(number) if number.isdecimal() else 1)

    def _call(self, function: syntax.Function, arguments: list[Word]) -> Outcome:
        self.hidden.append({ARGUMENTS: self.state.variables[ARGUMENTS]})
        self.state.assign(ARGUMENTS, tuple(arguments))
        outer, self.in_function = self.in_function, True
        try:
            return self.flow.land(("return",), partial(self.statement, function.body))
        finally:
            self.in_function = outer
            for name, variable in self.hidden.pop().items():
                self.state.put(name, variable)

    def _eval(self, text: str, verb: str = "eval") -> Outcome:
        if is_hole(text.strip()):
            self._skip_unknown_code(verb, text)
            return True
        return self._run_text(text, self.line)

    def _skip_unknown_code(self, verb: str, text: str) -> None:
        if without_unset(text).strip() not in ("", *map(hole, _ACTIVATING_OUTPUT)):
            self.skip_code(f"{verb} {text}")

    def _source(self, name: str, arguments: list[Word]) -> Outcome:
        if _ACTIVATES.search(name):
            return True
        if (text := self._script_text("source", name)) is None:
            self.skip_code(f"source {name}", "was skipped, since its file cannot be read here")
            return True
        given = {"BASH_SOURCE": (Word(name),)} | ({ARGUMENTS: tuple(arguments)} if arguments else {})
        hidden = {key: self.state.variables.get(key) for key in given}
        for key, value in given.items():
            self.state.assign(key, value)
        try:
            return self.flow.land(("return",), partial(self._run_text, text, 1))
        finally:
            for key, variable in hidden.items():
                self.state.put(key, variable)

    def _script_text(self, verb: str, name: str) -> str | None:
        """A path from another machine may name a file that now lies beside the script."""
        text = self.read_file(name)
        if text is None:
            beside = os.path.abspath(self.script_folder / os.path.basename(name))
            if (text := self.read_file(beside)) is not None:
                self.doubt = self.assume(f"{verb} {name}", "is not here, and was taken from beside the script")
        lines = (text or "").split("\n")
        return None if text is None or any(is_hole(line.strip()) for line in lines) else text

    def _program(self, words: list[Word]) -> Outcome:
        texts = [word.text for word in words]
        name = os.path.basename(texts[0])
        if (output := utilities.output(self, [name, *texts[1:]])) is not None:
            self.write(output)
            is_lookup = name in ("which", "command", "type")
            return f"$({name}...)" if is_lookup else cause_of(output) or bool(output) if name == "grep" else True
        if name == "tee":
            text = self.input.take_all()
            for file in (each for each in texts[1:] if not each.startswith("-")):
                self.write_file(file, text, appends="-a" in texts)
            self.write(text)
            return True
        if not _CHORES.fullmatch(name) and name not in _NEVER_LAUNCH and (outcome := self._launch(words)) is not None:
            return outcome
        cause = cause_of(name) or f"$({name}...)"
        self.write(hole(cause))
        if _CHORES.fullmatch(name) or (name in ("conda", "mamba", "micromamba") and "activate" in texts):
            return True
        for text in texts[-1:] if name == "cp" else texts[1:] if name != "grep" else ():
            if (file := text.rpartition("=")[2]).endswith(_READ_LATER):
                self.write_file(file, hole(f"`{name}` on line {self.line}, which may write {file}"))
        if (unread := self.state.text(UNREAD)) and not wrappers.TRANSPARENT.fullmatch(name):
            self.allowance.spend(self.line, len(self.state.variables) / 4)
            self.state.forget_all(cause_of(unread), self.line)  # It may be a function of the code that was skipped.
        return name in ("cp", "mv", "sed") or cause

    def _launch(self, words: list[Word]) -> Outcome | None:
        """Follows a trainer or another script, behind whatever starts it. None if there is neither."""
        trainer = self.trainer_at(words)
        self.allowance.spend(self.line, len(words) / 5)
        for place, word in enumerate(words[:trainer]):
            is_script = word.text.endswith(".sh") and (place == 0 or wrappers.TRANSPARENT.fullmatch(words[0].text))
            if os.path.basename(word.text) in wrappers.NAMES and (inner := wrappers.unwrap(self, words[place:])):
                return self._behind(words[:place], partial(self._inner, inner))
            if os.path.basename(word.text) in wrappers.SHELLS or is_script:
                return self._behind(words[:place], partial(self._child_shell, words[place + (not is_script) :]))
        if trainer is None:
            return None
        return self._behind(words[:trainer], partial(self._record, words))

    def _behind(self, before: list[Word], step: Step) -> Outcome:
        name, doubt = os.path.basename(before[0].text) if before else "exec", self.doubt
        if not wrappers.TRANSPARENT.fullmatch(name) and without_unset(name) and not cause_of(name):
            self.doubt = self.assume(name, "is taken to pass its command on unchanged")
        try:
            return step()
        finally:
            self.doubt = doubt

    def _inner(self, inner: wrappers.Inner) -> Outcome:
        def run() -> Outcome:
            self.allowance.spend(self.line, len(self.state.variables) / 4 * (not inner.inherits))
            for name in () if inner.inherits else self.state.scalars(exported=True):
                self.state.put(name, self.state.variables[name] if name in ("PWD", "HOME") else None)
            for name, word in inner.env.items():
                self.state.put(name, Variable((word,), frozenset("x")) if word else Variable(()))
            self.write("" if inner.words else hole("$(env...)"))
            return self._program(inner.words) if inner.words else True

        return self.apart(run)

    def _child_shell(self, words: list[Word]) -> Outcome:
        rest, letters = words[::-1], ""
        while rest and rest[-1].text.startswith(("-", "+")):
            option = rest.pop().text
            letters += "" if option.startswith("--") else option
            del rest[len(rest) - (option[-1] in "oO" and bool(rest)) :]
        env, arguments, line = self.state.scalars(exported=True), rest[::-1], self.line
        if "c" in letters and arguments:
            text, arguments = arguments[0].text, arguments[1:] or [Word("bash")]
        elif "s" in letters or not arguments:
            text, arguments, line = self.input.take_all(), [Word("bash"), *arguments], line + 1
        else:
            text, line = self._script_text("bash", arguments[0].text) or hole("$(bash...)"), 1
        if is_hole(text.strip()):
            self.write(text)
            return cause_of(text)
        return self.run_script(text, env, arguments, line)

    def _record(self, words: list[Word]) -> Outcome:
        self.allowance.spend(self.line, (len(self.state.variables) + len(self.written)) / 10)
        env, unexported = self.state.scalars(exported=True), self.state.scalars(exported=False)
        unknowns = self.flow.depends_on, self.doubt, cause_of(self.state.text(UNREAD))
        self.commands.append(Command(words, env, unexported, *unknowns, self.state.text("PWD"), dict(self.written)))
        self.write(hole("$(megatron...)"))
        return True


def _reads_status(command: syntax.Simple) -> bool:
    values = (each.value for each in command.assignments if isinstance(each.value, syntax.Token))
    return any(isinstance(part, syntax.Parameter) and part.name == "?" for value in values for part in value.parts)


@lru_cache(maxsize=8)
def _parse(text: str, first_line: int) -> tuple[syntax.Block, int | None, list[int]]:
    parser = Parser(unfence(text), first_line)
    return *parser.script(), parser.damaged
