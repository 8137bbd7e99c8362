"""Both suites at toy size on the CPU. They check the suites, and time nothing."""

import itertools
import json
import math
import os
import subprocess
import sys
import time

import psutil
import pytest

from benchmarks.gpu import layers, node, probes, suite, tables
from tests.utils import ROOT


@pytest.mark.slow
@pytest.mark.extended
def test_the_one_gpu_suite_checks_times_and_reports(tmp_path):
    output = tmp_path / "gpu.json"
    parts = [part for part in node.PARTS if part != "tests"]
    command = [sys.executable, "-m", "benchmarks.gpu", "--toy", "--output", output, "--only", *parts]
    subprocess.run(command, cwd=ROOT, check=True)
    results = json.loads(output.read_text())
    kinds = {"unpermute", "unpermute backward", "frozen head", "frozen head, few labels", "trained head"}
    kinds |= {"log-probs and entropy", "distillation", "frozen head by chunk", "trained head by chunk"}
    kinds |= {probes.HOST_READ, probes.PINNING, "weight offload", "optimizer offload"}
    assert {case["kind"] for case in results["cases"]} == kinds | {
        "checkpoint offload",
        "MoE offload",
        layers.KIND,
        layers.DENSE_KIND,
        layers.STEP_KIND,
    }
    assert "rank did not run" in tables.markdown(results)
    plain, dense = (case["contenders"] for case in results["cases"][:2])
    assert all(record["compared"] > 50 for record in plain.values()) and layers.TILED_UNFUSED in dense
    for record in (*plain.values(), *dense.values()):
        assert 0 < record["error"] < 0.05 and "num_alloc_retries" in record
        # Workspaces dwarf the toy, so the bound is absolute. One model left behind would add over 1 MiB.
        assert abs(record["peak_gib"] - record["traced_gib"]) * 2**30 < 2**18
    for case in results["cases"]:
        own = [record for name, record in case["contenders"].items() if name.startswith("memfix")]
        assert all(len(record.get("ms", ())) >= 2 for record in own), own
        assert len(tables.milliseconds(case)) >= 2
    assert results["versions"]["torch"] in tables.markdown(results)
    tables.draw(results, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_target_is_missed_met_or_not_measured():
    contenders = {"memfix": {"ms": [3, 2, 9]}, "Transformer Engine": {"problem": "absent"}, "copy": {"ms": [2.0]}}
    case = {"kind": "unpermute", "contenders": contenders}
    assert [target.verdict for target in tables.targets(case)] == ["not measured", "MISSED"]
    contenders["copy"]["ms"] = [2.8]
    assert [target.verdict for target in tables.targets(case)] == ["not measured", "met"]


@pytest.mark.parametrize(("error", "fails"), [(0.014, False), (0.016, True), (math.inf, True)])
def test_one_wrong_gradient_fails_the_command(error, fails):
    stock = {"losses": 0.001, "router": 0.01, "expert": 0.01}
    figures = {"ms": [1.0], "peak_gib": 1.0, "traced_gib": 1.0}
    contenders = {"memfix": figures | layers.judge(stock | {"expert": error}, stock), "stock": figures}
    results = {"failed": {}, "cases": [{"part": "layers", "kind": layers.KIND, "size": {}, "contenders": contenders}]}
    assert ["expert" in failure for failure in suite.failures(results, ["layers"])] == [True] * fails


def test_a_broken_stock_run_does_not_excuse_a_patched_one():
    broken = {"losses": 0.001, "router": 0.01, "expert": 1.0}
    assert "expert" in layers.judge(broken, broken)["problem"]


# A sweep also uses the ports after its own. These lie below the range that the kernel hands out to other tests' ranks.
SWEEP_PORTS = itertools.count(20_000 + os.getpid() % 90 * 100, 10)


def start_nodes(output, *options):
    port = next(SWEEP_PORTS)
    env = os.environ | {"NNODES": "2", "NPROC_PER_NODE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    command = [
        sys.executable,
        "-m",
        "benchmarks.cluster",
        "--preset",
        "toy",
        "--steps",
        "2",
        "--output",
        output,
        *options,
    ]
    return [
        subprocess.Popen(command, cwd=ROOT, env=env | {"NODE_RANK": str(node)}, stdout=subprocess.PIPE, text=True)
        for node in range(2)
    ]


def finish(nodes):
    printed = [node.communicate(timeout=600)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0]
    return printed[0]


@pytest.mark.slow
@pytest.mark.extended
def test_the_cluster_sweep_survives_a_killed_run_and_a_hang_and_resumes(tmp_path):
    nodes = start_nodes(tmp_path, "--lengths", "192", "--stall-minutes", "0.01")
    finish(nodes)
    nodes = start_nodes(tmp_path, "--lengths", "192", "160")
    for run in ("160-stock", "160-memfix"):
        while not (tmp_path / run / "node1" / "output.log").exists() or not psutil.Process(nodes[1].pid).children():
            assert nodes[1].poll() is None
            time.sleep(0.1)
        for process in psutil.Process(nodes[1].pid).children(recursive=True):
            process.kill()
    finish(nodes)
    printed = finish(start_nodes(tmp_path, "--lengths", "192", "160", "128"))
    assert "160-stock:" not in printed and "128-memfix: finished" in printed

    runs = json.loads((tmp_path / "results.json").read_text())["runs"]
    outcomes = [run["outcome"] for run in runs.values()]
    assert outcomes == ["hung", "hung", "failed", "failed", "finished", "finished"]
    stock, patched = runs["128-stock"], runs["128-memfix"]
    assert stock["sample_tokens"] == patched["sample_tokens"] == [128]
    assert patched["losses"] == pytest.approx(stock["losses"], abs=1e-5) and len(stock["losses"]) == 2
    assert 0 < stock["peak_gib"] == pytest.approx(patched["peak_gib"], rel=0.05)  # Workspaces dwarf the toy.
    assert patched["skew"] >= 1 and patched["tokens_per_second"] > 0
