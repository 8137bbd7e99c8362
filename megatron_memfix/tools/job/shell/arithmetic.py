"""Bash's integer arithmetic."""

import operator
import re
from collections.abc import Callable

from megatron_memfix.tools.job.launch import HOLE, cause_of

LARGEST = 2**63 - 1
NOT_FOLLOWED = "is not whole-number arithmetic that memfix follows"
ASSIGNED = re.compile(r"\b(\w+)(?:\[[^][]*\])?\s*(?:(?:<<|>>|[-+*/%&|^])?=(?!=)|\+\+|--)|(?:\+\+|--)\s*(\w+)")
_TOKEN = re.compile(rf"(?:[\w#]|{HOLE.pattern})+|\*\*|\+\+|--|<<|>>|&&|\|\||[-+*/%<>=!]=|\S")


class Unknown(Exception):
    """The result depends on a value that only the platform knows."""

    def __init__(self, text: str) -> None:
        self.cause = cause_of(text)


def _divide(left: int, right: int) -> int:
    if right == 0:
        raise ArithmeticError("divides by zero")
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise ArithmeticError("has a negative exponent")
    return base ** min(exponent, 64 + exponent % 2)  # anything larger overflows just the same


_LEVELS: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda a, b: a * _power(2, b), ">>": lambda a, b: a // _power(2, b)},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divide, "%": lambda a, b: a - b * _divide(a, b)},
    {"**": _power},
]
_BINARY = {symbol: (level, apply) for level, row in enumerate(_LEVELS) for symbol, apply in row.items()}
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": int, "!": operator.not_, "~": operator.invert}

Thunk = Callable[[], int]


class Arithmetic:
    """Raises Unknown, or ArithmeticError with the rest of a sentence that starts with the expression."""

    def __init__(self, text: str, read: Callable[[str, int], int], write: Callable[[str, int], None]) -> None:
        self._tokens = ["", *reversed([token[0] for token in _TOKEN.finditer(text)])]
        self._read, self._write = read, write

    def value(self) -> int:
        result = self._expression()() if self._tokens[-1] else 0
        while self._take(","):
            result = self._expression()()
        self._expect("")
        return result

    def _take(self, *symbols: str) -> str:
        return self._tokens.pop() if self._tokens[-1] in symbols else ""

    def _expect(self, symbol: str) -> None:
        if self._tokens[-1] != symbol:
            raise ArithmeticError(NOT_FOLLOWED)
        self._take(symbol or " ")

    def _expression(self) -> Thunk:
        """Parsing gives functions, so that the side of `?:` that is not taken is never evaluated."""
        if self._tokens[-1].isidentifier() and self._tokens[-2] in ("=", "+=", "-=", "*=", "/=", "%="):
            name, symbol, right = self._tokens.pop(), self._tokens.pop()[:-1], self._expression()
            result = _combine(symbol, lambda: self._read(name, 0), right) if symbol else right
            return lambda: self._assign(name, result)
        condition = self._binary(0)
        if not self._take("?"):
            return condition
        first = self._expression()
        self._expect(":")
        second = self._expression()
        return lambda: first() if condition() else second()

    def _binary(self, lowest: int) -> Thunk:
        left = self._operand()
        while self._tokens[-1] in _BINARY and _BINARY[self._tokens[-1]][0] >= lowest:
            symbol = self._tokens.pop()
            left = _combine(symbol, left, self._binary(_BINARY[symbol][0] + (symbol != "**")))
        return left

    def _operand(self) -> Thunk:
        if self._take("("):
            inner = self._expression()
            self._expect(")")
            return inner
        if symbol := self._take(*_UNARY):
            operand = self._operand()
            return lambda: int(_UNARY[symbol](operand()))
        before = self._take("++", "--")
        token = self._tokens.pop() if self._tokens[-1] else ""
        if not token.isidentifier():
            return lambda: _number(token)
        if self._take("["):
            position = self._expression()
            self._expect("]")
            return lambda: self._read(token, position())
        if not (step := {"++": 1, "--": -1}.get(before or self._take("++", "--"))):
            return lambda: self._read(token, 0)
        return lambda: self._assign(token, lambda: self._read(token, 0) + step) - (0 if before else step)

    def _assign(self, name: str, result: Thunk) -> int:
        self._write(name, value := result())
        return value


def _combine(symbol: str, left: Thunk, right: Thunk) -> Thunk:
    def apply() -> int:
        first = left()
        decided = symbol in ("&&", "||") and bool(first) == (symbol == "||")
        return _checked(int(_BINARY[symbol][1](first, 0 if decided else right())))

    return apply


def _number(token: str) -> int:
    if cause_of(token):
        raise Unknown(token)
    base, _, digits = token[:80].rpartition("#")
    try:
        return _checked(int(digits, int(base) if base else 16 if token[:2] == "0x" else 8 if token[:1] == "0" else 10))
    except ValueError:
        raise ArithmeticError(NOT_FOLLOWED) from None


def _checked(value: int) -> int:
    if abs(value) > LARGEST:
        raise ArithmeticError("overflows 64 bits")
    return value
