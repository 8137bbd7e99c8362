"""`MEGATRON_MEMFIX=plan`: a `megatron` command plans its own arguments, and exits in place of training.

The .pth file loads this in every Python process of such a script, so it imports little until one of them starts swift.
"""

import os
import sys
from collections.abc import Mapping
from typing import NoReturn

from megatron_memfix.rules import settings

_FIRST_IMPORTS = ("swift", "torch", "megatron.core")
_SHELLS = ("bash", "sh", "zsh", "dash")


class _Watcher:
    """Acts at an import, since Python cannot exit cleanly from a .pth file, whose search path is unfinished too."""

    is_idle = False  # while a plan is made, and once it is known that none is asked for

    def find_spec(self, name: str, *_: object) -> None:
        if name in _FIRST_IMPORTS and not self.is_idle:
            self.is_idle = True
            if (options := _asked()) is not None:
                _take_over(options, starts_megatron=name == "megatron.core")
                self.is_idle = False


def watch() -> None:
    """Plans this process's command as soon as it starts, if the variable asks for that."""
    sys.meta_path.insert(0, _Watcher())


def plan_now() -> None:
    """For a worker that loads the plugin by `--external_plugins`, which swift does before it reads a weight."""
    if (options := _asked()) is not None:
        _take_over(options, starts_megatron=True)


def _asked() -> str | None:
    own = settings.plan_options(os.environ)
    return own if own is not None else next((each for each in _asked_of_scripts() if each is not None), None)


def _asked_of_scripts() -> list[str | None]:
    """A script that exports MEGATRON_MEMFIX=1 has replaced the value that it was started with, and must not train."""
    import psutil

    asked = []
    try:
        for parent in psutil.Process().parents():
            if parent.name() in _SHELLS or parent.name().endswith(".sh"):
                runs_script = any(not word.startswith("-") for word in parent.cmdline()[1:])
                asked.append(settings.plan_options(parent.environ()) if runs_script else None)
    except psutil.Error:
        pass  # The rest are another user's, or have ended.
    return asked


def _take_over(options: str, starts_megatron: bool) -> None:
    from megatron_memfix.tools.job import programs
    from megatron_memfix.tools.job.launch import Word

    words = [Word(text) for text in sys.orig_argv]
    program = programs.find(words)
    if program and program.trainer == "megatron":
        from megatron_memfix.tools.plan import command

        launch = programs.launch_of(words, program, {name: Word(text) for name, text in os.environ.items()})
        if _is_further_worker(os.environ):
            sys.stdout = open(os.devnull, "w")  # noqa: SIM115
        raise SystemExit(command.run_in_place(launch, options))
    if any(os.path.basename(text) in ("swift", "megatron") for text in sys.orig_argv[1:2]):
        _stop(f"`{' '.join(os.path.basename(text) for text in sys.orig_argv[1:3])}` is skipped", 0)
    if starts_megatron:
        _stop("only `megatron sft`, `pt` and `rlhf` can be planned. Give this program's flags to `memfix plan --`", 2)


def _is_further_worker(env: Mapping[str, str]) -> bool:
    return env.get("LOCAL_RANK", "0") != "0"


def _stop(message: str, status: int) -> NoReturn:
    print(f"megatron-memfix: with {settings.SWITCH}={settings.PLAN}, {message}.", file=sys.stderr)
    raise SystemExit(status)
