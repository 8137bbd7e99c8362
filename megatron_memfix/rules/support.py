"""The support table: every reason for which a patch is skipped, and leaves its part of the job to stock.

The runtime, the planner, the tracer and the table in docs/supported.md all read it. A rule depends on a job's
configuration and classes alone, never on its data, so all ranks decide alike.
"""

import itertools
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from megatron_memfix.rules.conditions import Condition, Read, Rule, SkipReason, above_one

# A rule may stop one feature of a patch, and leave the rest of it on.
SEGMENTS, MTP_HEADS, SHARED_EXPERTS = "expandable segments", "MTP heads", "shared experts"
MASKED_ROWS = "masked rows"
FEATURES = {SEGMENTS: "allocator", MTP_HEADS: "cross_entropy", SHARED_EXPERTS: "mlp_tiles"}
FEATURES[MASKED_ROWS] = "cross_entropy"

_LOSS, _SORT, _MOE_TILES, _MOE_OFFLOAD = "cross_entropy", "unpermute", "moe_tiles", "moe_offload"
_HEADS = _LOSS, "log_probs", "distillation"
_OFFLOADS = _MOE_OFFLOAD, "checkpoint_offload"
_TOKEN_TILES = "mlp_tiles", "attention_tiles"
_LAYERS = "recompute", *_TOKEN_TILES
_SPARE = _CACHE, _GRAPHS = "attention_cache", "skip_recompute"
STATIC = _OPTIMIZER, _WEIGHTS = "optimizer_offload", "weight_offload"

# From this megatron-core, stock's dispatcher lets go of a recomputed layer's graph by itself.
LEAK_MENDED_IN = 0, 21

RULES: list[Rule] = []


def _rule(label: str, patches: tuple[str, ...], *conditions: Condition, fix: str = "") -> Rule:
    RULES.append(Rule(label, patches, conditions, fix))
    return RULES[-1]


def _one_of(*values: str, **names: Any) -> Condition:
    return Condition(example=values[0], holds=lambda value: value in values, **names)


def _naming_the_head(flag: str) -> Condition:
    adapters = _one_of("lora", "lora_llm", flag="tuner_type")
    return Condition("", flag, ["output_layer"], lambda names: "output_layer" in str(names), only_with=adapters)


def _recomputing(*modules: str, beside: Condition) -> Condition:
    selective = _one_of("selective", flag="recompute_granularity", only_with=beside)
    return Condition(
        "",
        "recompute_modules",
        [modules[0]],
        lambda names: not set(modules).isdisjoint(re.findall(r"\w+", str(names))),
        only_with=selective,
    )


_WITH_WEIGHTS = "mlp", "moe", "layernorm", "shared_experts", "mla_up_proj"
_OVERLAPPED, _FP8 = Condition(flag="overlap_grad_reduce"), Condition("fp8", "fp8_format", "e4m3")
_FP4 = Condition("fp4", "fp4_format", "e2m1")

