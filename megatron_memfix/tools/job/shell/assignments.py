"""Assignments, and `export`, `declare`, `local` and `readonly`."""

from megatron_memfix.tools.job.launch import Word, cause_of, hole
from megatron_memfix.tools.job.shell.shell import Shell
from megatron_memfix.tools.job.shell.state import Value, Variable, unknown
from megatron_memfix.tools.job.shell.syntax import Assignment, Text, Token

_FOLLOWED_ATTRIBUTES = set("xrAaigfp")
_IMPLIED = {"export": "x", "readonly": "r"}


def expanded(shell: Shell, assignment: Assignment) -> Word | None:
    """The value of a scalar or of one element."""
    shell.line = assignment.line
    return shell.word(assignment.value) if isinstance(assignment.value, Token) else None


def assign(shell: Shell, assignment: Assignment, word: Word | None) -> None:
    name, old = assignment.name, shell.state.get(assignment.name)
    before = old.value or ()
    if assignment.appends and not before:
        before = shell.elements(name)
    shell.allowance.spend(shell.line, 1 + len(before) / 1000)
    if word is not None:
        key = "0" if assignment.index is None else shell.text(assignment.index)
        value, keys = _with_element(shell, Variable(before, old.attributes, old.keys), key, word, assignment.appends)
    else:
        assert isinstance(assignment.value, list)
        value, keys = (before, old.keys) if assignment.appends else ((), ())
        for element in assignment.value:
            if isinstance(element, Assignment):
                key, word = shell.text(element.index or ()), expanded(shell, element) or Word("")
                value, keys = _with_element(shell, Variable(value, old.attributes, keys), key, word, False)
            elif "A" in old.attributes:
                value, keys = unknown(shell.not_followed(f"{name}=(...)"), shell.line), ()
            else:
                value = _extended(shell, value, element)
    shell.state.assign(name, value, keys)


def _extended(shell: Shell, value: Value, element: Token) -> Value:
    shell.allowance.spend(shell.line, len(value) / 1000)
    return (*value, *shell.words([element], lists_files=True))


def _with_element(shell: Shell, old: Variable, key: str, word: Word, appends: bool) -> tuple[Value, tuple[str, ...]]:
    value, keys, is_associative = old.value or (), old.keys, "A" in old.attributes
    key = key if is_associative or key == "0" else shell.calculate(key)
    shell.allowance.spend(shell.line, len(value) / 200)
    is_scalar = key == "0" and len(value) < 2 and not is_associative
    if cause := cause_of(key) or ("" if is_scalar else cause_of("".join(each.text for each in value if each.loose))):
        return unknown(cause, shell.line), ()
    if is_associative and key not in keys:
        keys += (key,)
    place = keys.index(key) if is_associative else int(key)
    if others := "".join(sorted(old.attributes - _FOLLOWED_ATTRIBUTES)):
        return unknown(shell.not_followed(f"declare -{others}"), shell.line), ()
    if not 0 <= place <= len(value):
        return unknown(shell.not_followed(f"[{place}]="), shell.line), ()
    before = value[place] if appends and place < len(value) else Word("", word.line)
    if "i" in old.attributes:
        text = shell.calculate(f"({before.text or 0}) + ({word.text or 0})")
    else:
        text = before.text + word.text
    shell.allowance.spend(shell.line, 0, len(text))
    return (*value[:place], Word(text, before.line, before.undecided or word.undecided), *value[place + 1 :]), keys


def declare(shell: Shell, keyword: str, arguments: list[Token | Assignment]) -> None:
    """Bash expands every argument before it assigns any."""
    added, removed = _IMPLIED.get(keyword, ""), ""
    declared: list[tuple[str, Assignment | None, Word | None]] = []
    for argument in arguments:
        if isinstance(argument, Assignment):
            declared.append((argument.name, argument, expanded(shell, argument)))
            continue
        for word in shell.words([argument]):
            name, equals, text = word.text.partition("=")
            if word.text.startswith("+") or (keyword, word.text) == ("export", "-n"):
                removed += word.text[1:].replace("n", "x")
            elif word.text.startswith("-"):
                added += word.text[1:].strip("-")
            elif name.isidentifier():
                spelt = Assignment(name, None, False, Token((Text(text, True),), shell.line), shell.line)
                declared.append((name, spelt if equals else None, Word(text, shell.line)))
            elif cause_of(name):
                shell.skip_code(f"{keyword} {word.text}")
    if "p" in added or not declared or ("f" in added and "x" not in added):  # These print declarations.
        shell.write(hole(f"$({keyword}...)"))
    for name, assignment, value in declared if "p" not in added else ():
        name += "()" * ("f" in added)
        if shell.hidden and keyword not in _IMPLIED and "g" not in added and name not in shell.hidden[-1]:
            shell.hidden[-1][name] = shell.state.variables.get(name)
            shell.state.put(name, Variable((), shell.state.get(name).attributes & {"x"}))
        if "n" in added:
            shell.skip_code(f"{keyword} -n {name}")
            if value and value.text.isidentifier():  # Later assignments to it may be overwritten unseen, too.
                shell.state.assign(value.text, unknown(shell.not_followed(f"{keyword} -n {name}"), shell.line))
                shell.state.mark(value.text, "r")
        shell.state.mark(name, added.replace("r", ""), removed)
        if assignment:
            assign(shell, assignment, value)
        shell.state.mark(name, "r" * ("r" in added))
