"""Fills a folder with the wheels that `make gpu` needs, and lends them to an environment without installing them.

It imports only the standard library, since it runs before anything else is there.
"""

import argparse
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "wheels"
UNPACKED = ROOT / "build" / "unpacked"
REQUIREMENTS = ROOT / "requirements" / "wheels.txt"
MOST_BYTES = 50 * 2**20
PYTHON = "{}.{}".format(*sys.version_info)
# Only numpy needs a wheel per Python version. The limit has room for two, and this release spans 3.10 to 3.13.
DEFAULT_PYTHONS = ("3.11", "3.12")
NUMPY = ("numpy==2.2.6", "numpy==2.3.5")  # up to Python 3.13, and after it
# The modules whose names differ from their wheels'.
MODULES = {"megatron_core": "megatron.core", "ms_swift": "swift", "pyyaml": "yaml"}


def fill(folder: Path, pythons: Sequence[str], machine: str) -> None:
    """Replaces the folder's wheels only once all the new ones are there."""
    with tempfile.TemporaryDirectory() as draft:
        _download(draft, DEFAULT_PYTHONS[-1], machine, "--requirement", str(REQUIREMENTS))
        for python in pythons:
            _download(draft, python, machine, NUMPY[int(python.split(".")[1]) > 13])
        wheels = list(Path(draft).glob("*.whl"))
        size = sum(wheel.stat().st_size for wheel in wheels)
        if size >= MOST_BYTES:
            raise SystemExit(f"The wheels take {size / 2**20:.0f} MiB, over {MOST_BYTES >> 20}. Name fewer Pythons.")
        folder.mkdir(parents=True, exist_ok=True)
        names = set(map(_name, wheels))
        for stale in [wheel for wheel in folder.glob("*.whl") if _name(wheel) in names]:
            stale.unlink()
        for wheel in wheels:
            shutil.move(wheel, folder)
    print(f"{folder}: {len(wheels)} wheels, {size / 2**20:.1f} MiB, for Python {' and '.join(pythons)} on {machine}.")


def _download(folder: str, python: str, machine: str, *requirements: str) -> None:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", "--retries=1"]
    command += [f"--dest={folder}", f"--python-version={python}"]
    command += [f"--platform=manylinux{glibc}_{machine}" for glibc in ("2014", "_2_17", "_2_28")]
    if subprocess.run([*command, *requirements]).returncode:
        raise SystemExit("pip could not download the wheels. Run `make wheels` where it can, and copy the folder here.")


def environment(folder: Path, unpacked: Path = UNPACKED) -> dict[str, str]:
    """The variables under which this Python imports the checkout, and each wheel whose package it lacks.

    What is installed is what a job would run, so it wins. So does swift 3's checkout of Megatron-LM.
    """
    if not any(folder.glob("*.whl")):
        fill(folder, [PYTHON], platform.machine())
    checkout = os.environ.get("MEGATRON_LM_PATH", "")
    own = {"megatron_core"} if checkout and Path(checkout, "megatron", "core").is_dir() else set()
    paths = [str(ROOT), checkout if own else "", os.environ.get("PYTHONPATH", "")]
    wheels = sorted(folder.glob("*.whl"))
    for name in sorted(set(map(_name, wheels)) - own):
        if _is_installed(MODULES.get(name, name)):
            continue
        usable = [wheel for wheel in wheels if _name(wheel) == name and _runs_here(wheel)]
        if not usable:
            remedy = f"make wheels NODE_PYTHON={PYTHON} NODE_MACHINE={platform.machine()}"
            raise SystemExit(f"{folder} holds no {name} for this Python and processor. Fill it with `{remedy}`.")
        paths.append(str(_unpack(usable[-1], unpacked)))
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def _name(wheel: Path) -> str:
    return wheel.name.partition("-")[0].lower()


def _is_installed(module: str) -> bool:
    """A folder without an `__init__.py` is what an uninstall leaves behind."""
    try:
        spec = importlib.util.find_spec(module)
    except ModuleNotFoundError:
        return False
    return spec is not None and spec.origin is not None


def _runs_here(wheel: Path) -> bool:
    *_, abi, platforms = wheel.stem.split("-")
    if _name(wheel) == "numpy" and abi != f"cp{PYTHON.replace('.', '')}{sys.abiflags}":
        return False
    return platforms == "any" or platforms.endswith(platform.machine())


def _unpack(wheel: Path, unpacked: Path) -> Path:
    target = unpacked / wheel.stem
    if not target.exists():
        draft = unpacked / f"{wheel.stem}.partial"
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(draft)
        draft.rename(target)
    return target


def _python_version(text: str) -> str:
    major, _, minor = text.partition(".")
    if major != "3" or not minor.isdigit() or int(minor) < 10:
        raise argparse.ArgumentTypeError(f"{text!r} is not a Python version from 3.10 on, such as 3.12")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.wheels", description=__doc__)
    parser.add_argument("--wheels", type=Path, default=FOLDER, help="the folder")
    commands = parser.add_subparsers(dest="command", required=True)
    filling = commands.add_parser("fill", help="download the wheels, for a node with this Python and processor")
    filling.add_argument("--python", type=_python_version, nargs="*")
    filling.add_argument("--machine", default="x86_64")
    running = commands.add_parser("run", help="run a module, with the wheels on its path")
    running.add_argument("module")
    running.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if args.command == "fill":
        fill(args.wheels, args.python or DEFAULT_PYTHONS, args.machine)
    else:
        os.execve(sys.executable, [sys.executable, "-m", args.module, *args.arguments], environment(args.wheels))


if __name__ == "__main__":
    main()
