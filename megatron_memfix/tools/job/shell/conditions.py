"""Decides `[ ... ]` and `[[ ... ]]`, or says what the answer depends on."""

import operator
from fnmatch import fnmatchcase

from tree_sitter import Node

from megatron_memfix.tools.job.launch import holes, is_hole
from megatron_memfix.tools.job.shell.words import Expander

Outcome = bool | str  # a string names the unknown that decides

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_COMPOUND = ("test_command", "binary_expression", "unary_expression", "parenthesized_expression")


def negate(outcome: Outcome) -> Outcome:
    return outcome if isinstance(outcome, str) else not outcome


def either(first: Outcome, second: Outcome) -> Outcome:
    return first is True or second is True or first or second


def both(first: Outcome, second: Outcome) -> Outcome:
    return negate(either(negate(first), negate(second)))


def tokens(expander: Expander, node: Node) -> list[str]:
    """The test's words. The grammar nests `-a` and `-o` wrongly, so its tree is flattened and read again."""
    if node.type not in _COMPOUND:
        return [expander.word(node).text]
    return [token for child in node.children for token in tokens(expander, child)]


def decide(words: list[str], unset: dict[str, int]) -> Outcome:
    depth = 0
    joints = []
    for index, word in enumerate(words):
        depth += (word == "(") - (word == ")")
        if depth == 0 and index and word in ("||", "-o", "&&", "-a"):
            joints.append((word in ("&&", "-a"), index))
    if joints:
        is_and, index = min(joints)
        return (both if is_and else either)(decide(words[:index], unset), decide(words[index + 1 :], unset))
    match words:
        case ["!", *rest] if rest:
            return negate(decide(rest, unset))
        case ["(", *inner, ")"]:
            return decide(inner, unset)
        case ["-z", text]:
            return negate(decide([text], unset))
        case ["-n", text] | [text]:
            if not is_hole(text):
                return bool(text)
            return False if holes(text)[0] in unset else holes(text)[0]
        case [left, "=" | "==" | "!=" as symbol, right] if not holes(left + right):
            return fnmatchcase(left, right) == (symbol != "!=")
        case [left, symbol, right] if symbol in _NUMERIC and not holes(left + right):
            try:
                return _NUMERIC[symbol](int(left), int(right))
            except ValueError:
                return False
    return [*holes("".join(words)), "$(test...)"][0]  # files are on another machine
