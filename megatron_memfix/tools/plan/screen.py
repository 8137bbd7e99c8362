"""Prints a result: the verdict, stock beside memfix, then findings and suggestions."""

import json

from rich.console import Console
from rich.table import Table
from rich.text import Text

from megatron_memfix.tools.plan import overhead
from megatron_memfix.tools.plan.result import TERMS, Memory, Result
from megatron_memfix.tools.terminal import plain

BAR_CELLS = 14
SMALLEST_SHOWN_GIB = 0.05
STYLES = {
    **dict.fromkeys(("error", "does not fit", "cannot start"), "bold red"),
    **dict.fromkeys(("warning", "tight"), "bold yellow"),
    "fits": "bold green",
    "info": "cyan",
}


def show(result: Result, as_json: bool) -> int:
    """Prints the result, and returns the command's exit status."""
    if as_json:
        print(json.dumps(result.as_json(), indent=2))
        return result.exit_status
    console = Console(highlight=False, markup=False, emoji=False)
    console.print(_heading(result))
    console.print(_memory_table(result, "#" if console.options.ascii_only else "█"))
    if (stock := result.stock.work) and (patched := result.memfix.work):
        console.print(f"\nStep time, modelled for an H800: {patched.step_seconds / stock.step_seconds:.2f} of stock's.")
    if result.findings:
        console.print(_findings(result))
    if result.suggestions:
        console.print(Text("\nSuggestions, cheapest change first", "bold"))
    for suggestion in result.suggestions:
        console.print(Text(f"{suggestion.reserved_gib:6.1f} GiB  {plain(suggestion.note)}"))
        console.print(Text(" " * 12 + plain(suggestion.flags), "cyan"), soft_wrap=True)  # one line, to paste
    return result.exit_status


def verdict(result: Result, memory: Memory) -> str:
    if not result.can_start:
        return "cannot start"
    if not memory.fits:
        return "does not fit"
    return "tight" if overhead.is_tight(result.job, memory.needed_gib) else "fits"


def _heading(result: Result) -> Text:
    job = result.job
    details = [f"{job.length:,} tokens", f"{job.gpus:,} x {job.gpu_gib:g} GiB"]
    details += [f"skew {job.skew:g}"] * (job.skew != 1) + [f"{job.video_share:.0%} video"] * bool(job.video_share)
    heading = Text.assemble((plain(job.model_name), "bold"), ", " + ", ".join(details) + "\n")
    sides = [("Stock", result.stock), ("With memfix", result.memfix)]
    for label, memory in sides if job.trainer == "megatron" else [("This job", result.stock)]:
        word = verdict(result, memory)
        near = (
            word == "does not fit" and overhead.is_tight(job, memory.reserved_gib) and memory.host_gib <= job.host_gib
        )
        heading.append(f"{label}: ").append(word, STYLES[word]).append(" (tight).  " if near else ".  ")
    return heading.append("\n")


def _memory_table(result: Result, block: str) -> Table:
    job = result.job
    sides = [result.stock, result.memfix] if job.trainer == "megatron" else [result.stock]
    scale = max(job.gpu_gib, *(memory.reserved_gib for memory in sides))
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column(Text(f"GiB a card, {result.method}"))
    for label in ("stock", "memfix")[: len(sides)]:
        table.add_column(label, justify="right")
        table.add_column(width=BAR_CELLS, no_wrap=True)

    def cells(gib: float, at_peak: bool = True) -> list[Text]:
        style = "" if at_peak else "dim"
        return [
            Text(f"{gib:.1f}" if at_peak else f"({gib:.1f})", style),
            Text(block * round(BAR_CELLS * gib / scale), style),
        ]

    def term_cells(memory: Memory, term: str) -> list[Text]:
        elsewhere = memory.terms[term] < SMALLEST_SHOWN_GIB <= memory.highs[term]
        return cells(memory.highs[term], at_peak=False) if elsewhere else cells(memory.terms[term])

    for term, label in TERMS.items():
        if any(memory.highs[term] >= SMALLEST_SHOWN_GIB for memory in sides):
            table.add_row(label, *(cell for memory in sides for cell in term_cells(memory, term)))
    peaks = (cell for memory in sides for cell in (cells(memory.peak_gib)[0], Text(memory.moment, "not bold dim")))
    table.add_row("Peak, without those in ( )", *peaks, style="bold")
    table.add_row("CUDA, NCCL and unused cache", *(cell for m in sides for cell in cells(m.reserved_gib - m.peak_gib)))
    table.add_row(f"Reserved, of {job.gpu_gib:g}", *(c for m in sides for c in cells(m.reserved_gib)), style="bold")
    host = f"Host, of {job.host_gib:g} a node" + " (assumed)" * ("host_gib" in job.assumed)
    table.add_row(
        host, *(c for m in sides for c in (Text(f"{m.host_gib:.0f}", "red" * (m.host_gib > job.host_gib)), ""))
    )
    return table


def _findings(result: Result) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column("\nFindings", no_wrap=True)
    table.add_column(overflow="fold")
    for finding in result.findings:
        text = Text.assemble(plain(finding.message), " ", (plain(finding.fix), "cyan"))
        table.add_row(Text(finding.severity, STYLES[finding.severity]), text)
    return table