# The whole job.
CUDA_GRAPHS = _rule(
    "CUDA graphs",
    ("dispatcher_leak", *_HEADS, _SORT, _MOE_TILES, *_LAYERS, *_SPARE, *_OFFLOADS, *STATIC, SEGMENTS),
    *(Condition("cuda_graph_impl", example="local"), Condition("enable_cuda_graph"), Condition("external_cuda_graph")),
)
FSDP = _rule(
    "FSDP",
    (*_HEADS, "vision", _MOE_TILES, *_LAYERS, *_SPARE, _MOE_OFFLOAD, *STATIC),
    Condition(flag="use_megatron_fsdp"),
)
# One scale covers a whole tensor, so a tile would get another. Delayed scaling also counts each module's calls.
PER_TENSOR_FP8 = _rule(
    "FP8 under delayed or per-tensor scaling",
    (_MOE_TILES, *_TOKEN_TILES, _CACHE),
    _one_of("delayed", "tensorwise", option="fp8_recipe", only_with=_FP8),
    fix="use --fp8_recipe blockwise",
)
# Transformer Engine's checkpoint updates the scales again after each recompute.
_rule(
    "FP8 under delayed scaling",
    (_GRAPHS,),
    _one_of("delayed", option="fp8_recipe", only_with=_FP8),
    fix="use --fp8_recipe blockwise",
)
_rule("FP4", (_MOE_TILES, *_TOKEN_TILES, *_SPARE), _FP4)
_rule(
    "FP8 inside attention's core",
    ("recompute", "attention_tiles", *_SPARE),
    *(Condition("fp8_dot_product_attention"), Condition("fp8_multi_head_attention")),
)
_rule(
    "custom quantisers, which may keep a state",
    (_MOE_TILES, *_LAYERS, *_SPARE),
    *(Condition(f"{kind}_quantizer_factory", example="own.factory", since=(0, 16)) for kind in ("fp8", "fp4")),
)
EARLIER_ENGINE = _rule(
    "FP4, or FP8 in experts, on Transformer Engine before 2.12, unless every layer is recomputed",
    ("recompute", _MOE_TILES),
    fix="upgrade it",
)
UNKNOWN_SCALES = _rule("a Transformer Engine that keeps its scales in an unknown way", ("recompute",))
_rule(
    "per-module quantisation",
    (_MOE_TILES, *_LAYERS, *_SPARE, _MOE_OFFLOAD, _WEIGHTS),
    Condition("quant_recipe"),
    Condition("use_kitchen"),
)
_rule(
    "Megatron's own offload",
    (_MOE_TILES, *_LAYERS, *_SPARE, *_OFFLOADS, _WEIGHTS),
    Condition("cpu_offloading"),
    Condition("fine_grained_activation_offloading", since=(0, 16)),
    Condition("moe_paged_stash", since=(0, 18)),
)
_rule(
    "a promise of bitwise equal results",
    (*_HEADS, _SORT, _MOE_TILES),
    Condition("batch_invariant_mode", since=(0, 16)),
    Condition("moe_ep_invariant_combine", since=(0, 21)),
    Condition("moe_training_matches_inference", since=(0, 21)),
)

# Code of the user's own. Each of these stops a patch only in the modules where it is found.
_RERUNNING = *_LAYERS, *_SPARE, _MOE_TILES, _MOE_OFFLOAD, *_HEADS, "vision"
HOOKED_MODULE = _rule("a hook, which would see other calls or tensors", (*_RERUNNING, _OPTIMIZER))
REPLACED_FUNCTION = _rule("a function that is not upstream's own", (*_RERUNNING, _OPTIMIZER))
FOREIGN_MODULE = _rule("a module of a class that is not upstream's own", _RERUNNING)
TRAINED_TENSOR = _rule("a trained tensor that is no parameter", _RERUNNING)
SAVED_TENSOR_HOOKS = _rule("saved-tensor hooks, or another library's checkpoint", (*_RERUNNING, "checkpoint_offload"))
CHANGED_LAYER = _rule("a weight, a setting or autocast that changed between forward and backward", _SPARE)
SHARED_WEIGHT = _rule("a weight that one checkpoint uses in two calls of layers", _SPARE)
OTHER_RANK = _rule("a reason that another rank has found", _RERUNNING)
OUTSIDE_THE_MODEL = _rule(
    "a layer that runs outside a call of its language model", (*_LAYERS, _GRAPHS, _MOE_TILES, _MOE_OFFLOAD)
)
FAILED_CHECK = _rule("a failed numeric check", (*_RERUNNING, "checkpoint_offload", _SORT, "dispatcher_leak", *STATIC))

