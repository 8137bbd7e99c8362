"""Bash's word expansion: quotes, variables, arrays, arithmetic, and the few substitutions that need no process."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from tree_sitter import Node

from megatron_memfix.rules.errors import InputError
from megatron_memfix.tools.job.launch import Word, hole, holes, readable
from megatron_memfix.tools.job.shell.arithmetic import Arithmetic, Unknown
from megatron_memfix.tools.job.shell.source import Source
from megatron_memfix.tools.job.shell.state import Allowance, ShellState, Value

LONGEST_RANGE = 1024
LONGEST_TRIMMED = 4096
_EXPANSIONS = ("simple_expansion", "expansion", "arithmetic_expansion", "command_substitution")
_PARAMETER = re.compile(r"\s*\$\{?([#!](?=[\w@*]))?(\w+|.)(?:\[([^]]*)\])?(:?[-=+?]|##?|%%?|//?|\^\^|,,|:)?", re.ASCII)
_ESCAPE = {False: re.compile(r"\\(?:\n|(.))"), True: re.compile(r'\\(?:\n|([$`"\\]))')}


@dataclass(frozen=True)
class Piece:
    word: Word
    splits: bool = False  # at white space, being an unquoted expansion
    starts_word: bool = False  # as each later element of an array does


class Expander:
    def __init__(self, source: Source, state: ShellState, allowance: Allowance) -> None:
        self.source, self.state, self.allowance = source, state, allowance
        self.unset: dict[str, int] = {}  # the variables that were read without being set, and where first
        self.locals: list[ShellState] = []  # for each running function, what `local` has hidden
        self.line = 1

    def words(self, nodes: Iterable[Node]) -> list[Word]:
        words: list[Word] = []
        for node in nodes:
            is_open = False
            for piece in self._pieces(node, quoted=False):
                is_open &= not piece.starts_word
                for index, text in enumerate(re.split(r"\s+", piece.word.text) if piece.splits else [piece.word.text]):
                    is_open &= index == 0
                    self.allowance.spend(self.line)
                    if is_open:
                        last = words[-1]
                        words[-1] = Word(last.text + text, last.line, last.undecided or piece.word.undecided)
                    elif text or not piece.splits:
                        words.append(replace(piece.word, text=text))
                        is_open = True
        return words

    def word(self, node: Node) -> Word:
        """One word, unsplit, as on the right of an assignment."""
        pieces = list(self._pieces(node, quoted=False))
        return Word(_joined(pieces), self.source.line(node), any(piece.word.undecided for piece in pieces))

    def inside(self, node: Node, start: int, end: int) -> str:
        return _joined(self._span(node, start, end, quoted=True))

    def calculate(self, text: str) -> str:
        """The value of an arithmetic expression, or a hole."""
        try:
            return str(self._evaluate(text))
        except Unknown as unknown:
            return unknown.hole
        except (ArithmeticError, RecursionError) as error:
            cause = "refers to itself or nests too deeply" if isinstance(error, RecursionError) else error
            raise InputError(f"line {self.line}: $(({readable(text).strip()[:80]})) {cause}. Correct it.") from None

    def lookup(self, name: str) -> Value | None:
        arguments = self.state.variables.get("@", ())
        if name.isdecimal() and name != "0":
            value = arguments[int(name[:9]) - 1 : int(name[:9])] or None
        elif name in ("#", "*"):
            value = (Word(str(len(arguments))),) if name == "#" else arguments
        else:
            value = self.state.variables.get(name)
        if value is None:
            self.unset.setdefault(name, self.line)
        return value

    def _evaluate(self, text: str) -> int:
        def read(name: str) -> int:
            value = self.lookup(name)
            return self._evaluate(hole(name) if value is None else value[0].text if value else "")

        self.allowance.spend(self.line, 20 * len(text))
        return Arithmetic(text, read, lambda name, value: self.state.assign(name, (Word(value, self.line),))).value()

    def _pieces(self, node: Node, quoted: bool) -> Iterator[Piece]:
        self.line = line = self.source.line(node)
        text = self.source.text(node)
        if node.type in _EXPANSIONS:
            for index, word in enumerate(self._expand(node, text)):
                self.allowance.spend(line, len(word.text))
                yield Piece(word, splits=not quoted, starts_word=index > 0)
        elif node.type == "string":
            pieces = list(self._span(node, node.start_byte + text.index('"') + 1, node.end_byte - 1, quoted=True))
            yield from pieces or ([] if "@" in text else [Piece(Word("", line))])
        elif node.type in ("raw_string", "ansi_c_string") and not quoted:
            yield Piece(Word(text.removeprefix("$")[1:-1], line))
        elif node.type == "brace_expression":
            numbers = _sequence(text[1:-1].split(".."))
            yield from (Piece(Word(number, line), starts_word=True) for number in numbers)
        else:
            yield from self._span(node, node.start_byte, node.end_byte, quoted)

    def _span(self, node: Node, start: int, end: int, quoted: bool) -> Iterator[Piece]:
        """Expands the children that lie between two offsets, and takes the text around them as it stands."""
        children = [child for child in node.named_children if start <= child.start_byte and child.end_byte <= end]
        for child in (*children, None):
            if literal := self.source.between(start, end if child is None else child.start_byte):
                self.allowance.spend(self.line, len(literal))
                yield Piece(Word(_ESCAPE[quoted].sub(r"\1", literal), self.source.line(node)))
            if child is not None:
                yield from self._pieces(child, quoted)
                start = child.end_byte

    def _expand(self, node: Node, text: str) -> Value:
        line = self.source.line(node)
        if node.type == "command_substitution" and not text.lstrip().startswith("$(("):
            return (Word(self._substitute(node), line),)
        if node.type in ("arithmetic_expansion", "command_substitution"):
            expression = self.inside(node, node.children[0].end_byte, node.children[-1].start_byte)
            return (Word(self.calculate(expression), line),)
        match = _PARAMETER.match(text)
        if match is None:
            return (Word(text, line),)
        prefix, name, index, operator = match.groups(default="")
        value = self._select(name, index)
        if prefix == "!":
            value = self.lookup(value[0].text) if value else None
        elif prefix == "#" and not (value and holes(value[0].text)):
            is_list = index in ("@", "*") or name in "@*"
            value = (Word(str(len(value or ()) if is_list else len(value[0].text if value else "")), line),)
        if operator:
            start = node.start_byte + len(match[0].encode())
            value = self._operate(name, value, operator, node, start)
        return (Word(hole(name), line),) if value is None else value

    def _select(self, name: str, index: str) -> Value | None:
        value = self.lookup(name)
        if value is None or index in ("@", "*") or name in "@*":
            return value
        position = self.calculate(re.sub(r"[${}\"']", "", index)) if index else "0"
        if holes(position):
            return (Word(position, self.line),)
        return tuple(replace(word, line=self.line) for word in value[int(position) :][:1])

    def _operate(self, name: str, value: Value | None, operator: str, node: Node, start: int) -> Value | None:
        line, end = self.source.line(node), node.end_byte - 1
        text = " ".join(word.text for word in value or ())
        is_set = bool(text) if operator[0] == ":" else value is not None
        if operator[-1] == "?" or (operator[-1] in "-=" and is_set) or (operator[-1] not in "-=+" and value is None):
            return value
        if operator[-1] == "+" and (not is_set or holes(text)):
            return value if is_set else ()
        operand = _joined(self._span(node, start, end, quoted=False))
        if operator[-1] in "-=+":
            if operator[-1] == "=":
                self.state.assign(name, (Word(operand, line),))
            return (Word(operand, line),)
        if holes(text + operand):
            return (Word(hole(holes(text + operand)[0]), line),)
        if operator != ":":
            self.allowance.spend(line, len(text) * (len(operand) + 1))
            return (Word(_edit(text, operator, operand), line),)
        bounds = [self.calculate(part) for part in operand.split(":")[:2]]
        if any(map(holes, bounds)):
            return None
        first, count = int(bounds[0]), int(bounds[1]) if bounds[1:] else None
        if name in "@*" or len(value or ()) > 1:
            return (value or ())[max(first - (name in "@*"), 0) :][:count]
        return (Word(text[first:][:count], line),)

    def _substitute(self, node: Node) -> str:
        statements = node.named_children
        while len(statements) == 1 and statements[0].type == "redirected_statement":
            statements = statements[0].named_children[:1]
        if len(statements) == 1 and statements[0].type == "command":
            match [word.text for word in self.words(statements[0].named_children)]:
                case ["which", program] | ["command", "-v", program] | ["realpath", program]:
                    return program
                case ["echo", *words]:
                    return " ".join(words)
                case ["expr", *words] if all(re.fullmatch(r"[-+*/%()]|\d+", word) or holes(word) for word in words):
                    return self.calculate(" ".join(words))
                case ["seq", *bounds]:
                    return " ".join(_sequence(["1", *bounds] if len(bounds) == 1 else bounds))
                case ["dirname", path] if not holes(path):
                    return posixpath.dirname(path) or "."
                case ["basename", path] if not holes(path):
                    return posixpath.basename(path.rstrip("/"))
        first_word = re.search(r"[\w./-]+", self.source.text(node))
        return hole(f"$({first_word[0] if first_word else ''}...)")


def _joined(pieces: Iterable[Piece]) -> str:
    return "".join(" " * piece.starts_word + piece.word.text for piece in pieces)


def _sequence(bounds: list[str]) -> list[str]:
    if len(bounds) == 2 and all(bound.isdecimal() and len(bound) < 19 for bound in bounds):
        numbers = range(int(bounds[0]), int(bounds[1]) + 1)
        if len(numbers) <= LONGEST_RANGE:
            return [str(number) for number in numbers]
    return [hole("$(seq...)")]


def _edit(text: str, operator: str, operand: str) -> str:
    if operator in ("^^", ",,"):
        return text.upper() if operator == "^^" else text.lower()
    if operator[0] == "/":
        old, _, new = operand.partition("/")
        if len(text) > LONGEST_TRIMMED or "*" in old or "?" in old or "[^" in old:
            return hole("$(pattern...)")
        pattern = old if re.fullmatch(r"\[[\w,. ]+\]", old) else re.escape(old)
        return re.sub(pattern, lambda _: new, text, count=0 if operator == "//" else 1) if old else text
    if len(text) > LONGEST_TRIMMED:
        return hole("$(pattern...)")
    lengths = range(len(text) + 1) if len(operator) == 1 else range(len(text), -1, -1)
    if operator[0] == "#":
        return next((text[n:] for n in lengths if fnmatchcase(text[:n], operand)), text)
    return next((text[: len(text) - n] for n in lengths if fnmatchcase(text[len(text) - n :], operand)), text)
