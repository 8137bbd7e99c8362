"""Traces the reference job, and makes the tables and the plot of docs/reference-job.md.

python -m benchmarks.reference_job            # about half an hour on two cores
python -m benchmarks.reference_job --redraw   # from the saved figures
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.plan_accuracy import read_job
from megatron_memfix.rules import settings
from megatron_memfix.rules.sizing import GIB
from megatron_memfix.tools.job import Job
from megatron_memfix.tools.plan import architecture, overhead
from megatron_memfix.tools.trace import command as trace

ROOT = Path(__file__).parents[1]
RESULTS, PLOT = ROOT / "benchmarks/results/reference_job.json", ROOT / "docs/reference-job.png"


class Case(NamedTuple):
    tokens: int
    mode: str  # stock, default, or least: MEGATRON_MEMFIX_GPU_GIB=0
    skew: int = 1
    context_parallel: int = 1
    text_only: bool = False  # and without dropout


CASES = [
    *(
        Case(tokens, mode, skew)
        for tokens, mode in ((32768, "default"), (32768, "least"), (131072, "least"))
        for skew in (1, 16)
    ),
    *(Case(262144, mode, skew) for mode in ("least", "default") for skew in (1, 16)),
    *(Case(tokens, "stock") for tokens in (9000, 32768, 65536, 131072)),
    Case(32768, "stock", 4),
    Case(9000, "default"),
    Case(131072, "default"),
    *(Case(tokens, "stock", text_only=True) for tokens in (9000, 32768, 65536)),
    Case(1048576, "default", context_parallel=4),
    Case(1048576, "least", 16, context_parallel=4),
]


def reference_job(case: Case) -> Job:
    options = f"--gpus 64 --host-memory 2048 --max-length {case.tokens} --skew {case.skew}".split()
    job = read_job([str(ROOT / "examples/qwen3_vl_235b_lora.sh"), *options])
    job = job.with_flags({"context_parallel_size": case.context_parallel, "lora_dropout": 0.05 * (not case.text_only)})
    if case.context_parallel > 1:  # the script's loaders would hold more pixels than a node has memory
        job = job.with_flags({"dataloader_num_workers": 1})
    env = job.env | ({settings.GPU_GIB: "0"} if case.mode == "least" else {})
    return replace(job, env=env, video_share=0 if case.text_only else job.video_share)


def measure(case: Case) -> dict[str, Any]:
    job, start = reference_job(case), time.monotonic()
    traces = trace.run_side(job, case.mode != "stock")
    memory = trace.worst_rank(job, architecture.read(job.config), traces)
    row = case._asdict() | memory.as_json() | {"needed_gib": round(memory.needed_gib, 3), "work": traces[0].work}
    row |= {"logits_gib": round(memory.highs["logits"], 3), "seconds": round(time.monotonic() - start)}
    row["backward"] = {term: round(size / GIB, 3) for term, size in traces[0].moments["backward"].items()}
    print(case, f"{traces[0].peak / GIB:.1f} GiB in {row['seconds']} s", flush=True)
    return row


def table(rows: list[dict[str, Any]]) -> str:
    lines = ["| Tokens | Run | Skew | CP | Peak, GiB | Card needed | Fits | Pinned a node |", "|---" * 8 + "|"]
    for row in sorted(rows, key=lambda row: (row["text_only"], row["mode"] != "stock", row["tokens"], row["mode"])):
        run = {"stock": "stock", "default": "memfix", "least": "memfix, `GPU_GIB=0`"}[row["mode"]]
        cells = (
            f"{row['tokens']:,}",
            run + ", text, no dropout" * row["text_only"],
            row["skew"],
            row["context_parallel"],
        )
        sizes = (
            f"{row['peak_gib']:.1f}",
            f"{row['needed_gib']:.1f}",
            "yes" if row["fits"] else "no",
            f"{row['host_gib']:.0f}",
        )
        lines.append("| " + " | ".join(map(str, (*cells, *sizes))) + " |")
    return "\n".join(lines)


def draw(rows: list[dict[str, Any]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes, job = figure.subplots(), reference_job(CASES[0])
    lines = (
        ("stock", "Stock", "#c0392b"),
        ("default", "memfix", "#1f6fb2"),
        ("least", "memfix, saving all it can", "#2e8b57"),
    )
    for mode, label, colour in lines:
        chosen = (
            row
            for row in rows
            if (row["mode"], row["skew"], row["context_parallel"], row["text_only"]) == (mode, 1, 1, False)
        )
        axes.plot(
            *zip(*sorted((row["tokens"], row["peak_gib"]) for row in chosen), strict=True),
            "o-",
            color=colour,
            label=label,
        )
    axes.axhline(job.gpu_gib, color="black", linewidth=1)
    axes.axhspan(job.gpu_gib - overhead.outside_torch_gib(job), job.gpu_gib, color="0.88")
    axes.text(270_000, job.gpu_gib + 2, "H800: 79.6 GiB, with CUDA and NCCL in grey", ha="right")
    ticks = [32768, 65536, 131072, 196608, 262144]
    axes.set_xticks(ticks, [f"{tick // 1024}k" for tick in ticks])
    axes.set(xlim=(0, 272_000), ylim=(0, 125), xlabel="Tokens a sample", ylabel="Peak of live tensors, GiB")
    axes.set_title("Qwen3-VL-235B-A22B, LoRA, 64 GPUs (traced, not run)")
    axes.legend(loc="upper right", frameon=False)
    figure.savefig(PLOT, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--redraw", action="store_true", help="trace nothing")
    if not parser.parse_args().redraw:
        with ThreadPoolExecutor(2) as pool:
            rows = list(pool.map(measure, CASES))
        RESULTS.parent.mkdir(exist_ok=True)
        RESULTS.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    rows = json.loads(RESULTS.read_text())
    print(table(rows))
    draw(rows)


if __name__ == "__main__":
    main()
