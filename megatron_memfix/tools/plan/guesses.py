"""Where something that nobody stated decides a verdict, gives the other answer and the option that settles it."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from megatron_memfix.tools.job import Job, media
from megatron_memfix.tools.plan import memory, reach
from megatron_memfix.tools.plan.architecture import Architecture
from megatron_memfix.tools.plan.result import Finding, Memory

NEXT_CARD_GIB = 95.0  # an H20's


class Guess(NamedTuple):
    option: str
    planned: str  # as it was assumed
    at_best: Callable[[Job], Job]


def check(job: Job, model: Architecture, planned: Memory, patched: bool) -> list[Finding]:
    side = "With memfix it" if patched else "Stock"
    if planned.fits:
        if "video_share" not in job.assumed or job.video_share >= media.USUAL_SHARE:
            return []
        if memory.estimate(replace(job, video_share=media.USUAL_SHARE), model, patched).fits:
            return []
        message = f"{side} fits with {job.video_description}. It does not fit with {media.USUAL_SHARE:.0%}."
        return [Finding("warning", message, "Settle it with --video-share.")]
    guesses = list(_guesses(job))
    rounds = [list(itertools.combinations(guesses, count)) for count in range(1, len(guesses) + 1)]
    if "gpu_gib" in job.assumed:  # The default card is the likeliest guess, so it is doubted last.
        card = Guess("--gpu-memory", f"cards of {job.gpu_gib:g} GiB", lambda job: replace(job, gpu_gib=NEXT_CARD_GIB))
        rounds += [[(card,)], *([(card, *chosen) for chosen in each] for each in rounds)]
    for choices in rounds:
        if found := [each for chosen in choices if (each := _finding(job, model, side, patched, chosen))]:
            return found
    return []


def _guesses(job: Job) -> Iterator[Guess]:
    if "mean_length" in job.assumed:
        each = f"all {job.samples} samples of a micro-batch" if job.samples > 1 else "a sample"
        planned = f"{each} at the full {job.length:,} tokens"
        yield Guess("--mean-length", planned, lambda job: replace(job, mean_length=reach.MEAN_STEP))
    if "video_share" in job.assumed and job.video_share:
        yield Guess("--video-share", job.video_description, lambda job: replace(job, video_share=0))
    if "host_gib" in job.assumed:
        yield Guess("--host-memory", f"{job.host_gib:,g} GiB on a node", lambda job: replace(job, host_gib=math.inf))


def _finding(job: Job, model: Architecture, side: str, patched: bool, chosen: tuple[Guess, ...]) -> Finding | None:
    options, hopeful = [guess.option for guess in chosen], job
    for guess in chosen:
        hopeful = guess.at_best(hopeful)
    if not memory.estimate(hopeful, model, patched).fits:
        return None
    needs = [f"cards of {NEXT_CARD_GIB:g} GiB"] * ("--gpu-memory" in options)
    if "--mean-length" in options:
        hopeful = replace(hopeful, mean_length=reach.longest_mean(hopeful, model, patched))
        is_mean = job.samples > 1 and job.flag("padding_free")  # Otherwise each is padded to the longest.
        needs.append(f"{'a mean sample length' if is_mean else 'samples'} of up to {hopeful.mean_length:,} tokens")
    if "--video-share" in options:
        needs.append("text alone")
    if "--host-memory" in options:
        needs.append(f"{reach.least_host_gib(hopeful, model, patched):,} GiB on a node")
    assumed = " and ".join(guess.planned for guess in chosen)
    message = f"{side} does not fit with {assumed}. It fits with {' and '.join(needs)}."
    return Finding("warning", message, f"Settle it with {' and '.join(options)}.")
