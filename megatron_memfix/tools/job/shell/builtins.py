"""The built-in commands that change a shell's variables."""

import os
import re
from collections.abc import Callable

from megatron_memfix.tools.job.launch import Word, cause_of, hole
from megatron_memfix.tools.job.shell import conditions, utilities
from megatron_memfix.tools.job.shell.flow import Outcome
from megatron_memfix.tools.job.shell.shell import Shell
from megatron_memfix.tools.job.shell.state import ARGUMENTS, EXPORT_ALL, Variable, unknown
from megatron_memfix.tools.job.shell.words import USUAL_IFS, delimiter

_NEXT_LETTER = "-getopts"  # within a group of options, such as `-xv`
_CHANGES_THE_LANGUAGE = ("expand_aliases", "nocasematch", "lastpipe", "nullglob", "xpg_echo")


def is_nonzero(shell: Shell, expression: str) -> Outcome:
    value = shell.calculate(expression)
    return cause_of(value) or value != "0"


def _let(shell: Shell, words: list[Word]) -> Outcome:
    return [False, *(is_nonzero(shell, word.text) for word in words)][-1]


def _shift(shell: Shell, words: list[Word]) -> Outcome:
    arguments, count = shell.elements(ARGUMENTS), shell.calculate(words[0].text) if words else "1"
    shell.allowance.spend(shell.line, len(arguments) / 500)
    passed = [] if cause_of(count) else [word.text for word in arguments[: int(count)] if word.loose]
    if cause := cause_of(count + "".join(passed)):
        shell.state.assign(ARGUMENTS, unknown(cause, shell.line))
        return cause
    if possible := 0 <= int(count) <= len(arguments):
        shell.state.assign(ARGUMENTS, arguments[int(count) :])
    return possible


def _set(shell: Shell, words: list[Word]) -> Outcome:
    if not words:
        shell.write(hole("$(set...)"))
    place = 0
    while place < len(words) and (option := words[place].text).startswith(("-", "+")) and option != "--":
        named = [word.text for word in words[place + 1 : place + 2] if option.endswith("o")]
        if "a" in option or named == ["allexport"]:
            shell.state.assign(EXPORT_ALL, (Word("on"),) if option[0] == "-" else ())
        place += 1 + len(named)
    if words[place:]:
        shell.state.assign(ARGUMENTS, tuple(words[place + (words[place].text == "--") :]))
    return True


def _shopt(shell: Shell, words: list[Word]) -> Outcome:
    for word in words:
        if word.text in _CHANGES_THE_LANGUAGE and words[0].text == "-s":
            cause = shell.assume(f"shopt -s {word.text}", "was not followed")
            shell.doubt = shell.doubt or cause
    return True


def _unset(shell: Shell, words: list[Word]) -> Outcome:
    for word in words:
        name, bracket, _ = word.text.partition("[")
        if cause_of(name):
            shell.skip_code(f"unset {word.text}")
        elif bracket:
            shell.state.assign(name, unknown(shell.not_followed(f"unset {word.text}"), shell.line))
        elif words[0].text == "-f":
            shell.state.put(name + "()", None)
        elif name.isidentifier() and "r" not in shell.state.get(name).attributes:
            shell.state.put(name, Variable(()))
    return True


def _cd(shell: Shell, words: list[Word]) -> Outcome:
    texts = [word.text for word in words if word.text not in ("--", "-P", "-L")]
    folder = texts[0] if texts else shell.state.text("HOME")
    folder = shell.state.text("OLDPWD") if folder == "-" else folder
    shell.state.assign("OLDPWD", shell.state.get("PWD").value)
    shell.state.assign("PWD", (Word(shell.locate(folder) or shell.absolute(folder), shell.line),))
    return True


def _popd(shell: Shell, words: list[Word]) -> Outcome:
    stack = shell.state.get("DIRSTACK").value or unknown(shell.not_followed("popd"), shell.line)
    shell.state.assign("DIRSTACK", stack[1:])
    return _cd(shell, [stack[0]])


def _pushd(shell: Shell, words: list[Word]) -> Outcome:
    shell.state.assign("DIRSTACK", (Word(shell.state.text("PWD")), *(shell.state.get("DIRSTACK").value or ())))
    return _cd(shell, words)


def _printf(shell: Shell, words: list[Word]) -> Outcome:
    texts = [word.text for word in words]
    name, texts = (texts[1], texts[2:]) if texts[:1] == ["-v"] and texts[1:] else ("", texts)
    text = utilities.formatted(shell, texts)
    if name.isidentifier():
        shell.state.assign(name, (Word(text, shell.line),))
    elif name:
        shell.skip_code(f"printf -v {name}")
    else:
        shell.write(text)
    return True


def _options(texts: list[str], with_values: str) -> tuple[dict[str, str], list[str]]:
    """Options by their letters, and the words after them."""
    options, rest = {}, texts[::-1]
    while rest and rest[-1].startswith("-"):
        letters = rest.pop()[1:]
        for place, letter in enumerate(letters, 1):
            options[letter] = (letters[place:] or "".join(rest and [rest.pop()])) if letter in with_values else ""
            if letter in with_values:
                break
    return options, rest[::-1]