# Layers, MLPs and attention.
MISSING_GROUPS = _rule("a `pg_collection` that lacks `tp_cp` or `tp_dp_cp`, where it is needed", (*_LAYERS, *_SPARE))
CHANGING_CP_GROUPS = _rule(
    "CP groups that change with the sample",
    (*_LAYERS, *_SPARE),
    Condition("hybrid_context_parallel", since=(0, 16), until=(0, 20)),
    Condition("dynamic_context_parallel", since=(0, 21)),
)
# A checkpoint's own backward hands its weights' gradients to DDP, in another order than on a rank that is short.
CHECKPOINTS_IN_LAYER = _rule(
    "overlapped gradient reduction beside selective recompute of weights",
    ("recompute",),
    _recomputing(*_WITH_WEIGHTS, beside=_OVERLAPPED),
    fix="use --recompute_modules core_attn, or full recompute",
)
CHECKPOINTS_IN_ATTENTION = _rule(
    "overlapped gradient reduction beside selective recompute inside attention",
    ("attention_tiles",),
    _recomputing("mla_up_proj", beside=_OVERLAPPED),
    fix="use --recompute_modules core_attn, or full recompute",
)
# Each of those checkpoints updates the scales, with a collective that a recomputed layer would leave out.
CHECKPOINTS_UPDATE_SCALES = _rule(
    "delayed FP8 scaling beside selective recompute of weights",
    ("recompute",),
    _recomputing(*_WITH_WEIGHTS, beside=_one_of("delayed", flag="fp8_recipe", only_with=_FP8)),
    fix="use --recompute_modules core_attn, or full recompute",
)
TRAINED_ARGUMENT = _rule("another input that needs a gradient", ("recompute", "attention_tiles", _GRAPHS))
SHARED_ARGUMENT = _rule("a dict that the layers share", ("recompute", _GRAPHS))
UNKNOWN_LAYER = _rule("a layer of an unlisted class, unless it passes both checks", ("recompute",))
UNKNOWN_MLP = _rule("an MLP of an unknown class", ("mlp_tiles",))
UNKNOWN_ATTENTION = _rule("an unknown kind of attention", ("attention_tiles", _CACHE))
SPARSE_CORE = _rule("sparse attention, whose backward pass needs its scores", _SPARE)
UNSIZED_LAYER = _rule("a layer whose need for memory is unknown", _SPARE)
LEAKING_DISPATCHER = _rule("a dispatcher that would hold a dropped graph, while `dispatcher_leak` is off", (_GRAPHS,))
_rule(
    "load balancing over the global batch, whose collective would come at other times on other ranks",
    ("recompute", _GRAPHS),
    Condition(
        "moe_router_load_balancing_type",
        example="global_aux_loss",
        holds=lambda kinds: any(each in str(kinds) for each in ("global", "quantile")),
    ),
)
_rule("replayed routing", ("recompute", _GRAPHS), Condition("moe_enable_routing_replay", since=(0, 16)))
_rule("overlapped TP communication, whose buffers have one size", _TOKEN_TILES, Condition("tp_comm_overlap"))
OVERLAPPED_SHARED_EXPERTS = _rule("their overlap with all-to-alls, while `moe_tiles` is off", (SHARED_EXPERTS,))
_rule("fused projections and rotary", ("attention_tiles",), Condition("fused_single_qkv_rope"))
_rule(
    "contiguous CP shards, whose positions differ",
    ("attention_tiles",),
    _one_of("contiguous", option="attention_cp_layout", since=(0, 20)),
)
PER_HEAD_STATE = _rule(
    "attention sinks or logit maxima, which are sized for all heads",
    ("attention_tiles",),
    Condition("softmax_type", example="learnable", holds=lambda kind: kind not in (None, "vanilla")),
    Condition("qk_clip", since=(0, 16)),
    Condition("log_max_attention_logit", since=(0, 16)),
)
_rule("attention dropout", ("attention_tiles",), Condition("attention_dropout", example=0.1))
LEARNT_SINKS = _rule(
    "learnt attention sinks, whose gradient comes from inside the core",
    (_CACHE,),
    _one_of("learnable", option="softmax_type"),
)

# Layer inputs.
_rule(
    "layer inputs that are split between ranks",
    ("checkpoint_offload", _GRAPHS),
    Condition("distribute_saved_activations"),
)
TENSOR_SUBCLASS = _rule("hidden states of a tensor subclass", ("checkpoint_offload",))

