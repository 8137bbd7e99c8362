"""What is wrong with a Megatron job apart from its size, each with its fix."""

import difflib
import re
from collections.abc import Iterator

from megatron_memfix.rules import settings
from megatron_memfix.rules.signs import Cause
from megatron_memfix.rules.sizing import GIB
from megatron_memfix.tools.job import Job
from megatron_memfix.tools.job import flags as megatron_flags
from megatron_memfix.tools.job.releases import NEGATED, NEWEST, OLDEST, RENAMED, known_flags, show
from megatron_memfix.tools.plan import layout, limits, loaders, memory, standing
from megatron_memfix.tools.plan.architecture import Architecture
from megatron_memfix.tools.plan.layer_memory import REPADDED_PACKS, repads_packs
from megatron_memfix.tools.plan.layout import OWN_ETP_SINCE, Layout
from megatron_memfix.tools.plan.result import Finding
from megatron_memfix.tools.plan.state import HALF_GRADIENTS

SEVERITIES = ("error", "warning", "info")
READ_FROM_ENVIRONMENT = re.compile(
    r"(PYTORCH|NCCL|NVTE|TORCH|CUDA|MEGATRON|FPS)_\w+|\w*(MAX|MIN)_(PIXELS|TOKEN_NUM)|NNODES|NODE_RANK|NPROC_PER_NODE"
)
HUGE_STEP_TOKENS = 2_000_000
LONGEST_USEFUL_TIMEOUT = 24 * 3600


def check(job: Job, model: Architecture) -> list[Finding]:
    found = [Finding("error", message, fix) for message, fix in layout.faults(job, model)]
    for rules in (_model, _flag_names, _idle_flags, _script, limits.check, _old_releases, _running):
        found += rules(job, model)
    return in_order(found)


def in_order(found: list[Finding]) -> list[Finding]:
    return sorted(found, key=lambda finding: SEVERITIES.index(finding.severity))


def _model(job: Job, model: Architecture) -> Iterator[Finding]:
    if not model.is_known:
        message = f"The architecture {model.model_type} is unknown, and is planned as a plain transformer."
        yield Finding("warning", message, "Confirm with `memfix trace`.")
    if job.command == "rlhf":
        message = (
            "`megatron rlhf` is not modelled: these figures lack its reference model, paired samples and rollouts."
        )
        yield Finding("warning", message, "Take them as a lower bound.")
    if job.flag("pipeline_model_parallel_layout"):
        yield Finding(
            "warning", "A pipeline layout string is planned as an even split.", "Confirm with `memfix trace`."
        )
    yield from left_to_stock(standing.causes(job, model))
    if skipped := job.settings.skip:
        message = f"{settings.SKIP} leaves out {', '.join(sorted(skipped))}."
        yield Finding("info", message, "Unset it to save more.")


def left_to_stock(causes: dict[str, list[Cause]]) -> Iterator[Finding]:
    """One finding per cause, with all the patches that it stops."""
    for cause in dict.fromkeys(cause for each in causes.values() for cause in each):
        patches = ", ".join(patch for patch in causes if cause in causes[patch])
        yield Finding(
            "info", f"Left to stock with {cause}: {patches}.", "Remove the cause, where you can, to save more."
        )


def _flag_names(job: Job, model: Architecture) -> Iterator[Finding]:
    table, parsed, ignored = known_flags(), job.parsed, job.flag("ignore_args_error")
    successors = RENAMED | NEGATED
    changes = []
    for name in parsed.written:
        if not table[name].exists_in(job.version):
            earlier = [old for old, new in successors.items() if new == name and table[old].exists_in(job.version)]
            other = successors.get(name) or next(iter(earlier), None)
            changes.append(
                f"--{name} is --{other}" + " (negated)" * (name in NEGATED) if other else f"--{name} is gone"
            )
    if changes:
        # Without a version, the script may well run on the release that it was written for.
        severity = "error" if job.swift_version and not ignored else "warning"
        message = f"On ms-swift {show(job.version)}, {', '.join(changes)}."
        yield Finding(severity, message, "Change them, or plan for your release with --swift-version.")  # type: ignore[arg-type]
    if ignored and "train_type" in parsed.written and not table["train_type"].exists_in(job.version):
        message = "With --ignore_args_error, swift 4.1 and later drop --train_type, and a LoRA job trains every weight."
        yield Finding("warning", message, "Write --tuner_type.")
    for name, word in parsed.unknown.items():
        nearest = difflib.get_close_matches(name, [known for known in table if table[known].exists_in(job.version)], 1)
        fix = f"Did you mean --{nearest[0]}?" if nearest else "Remove it."
        yield Finding("warning", f"{word.place}ms-swift {show(OLDEST)} to {show(NEWEST)} have no --{name}.", fix)
    for name, (first, last) in parsed.overridden.items():
        yield Finding("warning", f"--{name} is given twice, as {first} and {last}. The last counts.", "Remove one.")