def _read(shell: Shell, words: list[Word]) -> Outcome:
    options, names = _options([word.text for word in words], "adinNptu")
    names, source = [options["a"]] if "a" in options else names or ["REPLY"], shell.input
    end = source.text.find(options.get("d", "\n")[:1] or "\0", source.at)
    line = source.text[source.at : end if end >= 0 else None]
    ifs, escapes = shell.state.text("IFS", USUAL_IFS), "\\" in line and "r" not in options
    cause = cause_of(line + ifs) or (shell.not_followed("read") if options.keys() - set("radp") or escapes else "")
    if cause:
        for name in names:
            shell.state.assign(name.partition("[")[0], unknown(cause, shell.line))
        return cause
    source.at += len(line) + 1
    if shell.flow.depends_on:  # The other way has not read this line.
        source.text, source.at = hole(shell.flow.depends_on), 0
    line = line.strip("".join(set(ifs) & set(USUAL_IFS)))
    shell.allowance.spend(shell.line, len(line) / 20)
    pieces = delimiter(ifs).split(line)
    if not pieces[-1] and ("a" in options or len(pieces) <= 2 * len(names) + 1):  # A last delimiter starts no field.
        pieces = pieces[:-2]
    if "a" in options:
        shell.state.assign(names[0], tuple(Word(text, shell.line) for text in pieces[::2]))
    for place, name in enumerate(names if "a" not in options else ()):
        text = "".join(pieces[2 * place : 2 * place + 1 if place + 1 < len(names) else None])
        shell.state.assign(name, (Word(text, shell.line),))
    return end >= 0


def _mapfile(shell: Shell, words: list[Word]) -> Outcome:
    options, names = _options([word.text for word in words], "dnOsuCc")
    text = shell.input.take_all()
    shell.allowance.spend(shell.line, text.count("\n"))
    cause = cause_of(text) or ("" if options.keys() == {"t"} else shell.not_followed("mapfile"))
    lines = tuple(Word(line, shell.line) for line in text.removesuffix("\n").split("\n") if text)
    shell.state.assign(names[0] if names else "MAPFILE", unknown(cause, shell.line) if cause else lines)
    return True


def _getopts(shell: Shell, words: list[Word]) -> Outcome:
    if len(words) < 2:
        return False
    state, letters, name = shell.state, words[0].text, words[1].text
    arguments, position = tuple(words[2:]) or shell.elements(ARGUMENTS), shell.calculate(state.text("OPTIND", "1"))
    index = 0 if cause_of(position) else max(int(position), 1)
    current, following, *_ = *arguments[index - 1 : index + 1], Word(""), Word("")
    text = current.text
    if cause := cause_of(position + text + letters + following.text * following.loose):
        for each in (name, "OPTARG", "OPTIND"):
            state.assign(each, unknown(cause, shell.line))
        return cause
    offset = int(state.text(_NEXT_LETTER, "1"))
    is_option = re.fullmatch(r"-.+", text) is not None and text != "--"
    letter, value, found = text[offset : offset + 1], None, "?"
    step, offset = (int(offset + 1 >= len(text)), offset + 1) if is_option else (int(text == "--"), 1)
    if is_option and letter != ":" and letter + ":" in letters:
        has_value = bool(text[offset:]) or index < len(arguments)
        step, value = 1 + (has_value and not text[offset:]), text[offset:] or following.text
        found, value = (letter, value) if has_value else (":", letter) if letters.startswith(":") else ("?", None)
    elif is_option:
        found, value = (letter, None) if letter in letters else ("?", letter if letters.startswith(":") else None)
    state.assign(name, (Word(found, shell.line),))
    state.assign("OPTARG", () if value is None else (Word(value, shell.line),))
    state.assign("OPTIND", (Word(str(index + step), shell.line),))
    state.assign(_NEXT_LETTER, (Word("1" if step else str(offset)),))
    return is_option


def _pwd(shell: Shell, words: list[Word]) -> Outcome:
    shell.write(shell.state.text("PWD", os.curdir) + "\n")
    return True


BUILTINS: dict[str, Callable[[Shell, list[Word]], Outcome]] = {
    **dict.fromkeys((":", "true"), lambda shell, words: True),
    **dict.fromkeys(("mapfile", "readarray"), _mapfile),
    "false": lambda shell, words: False,
    "[": lambda shell, words: conditions.single_brackets(shell, words[:-1]),
    "test": conditions.single_brackets,
    "cd": _cd,
    "getopts": _getopts,
    "let": _let,
    "popd": _popd,
    "printf": _printf,
    "pushd": _pushd,
    "pwd": _pwd,
    "read": _read,
    "set": _set,
    "shift": _shift,
    "shopt": _shopt,
    "unset": _unset,
}
