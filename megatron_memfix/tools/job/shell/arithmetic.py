"""Bash's integer arithmetic. The grammar's own tree gets some precedences wrong, so this reads the text."""

import operator
import re
from collections.abc import Callable

from megatron_memfix.tools.job.launch import hole, holes

LARGEST = 2**63 - 1
_TOKEN = re.compile(r"\w+|\*\*|\+\+|--|<<|>>|&&|\|\||[-+*/%<>=!]=|\S")


class Unknown(Exception):
    """The result depends on a value that only the platform knows."""

    def __init__(self, text: str) -> None:
        self.hole = hole(holes(text)[0])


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

    def __init__(self, text: str, read: Callable[[str], int], write: Callable[[str, str], None]) -> None:
        if holes(text):
            raise Unknown(text)
        self._tokens = ["", *reversed(_TOKEN.findall(text))]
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
            raise ArithmeticError("is not whole-number arithmetic")
        self._take(symbol or " ")

    def _expression(self) -> Thunk:
        """Parsing gives functions, so that the side of `?:` that is not taken is never evaluated."""
        if self._tokens[-1].isidentifier() and self._tokens[-2] in ("=", "+=", "-=", "*=", "/=", "%="):
            name, symbol, right = self._tokens.pop(), self._tokens.pop()[:-1], self._expression()
            result = _combine(symbol, lambda: self._read(name), right) if symbol else right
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
            number = _number(token)
            return lambda: number
        if not (step := {"++": 1, "--": -1}.get(before or self._take("++", "--"))):
            return lambda: self._read(token)
        return lambda: self._assign(token, lambda: self._read(token) + step) - (0 if before else step)

    def _assign(self, name: str, result: Thunk) -> int:
        try:
            self._write(name, str(value := result()))
        except Unknown as unknown:
            self._write(name, unknown.hole)
            raise
        return value


def _combine(symbol: str, left: Thunk, right: Thunk) -> Thunk:
    def apply() -> int:
        first = left()
        decided = symbol in ("&&", "||") and bool(first) == (symbol == "||")
        return _checked(int(_BINARY[symbol][1](first, 0 if decided else right())))

    return apply


def _number(token: str) -> int:
    try:
        return _checked(int(token[:80], 16 if token[:2] == "0x" else 8 if token[:1] == "0" else 10))
    except ValueError:
        raise ArithmeticError("is not whole-number arithmetic") from None


def _checked(value: int) -> int:
    if abs(value) > LARGEST:
        raise ArithmeticError("overflows 64 bits")
    return value
