"""The process that runs one request: `python -m megatron_memfix.tools.trace.worker FOLDER`.

It reads the request from the folder and leaves its answer there. Progress goes to the standard output, a line at a
time, and all that the stack prints goes to the standard error.
"""

import os
import pickle
import sys
import traceback
from pathlib import Path

from megatron_memfix.rules.errors import InputError
from megatron_memfix.tools.trace.messages import ANSWER, REQUEST, Failure, Trace


def main(folder: Path) -> None:
    lines = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    request = pickle.loads((folder / REQUEST).read_bytes())
    answer: Trace | Failure
    try:
        from megatron_memfix.tools.trace import rank

        answer = rank.run(request, folder, lambda doing, done: print(done, doing, file=lines))
    except InputError as error:
        answer = Failure(str(error))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        summary = f"{type(error).__name__}: {str(error).strip()[:600]} ({Path(place.filename).name}:{place.lineno})"
        answer = Failure(summary, traceback.format_exc())
    (folder / ANSWER).write_bytes(pickle.dumps(answer))
    os._exit(0)  # taking a full-size model apart takes seconds


if __name__ == "__main__":
    main(Path(sys.argv[1]))
