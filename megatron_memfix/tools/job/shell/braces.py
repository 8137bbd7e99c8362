"""Brace expansion: `linear_{qkv,proj}` and `{1..4}`."""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise

from megatron_memfix.tools.job.shell.syntax import Opaque, Part, Parts, Text

LONGEST_RANGE = 1024
_OPEN, _COMMA, _CLOSE = (Text(mark, False) for mark in "{,}")
_RANGE = re.compile(r"(0|-?[1-9]\d{0,17})\.\.(0|-?[1-9]\d{0,17})(?:\.\.([1-9]\d{0,17}))?")


def expand(parts: Parts, spend: Callable[[int], None]) -> Iterator[Parts]:
    if not any(_is_bare(part) and "{" in part.text for part in parts if isinstance(part, Text)):
        yield parts
        return
    pending = [tuple(each for part in parts for each in _cut(part))]
    while pending:
        word = pending.pop()
        spend(len(word))
        if not (marks := _first_group(word)):
            yield word
            continue
        options = [word[start + 1 : end] for start, end in pairwise(marks)]
        options = options if options[1:] else _range(word[marks[0] + 1])
        spend(len(options) * len(word) // 10)
        pending += [(*word[: marks[0]], *option, *word[marks[-1] + 1 :]) for option in reversed(options)]


def _is_bare(part: Part) -> bool:
    return isinstance(part, Text) and not part.quoted


def _cut(part: Part) -> list[Part]:
    if isinstance(part, Text) and not part.quoted:
        return [Text(text, False) for text in re.split("([{,}])", part.text) if text]
    return [part]


def _first_group(word: Parts) -> list[int]:
    """The places of the leftmost group's braces and commas."""
    opened: list[list[int]] = []
    groups = []
    for place, part in enumerate(word):
        if part == _OPEN:
            opened.append([place])
        elif part == _COMMA and opened:
            opened[-1].append(place)
        elif part == _CLOSE and opened:
            marks, before = [*opened.pop(), place], word[place - 1]
            is_range = place - marks[0] == 2 and isinstance(before, Text) and _is_bare(before) and ".." in before.text
            if len(marks) > 2 or is_range:
                groups.append(marks)
    return min(groups, default=[])


def _range(part: Part) -> list[Parts]:
    if isinstance(part, Text) and (bounds := _RANGE.fullmatch(part.text)):
        first, last, step = int(bounds[1]), int(bounds[2]), int(bounds[3] or 1)
        numbers = range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
        if len(numbers) <= LONGEST_RANGE:
            return [(Text(str(number), False),) for number in numbers]
    return [(Opaque("{..}", False),)]
