"""Bash's word expansion: quotes, variables, arrays, arithmetic, substitutions and splitting."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from megatron_memfix.tools.job.launch import Word, cause_of, hole, is_hole, readable, unset_hole, without_unset
from megatron_memfix.tools.job.shell import arithmetic, braces, patterns
from megatron_memfix.tools.job.shell.state import ARGUMENTS, UNREAD, Allowance, ShellState, Value, unknown
from megatron_memfix.tools.job.shell.syntax import Block, Calculation, Parameter, Parts, Substitution, Text, Token

USUAL_IFS = " \t\n"
SET_BY_BASH = re.compile(r"[$!-]|_|RANDOM|SECONDS|LINENO|HOSTNAME|E?UID|PPID|OSTYPE|FUNCNAME|PIPESTATUS|BASH\w*")


@dataclass(frozen=True)
class Piece:
    word: Word
    quoted: bool
    splits: bool = False  # at IFS, being an unquoted expansion
    starts_word: bool = False  # as each later element of an array does


@lru_cache(maxsize=16)
def delimiter(ifs: str) -> re.Pattern[str]:
    """White space in IFS only separates fields. Any other character of it ends one, even an empty one."""
    soft, hard = ("".join(c for c in ifs if (c in USUAL_IFS) == is_soft) for is_soft in (True, False))
    soft, hard = (f"[{re.escape(characters)}]" if characters else r"[^\s\S]" for characters in (soft, hard))
    return re.compile(f"({soft}*{hard}{soft}*|{soft}+)")


class Expander(ABC):
    def __init__(self, allowance: Allowance) -> None:
        self.allowance, self.line = allowance, 1
        self.unset: dict[str, int] = {}  # the variables that were read without being set, and where first
        self.last_unset: list[str] = []  # the same, each time
        self.in_function = False

    @property
    @abstractmethod
    def state(self) -> ShellState: ...

    @abstractmethod
    def output_of(self, block: Block) -> str: ...

    def not_followed(self, spelling: str) -> str:
        """The cause for a hole."""
        return f"`{readable(spelling)[:60]}` on line {self.line}, which memfix does not follow"

    def words(self, tokens: Iterable[Token], lists_files: bool = False) -> list[Word]:
        """A command's wildcards are left as they are. Where their count could matter, they are unknown."""
        words = []
        for token in tokens:
            self.line = token.line
            for parts in braces.expand(token.parts, lambda steps: self.allowance.spend(self.line, steps / 2)):
                pieces = list(self._pieces(self._home(parts)))
                if lists_files and any(not each.quoted and re.search("[*?]", each.word.text) for each in pieces):
                    words.append(Word(hole(self.not_followed(_joined(pieces))), token.line, loose=True))
                else:
                    words += self._fields(pieces)
        return words

    def word(self, token: Token) -> Word:
        """One word, unsplit, as on the right of an assignment."""
        self.line = token.line
        pieces = list(self._pieces(self._home(token.parts)))
        return Word(self._text_of(pieces), token.line, any(piece.word.undecided for piece in pieces))

    def text(self, parts: Parts) -> str:
        return self._text_of(list(self._pieces(parts)))

    def pattern(self, parts: Parts, escape: Callable[[str], str] = patterns.escape) -> str:
        return "".join(escape(each.word.text) if each.quoted else each.word.text for each in self._pieces(parts))

    def calculate(self, text: str) -> str:
        """The value of an arithmetic expression, or a hole."""
        try:
            return str(self._evaluate(text))
        except arithmetic.Unknown as error:
            cause = error.cause
        except (ArithmeticError, RecursionError) as error:
            fault = "refers to itself or nests too deeply" if isinstance(error, RecursionError) else error
            cause = f"`$(({readable(text).strip()[:60]}))` on line {self.line}, which {fault}"
        for assigned in arithmetic.ASSIGNED.finditer(text):
            self.state.assign(assigned[1] or assigned[2], unknown(cause, self.line))
        return hole(cause)

    def lookup(self, name: str, position: int = 0) -> Word | None:
        """A scalar or one element. None if it is not set."""
        if name.isdecimal() and name != "0":
            name, position = ARGUMENTS, int(name[:9]) - 1
        value = self.elements(name)
        self.allowance.spend(self.line, min(abs(position), len(value)) / 200)
        before = value[: position + 1] if position >= 0 else value[position:]
        if loose := next((word for word in before if word.loose), None):
            return replace(loose, text=hole(cause_of(loose.text)))
        return value[position] if -len(value) <= position < len(value) else None

    def elements(self, name: str) -> Value:
        name = ARGUMENTS if name == "*" else name
        if name == "#":
            return (self._count(self.elements(ARGUMENTS)),)
        if (value := self.state.get(name).value) is not None:
            return value
        if SET_BY_BASH.fullmatch(name):
            return (Word(hole(self.not_followed("$" + name))),)
        if name.isidentifier() and not self.state.get(UNREAD).value:
            self.unset.setdefault(name, self.line)
            self.last_unset.append(name)
        return self.state.get(UNREAD).value or ()

    def _count(self, value: Value) -> Word:
        loose = next((word for word in value if word.loose), None)
        self.allowance.spend(self.line, len(value) / 200)
        return Word(hole(cause_of(loose.text)) if loose else str(len(value)))

    def _missing(self, name: str) -> str:
        """What a variable that is not set expands to. The platform may set one that the script never touched."""
        if name.isdecimal() and not self.in_function:
            self.unset.setdefault(name, self.line)
            self.last_unset.append(name)
            return unset_hole(name)
        return unset_hole(name) if name.isidentifier() and self.state.get(name).value is None else ""

    def _evaluate(self, text: str) -> int:
        def read(name: str, position: int) -> int:
            if "A" in self.state.get(name).attributes:
                raise ArithmeticError(arithmetic.NOT_FOLLOWED)
            word = self.lookup(name, position)
            return self._evaluate(word.text if word else self._missing(name))

        self.allowance.spend(self.line, len(text) / 8)
        return arithmetic.Arithmetic(
            text, read, lambda name, value: self.state.assign(name, (Word(str(value), self.line),))
        ).value()

    def _home(self, parts: Parts) -> Parts:
        first = parts[0] if parts else None
        if isinstance(first, Text) and not first.quoted and (first.text + "/").startswith("~/"):
            return (Parameter("HOME", True), Text(first.text[1:], False), *parts[1:])
        return parts

    def _text_of(self, pieces: list[Piece]) -> str:
        self.allowance.spend(self.line, 0, sum(len(piece.word.text) for piece in pieces))
        return _joined(pieces)

    def _fields(self, pieces: list[Piece]) -> list[Word]:
        fields: list[list[Word]] = []
        is_open, ifs = False, self.state.text("IFS", USUAL_IFS)
        self.allowance.spend(self.line, 0, sum(len(piece.word.text) for piece in pieces))
        for piece in pieces:
            is_open &= not piece.starts_word
            word = piece.word
            if piece.splits:
                word = Word(hole(cause_of(ifs)), word.line, True) if cause_of(ifs) else word
                self.allowance.spend(self.line, len(word.text) / 50)
            for index, text in enumerate(delimiter(ifs).split(word.text) if piece.splits else [word.text]):
                if index % 2:
                    fields += [[replace(word, text="")]] * (not is_open and bool(text.strip(USUAL_IFS)))
                    is_open = False
                elif text or not piece.splits:
                    self.allowance.spend(self.line, 0.5)
                    fields += [] if is_open else [[]]
                    is_hollow = bool(cause_of(text))
                    loose = is_hollow and (word.loose or piece.splits)
                    fields[-1].append(Word(text, word.line, word.undecided and is_hollow, loose))
                    is_open = True
        return [field[0] if len(field) == 1 else _glued(field) for field in fields]

    def _pieces(self, parts: Parts, in_operand: bool = False) -> Iterator[Piece]:
        line = self.line
        for part in parts:
            self.allowance.spend(line, 0.25)
            if isinstance(part, Text):
                yield Piece(Word(part.text, line), part.quoted, splits=in_operand and not part.quoted)
            elif isinstance(part, Parameter):
                yield from self._parameter(part)
            else:
                if isinstance(part, Substitution):
                    text = self.output_of(part.body).rstrip("\n")
                elif isinstance(part, Calculation):
                    text = self.calculate(self.text(part.expression))
                else:
                    text = hole(self.not_followed(part.spelling))
                self.line = line
                yield Piece(Word(text, line), part.quoted, splits=not part.quoted)

    def _parameter(self, part: Parameter) -> Iterator[Piece]:
        name, operator, index = part.name, part.operator, None if part.index is None else self.text(part.index)
        if part.prefix == "!" and index is None:
            name = self.text((Parameter(name, True),))
        spread = name if name in ("@", "*") else index if index in ("@", "*") else ""
        if re.fullmatch(r"\w+|[@*#?$!-]", name):
            value = self._select(name, index, spread, part.prefix)
        else:
            value = unknown(cause_of(name) or self.not_followed("${!" + part.name + "}"), self.line)
        if operator.endswith(("-", "=", "+")):
            here = without_unset(" ".join(word.text for word in value))
            is_set = bool(here) if operator[0] == ":" else bool(value)
            if (cause := cause_of(here)) and (is_hole(here) if operator[0] == ":" else value[0].undecided):
                value = (replace(value[0], text=hole(cause)),)
            elif is_set == (operator[-1] == "+"):
                pieces = list(self._pieces(part.operands[0], in_operand=True))
                if operator[-1] == "=":
                    self.state.assign(name, (Word(self._text_of(pieces), self.line),))
                yield from pieces or [Piece(Word("", self.line), True)] * part.quoted
                return
            elif operator[-1] == "+":
                value = () if spread else (Word("", self.line),)
        value = value or (() if spread else (Word(self._missing(name), self.line),))
        if operator and not operator.endswith(("-", "=", "+", "?")):
            value = self._slice(part, value, spread) if operator == ":" else tuple(self._edit(part, value))
        if spread == "*" and part.quoted:
            joint = self.state.text("IFS", " ")
            text = (joint if cause_of(joint) else joint[:1]).join(word.text for word in value)
            value = (Word(text, self.line, any(word.undecided for word in value)),)
        for number, word in enumerate(value):
            self.allowance.spend(self.line, 0.1)
            yield Piece(word, part.quoted, splits=not part.quoted, starts_word=number > 0)

    def _select(self, name: str, index: str | None, spread: str, prefix: str) -> Value:
        variable = self.state.get(name)
        if spread:
            value = self.elements(name)
            if prefix == "#":
                return (self._count(value),)
            if len(variable.keys) > 1:  # Bash orders them by a hash.
                return unknown(self.not_followed(f"${{{prefix}{name}[@]}}"), self.line)
            if prefix == "!" and index and not any(word.loose for word in value):
                return tuple(Word(str(key), self.line) for key in variable.keys or range(len(value)))
            return value
        key = "0" if index is None else index if "A" in variable.attributes else self.calculate(index)
        if cause := cause_of(key):
            return unknown(cause, self.line)
        if variable.keys:
            self.allowance.spend(self.line, len(variable.keys) / 200)
            word = self.lookup(name, variable.keys.index(key)) if key in variable.keys else None
        else:
            word = self.lookup(name, 0 if "A" in variable.attributes else int(key))
        if prefix == "#":
            text = without_unset(word.text if word else "")
            return (Word(hole(cause_of(text)) if cause_of(text) else str(len(text)), self.line),)
        return (replace(word, line=self.line, loose=False),) if word else ()

    def _slice(self, part: Parameter, value: Value, spread: str) -> Value:
        bounds = [self.calculate(self.text(operand)) for operand in part.operands]
        unsure = [word.text for word in value if word.loose or not spread]
        if cause := cause_of("".join([*bounds, *unsure])):
            return unknown(cause, self.line)
        first, count = int(bounds[0]), int(bounds[1]) if bounds[1:] else None
        if not spread:
            text = value[0].text
            return (Word(text[first:][:count] if first >= -len(text) else "", self.line),)
        value = (*self.elements("0"), *value) if part.name in ("@", "*") else value
        return value[first:][:count] if first >= -len(value) else ()

    def _edit(self, part: Parameter, value: Value) -> Iterator[Word]:
        operator, written = part.operator, self.pattern(part.operands[0])
        pattern, new = patterns.for_fnmatch(written), self.text(part.operands[1]) if part.operands[1:] else ""
        for word in value:
            text, edited = word.text, None
            if cause := cause_of(text + written):
                yield replace(word, text=hole(cause))
                continue
            if operator[0] in "^,":
                edited = None if written else patterns.change_case(text, operator)
            elif pattern is not None and "&" not in new:
                is_literal = operator in ("/", "//") and not patterns.has_wildcard(pattern)
                tries = 0 if is_literal else len(text) ** (2 if operator in ("/", "//") else 1)
                self.allowance.spend(self.line, tries * (1 + len(text) / 200) / 50, len(text) * (1 + len(new)))
                if operator[0] == "/":
                    edited = patterns.substitute(text, operator, pattern, new)
                else:
                    edited = patterns.trim(text, operator, pattern)
            spelling = f"${{{part.name}{operator}...}}"
            yield replace(word, text=hole(self.not_followed(spelling)) if edited is None else edited)


def _joined(pieces: Iterable[Piece]) -> str:
    return "".join(" " * piece.starts_word + piece.word.text for piece in pieces)


def _glued(words: list[Word]) -> Word:
    text = "".join(word.text for word in words)
    return Word(text, words[0].line, any(word.undecided for word in words), any(word.loose for word in words))
