"""What `make gpu` runs: the kernel tests and then the suite, in this Python, into which nothing is installed.

It imports only the standard library, since it runs before the wheels are on the path.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu import wheels

GROUPS = ("layers", "dense", "unpermute", "offload", "head", "rlhf", "rank")  # The longest come last.
NEEDED = ("torch", "triton", "pytest")
CORES_PER_TEST_FILE = 2


def add_options(parser: argparse.ArgumentParser, parts: Sequence[str]) -> None:
    parser.add_argument("--toy", action="store_true", help="tiny sizes on the CPU: times nothing real")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="the parts to run")
    parser.add_argument("--output", type=Path, help=f"the results file, by default {default_output(False)}")


def default_output(toy: bool) -> Path:
    return Path("build/toy.json" if toy else "benchmarks/results/gpu.json")


def require_gpu(toy: bool) -> None:
    """Without one the GPU tests would skip, and the rest would pass in Triton's interpreter."""
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        raise SystemExit(
            f"{sys.executable} lacks {', '.join(missing)}. Name an environment that has them with VENV=DIR, "
            "or let `make env` build one."
        )
    if toy:
        return
    probe = _python(["-c", "import torch; torch.ones(1).cuda().sum().item()"], os.environ)
    if probe.returncode:
        cause = probe.stdout.rpartition("Error: ")[2].strip()
        raise SystemExit(f"The torch of {sys.executable} finds no GPU to run on: {cause}")


def run_tests(env: dict[str, str]) -> bool:
    """Their time goes into compiling, so several files run at once."""
    files = [*sorted(wheels.ROOT.glob("tests/kernels/test_*.py")), wheels.ROOT / "tests/patches/test_offload.py"]

    def passes(file: Path) -> bool:
        # A cluster's own pytest plugins are not needed, and some are slow to import.
        command = ["-m", "pytest", "-q", "-rfEs", "--tb=short", "-m", "not slow", str(file)]
        run = _python(command, env | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
        print(f"{file.relative_to(wheels.ROOT)}\n{run.stdout}", flush=True)
        return run.returncode == 0

    with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) // CORES_PER_TEST_FILE, 1)) as pool:
        return all(list(pool.map(passes, files)))


def _python(arguments: list[str], env: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.node", description=__doc__)
    add_options(parser, ("tests", *GROUPS))
    parser.add_argument("--wheels", type=Path, default=wheels.FOLDER, help="the folder that `make wheels` filled")
    args, start = parser.parse_args(), time.monotonic()
    require_gpu(args.toy)
    # Left over from a job or a debugging run, these would patch stock, or keep the kernels off the card.
    ignored = ("MEGATRON_MEMFIX", "TRITON_INTERPRET")
    env = {name: value for name, value in wheels.environment(args.wheels).items() if not name.startswith(ignored)}
    if args.toy:
        env["CUDA_VISIBLE_DEVICES"] = ""
    passed = {}
    if "tests" in args.only:
        passed["tests"] = run_tests(env)
    if groups := [part for part in args.only if part != "tests"]:
        options = ["--only", *groups, "--output", str(args.output or default_output(args.toy)), *["--toy"] * args.toy]
        passed["suite"] = not subprocess.run([sys.executable, "-m", "benchmarks.gpu", *options], env=env).returncode
    verdicts = ", ".join(f"{part} {'passed' if ok else 'FAILED'}" for part, ok in passed.items())
    print(f"make gpu: {verdicts}, in {time.monotonic() - start:.0f} s.")
    sys.exit(not all(passed.values()))


if __name__ == "__main__":
    main()
