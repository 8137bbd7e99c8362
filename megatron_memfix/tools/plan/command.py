"""`memfix plan`: whether a job fits, why not, and what to change."""

import argparse
import math
import re
from collections.abc import Iterator
from dataclasses import replace

from megatron_memfix.rules import settings
from megatron_memfix.tools import job as jobs
from megatron_memfix.tools.job import Job
from megatron_memfix.tools.job.releases import Version, parse_version
from megatron_memfix.tools.plan import architecture, deepspeed, findings, loaders, memory, overhead, screen, search
from megatron_memfix.tools.plan.architecture import Architecture
from megatron_memfix.tools.plan.layout import Layout
from megatron_memfix.tools.plan.result import Finding, Memory, Result

SAVE_ROOM_GIB = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    jobs.add_options(parser)
    parser.add_argument("--swift-version", type=_version, metavar="V", help="the job's ms-swift (default: the newest)")


def _version(text: str) -> Version:
    if not re.fullmatch(r"v?[3-9]\.\d{1,3}(\.\w{1,9}){0,2}", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is not a release of ms-swift from 3.0 on, such as 3.11 or 4.3.1")
    return parse_version(text)


def run(args: argparse.Namespace) -> int:
    return screen.show(plan(jobs.read(args)), args.json)


def plan(job: Job) -> Result:
    model = architecture.read(job.config)
    if job.trainer != "megatron":
        return deepspeed.plan(job, model)
    stock, patched = (memory.estimate(job, model, patched) for patched in (False, True))
    found = findings.check(job, model)
    can_start = all(finding.severity != "error" for finding in found)
    if can_start:
        found += [*_pressures(job, model, stock, patched), *_reach(job, model)]
    suggestions = [] if can_start and search.fits_surely(job, patched) else search.suggest(job, model)
    return Result(
        job, "modelled", stock, patched, findings.in_order(found), [each for each in suggestions if each.flags]
    )


def _pressures(job: Job, model: Architecture, stock: Memory, patched: Memory) -> Iterator[Finding]:
    patches = set(settings.PATCH_NAMES) - set(memory.standing_aside(job, model))
    loaders_gib = job.gpus_per_node * loaders.held_gib(job, model, patches)
    if patched.host_gib > job.host_gib:
        message = (
            f"A node needs {patched.host_gib:.0f} of its {job.host_gib:g} GiB, {loaders_gib:.0f} of them for data "
            "loaders, so the job would be killed (exit code -9)."
        )
        yield Finding(
            "warning", message, "Use fewer data-loader workers, offload less, or pass the real --host-memory."
        )
    elif not patched.fits and (ample := memory.estimate(replace(job, host_gib=math.inf), model, patched=True)).fits:
        message = (
            f"Offload runs out of host memory. The job would use {ample.host_gib:.0f} GiB per node, "
            f"{loaders_gib:.0f} of them for data loaders."
        )
        fix = f"Use fewer data-loader workers, raise {settings.HOST_GIB}, or pass the real --host-memory."
        yield Finding("warning", message, fix)
    if "allocator" in patches and not overhead.has_expandable_segments(job, patches):
        cause = settings.allocator_choice(job.env) or overhead.obstacle_to_expandable_segments(job)
        message = f"Expandable segments stay off with {cause}, so the allocator's cache holds more."
        yield Finding("info", message, "Remove the cause, where you can.")
    if (dp := Layout.of(job).dp) > 1 and stock.terms["weights"] > job.gpu_gib / 3:
        message = (
            f"Data parallelism ({dp}) shards no weights: each card holds {stock.terms['weights']:.1f} GiB of them."
        )
        yield Finding("info", message, f"Raise {'EP' if model.experts else 'TP'} or PP to lower that.")
    fills_the_card = patched.fits and patched.reserved_gib > job.gpu_gib - SAVE_ROOM_GIB
    if fills_the_card and "allocator" not in patches and job.may_predate((4, 6)):
        message = "Before swift 4.6, a save can fail with an NCCL error when PyTorch's cache holds the whole card."
        yield Finding("info", message, f"Upgrade, or take allocator out of {settings.SKIP}.")


def _reach(job: Job, model: Architecture) -> Iterator[Finding]:
    stock, patched = (search.longest_length(job, model, patched) for patched in (False, True))
    if patched:
        message = f"The longest length that fits this layout is {patched:,} tokens with memfix, and {stock:,} stock."
        yield Finding("info", message, "Export MEGATRON_MEMFIX=1, and stay a tenth under it.")
    if model.experts and Layout.of(job).ep > 1:
        skews = [search.bearable_skew(job, model, patched) for patched in (False, True)]
        words = ["any" if skew == math.inf else f"up to {skew:g}" if skew else "none" for skew in skews]
        if any(skews):
            message = f"The skew that the job can bear is {words[1]} with memfix, and {words[0]} stock."
            yield Finding("info", message, "A run logs its own as memfix_skew.")
