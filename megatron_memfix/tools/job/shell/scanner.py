"""Reads bash's words: quotes, escapes and the forms of `$`. The parser builds statements on it."""

import bisect
import re
from abc import ABC, abstractmethod
from functools import cache

from megatron_memfix.rules.errors import InputError
from megatron_memfix.tools.job.shell.syntax import (
    Block,
    Calculation,
    Opaque,
    Parameter,
    Part,
    Parts,
    Substitution,
    Text,
    Token,
)

WORD_ENDS = " \t\n;&|<>()"
# Examples write `<your_path>` for a value to fill in. Bash would find no file name after its `>`.
PLACEHOLDER = re.compile(r"<[A-Za-z_][\w ./-]{0,80}>(?=[ \t]*(?:\\?\n|\Z|--))")
_NAME = re.compile(r"[A-Za-z_]\w*|[\d@*#?$!-]", re.ASCII)
_BRACED_NAME = re.compile(r"([#!](?=[\w@*]))?([A-Za-z_]\w*|\d+|[@*#?$!-])", re.ASCII)
_OPERATOR = re.compile(r":?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:")
_ANSI_STRING = re.compile(r"\$'((?:[^'\\]|\\.)*)'", re.DOTALL)
_BACKTICKS = re.compile(r"`((?:[^`\\]|\\.)*)`", re.DOTALL)
_PATTERN_LIST = re.compile(r"\([^()\n]*\)")
_PASTED_BACKSLASH = re.compile(r"\\[ \t]+\n(?=\s*--)")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}


class SyntaxFault(InputError):
    def __init__(self, line: int) -> None:
        super().__init__(f"line {line}: bash cannot parse this. Check its quotes, brackets and backslashes.")
        self.line = line


def unescape(text: str) -> str | None:
    """As `$'...'`, `printf` and `tr` do. None if it has an escape that is not followed here."""
    try:
        return re.sub(r"\\(.)", lambda found: _ESCAPES[found[1]], text, flags=re.DOTALL)
    except KeyError:
        return None


@cache
def _plain_run(ends: str) -> re.Pattern[str]:
    return re.compile(f"[^{re.escape(ends)}\\\\$`'\"]+")


