"""Makes the docs' tables and plot from a results file: python -m benchmarks.gpu.tables RESULTS [PLOT]"""

import argparse
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from megatron_memfix.tools.parity.compare import ERROR_RATIO

TRACE_DISTANCE = 0.05
HEAD_PEERS = ("stock", "Liger", "cut-cross-entropy", "verl")


class Target(NamedTuple):
    what: str
    value: float | None  # None if a contender is missing
    most: float

    @property
    def verdict(self) -> str:
        return "not measured" if self.value is None else "met" if self.value <= self.most else "MISSED"


def milliseconds(case: dict[str, Any]) -> dict[str, float]:
    return {name: statistics.median(record["ms"]) for name, record in case["contenders"].items() if "ms" in record}


def targets(case: dict[str, Any]) -> Iterator[Target]:
    times, kind, own = milliseconds(case), case["kind"], case["contenders"]["memfix"]

    def against(*names: str, most: float, label: str = "") -> Target:
        theirs = [times[name] for name in names if name in times]
        ratio = times["memfix"] / min(theirs) if theirs and "memfix" in times else None
        return Target(f"time over {label or names[0]}", ratio, most)

    if kind.startswith("unpermute"):
        yield from (against("Transformer Engine", most=1), against("copy", most=1 / 0.9))
    elif kind == "frozen head":
        yield against(*HEAD_PEERS, most=1, label="the fastest peer")
        yield Target("GiB beyond inputs and gradients", own.get("extra_gib"), 1)
    elif kind == "frozen head, few labels":
        yield against("stock", most=1 / 5)
    elif kind == "trained head":
        yield against(*HEAD_PEERS, most=1.35, label="the fastest peer")
    elif kind == "checkpoint offload":
        yield against("on the device", most=1.02)
    elif kind == "MoE offload":
        yield against("pinned copy", most=1 / 0.9)
        complete = {"memfix", "compute", "memfix beside compute"} <= times.keys()
        in_turn = times["memfix beside compute"] / (times["memfix"] + times["compute"]) if complete else None
        yield Target("time beside compute, over the two in turn", in_turn, 0.9)
    else:
        if kind == "dense layer":
            whole = "memfix without the cache"
            ratio = times["memfix tiled"] / times[whole] if {whole, "memfix tiled"} <= times.keys() else None
            yield Target("time tiled, over whole", ratio, 1.05)
            yield against(whole, most=0.88, label="that without the cache")
        else:
            yield against("stock", most=1)
        for name, record in case["contenders"].items():
            if "error_ratio" in record and name != "stock":
                yield Target(f"{name}: worst error against fp32, over stock's", record["error_ratio"], ERROR_RATIO)
            if not {"ms", "traced_gib"} <= record.keys():
                yield Target(f"{name}: peak's distance from the trace", None, TRACE_DISTANCE)
                continue
            peak, traced = record["peak_gib"], record["traced_gib"]
            what = f"{name}: distance of the peak, {peak:.4g} GiB, from the trace's {traced:.4g}"
            yield Target(what, abs(peak / traced - 1), TRACE_DISTANCE)


def label(case: dict[str, Any]) -> str:
    return ", ".join(
        [case["kind"], *(f"{name} {case['size'][name]:,}" for name in ("tokens", "vocabulary") if name in case["size"])]
    )


def markdown(results: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    lines = [f"Measured on {results['hardware']}, {results['date']}, with {versions}.", ""]
    lines += ["| Case | Median ms | Target | Result | At most | |", "|---" * 6 + "|"]
    problems: dict[str, None] = {}
    for case in results["cases"]:
        times = ", ".join(f"{name} {ms:.2f}" for name, ms in milliseconds(case).items())
        for target in targets(case):
            value = "" if target.value is None else f"{target.value:.3f}"
            lines.append(
                f"| {label(case)} | {times} | {target.what} | {value} | {target.most:.2f} | {target.verdict} |"
            )
        problems |= {
            f"- {name}: {each['problem']}": None for name, each in case["contenders"].items() if "problem" in each
        }
    notes = [f"- {case['kind']} ran on {case['engine']}." for case in results["cases"] if "engine" in case]
    notes += [f"- {group} did not run: {why}." for group, why in results["not_run"].items()]
    notes += [f"- {group} FAILED: {why}" for group, why in results["failed"].items()]
    return "\n".join([*lines, "", *notes, *problems])


def draw(results: dict[str, Any], file: Path) -> None:
    from matplotlib.figure import Figure

    found = ((case, target) for case in results["cases"] for target in targets(case))
    rows = [(f"{label(case)}: {each.what}", each.value / each.most) for case, each in found if each.value is not None]
    figure = Figure(figsize=(11, 1 + len(rows) / 4), layout="constrained")
    axes = figure.subplots()
    axes.barh([name for name, _ in rows], [share for _, share in rows])
    axes.axvline(1, color="black")
    axes.invert_yaxis()
    axes.set(xlabel="Result over target (lower is better)", title=results["hardware"])
    figure.savefig(file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("plot", type=Path, nargs="?")
    args = parser.parse_args()
    saved = json.loads(args.results.read_text())
    print(markdown(saved))
    if args.plot:
        draw(saved, args.plot)