# MoE layers.
OTHER_FLEX = _rule(
    "a flex backend other than DeepEP",
    (_SORT, _MOE_TILES, SEGMENTS),
    Condition(
        "moe_flex_dispatcher_backend",
        example="hybridep",
        holds=lambda backend: backend not in (None, "deepep"),
        since=(0, 16),
        only_with=_one_of("flex", option="moe_token_dispatcher_type"),
    ),
)
OTHER_DEEPEP = _rule("a `deep_ep` other than DeepEP 1, which may share torch's memory over RDMA", (SEGMENTS,))
_rule(
    "the all-gather dispatcher",
    (_MOE_TILES,),
    _one_of("allgather", option="moe_token_dispatcher_type"),
    fix="use --moe_token_dispatcher_type alltoall",
)
OWN_DISPATCHER = _rule("a dispatcher that other code has changed", (_MOE_TILES,))
OWN_MOE_LAYER = _rule("a model's own MoE layer", (_MOE_TILES,))
_rule(
    "experts that are split between ranks",
    (_MOE_TILES,),
    Condition("expert_tensor_parallel_size", example=2, holds=above_one),
    fix="set it to 1",
)
_rule(
    "a capacity limit for each rank",
    (_MOE_TILES,),
    Condition("moe_expert_rank_capacity_factor", example=1.0, since=(0, 18)),
)
_rule("padding to capacity", (_SORT,), Condition("moe_pad_expert_input_to_capacity"))
_rule(
    "padded routing",
    (_SORT, _MOE_TILES),
    *(Condition("moe_router_padding_for_fp8"), Condition("moe_router_padding_for_quantization", since=(0, 16))),
)
# Each backward pass joins a queue that the schedule empties in order, so not even a numeric check may add one.
_rule("delayed weight gradients", (_MOE_TILES, *_LAYERS, *_SPARE, _MOE_OFFLOAD), Condition("delay_wgrad_compute"))
_rule(
    "delayed gradients of the experts' weights",
    (_MOE_TILES, *_LAYERS, _GRAPHS, _MOE_OFFLOAD),
    Condition("overlap_dispatch_backward_with_experts_wgrad", since=(0, 18)),
)
_rule(
    "overlapped expert communication",
    (_MOE_TILES, *_LAYERS, _GRAPHS, _MOE_OFFLOAD, _WEIGHTS),
    *(Condition("overlap_moe_expert_parallel_comm"), Condition("moe_shortcut_connection", since=(0, 20))),
)
_rule(
    "fused expert operations",
    (_MOE_TILES, "recompute", _GRAPHS, "mlp_tiles", _MOE_OFFLOAD, _WEIGHTS),
    Condition("use_transformer_engine_op_fuser", since=(0, 18)),
    Condition("moe_use_grouped_tensor", since=(0, 20)),
)
_rule(
    "an MoE megakernel",
    (_SORT, _MOE_TILES, "recompute", _GRAPHS, "mlp_tiles", _MOE_OFFLOAD, _WEIGHTS),
    Condition("moe_megakernel_backend", example="mok", since=(0, 20)),
)

# The head.
NEEDS_LOGITS = _rule(
    "a caller that needs the logits",
    _HEADS,
    _one_of("rm", flag="rlhf_type"),
    _one_of("seq_cls", "embedding", "generative_reranker", flag="task_type"),
)
_rule("logged logits", _HEADS, Condition("config_logger_dir", example="logs"))
WRAPPED_HEAD = _rule("an adapter on the head", _HEADS, _naming_the_head("target_modules"))
CHANGED_LOGITS = _rule("logits that a model changes by more than a multiplier and a soft cap", _HEADS)
UNUSUAL_HEAD = _rule("a head without a gradient reduction", _HEADS)
CASTING_HEAD = _rule("autocast, or a head that changes the dtype", _HEADS)
_rule("an FP8 head", _HEADS, Condition("fp8_output_proj", since=(0, 18)))
_rule("a deferred head gradient", _HEADS, Condition("defer_embedding_wgrad_compute"))
# These learn the order in which to prefetch from the first calls, of which a numeric check would be one.
_rule(
    "weights that are gathered for each call",
    (*_HEADS, _MOE_TILES, *_LAYERS, *_SPARE, _MOE_OFFLOAD),
    Condition("gtp_weight_remat_size", example=2, holds=above_one, since=(0, 19)),
)
_rule(
    "experts' weights that are gathered for each call",
    (_MOE_TILES, *_LAYERS, _GRAPHS, _MOE_OFFLOAD),
    Condition("expert_gtp_weight_remat_size", example=2, holds=above_one, since=(0, 19)),
)
_rule(
    "MTP heads that learn from the main head's logits, or run their backward pass early",
    _HEADS,
    *(Condition("mtp_kl_loss_weight", example=0.5, since=(0, 21)), Condition("mtp_loss_early_backward", since=(0, 21))),
)
OWN_LOSS = _rule("code beside Megatron-Bridge's own loss that may read their losses", (MASKED_ROWS,))
UNMASKED_MTP = _rule("swift up to 4.0, which trains them on unlabelled rows too", (MTP_HEADS,))
EARLIER_TRAINER = _rule("the GRPO or GKD trainer of an earlier swift", _HEADS[1:], fix="use ms-swift 4.5.3 or later")
FUSED_HEAD = _rule("the fused head of verl, which holds no logits either", ("log_probs",))
LOWEST_TEMPERATURE = 0.01  # Below it, the last bit of a scaled logit shows in a log-probability.
LOW_TEMPERATURE = _rule(f"a temperature under {LOWEST_TEMPERATURE} in verl", ("log_probs",))
SMALLER_TEACHER = _rule("a teacher whose vocabulary is smaller than the student's", ("distillation",))

