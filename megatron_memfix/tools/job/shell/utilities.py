"""The output of the few programs that launch scripts use to compute a value. None is ever run."""

import os
import re

from megatron_memfix.tools.job.launch import cause_of, hole
from megatron_memfix.tools.job.shell.braces import LONGEST_RANGE
from megatron_memfix.tools.job.shell.scanner import unescape
from megatron_memfix.tools.job.shell.shell import Shell

_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,17})", re.ASCII)
_COUNT_FIELDS = re.compile(r"-F ?([,:;]) \{ ?print NF;? ?\}")
_NO_COMMENTS = re.compile(r"\^(?:\\s\*|\[\[:space:\]\]\*)?#")


def output(shell: Shell, texts: list[str]) -> str | None:
    """None for any other program, and for a use of one of these that is not followed."""
    match texts:
        case ["echo", "-n", *words]:
            return " ".join(words)
        case ["echo", "-e", *words]:
            return unescape(" ".join(words) + "\n")
        case ["echo", *words] if not (words and re.fullmatch("-[neE]+", words[0])):
            return " ".join(words) + "\n"
        case ["which", program] | ["command", "-v", program] | ["type", "-p" | "-P", program]:
            return program + "\n"
        case ["realpath", path] | ["readlink", "-f", path] if not cause_of(path):
            return (shell.locate(path) or shell.absolute(path)) + "\n"
        case ["dirname", path] | ["dirname", "--", path] if not cause_of(path):
            return (os.path.dirname(path.rstrip("/")) or ".") + "\n"
        case ["basename", path, *suffix] if not cause_of(path) and not path.startswith("-"):
            return os.path.basename(path.rstrip("/")).removesuffix("".join(suffix)) + "\n"
        case ["expr", *words] if all(
            word in tuple("+-*/%()") or _NUMBER.fullmatch(word) or cause_of(word) for word in words
        ):
            return shell.calculate(" ".join(words)) + "\n"
        case ["seq", *bounds] if 1 <= len(bounds) <= 3 and all(map(_NUMBER.fullmatch, bounds)):
            return _sequence(list(map(int, bounds)))
        case ["cat", *names] if not any(name.startswith("-") for name in names):
            return "".join(data_file(shell, name) for name in names) if names else shell.input.take_all()
        case ["grep", "-v", pattern, *names] if _NO_COMMENTS.fullmatch(pattern) and len(names) < 2:
            text = data_file(shell, names[0]) if names else shell.input.take_all()
            return re.sub(r"(?m)^[ \t]*#.*\n?" if pattern != "^#" else r"(?m)^#.*\n?", "", text)
        case ["tr" | "wc" | "awk" | "cut" | "xargs", *_]:
            text = shell.input.take_all()
            shell.allowance.spend(shell.line, len(text) / 100)
            return hole(cause_of(text)) if cause_of(text) else _filtered(texts, text)
    return None


def data_file(shell: Shell, name: str) -> str:
    """The platform often writes such a file, a list of hosts for one, so a copy here is only a guess."""
    text = shell.read_file(name)
    if text is not None and (shell.absolute(name) in shell.written or name.endswith(".env") or name == os.devnull):
        return text
    if text is None:
        return hole("$(cat...)")
    cause = shell.assume(f"cat {name}", "was taken from the file here")
    return text if shell.trusting else hole(cause)


def formatted(shell: Shell, texts: list[str]) -> str:
    """As `printf` gives it, for `%s` and `%d`."""
    template, *values = texts[texts[:1] == ["--"] :] or [""]
    pieces = re.split(r"(%.)", unescape(template) or "%?", flags=re.DOTALL) if template else [""]
    kinds = [piece for piece in pieces[1::2] if piece != "%%"]
    if cause_of(template) or set(kinds) - {"%s", "%d"}:
        return hole(cause_of(template) or shell.not_followed(f"printf {template}"))
    written: list[str] = []
    left = values[::-1]
    while not written or (left and kinds):
        shell.allowance.spend(shell.line, len(pieces) / 4, len(template))
        for place, piece in enumerate(pieces):
            value = piece if place % 2 == 0 else "%" if piece == "%%" else left.pop() if left else ""
            if place % 2 and piece == "%d" and not _NUMBER.fullmatch(value):
                value = hole(cause_of(value) or shell.not_followed(f"printf %d {value}"))
            written.append(value)
    return "".join(written)


def _sequence(bounds: list[int]) -> str | None:
    first, step, last = {1: [1, 1, *bounds], 2: [bounds[0], 1, bounds[-1]], 3: bounds}[len(bounds)]
    if step <= 0 or (last - first) // step >= LONGEST_RANGE:
        return None
    return "".join(f"{number}\n" for number in range(first, last + 1, step))


def _filtered(texts: list[str], text: str) -> str | None:
    lines = text.removesuffix("\n").split("\n") if text else []
    match [unescape(each) for each in texts]:
        case ["tr", str(old), str(new)] if len(old) == len(new) == 1:
            return text.replace(old, new)
        case ["wc", "-l"]:
            return f"{text.count(chr(10))}\n"
        case ["wc", "-w"]:
            return f"{len(text.split())}\n"
        case ["xargs"] if not re.search(r"['\"\\]", text):
            return " ".join(text.split()) + "\n"
    if texts[0] == "awk" and (counted := _COUNT_FIELDS.fullmatch(" ".join(texts[1:]))):
        return "".join(f"{line.count(counted[1]) + bool(line)}\n" for line in lines)
    if cut := re.fullmatch(r"cut -d ?(.) -f ?([1-9]\d?)", " ".join(texts)):
        fields = (line.split(cut[1]) for line in lines)
        return "".join("".join(each[int(cut[2]) - 1 : int(cut[2])] if each[1:] else each) + "\n" for each in fields)
    return None
