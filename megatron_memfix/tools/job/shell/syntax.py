"""A parsed script."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Text:
    text: str
    quoted: bool


@dataclass(frozen=True)
class Parameter:
    """`$name`, or `${PREFIX name[index] OPERATOR operands}`."""

    name: str
    quoted: bool
    prefix: str = ""
    index: Parts | None = None
    operator: str = ""
    operands: tuple[Parts, ...] = ()


@dataclass(frozen=True)
class Substitution:
    body: Block
    quoted: bool


@dataclass(frozen=True)
class Calculation:
    expression: Parts
    quoted: bool


@dataclass(frozen=True)
class Opaque:
    """A construct that is parsed and not followed."""

    spelling: str
    quoted: bool


Part = Text | Parameter | Substitution | Calculation | Opaque
Parts = tuple[Part, ...]


@dataclass(frozen=True)
class Token:
    """A word before its expansion."""

    parts: Parts
    line: int
    piped: Block | None = None  # the commands of `<(...)`

    @property
    def bare(self) -> str:
        """Its text if it has no quotes or expansions, as keywords and operators have none."""
        first = self.parts[0] if len(self.parts) == 1 else None
        return first.text if isinstance(first, Text) and not first.quoted else ""


@dataclass(frozen=True)
class Assignment:
    name: str
    index: Parts | None
    appends: bool
    value: Token | list[Token | Assignment]  # a list for an array, whose `[key]=value` has no name
    line: int


@dataclass
class Redirect:
    descriptor: str
    operator: str
    target: Token  # for a here document, its body


@dataclass
class Simple:
    line: int
    assignments: list[Assignment] = field(default_factory=list)
    words: list[Token | Assignment] = field(default_factory=list)  # `export` and its kin take assignments
    redirects: list[Redirect] = field(default_factory=list)


@dataclass(frozen=True)
class Redirected:
    body: Statement
    redirects: list[Redirect]


@dataclass(frozen=True)
class Pipeline:
    commands: list[Statement]
    negated: bool


@dataclass(frozen=True)
class Chain:
    """Commands joined by `&&` and `||`. The first has no operator."""

    links: list[tuple[str, Statement]]


@dataclass(frozen=True)
class Group:
    body: Block
    apart: bool  # in a subshell, whose variables are lost


@dataclass(frozen=True)
class If:
    condition: Block
    then: Block
    otherwise: Block


@dataclass(frozen=True)
class Case:
    subject: Token
    items: list[tuple[list[Token], Block, str]]  # patterns, body, and `;;`, `;&` or `;;&`


@dataclass(frozen=True)
class For:
    name: str
    values: list[Token]
    body: Block


@dataclass(frozen=True)
class While:
    condition: Block
    body: Block
    update: Block  # the third clause of `for ((...))`


@dataclass(frozen=True)
class Test:
    """`[[ ... ]]`."""

    tokens: list[Token]
    line: int


@dataclass(frozen=True)
class Calculate:
    """`(( ... ))`."""

    expression: Parts
    line: int


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    body: Statement


Statement = Simple | Redirected | Pipeline | Chain | Group | If | Case | For | While | Test | Calculate | Function
Block = list[Statement]
