"""The one-GPU suite's command, on made-up parts that crash, hang and fail. They take the real parts' names."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest

from tests.utils import ROOT

pytestmark = pytest.mark.slow

PART = """
import os, subprocess, sys, time
from pathlib import Path
import torch
from benchmarks.gpu.measure import Case

def works():
    return lambda: []

def is_absent():
    raise ImportError("absent")

def breaks_the_context(after):
    calls = iter(range(after))
    def fail(*device):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\\nCompile with TORCH_USE_CUDA_DSA.")
    def run():
        if next(calls, None) is None:
            torch.cuda.synchronize = torch.cuda.empty_cache = fail
        return []
    return lambda: run

def aborts():
    os._exit(134)

def hangs():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"], start_new_session=True)
    Path(__file__).with_name("draft").write_text(f"{os.getpid()} {child.pid}")
    Path(__file__).with_name("draft").rename(Path(__file__).with_name("pids"))
    time.sleep(100)

def case(tokens, **peers):
    return Case("trained head", {"tokens": tokens}, {"memfix": works} | peers, lambda results: 0.0, 0.0)

def cases(scale):
    return [%s]
"""


@pytest.fixture
def start(tmp_path):
    """Starts the command on the parts that are given, each as the source of its cases."""
    (tmp_path / "sitecustomize.py").write_text(
        f"import benchmarks.gpu; benchmarks.gpu.__path__.insert(0, {str(tmp_path)!r})"
    )
    started = []

    def start(*options, env=None, **parts):
        for part, cases in parts.items():
            (tmp_path / f"{part}.py").write_text(PART % cases)
        command = [sys.executable, "-B", "-m", "benchmarks.gpu", "--toy", "--output", tmp_path / "gpu.json", *options]
        env = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}", "PYTHONDONTWRITEBYTECODE": "1"} | (env or {})
        started.append(subprocess.Popen([*command, "--only", *parts], cwd=ROOT, env=env))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait()


def figures(file):
    """By the case's tokens, each contender's problem or else its number of samples."""
    return {
        case["size"]["tokens"]: {
            name: each.get("problem") or len(each["ms"]) for name, each in case["contenders"].items()
        }
        for case in json.loads(file.read_text())["cases"]
    }


def survivors(folder):
    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    time.sleep(0.5)  # A killed process takes a moment to go.
    return [pid for pid in map(int, (folder / "pids").read_text().split()) if is_running(pid)]


def test_a_peer_that_breaks_the_context_or_aborts_loses_only_its_own_figure(start, tmp_path):
    # verl's fourth call is the first of the timed rounds.
    cases = "case(1, stock=works), case(2, Liger=aborts, verl=breaks_the_context(3), stock=works), case(3, verl=works)"
    assert start(head=cases).wait() == 0
    illegal = "RuntimeError: CUDA error: an illegal memory access was encountered"
    assert figures(tmp_path / "gpu.json") == {
        1: {"memfix": 2, "stock": 2},
        2: {"memfix": 2, "Liger": "its process died", "verl": illegal, "stock": 2},
        3: {"memfix": 2, "verl": 2},
    }


def test_a_part_is_stopped_at_its_limit_with_its_children_and_keeps_its_cases(start, tmp_path):
    command = start("--minutes=0.7", head="case(1, stock=works), case(2, stock=hangs)", rlhf="case(3, stock=works)")
    assert command.wait(180) == 1
    assert list(figures(tmp_path / "gpu.json")) == [1, 3]
    assert json.loads((tmp_path / "gpu.json").read_text())["failed"] == {
        "head": "it was stopped at its limit of 0.7 minutes"
    }
    assert survivors(tmp_path) == []


def test_a_case_is_written_as_it_finishes_and_a_terminated_command_leaves_no_process(start, tmp_path):
    command = start(head="case(1, stock=works), case(2, stock=hangs)")
    while not (tmp_path / "pids").exists():
        assert command.poll() is None
        time.sleep(0.1)
    command.terminate()
    command.wait()
    left = survivors(tmp_path)
    for pid in left:
        psutil.Process(pid).kill()
    assert list(figures(tmp_path / "gpu.json")) == [1] and left == []
    assert json.loads((tmp_path / "gpu.json").read_text())["failed"] == {"head": "the run was cut short"}


def test_a_target_without_a_peer_fails_the_command(start, capfd):
    assert start(head="case(1, stock=is_absent, Liger=is_absent)").wait() == 1
    assert "trained head, tokens 1, time over the fastest peer: not measured" in capfd.readouterr().err


def test_a_run_keeps_the_other_parts_unless_they_are_of_another_setup(start, tmp_path, capfd):
    start(head="case(1, stock=is_absent)", rlhf="case(2, stock=works)").wait()
    assert start(rlhf="case(3, stock=works)").wait() == 0
    assert list(figures(tmp_path / "gpu.json")) == [1, 3]
    start(rlhf="case(4, stock=works)", env={"CUDA_DEVICE_MAX_CONNECTIONS": "7"}).wait()
    assert list(figures(tmp_path / "gpu.json")) == [4] and list(figures(tmp_path / "gpu.1.json")) == [1, 3]
    assert "differ in CUDA_DEVICE_MAX_CONNECTIONS" in capfd.readouterr().out
