"""Follows a script's assignments, branches, loops and functions, and lists the commands that it would start."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from tree_sitter import Node

from megatron_memfix.tools.job.files import read_text
from megatron_memfix.tools.job.launch import Word, holes
from megatron_memfix.tools.job.shell import builtins, conditions
from megatron_memfix.tools.job.shell.conditions import Outcome, both, either, negate
from megatron_memfix.tools.job.shell.source import Source
from megatron_memfix.tools.job.shell.state import Allowance, ShellState
from megatron_memfix.tools.job.shell.words import Expander

_LEAVES = ("command", "variable_assignment", "declaration_command", "test_command", "ERROR")


@dataclass(frozen=True)
class Command:
    words: list[Word]
    env: dict[str, Word]
    unexported: dict[str, Word]
    depends_on: tuple[str, ...]  # the unknowns that decide whether it runs


class Jump(Exception):
    """`exit`, `return`, `break` or `continue`."""


class Interpreter(Expander):
    """Only commands that `wanted` accepts are kept. A branch that cannot be decided here is followed both ways."""

    def __init__(
        self,
        source: Source,
        state: ShellState,
        allowance: Allowance,
        folder: Path,
        wanted: Callable[[list[Word]], bool],
    ) -> None:
        super().__init__(source, state, allowance)
        self.folder, self.wanted = folder, wanted
        self.commands: list[Command] = []
        self.tested: dict[str, int] = {}  # the unset variables that a condition read
        self.unreadable: dict[int, str] = {}  # statements with a syntax error, by line
        self.functions: dict[str, tuple[Source, Node]] = {}
        self._undecided: tuple[str, ...] = ()
        self._guessing = False

    def run(self) -> None:
        self._catch(("exit", "return", "break", "continue"), lambda: self._block(self.source.root.named_children))

    def _block(self, nodes: Iterable[Node]) -> Outcome:
        outcome: Outcome = True
        for node in nodes:
            if node.is_named and node.type != "comment":
                outcome = self._statement(node)
        return outcome

    def _statement(self, node: Node, extra: Iterable[Node] = ()) -> Outcome:
        self.line = self.source.line(node)
        self.allowance.spend(self.line)
        children, field = node.named_children, node.children_by_field_name
        if node.has_error and node.type in _LEAVES:
            self.unreadable[self.source.error_line(node)] = self.source.text(node)
            builtins.forget(self, node)
            return "$(unreadable...)"
        match node.type:
            case "command":
                return self._command(node, extra)
            case "redirected_statement":  # words after a redirection still belong to the command
                words = [word for child in children for word in child.children_by_field_name("destination")[1:]]
                return self._statement(children[0], words)
            case "variable_assignment":
                builtins.assign(self, node)
            case "declaration_command" | "unset_command":
                builtins.declare(self, node)
            case "function_definition":
                self.functions[self.source.text(field("name")[0])] = self.source, field("body")[0]
            case "test_command" | "compound_statement" if node.children[0].type != "{":
                return self._test(node)
            case "negated_command":
                return negate(self._block(children))
            case "list":
                return self._list(node)
            case "subshell":
                return self._apart(self.state.copy(), lambda: self._block(children))
            case "if_statement":
                self._if(node, [child for child in children if child.type in ("elif_clause", "else_clause")])
            case "case_statement":
                self._case(self.word(children[0]).text, [child for child in children if child.type == "case_item"])
            case "for_statement" | "while_statement" | "c_style_for_statement":
                self._catch(("break",), lambda: self._loop(node))
            case _:
                return self._block(children)
        return True

    def _test(self, node: Node) -> Outcome:
        if node.children[0].type == "((":
            return self._is_nonzero(self.inside(node, node.start_byte + 2, node.end_byte - 2))
        everything, self.unset = self.unset, {}
        words = conditions.tokens(self, node)[1:-1]
        self.tested, self.unset, read = self.unset | self.tested, everything | self.unset, self.unset
        self._guessing |= bool(read)
        return conditions.decide(words, read)

    def _is_nonzero(self, expression: str) -> Outcome:
        value = self.calculate(expression)
        return holes(value)[0] if holes(value) else value != "0"

    def _list(self, node: Node) -> Outcome:
        left, right = (child for child in node.named_children if child.type != "comment")
        is_and = any(child.type == "&&" for child in node.children)
        guessing, first = self._guessing, self._statement(left)
        seconds: list[Outcome] = [is_and]
        if is_and and isinstance(first, str) and first.startswith("$(") and left.type != "test_command":
            return both(first, self._statement(right))  # `prepare && train` is written to reach its end
        self._branch(first if is_and else negate(first), lambda: seconds.append(self._statement(right)), lambda: None)
        self._guessing = guessing
        return (both if is_and else either)(first, seconds[-1])

    def _if(self, node: Node, clauses: list[Node]) -> None:
        body = [child for child in node.children if child.type not in ("elif_clause", "else_clause")]
        then = next((index for index, child in enumerate(body) if child.type == "then"), 0)
        guessing, outcome = self._guessing, self._block(body[:then])
        otherwise = (lambda: self._if(clauses[0], clauses[1:])) if clauses else (lambda: None)
        self._branch(outcome, lambda: self._block(body[then:]), otherwise)
        self._guessing = guessing

    def _case(self, text: str, items: list[Node]) -> None:
        for index, item in enumerate(items):
            patterns = item.children_by_field_name("value")
            body = [child for child in item.named_children if child not in patterns]
            globs = [self.word(pattern).text for pattern in patterns]
            if holes(text) and "*" not in globs:
                rest = items[index + 1 :]
                return self._branch(holes(text)[0], lambda: self._block(body), lambda: self._case(text, rest))  # noqa: B023
            if any(fnmatchcase(text, glob) for glob in globs):
                self._block(body)
                return

    def _loop(self, node: Node) -> None:
        field = node.children_by_field_name

        def body() -> None:
            self._catch(("continue",), lambda: self._block(field("body")))

        def clause(name: str) -> str:
            parts = field(name)
            return self.inside(node, parts[0].start_byte, parts[-1].end_byte) if parts else "1"

        if node.type == "for_statement":
            listed = any(child.type == "in" for child in node.children)
            for word in self.words(field("value")) if listed else self.state.variables["@"]:
                self.state.assign(self.source.text(field("variable")[0]), (word,))
                body()
            return
        counts = node.type == "c_style_for_statement"
        self.calculate(clause("initializer"))
        while True:
            before = self.state.copy()
            outcome = self._is_nonzero(clause("condition")) if counts else self._block(field("condition"))
            outcome = negate(outcome) if node.children[0].type == "until" else outcome
            self._branch(outcome, body, lambda: None)
            self.calculate(clause("update"))
            if outcome is not True or self.state == before:  # waiting or retrying: another turn shows nothing new
                return

    def _branch(self, outcome: Outcome, taken: Callable[[], object], skipped: Callable[[], object]) -> None:
        if isinstance(outcome, bool):
            (taken if outcome else skipped)()
            return
        before, outer, ends, jumps = self.state, self._undecided, [], []
        self.allowance.spend(self.line, 20 * len(before.variables))
        self._undecided += (outcome,)
        for side in (taken, skipped):
            self.state = before.copy()
            try:
                side()
                ends.append(self.state)
            except Jump as jump:
                jumps.append(jump)
        self._undecided = outer
        if len(jumps) == 2 or any(str(jump) == "break" for jump in jumps):
            raise jumps[0]
        self.state = ends[0].merged(ends[-1], outcome)

    def _command(self, node: Node, extra: Iterable[Node]) -> Outcome:
        field = node.children_by_field_name
        words = self.words([*field("name"), *field("argument"), *extra])
        prefixes = [child for child in node.children if child.type == "variable_assignment"]
        outer = self.state
        if prefixes:
            self.state = outer.copy()
            self.state.exported |= {builtins.assign(self, prefix) for prefix in prefixes}
        outcome = self._start(words) if words else True
        if prefixes:
            self.state = outer
        return outcome

    def _start(self, words: list[Word]) -> Outcome:
        name, *arguments = (word.text for word in words)
        if name in self.functions:
            return self._call(words)
        if name in ("exit", "return", "break", "continue"):
            if name == "exit" and self._guessing and not self._undecided and not self.commands:
                return True  # a guard against a variable that the platform sets
            raise Jump(name)
        if (outcome := builtins.run(self, name, words[1:])) is not None:
            return outcome
        if name == "eval":
            return self._nested(Source(" ".join(arguments), self.line))
        if name in ("source", ".") and arguments and (script := self._script(arguments[0])):
            return self._catch(("return",), lambda: self._nested(script))
        for index, word in enumerate(words[:-1]):
            if os.path.basename(word.text) in ("bash", "sh") and self._child_shell(words[index + 1 :]):
                return True
        if self.wanted(words):
            self.allowance.spend(self.line, 200 * len(self.state.variables))
            env = self.state.environment()
            local = {k: v[0] for k, v in self.state.variables.items() if len(v) == 1 and k not in env}
            self.commands.append(Command(words, env, local, self._undecided))
            return True
        return f"$({os.path.basename(name)}...)"

    def _call(self, words: list[Word]) -> Outcome:
        source, body = self.functions[words[0].text]
        self.locals.append(ShellState({"@": self.state.variables["@"]}, {"@"}))
        self.state.variables["@"] = tuple(words[1:])
        try:
            return self._catch(("return",), lambda: self._nested(source, body))
        finally:
            builtins.restore(self.state, self.locals.pop())

    def _child_shell(self, words: list[Word]) -> bool:
        options = next((index for index, word in enumerate(words) if not word.text.startswith("-")), len(words))
        if options == len(words):
            return False
        inline = any("c" in word.text for word in words[:options] if not word.text.startswith("--"))
        source = Source(words[options].text, self.line) if inline else self._script(words[options].text)
        if source is not None:
            env = self.state.environment()
            variables = {name: (word,) for name, word in env.items()} | {"@": tuple(words[options + 1 + inline :])}
            self._apart(ShellState(variables, set(env)), lambda: self._nested(source))
        return source is not None

    def _script(self, name: str) -> Source | None:
        """Another of the user's scripts, if it lies beside this one."""
        path = self.folder / os.path.basename(name)
        if not (os.path.isfile(path) and path.suffix in (".sh", ".bash", ".env")):
            return None
        text = read_text(path)
        self.allowance.spend(self.line, 20 * len(text))
        return Source(text)

    def _nested(self, source: Source, node: Node | None = None) -> Outcome:
        outer, self.source = self.source, source
        try:
            return self._block(source.root.named_children if node is None else [node])
        finally:
            self.source = outer

    def _apart(self, state: ShellState, run: Callable[[], Outcome]) -> Outcome:
        outer, self.state = self.state, state
        try:
            return self._catch(("exit",), run)
        finally:
            self.state = outer

    def _catch(self, jumps: tuple[str, ...], run: Callable[[], Outcome | None]) -> Outcome:
        try:
            outcome = run()
        except Jump as jump:
            if str(jump) not in jumps:
                raise
            return "$(return...)"
        return True if outcome is None else outcome
