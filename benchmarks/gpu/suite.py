"""Times the kernels and the offload engine against their peers on one GPU, and writes one results file."""

import argparse
import datetime
import importlib
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu import measure, peers, rank, tables

GROUPS = ("unpermute", "head", "offload")


def run_group(name: str, toy: bool, folder: Path) -> list[dict[str, Any]]:
    peers.use_folder(folder)
    if toy:
        importlib.import_module("megatron_memfix.standin.cuda").install("cpu")
    torch.manual_seed(0)
    scale = measure.TOY if toy else measure.Scale()
    return [measure.measure(case, scale) for case in importlib.import_module(f"benchmarks.gpu.{name}").cases(scale)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "--toy", action="store_true", help="tiny sizes on the CPU: checks the suite, and times nothing real"
    )
    parser.add_argument("--peers", type=Path, default=peers.DEFAULT_FOLDER, help="where peers.txt is installed")
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results/gpu.json"))
    args = parser.parse_args()
    if args.toy:
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    elif not torch.cuda.is_available():
        parser.error("torch finds no GPU. Pass --toy to check the suite on the CPU.")
    with_rank = not args.toy and rank.can_run()  # before the peers' bare Transformer Engine is on the path
    cases = []
    for group in GROUPS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            cases += process.submit(run_group, group, args.toy, args.peers).result()
    if with_rank:
        cases.append(rank.measure(measure.Scale()))
    peers.use_folder(args.peers)
    results = {
        "hardware": "CPU, toy sizes" if args.toy else torch.cuda.get_device_name(),
        "date": datetime.date.today().isoformat(),
        "versions": peers.versions() | {"cuda": torch.version.cuda},
        "cases": cases,
    }
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(json.dumps(results, indent=1) + "\n")
    print(tables.markdown(results))
