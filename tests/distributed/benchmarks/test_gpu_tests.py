"""Which tests `make gpu` runs, and how it counts them."""

import subprocess
import sys

import pytest

from benchmarks.gpu import gpu_tests, suite

GPU, SLOW = (f"@pytest.mark.{name}\n" for name in ("gpu", "slow"))
FILES = {
    "gpu/test_kernel.py": f"def test_plain(): pass\n{SLOW}def test_slow(): 1/0\n{GPU}{SLOW}def test_both(): pass",
    "gpu/test_broken.py": "import absent_package",
    "any/test_marked.py": f"def test_plain(): 1/0\n{GPU}{SLOW}def test_good(): pass\n{GPU}def test_bad(): 1/0",
    "any/test_unmarked.py": "def test_plain(): 1/0",
    "any/test_stack.py": f"import absent_package\n{GPU}def test_job(): pass",
    "any/test_own.py": f"import megatron_memfix.absent\n{GPU}def test_job(): pass",
    "any/test_crash.py": f"import os\n{GPU}def test_job(): os._exit(9)",
}


@pytest.mark.slow
def test_it_runs_marked_tests_wherever_they_are_and_skips_only_for_a_missing_package(tmp_path):
    for name, source in FILES.items():
        (file := tmp_path / "tests" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"import pytest\n{source}\n")
    records = dict(gpu_tests.run(tmp_path))
    counts = {file: (each["passed"], len(each["failed"]), *each["skipped"].values()) for file, each in records.items()}
    assert counts == {
        "tests/gpu/test_kernel.py": (2, 0),
        "tests/gpu/test_broken.py": (0, 1),
        "tests/any/test_marked.py": (1, 1),
        "tests/any/test_stack.py": (0, 0, "needs absent_package"),
        "tests/any/test_own.py": (0, 1),
        "tests/any/test_crash.py": (0, 1),
    }
    assert "tests/any/test_marked.py: test_bad" in suite.failures(
        {"failed": {}, "cases": [], "tests": records}, ["tests"]
    )


@pytest.mark.slow
@pytest.mark.extended
def test_it_finds_every_file_in_which_pytest_finds_the_mark():
    command = [sys.executable, "-m", "pytest", "--collect-only", "--verbosity=-1", "-m", "gpu"]
    lines = subprocess.check_output(command, cwd=gpu_tests.ROOT, text=True).splitlines()
    marked = {line.partition("::")[0] for line in lines if line.startswith("tests/") and "::" in line}
    assert marked and marked <= set(gpu_tests.files())
