"""The programs that start another: which one, and with what environment."""

import os
import re
from dataclasses import dataclass, field

from megatron_memfix.tools.job.launch import Word, cause_of, hole
from megatron_memfix.tools.job.shell.shell import Shell

SHELLS = ("bash", "sh", "zsh", "dash")
# These pass their command on as it is. Their options are left in front of it, where `--nnodes` is looked for.
TRANSPARENT = re.compile(
    r"nohup|exec|command|time|timeout|nice|ionice|setsid|stdbuf|unbuffer|taskset|numactl|srun|mpirun|mpiexec|nsys"
    r"|conda|mamba|micromamba|uv|poetry|pixi|python[\d.]*|torchrun|deepspeed|accelerate|singularity|apptainer"
)
_CONTAINERS = ("docker", "podman", "nerdctl")
_EXPORTERS = ("srun", "mpirun", "singularity", "apptainer")
NAMES = ("env", "sudo", "ssh", "sbatch", "xargs", "parallel", *_CONTAINERS, *_EXPORTERS)
_SWITCHES = re.compile(r"-[ditP]+|--(?:rm|init|privileged|detach|interactive|tty|read-only|publish-all)|--[\w-]+=.*")
_SSH_VALUES = re.compile(r"-\w*[bcDEeFIiJLlmOopQRSWw]")


@dataclass
class Inner:
    words: list[Word]
    env: dict[str, Word | None] = field(default_factory=dict)  # None unsets
    inherits: bool = True


def unwrap(shell: Shell, words: list[Word]) -> Inner | None:
    """The command inside, if the first word is a program that changes its environment or its arguments."""
    name, rest = os.path.basename(words[0].text), words[:0:-1]
    shell.allowance.spend(shell.line, len(words) / 5)
    if name in ("env", "sudo"):
        return _env(rest, inherits=name == "env" or any(word.text == "-E" for word in words[1:3]))
    if name in _CONTAINERS and rest and rest.pop().text in ("run", "exec"):
        return _container(shell, rest)
    if name == "ssh":
        while rest and (option := rest.pop().text).startswith("-"):
            del rest[len(rest) - bool(_SSH_VALUES.fullmatch(option)) :]
        command = [Word("-c"), Word(" ".join(word.text for word in reversed(rest)), words[0].line)] * bool(rest)
        return Inner([Word("bash"), *command], inherits=False)
    if name == "sbatch" and rest and not rest[-1].text.startswith("-"):
        return Inner([Word("bash"), *words[1:]])
    if name in ("xargs", "parallel") and rest:
        return Inner([*words[1:], Word(hole(shell.not_followed(name)), shell.line, True, True)])
    if name in _EXPORTERS:
        return _exporting(words)
    return None


def _env(rest: list[Word], inherits: bool) -> Inner:
    inner = Inner([], inherits=inherits)
    while rest and (rest[-1].text.startswith("-") or "=" in rest[-1].text):
        word = rest.pop()
        if word.text in ("-u", "--unset") and rest:
            inner.env[rest.pop().text] = None
        elif word.text.startswith("-"):
            inner.inherits &= word.text not in ("-i", "-", "--ignore-environment")
        else:
            _add(inner, word.text, word.line)
    inner.words = rest[::-1]
    return inner


def _container(shell: Shell, rest: list[Word]) -> Inner:
    inner, entry = Inner([], inherits=False), []
    while rest and (word := rest.pop()).text.startswith("-"):
        option, _, value = word.text.partition("=")
        if re.match(r"-\w[^=]", word.text) and not _SWITCHES.fullmatch(word.text):
            option, value = word.text[:2], word.text[2:]
        elif not _SWITCHES.fullmatch(word.text) and not value and rest:
            value = rest.pop().text
        if option in ("-e", "--env") and "=" not in value:
            inner.env[value] = shell.lookup(value)
        elif option in ("-e", "--env"):
            _add(inner, value, word.line)
        elif option == "--entrypoint":
            entry = [Word(value, word.line)]
        elif option == "--env-file":
            if (text := shell.read_file(value)) is None or cause_of(text):
                shell.doubt = shell.assume(f"--env-file {value}", "is not here")
            for line in (text or "").split("\n"):
                _add(inner, line.strip(), word.line)
    inner.words = entry + rest[::-1]
    return inner


def _exporting(words: list[Word]) -> Inner | None:
    """`srun --export=ALL,A=1`, `mpirun -x A=1` and `apptainer exec --env A=1`."""
    for place, word in enumerate(words[:-1]):
        option, equals, value = word.text.partition("=")
        if option in ("--export", "--env") or (option == "-x" and words[0].text.endswith("mpirun")):
            inner = Inner(words[:place] + words[place + 2 - len(equals) :])
            for assignment in (value if equals else words[place + 1].text).split(","):
                _add(inner, assignment, word.line)
            return inner
        if os.path.basename(word.text) in (*SHELLS, "megatron"):
            break
    return None


def _add(inner: Inner, assignment: str, line: int | None) -> None:
    name, equals, value = assignment.partition("=")
    if equals and name.isidentifier():
        inner.env[name] = Word(value, line)
