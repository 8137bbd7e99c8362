"""Assignments, and the built-in commands that change a shell's variables."""

from tree_sitter import Node

from megatron_memfix.tools.job.launch import Word, hole, holes
from megatron_memfix.tools.job.shell import conditions
from megatron_memfix.tools.job.shell.conditions import Outcome
from megatron_memfix.tools.job.shell.state import ShellState
from megatron_memfix.tools.job.shell.words import Expander


def assign(shell: Expander, node: Node) -> str:
    """Carries out `NAME=...`, `NAME+=...` or `NAME[i]=...`, and returns the name."""
    target, right = node.children[0], node.child_by_field_name("value")
    name = _name(shell, node)
    old, appends = shell.state.variables.get(name, ()), node.children[1].type == "+="
    if right is not None and right.type == "array":
        words = shell.words(child for child in right.named_children if child.type != "comment")
        value = (*old * appends, *words)
    else:
        word = Word("", shell.line) if right is None else shell.word(right)
        if appends and old:
            word = Word(old[0].text + word.text, old[0].line, old[0].undecided or word.undecided)
        index = shell.source.text(target).partition("[")[2][:-1] or "0"
        value = (*old[: int(index)], word, *old[int(index) + 1 :]) if index.isdecimal() and len(index) < 9 else ()
        value = value or (Word(hole(name), shell.line),)
    shell.allowance.spend(shell.line, sum(len(word.text) + 20 for word in value))
    shell.state.assign(name, value)
    return name


def forget(shell: Expander, node: Node) -> None:
    """Whatever a statement with a syntax error assigns is unknown."""
    for child in (node, *node.named_children):
        if child.type == "variable_assignment":
            shell.state.assign(_name(shell, child), (Word(hole("$(unreadable...)"), shell.line, True),))


def declare(shell: Expander, node: Node) -> None:
    """`export`, `declare`, `local`, `readonly` and `unset`."""
    keyword, state = node.children[0].type, shell.state
    options = "".join(text for child in node.named_children if (text := shell.source.text(child)).startswith("-"))
    for child in node.named_children:
        is_assignment = child.type == "variable_assignment"
        name, equals, text = (_name(shell, child) if is_assignment else shell.word(child).text).partition("=")
        if not name.isidentifier():
            continue
        if keyword == "local" and shell.locals and name not in shell.locals[-1].exported:
            shell.locals[-1].exported.add(name)
            shell.locals[-1].variables |= {name: state.variables[name]} if name in state.variables else {}
        if is_assignment:
            assign(shell, child)
        elif equals:
            state.assign(name, (Word(text, shell.line),))
        if keyword == "unset":
            state.variables[name] = ()
        if keyword == "unset" or (keyword == "export" and "n" in options):
            state.exported.discard(name)
        elif keyword == "export" or "x" in options:
            state.exported.add(name)


def restore(state: ShellState, hidden: ShellState) -> None:
    """Ends a function: `hidden.exported` names its local variables, and `hidden.variables` what they hid."""
    for name in hidden.exported:
        state.variables.pop(name, None)
    state.variables |= hidden.variables


def run(shell: Expander, name: str, words: list[Word]) -> Outcome | None:
    """The outcome of a built-in command, or None if it is not one."""
    state, texts = shell.state, [word.text for word in words]
    match [name, *texts]:
        case ["true" | ":" | "echo" | "printf" | "cd" | "false", *_]:
            return name != "false"
        case ["test", *_]:
            return conditions.decide(texts, shell.unset)
        case ["shift", *count]:
            places = int(count[0][:9]) if count and count[0].isdecimal() else 1
            state.variables["@"] = state.variables["@"][places:]
        case ["set", "--", *_]:
            state.variables["@"] = tuple(words[1:])
        case ["set", *options]:
            for option in options:
                if option == "allexport" or (option[:1] in ("-", "+") and "a" in option):
                    state.export_all = "+" not in "".join(options)
        case ["let", *expressions]:
            for expression in expressions:
                if holes(value := shell.calculate(expression)):
                    state.assign(expression.partition("=")[0].strip(), (Word(value, shell.line),))
        case ["read" | "mapfile" | "readarray" | "getopts", *names]:
            for variable in filter(str.isidentifier, names):
                state.assign(variable, (Word(hole(f"$({name}...)"), shell.line),))
            return f"$({name}...)" if name != "getopts" or state.variables["@"] else False
        case _:
            return None
    return True


def _name(shell: Expander, assignment: Node) -> str:
    return shell.source.text(assignment.children[0]).partition("[")[0]
