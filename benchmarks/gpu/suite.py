"""Times full-size layers, the kernels and the offload engine against their peers on one GPU, into one results file."""

import argparse
import datetime
import importlib
import json
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import torch

from benchmarks.gpu import layers, measure, node, peers, rank, tables
from megatron_memfix.tools.standin import memory

ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}


def run_group(name: str, toy: bool) -> list[dict[str, Any]]:
    scale = measure.TOY if toy else measure.Scale()
    if name == "rank":
        return [rank.measure(scale)]
    if name == "dense":
        scale = layers.dense(scale)
    elif name != "layers":
        return _in_new_process(_measure_cases, name, scale, toy)
    case = _in_new_process(layers.measure, scale, toy)
    card_bytes = memory.H800_BYTES if toy else torch.cuda.get_device_properties(0).total_memory
    try:
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="0"):
            traced = _in_new_process(layers.trace, scale, card_bytes)
    except Exception as error:  # What was measured is still worth keeping.
        traceback.print_exc()
        case["contenders"]["memfix"].setdefault("problem", f"the trace failed with {measure.describe(error)}")
    else:
        for contender, record in case["contenders"].items():
            record["traced_gib"] = traced[contender]
    return [case]


def _measure_cases(name: str, scale: measure.Scale, toy: bool) -> list[dict[str, Any]]:
    if toy:
        importlib.import_module("megatron_memfix.tools.standin.cuda").install("cpu")
    torch.manual_seed(0)
    return [measure.measure(case, scale) for case in importlib.import_module(f"benchmarks.gpu.{name}").cases(scale)]


def _in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def failures(results: dict[str, Any]) -> Iterator[str]:
    """What fails the command. A missed target or a peer's problem is only reported."""
    yield from (f"{group}: {why}" for group, why in results["failed"].items())
    for case in results["cases"]:
        for name, record in case["contenders"].items():
            if name.startswith("memfix") and "problem" in record:
                yield f"{tables.label(case)}, {name}: {record['problem']}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    node.add_options(parser, node.GROUPS)
    args = parser.parse_args()
    if args.toy:
        os.environ |= ON_THE_CPU
    elif not torch.cuda.is_available():
        parser.error("torch finds no GPU. Pass --toy to check the suite on the CPU.")
    # As swift sets it. With one hardware queue, a copy on a side stream may overlap less. CUDA reads it as it starts.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    results: dict[str, Any] = {
        "hardware": "CPU, toy sizes" if args.toy else torch.cuda.get_device_name(),
        "date": datetime.date.today().isoformat(),
        "versions": peers.versions() | {"cuda": torch.version.cuda},
        "CUDA_DEVICE_MAX_CONNECTIONS": os.environ["CUDA_DEVICE_MAX_CONNECTIONS"],
        "cases": [],
        "seconds": {},
        "not_run": {group: "it was not asked for" for group in node.GROUPS if group not in args.only},
        "failed": {},
    }
    if "rank" in args.only and (obstacle := "it has no toy size" if args.toy else rank.obstacle()):
        results["not_run"]["rank"] = obstacle
    groups = [group for group in node.GROUPS if group not in results["not_run"]]
    results["not_run"] |= dict.fromkeys(groups, "the run was cut short")
    output = args.output or node.default_output(args.toy)
    output.parent.mkdir(parents=True, exist_ok=True)
    for group in groups:
        start = time.monotonic()
        try:
            results["cases"] += run_group(group, args.toy)
        except Exception as error:  # One group must not cost the others' figures.
            traceback.print_exc()
            results["failed"][group] = measure.describe(error)
        del results["not_run"][group]
        results["seconds"][group] = round(time.monotonic() - start)
        print(f"{group}: {results['seconds'][group]} s", flush=True)
        output.write_text(json.dumps(results, indent=1) + "\n")  # A job may be killed at its time limit.
    print(tables.markdown(results))
    if failed := list(failures(results)):
        raise SystemExit("\n".join(["FAILED:", *failed]))