class Scanner(ABC):
    def __init__(self, text: str, first_line: int) -> None:
        self.text, self.at, self.first_line = text, 0, first_line
        self.damaged: list[int] = []  # the lines at which bash itself would cut a command short
        self._line_ends = [found.start() for found in re.finditer("\n", text)]

    @abstractmethod
    def substitution(self) -> Block:
        """The statements up to a closing parenthesis, which is passed too."""

    @abstractmethod
    def statements_in(self, text: str) -> Block: ...

    @property
    def line(self) -> int:
        return self.first_line + bisect.bisect_left(self._line_ends, self.at)

    def sees(self, *texts: str) -> bool:
        return self.text.startswith(texts, self.at)

    def take(self, text: str) -> bool:
        found = self.sees(text)
        self.at += len(text) * found
        return found

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def close(self, text: str, opened_on: int) -> None:
        if not self.take(text):
            raise SyntaxFault(opened_on)

    def token(self) -> Token:
        line, start = self.line, self.at
        if self.take("<(") or self.take(">("):
            body = self.substitution()
            return Token((Opaque("<(...)", True),), line, body if self.text[start] == "<" else None)
        parts = self.parts(WORD_ENDS)
        while self.at > start and self.text[self.at - 1] in "@!+*?" and self.match(_PATTERN_LIST):
            parts = (Opaque("@(...)", True), *self.parts(WORD_ENDS))
        if self.at == start:
            raise SyntaxFault(line)
        return Token(parts, line)

    def parts(self, ends: str, quoted: bool = False, nesting: str = "") -> Parts:
        """Up to one of `ends`. Between the two brackets of `nesting`, none of them counts."""
        parts: list[Part] = []
        plain, depth = _plain_run(ends + nesting), 0
        while self.at < len(self.text) and ((character := self.text[self.at]) not in ends or depth):
            if run := self.match(plain):
                parts.append(Text(run[0], quoted))
            elif character == "\\":
                if " " in ends and _PASTED_BACKSLASH.match(self.text, self.at):
                    break
                parts += self._escape(quoted, ends)
            elif character == "$":
                parts += self._dollar(quoted)
            elif character == "`":
                parts.append(self._backticks(quoted))
            elif character == '"' and ends:  # A here document has no ends, and no quotes.
                parts += self._double_quotes()
            elif character == "'" and not quoted:
                parts.append(self._single_quotes())
            else:
                depth += (character == nesting[:1]) - (character == nesting[1:])
                parts.append(Text(character, quoted))
                self.at += 1
        if ends == WORD_ENDS and (found := self.match(PLACEHOLDER)):
            parts.append(Opaque(found[0], True))
        return tuple(parts)

    def arithmetic(self, ends: str = ")") -> Parts:
        return self.parts(ends, quoted=True, nesting="()")

    def index(self) -> Parts | None:
        if not self.take("["):
            return None
        line, parts = self.line, self.parts("]", nesting="[]")
        self.close("]", line)
        return parts

    def _escape(self, quoted: bool, ends: str) -> list[Part]:
        escaped = self.text[self.at + 1 : self.at + 2]
        self.at += 1 + len(escaped)
        if escaped in ("\n", ""):
            return []
        return [Text(escaped if not quoted or escaped in "$`\\" + ends + '"' * bool(ends) else "\\" + escaped, True)]

    def _single_quotes(self) -> Text:
        end = self.text.find("'", self.at + 1)
        if end < 0:
            raise SyntaxFault(self.line)
        text, self.at = self.text[self.at + 1 : end], end + 1
        return Text(text, True)

    def _double_quotes(self) -> Parts:
        line = self.line
        self.at += 1
        parts = self.parts('"', quoted=True)
        self.close('"', line)
        return parts or (Text("", True),)

    def _backticks(self, quoted: bool) -> Substitution:
        if not (found := self.match(_BACKTICKS)):
            raise SyntaxFault(self.line)
        return Substitution(self.statements_in(re.sub(r"\\([$`\\])", r"\1", found[1])), quoted)

    def _dollar(self, quoted: bool) -> Parts:
        line = self.line
        if not quoted and (found := self.match(_ANSI_STRING)):
            text = unescape(found[1])
            return (Opaque("$'...'", True) if text is None else Text(text, True),)
        self.at += 1
        if self.take("(("):
            expression = self.arithmetic()
            self.close("))", line)
            return (Calculation(expression, quoted),)
        if self.take("("):
            return (Substitution(self.substitution(), quoted),)
        if (index := self.index()) is not None:
            return (Calculation(index, quoted),)
        if self.take("{"):
            part = self._braced(quoted)
            self.close("}", line)
            return (part,)
        if name := self.match(_NAME):
            return (Parameter(name[0], quoted),)
        return () if self.sees('"') and not quoted else (Text("$", quoted),)

    def _braced(self, quoted: bool) -> Part:
        start, name = self.at, self.match(_BRACED_NAME)
        index, found = self.index(), self.match(_OPERATOR)
        operator = found[0] if found else ""
        if not name or not (operator or self.sees("}")):
            self.parts("}")
            return Opaque("${" + self.text[start : min(self.at, start + 40)] + "}", quoted)
        separator = operator[0] if operator == ":" or operator.startswith("/") else ""
        is_value = operator.endswith(("-", "=", "+", "?"))  # A pattern keeps its meaning inside double quotes.
        operands = [self.parts("}" + separator, quoted and is_value)]
        if separator and self.take(separator):
            operands.append(self.parts("}"))
        return Parameter(name[2], quoted, name[1] or "", index, operator, tuple(operands))