def _idle_flags(job: Job, model: Architecture) -> Iterator[Finding]:
    idle = {
        "without --tuner_type lora": (job.flag("tuner_type") == "full", ("lora_", "target_modules")),
        "in a model with no experts": (not model.experts, ("moe_",)),
        "without a vision tower": (model.tower is None, ("freeze_vit", "freeze_aligner", "vit_", "max_pixels")),
        "without --packing true": (not job.flag("packing"), ("packing_length",)),
        "without --optimizer_cpu_offload true": (
            not job.flag("optimizer_cpu_offload"),
            ("optimizer_offload_fraction",),
        ),
        "before swift 3.12 without --streaming true": (
            loaders.ignores_prefetch_factor(job),
            ("dataloader_prefetch_factor",),
        ),
        "unless recompute is selective": (job.flag("recompute_granularity") != "selective", ("recompute_modules",)),
    }
    for when, (applies, prefixes) in idle.items():
        if applies and (names := [f"--{name}" for name in job.flags if name.startswith(prefixes)]):
            yield Finding("warning", f"{', '.join(names)}: no effect {when}.", "Remove that, or add what it needs.")


def _script(job: Job, model: Architecture) -> Iterator[Finding]:
    if (launch := job.launch) is None:
        return
    for name, word in launch.unexported.items():
        if READ_FROM_ENVIRONMENT.fullmatch(name) and not (
            launch.uses_torchrun and name.startswith(("NN", "NODE", "NPROC"))
        ):
            yield Finding(
                "warning",
                f"{word.place}{name} is never exported, so training does not see it.",
                "Put `export` before it.",
            )
    yield from (Finding("info", message, fix) for message, fix in launch.notes)
    if launch.guess:
        yield Finding("warning", launch.guess, "Pass --gpus N for the real cluster.")
    elif "gpus" in job.assumed:
        yield Finding("info", f"The job gives no GPU count, so {job.gpus} are assumed.", "Pass --gpus N.")
    for word in job.parsed.stray:
        yield Finding("warning", f"{word.place}a variable that is not set here may hold further flags.", "Set it.")
    for words in launch.exports:
        tested = [values for name, values in megatron_flags.group(words) if name.text == "test_convert_precision"]
        on = tested and all(megatron_flags.TRUTH.get(word.text.lower()) for word in tested[-1])
        if on and job.may_predate((3, 6)):
            size = f"{model.parameters * 4 / GIB:.0f} GiB"
            message = (
                f"Before swift 3.6, the export's --test_convert_precision puts the model on one GPU in fp32: {size}."
            )
            yield Finding("warning", message, "Remove that flag, or upgrade.")


def _old_releases(job: Job, model: Architecture) -> Iterator[Finding]:
    split = Layout.of(job)
    if split.pp == 4 and job.may_predate((3, 5)):
        yield Finding(
            "warning", "Before swift 3.5, a pipeline of 4 stages could hang before its first step.", "Upgrade."
        )
    if job.may_predate((3, 4)):
        message = "An assertion on `cu_seqlens_q == None` under packing comes from a March 2025 snapshot of Megatron."
        yield Finding("info", message, "Use the Megatron release that swift pins.")
    if model.experts and split.tp > 1 and layout.FLAGS["etp"] not in job.flags and job.may_predate(OWN_ETP_SINCE):
        old = job.with_flags({layout.FLAGS["etp"]: split.tp})
        terms = memory.estimate(old, model, patched=False).terms
        shards = Layout.of(old).expert_dp
        message = (
            f"Before swift 3.9, expert tensor parallelism defaults to TP. EP {split.ep} x ETP {split.tp} leaves the "
            f"experts' optimizer state {'unsharded' if shards == 1 else f'in {shards} shards'}: "
            f"{terms['weights'] + terms['gradients'] + terms['optimizer']:.0f} GiB before activations."
        )
        yield Finding("warning", message, "Add --expert_tensor_parallel_size 1 and raise EP or PP, or upgrade.")
    if model.has_linear_attention and repads_packs(job):
        message = (
            "Before swift 3.9, linear attention pads each pack again, to samples x longest sample. "
            f"That depends on the data: this plan assumes {REPADDED_PACKS} times the pack."
        )
        yield Finding("warning", message, "Upgrade, or turn packing off.")
    if (
        model.tower
        and job.flag("freeze_vit")
        and job.may_predate((4,))
        and job.flags.get("vit_gradient_checkpointing", True)
    ):
        message = "On swift 3 the frozen vision tower still keeps a graph."
        yield Finding("info", message, "--vit_gradient_checkpointing false ends that, and so does memfix.")
    if HALF_GRADIENTS[0] <= job.version <= HALF_GRADIENTS[1]:
        message = "Gradients take 2 bytes on swift 4.0.0 to 4.3.1, and 4 on other releases."
        yield Finding("info", message, "Plan again before you upgrade.")


def _running(job: Job, model: Architecture) -> Iterator[Finding]:
    if model.has_linear_attention:
        message = (
            "Linear attention is slow without flash-linear-attention, "
            "and its context parallelism needs megatron-core 0.18."
        )
        severity = "warning" if Layout.of(job).cp > 1 else "info"
        yield Finding(severity, message, "Check what is installed.")  # type: ignore[arg-type]
    if job.flag("packing") and (tokens := job.flag("global_batch_size") * job.length) >= HUGE_STEP_TOKENS:
        message = f"A step is {tokens / 1e6:.1f} million tokens, which explains a long step time."
        yield Finding("info", message, "Lower --global_batch_size for more frequent steps.")
    if job.nodes > 1 and job.flag("ddp_timeout") > LONGEST_USEFUL_TIMEOUT:
        message = f"A hang would never end: --ddp_timeout is {job.flag('ddp_timeout'):,} seconds."
        yield Finding("info", message, "Set it to 3600 or so.")
