"""Decides `[ ... ]` and `[[ ... ]]`, or says what the answer depends on."""

import operator
import os
import re
import warnings
from dataclasses import dataclass
from fnmatch import fnmatchcase

from megatron_memfix.tools.job.launch import Word, cause_of, is_hole, without_unset
from megatron_memfix.tools.job.shell import patterns
from megatron_memfix.tools.job.shell.flow import Outcome, both, either, negate
from megatron_memfix.tools.job.shell.shell import Shell
from megatron_memfix.tools.job.shell.state import unknown
from megatron_memfix.tools.job.shell.syntax import Token

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_COMPARISONS = ("=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef", *_NUMERIC)
_FILE_TESTS = {"-d": os.path.isdir, "-f": os.path.isfile} | dict.fromkeys(
    ("-e", "-r", "-w", "-x", "-s"), os.path.exists
)
_WHOLE_NUMBER = re.compile(r"\s*[-+]?\d{1,18}\s*", re.ASCII)
# A regular expression is followed only where backtracking cannot take long.
_MOST_REPEATS, _LONGEST_SEARCHED = 3, 120
_NOT_POSIX = re.compile(r"\)[*+{]|\(\?|\\\w|[*+?}][*+?{]|\d{3}[,}]")


def matches(shell: Shell, text: str, pattern: str) -> Outcome:
    """An argument that the script was not given is empty. Another unset variable may be the platform's."""
    text, pattern = (without_unset(each, only_arguments=True) for each in (text, pattern))
    if pattern == "*":
        return True
    if cause := cause_of(text + pattern):
        return cause
    glob = patterns.for_fnmatch(pattern)
    shell.allowance.spend(shell.line, 0, len(text) * len(pattern))
    return shell.not_followed(pattern) if glob is None else fnmatchcase(text, glob)


def single_brackets(shell: Shell, words: list[Word]) -> Outcome:
    # Without quotes, an unset variable leaves no word: `[ -n $X ]` is then true, and `[ -z $X ]` too.
    if len(words) == 2 and words[1].loose and not without_unset(words[1].text):
        return True
    return _Condition(shell, [word.text for word in words], None).decide(0, len(words))


def double_brackets(shell: Shell, tokens: list[Token]) -> Outcome:
    return _Condition(shell, [token.bare for token in tokens], tokens).decide(0, len(tokens))


@dataclass
class _Condition:
    """Under `[[`, a word is expanded only when it is reached, since `=~` sets what a later one may read."""

    shell: Shell
    words: list[str]
    tokens: list[Token] | None

    def decide(self, start: int, end: int) -> Outcome:
        words = self.words[start:end]
        self.shell.allowance.spend(self.shell.line, len(words) / 10)
        if len(words) == 3 and words[1] in _COMPARISONS:
            return self._compare(self._text(start), words[1], start + 2)
        if len(words) > 2 and (joint := self._weakest_joint(start, end)):
            is_and, first = self.words[joint] in ("&&", "-a"), self.decide(start, joint)
            return first if first is (not is_and) else (both if is_and else either)(first, self.decide(joint + 1, end))
        match words:
            case []:
                return False
            case [_]:
                return self._unary("-n", self._text(start))
            case ["!", *_]:
                return negate(self.decide(start + 1, end))
            case ["(", *_, ")"]:
                return self.decide(start + 1, end - 1)
            case [option, _] if re.fullmatch(r"-\w", option):
                return self._unary(option, self._text(start + 1))
        return cause_of("".join(words)) or self.shell.not_followed(f"[ {' '.join(words)} ]")

    def _text(self, place: int) -> str:
        return self.words[place] if self.tokens is None else self.shell.word(self.tokens[place]).text

    def _weakest_joint(self, start: int, end: int) -> int | None:
        depth, joints = 0, []
        for place in range(start, end - 1):
            word = self.words[place]
            depth += (word == "(") - (word == ")")
            is_joint = word in (("&&", "||") if self.tokens else ("-a", "-o"))
            if is_joint and depth == 0 and place > start and self.words[place - 1] not in _COMPARISONS:
                joints.append((word in ("&&", "-a"), place))
        return min(joints)[1] if joints else None

    def _unary(self, option: str, text: str) -> Outcome:
        shell, here = self.shell, without_unset(text)
        if option in ("-n", "-z"):
            filled = cause_of(here) if is_hole(here) else bool(here)
            return filled if option == "-n" else negate(filled)
        if option == "-v" and text.isidentifier():
            word = shell.lookup(text)
            return cause_of(word.text) if word and word.undecided else word is not None
        if option not in _FILE_TESTS:
            return shell.not_followed(f"[ {option} {text} ]")
        path = None if cause_of(text) or not text else shell.locate(text)
        found = path is not None and (option != "-d" if path in shell.written else _FILE_TESTS[option](path))
        cause = shell.assume(f"[ {option} {text} ]", f"was taken to be {str(found).lower()}, as it is here")
        shell.guesses += 1
        return found if shell.trusting else cause

    def _compare(self, left: str, symbol: str, place: int) -> Outcome:
        shell, left = self.shell, without_unset(left, only_arguments=True)
        if symbol in ("=", "==", "!="):
            pattern = shell.pattern(self.tokens[place].parts) if self.tokens else patterns.escape(self.words[place])
            return negate(matches(shell, left, pattern)) if symbol == "!=" else matches(shell, left, pattern)
        if symbol == "=~" and self.tokens:
            return self._search(left, shell.pattern(self.tokens[place].parts, _escape_for_regex))
        right = without_unset(self._text(place), only_arguments=True)
        if symbol in _NUMERIC and self.tokens:
            left, right = shell.calculate(left), shell.calculate(right)
        if symbol not in _NUMERIC or cause_of(left + right):
            return cause_of(left + right) or shell.not_followed(f"[ {left} {symbol} {right} ]")
        return all(map(_WHOLE_NUMBER.fullmatch, (left, right))) and _NUMERIC[symbol](int(left), int(right))

    def _search(self, text: str, written: str) -> Outcome:
        shell, cause = self.shell, cause_of(text + written) or self.shell.not_followed(f"=~ {written}")
        pattern, groups = patterns.with_classes(written), unknown(cause, shell.line)
        outcome: Outcome = cause
        repeats = sum(map(pattern.count, "*+{?"))
        is_quick = repeats <= _MOST_REPEATS and len(text + pattern) <= _LONGEST_SEARCHED and pattern.count("|") < 9
        if is_quick and not cause_of(text + written) and not _NOT_POSIX.search(pattern):
            shell.allowance.spend(shell.line, len(text) ** (repeats + 1) / 20_000)
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                try:
                    found = re.search(pattern, text)
                    outcome = found is not None
                except (re.error, Warning):
                    found = None
            if found and "|" not in pattern:  # POSIX takes the longest alternative, and Python the first.
                groups = tuple(Word(group, shell.line) for group in (found[0], *found.groups("")))
        shell.state.assign("BASH_REMATCH", () if outcome is False else groups)
        return outcome


def _escape_for_regex(text: str) -> str:
    return re.sub(r"[][.*+?^$(){}|\\]", r"\\\g<0>", text)
