"""How a job divides its model between GPUs, and the divisions that Megatron refuses."""

from collections.abc import Iterator
from dataclasses import dataclass

from megatron_memfix.tools.job import Job
from megatron_memfix.tools.plan.architecture import Architecture

FLAGS = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
}
OWN_ETP_SINCE = (3, 9)  # before it, experts were split as the other layers are
UNEVEN_STAGES = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")


@dataclass(frozen=True)
class Layout:
    gpus: int
    tp: int
    pp: int
    cp: int
    ep: int
    etp: int
    virtual_stages: int
    sequence_parallel: bool

    @classmethod
    def of(cls, job: Job) -> "Layout":
        tp, pp, cp, ep = (job.flag(FLAGS[kind]) or 1 for kind in ("tp", "pp", "cp", "ep"))
        etp = job.flags.get(FLAGS["etp"]) or (tp if job.version < OWN_ETP_SINCE else 1)
        virtual_stages = job.flag("virtual_pipeline_model_parallel_size") or 1
        return cls(job.gpus, tp, pp, cp, ep, etp, virtual_stages, job.flag("sequence_parallel") and tp > 1)

    @property
    def dp(self) -> int:
        return max(self.gpus // (self.tp * self.pp * self.cp), 1)

    @property
    def expert_dp(self) -> int:
        return max(self.gpus // (self.etp * self.ep * self.pp), 1)


def stage_sizes(job: Job, layout: Layout, layers: int) -> list[int]:
    """The layers of each pipeline stage. Where they do not divide, the first stages take one more."""
    first, last = (job.flag(name) if layout.pp > 1 else None for name in UNEVEN_STAGES)
    before = int(bool(job.flag("account_for_embedding_in_pipeline_split")))
    after = int(bool(job.flag("account_for_loss_in_pipeline_split")))
    stages = layout.pp - bool(first) - bool(last)
    each, extra = divmod(max(layers + before + after - (first or 0) - (last or 0), 0), max(stages, 1))
    sizes = [
        *([first] if first else []),
        *(each + (stage < extra) for stage in range(stages)),
        *([last] if last else []),
    ]
    sizes[0] -= before
    sizes[-1] -= after
    return sizes


def faults(job: Job, model: Architecture) -> Iterator[tuple[str, str]]:
    """Why the job cannot start, each cause with its fix."""
    layout = Layout.of(job)
    gpus, tp, pp, cp, ep, etp = layout.gpus, layout.tp, layout.pp, layout.cp, layout.ep, layout.etp
    if gpus % (tp * pp * cp):
        yield (
            f"TP {tp} x PP {pp} x CP {cp} does not divide {gpus} GPUs.",
            "Change one, or pass the real count as --gpus N.",
        )
    elif (batch := job.flag("global_batch_size")) % (unit := job.flag("micro_batch_size") * layout.dp):
        yield (
            f"The global batch of {batch} is no multiple of micro-batch x DP = {unit}.",
            (f"Use --global_batch_size {-(-batch // unit) * unit}."),
        )
    if model.heads % tp:
        yield f"TP {tp} does not divide the {model.heads} attention heads.", f"Make --{FLAGS['tp']} a divisor of them."
    elif model.key_value_heads % tp and (tp % model.key_value_heads or job.version < (4,)):
        yield (
            f"TP {tp} does not divide the {model.key_value_heads} KV heads.",
            f"Make --{FLAGS['tp']} a divisor of them.",
        )
    if not model.experts and ep > 1:
        yield f"EP is {ep}, but the model has no experts.", f"Remove --{FLAGS['ep']}."
    if model.experts:
        if gpus % (etp * ep * pp):
            yield f"ETP {etp} x EP {ep} x PP {pp} does not divide {gpus} GPUs.", "Change one, or pass --gpus N."
        if model.experts % ep:
            yield f"EP {ep} does not divide the {model.experts} experts.", f"Make --{FLAGS['ep']} a divisor of them."
        if tp > 1 and not layout.sequence_parallel:
            yield "MoE layers refuse TP without sequence parallelism.", "Add --sequence_parallel true."
    yield from _pipeline_faults(job, layout, len(model.layers))
    method, granularity = job.flag("recompute_method"), job.flag("recompute_granularity")
    if granularity == "full" and not (method and job.flag("recompute_num_layers")):
        yield (
            "Full recompute needs a method and a layer count.",
            "Add --recompute_method uniform --recompute_num_layers 1.",
        )
    if granularity == "selective" and (method or job.flag("recompute_num_layers")):
        yield "Selective recompute takes no method or layer count.", "Remove them, or use --recompute_granularity full."
    if cp > 1 and model.has_linear_attention and job.version < (4,):
        yield (
            "Context parallelism for linear attention needs megatron-core 0.18.",
            "Upgrade to ms-swift 4, or use CP 1.",
        )


def _pipeline_faults(job: Job, layout: Layout, layers: int) -> Iterator[tuple[str, str]]:
    if job.flag("pipeline_model_parallel_layout"):
        return
    if layout.virtual_stages > 1 and layout.pp == 1:
        yield "Virtual stages need a pipeline.", "Remove --virtual_pipeline_model_parallel_size."
    if layout.pp > layers:
        yield f"PP {layout.pp} is more than the {layers} layers.", f"Lower --{FLAGS['pp']}."
        return
    sizes = stage_sizes(job, layout, layers)
    padded = list(sizes)
    padded[0] += bool(job.flag("account_for_embedding_in_pipeline_split"))
    padded[-1] += bool(job.flag("account_for_loss_in_pipeline_split"))
    first, last = (bool(job.flag(name)) and layout.pp > 1 for name in UNEVEN_STAGES)
    if len(set(padded[first : len(padded) - last])) > 1 or sum(sizes) != layers or min(padded) < 1:
        uneven = last_stage_layers(layers, layout.pp)
        fix = f"Set only --{UNEVEN_STAGES[1]} {uneven}." if uneven else f"Change --{FLAGS['pp']}."
        yield f"{layers} layers do not divide between {layout.pp} pipeline stages.", fix
    elif any(size % layout.virtual_stages for size in padded):
        yield (
            f"A stage's layers do not divide between {layout.virtual_stages} virtual stages.",
            "Choose a divisor of them.",
        )


def last_stage_layers(layers: int, stages: int) -> int | None:
    """A shorter last stage that leaves the others equal, if there is one."""
    left = layers - -(-layers // stages) * (stages - 1)
    return left if left > 0 else None