# Vision.
UNKNOWN_TOWER = _rule("an unknown vision tower", ("vision",))
RECOMPUTED_TOWER = _rule(
    "a trained tower under Megatron-Bridge's own recompute",
    ("vision",),
    fix="on Megatron-Bridge 0.8, assign config.model.vision_recompute_granularity = None in Python",
)
UNMASKED_AUDIO = _rule("an audio tower that attends across its windows, unless it has flash attention", ("vision",))
INNER_FEATURES = _rule("features that are taken from a tower's inner layers", ("vision",))

# Weights and optimizer state.
OTHER_TRAINER = _rule("a trainer other than swift 4.1 or later", STATIC)
_rule("asynchronous saves, which would read the host's copy while it changes", STATIC, Condition(flag="async_save"))
_rule("Megatron's own CPU optimizer", (_OPTIMIZER,), Condition(flag="optimizer_cpu_offload"))
OTHER_OPTIMIZER = _rule(
    "an optimizer other than the distributed one, on Transformer Engine's Adam",
    (_OPTIMIZER,),
    Condition(flag="optimizer", example="sgd", holds=lambda name: name not in (None, "adam")),
    Condition(flag="use_distributed_optimizer", example=False, holds=lambda value: value is False),
)
_rule(
    "quantised parameters or moments, whose scales span the step",
    (_OPTIMIZER,),
    *(Condition(flag=f"{kind}_param_gather") for kind in ("fp8", "fp4")),
    *(
        Condition(flag=name, example="fp8", holds=lambda dtype: str(dtype) in ("fp8", "torch.uint8"))
        for name in ("exp_avg_dtype", "exp_avg_sq_dtype")
    ),
)
_rule("FP8 or FP4, whose quantised weights stay on the card", (_WEIGHTS,), _FP8, _FP4)
_rule("weights that are built on the host", (_WEIGHTS,), Condition("use_cpu_initialization"))

# The allocator. CUDA IPC and NCCL cannot register memory that lies in expandable segments.
_rule(
    "a colocated vLLM, whose sleep mode refuses them",
    (SEGMENTS,),
    _one_of("colocate", flag="vllm_mode", only_with=Condition(flag="use_vllm")),
)
ROLLOUT_ENGINE = _rule("Ray or a rollout engine, which may share the card", (SEGMENTS,), Condition(flag="use_ray"))
ASYNC_SAVES = _rule("asynchronous saves, which may use CUDA IPC", (SEGMENTS,), Condition(flag="async_save"))
_rule("an optimizer step in a CUDA graph", (SEGMENTS, _OPTIMIZER), Condition(flag="optimizer_cuda_graph"))
MEMORY_POOL = _rule("a torch.cuda.MemPool, as nccl_ub makes", (SEGMENTS,))
NCCL_REGISTRATION = _rule("NCCL's registration of whole segments", (SEGMENTS,))
OTHER_ALLOCATOR = _rule("an allocator or a driver that lacks them", (SEGMENTS,))


def in_config(patch: str, config: object) -> list[SkipReason]:
    """Return the rules for this patch or feature that Megatron's config turns on. A missing option is off."""
    options = _options(patch)
    # A running job asks several times per layer, so the rules are applied again only if a value has changed.
    values = tuple(map(getattr, itertools.repeat(config), options.names, itertools.repeat(None)))
    if values != options.values:
        read = dict(zip(options.names, values, strict=True)).get
        options.skip_reasons = [
            rule.found(condition.option) for rule, condition in options.conditions if condition.shows_in_options(read)
        ]
        options.values = values
    return options.skip_reasons


def in_flags(read: Read) -> Iterator[SkipReason]:
    """Yield the rules that swift's arguments turn on, for any patch."""
    for rule in RULES:
        yield from (rule.found(condition.name) for condition in rule.conditions if condition.shows_in_flags(read))


def describe(patch: str, reason: SkipReason) -> str:
    """Return the report's words for why a patch or feature was skipped."""
    return f"{f'{patch} are ' if patch in FEATURES else ''}left to stock with {reason}"


class _Options:
    """The options that can stop a patch, with their latest values and what those turn on."""

    def __init__(self, patch: str) -> None:
        self.conditions = [
            (rule, condition)
            for rule in RULES
            if patch in rule.patches
            for condition in rule.conditions
            if condition.option
        ]
        self.names = [
            each.option for _, condition in self.conditions for each in (condition, condition.only_with) if each
        ]
        self.values: tuple | None = None
        self.skip_reasons: list[SkipReason] = []


_options = cache(_Options)
