"""Bash's glob patterns, and the edits of `${name#pattern}` and its kin. None means that one is not followed."""

import re
from fnmatch import fnmatchcase

LONGEST_PATTERN = 1024
_CLASSES = {"digit": "0-9", "alpha": "a-zA-Z", "alnum": "a-zA-Z0-9", "upper": "A-Z", "lower": "a-z", "space": " \t\n\r"}
_WILDCARD = re.compile(r"[*?[]")


def escape(text: str) -> str:
    return _WILDCARD.sub(r"[\g<0>]", text)


def has_wildcard(text: str) -> bool:
    return _WILDCARD.search(text) is not None


def with_classes(pattern: str) -> str:
    """Spells out `[:digit:]` and its kin. Any other becomes an escape, which no caller follows."""
    return re.sub(r"\[:(\w+):\]", lambda name: _CLASSES.get(name[1], r"\w"), pattern)


def for_fnmatch(pattern: str) -> str | None:
    pattern = with_classes(pattern).replace("[^", "[!")
    return None if "\\" in pattern or len(pattern) > LONGEST_PATTERN else pattern


def trim(text: str, operator: str, pattern: str) -> str:
    lengths = range(len(text) + 1) if len(operator) == 1 else range(len(text), -1, -1)
    if operator[0] == "#":
        return next((text[n:] for n in lengths if fnmatchcase(text[:n], pattern)), text)
    return next((text[: len(text) - n] for n in lengths if fnmatchcase(text[len(text) - n :], pattern)), text)


def substitute(text: str, operator: str, pattern: str, new: str) -> str:
    if operator in ("/#", "/%"):
        rest = trim(text, operator[1] * 2, pattern)
        matched = rest != text or fnmatchcase("", pattern)
        return text if not matched else new + rest if operator == "/#" else rest + new
    if not has_wildcard(pattern):
        return text.replace(pattern, new, -1 if operator == "//" else 1) if pattern else text
    pieces, start = [], 0
    while start < len(text):
        end = next((end for end in range(len(text), start, -1) if fnmatchcase(text[start:end], pattern)), None)
        pieces.append(text[start] if end is None else new)
        start = end or start + 1
        if end and operator == "/":
            break
    return "".join(pieces) + text[start:] if text else new * fnmatchcase("", pattern)


def change_case(text: str, operator: str) -> str:
    count = 1 if len(operator) == 1 else len(text)
    return (text[:count].upper() if operator[0] == "^" else text[:count].lower()) + text[count:]
