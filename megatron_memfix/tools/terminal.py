"""Ends a command with one line and status 2 when it cannot answer. Status 1 is kept for a job that will not run."""

import errno
import io
import os
import sys
from collections.abc import Callable

from megatron_memfix.rules.errors import InputError

NO_ANSWER = 2
_OUTPUT_ERRORS = (errno.ENOSPC, errno.EPIPE, errno.EDQUOT, errno.EBADF, errno.EIO)


def plain(text: str) -> str:
    """A script's own text must not steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def run(name: str, command: Callable[[], int]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = command()
        print(end="", flush=True)
        return status
    except InputError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename or 'cannot write the output'}: {error.strerror or error}."
        if error.errno in _OUTPUT_ERRORS and not error.filename:  # Python would fail again as it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    except MemoryError:
        message = "this machine ran out of memory."
    print(f"{name}: " + "\n".join(map(plain, message.split("\n"))), file=sys.stderr)
    return NO_ANSWER
