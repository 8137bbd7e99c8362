"""Changes to a training process that a scenario needs. Each function is named in a `Run`'s `plugins`."""

import itertools
import math
import os
import sys
from pathlib import Path

import torch

from megatron_memfix.rules import measurements, policy
from megatron_memfix.tools.doctor.hooks import arguments, wrap
from megatron_memfix.tools.doctor.runs import RUN_FILE
from megatron_memfix.tools.doctor.worker import TRAINER
from tests.utils import instruments

TILED_DELTA_NETS = "tiled-delta-nets.txt"
KEPT_GRAPHS = "kept-graphs-rank{}.txt"


def named(*functions):
    return tuple(f"{function.__module__}:{function.__name__}" for function in functions)


def before_training(action):
    """Calls `action(trainer)` before the first step."""
    steps = itertools.count()

    def train_step(stock, trainer, args, kwargs):
        if next(steps) == 0:
            action(trainer)
        return stock(*args, **kwargs)

    wrap(TRAINER, "BaseMegatronTrainer.train_step", train_step)


def delayed_copies():
    from tests.utils.races import DelayedCopies

    before_training(lambda trainer: DelayedCopies().__enter__())


def held_all_to_alls():
    from tests.utils.races import HeldAllToAlls

    held = HeldAllToAlls()
    held.install()
    wrap("megatron.core.optimizer", "ChainedOptimizer.step", lambda stock, *_: (held.check(), stock())[1])


def one_cp_rank_runs_short_before_backward():
    """In every other micro-batch. Its peer in the ring keeps all its outputs."""
    from megatron_memfix.runtime import offload

    passes = itertools.count()

    def backward_step(stock, _, args, kwargs):
        if int(os.environ["RANK"]) % 2 and next(passes) % 2:
            offload.queue().evict(math.inf)
        return stock(*args, **kwargs)

    wrap("megatron.core.pipeline_parallel.schedules", "backward_step", backward_step)


def indexer_in_fp32():
    """Sparse attention's indexer asserts bf16 before it rotates."""
    from megatron_memfix.tools.standin.hadamard import hadamard_transform

    instruments.count_as_upstream()

    def rotate(stock, _, args, kwargs):
        return hadamard_transform(args[0], args[0].shape[-1] ** -0.5)

    wrap("megatron.core.transformer.experimental_attention_variant.dsa", "rotate_activation", rotate)


def drops_rows():
    instruments.count_as_upstream()

    def drop(stock, _, args, kwargs):
        kept = stock(*args, **kwargs)
        assert kept[1].sum() < args[1].sum()
        return kept

    wrap("megatron.core.transformer.moe.router", "apply_router_token_dropping", drop)


def lora_dropout():
    """peft 0.20 with mcore-bridge 1.6 ignores --lora_dropout."""
    from megatron_memfix.tools.trace.training import restore_lora_dropout

    def force(trainer):
        for model in trainer.unwrapped_models:
            restore_lora_dropout(model, 0.3)
            assert any(isinstance(m, torch.nn.Dropout) and m.p and m.training for m in model.modules())

    before_training(force)


def all_tokens_to_first_rank():
    instruments.count_as_upstream()

    def gating(stock, router, args, kwargs):
        logits = stock(*args, **kwargs)
        return logits + 6.0 * (torch.arange(logits.shape[-1]) < 2)

    wrap("megatron.core.transformer.moe.router", "Router.gating", gating)


def restless_budget():
    """Free memory differs between ranks, and at every look."""
    from megatron_memfix.runtime import budget

    policy.smallest_tile_rows = lambda shape: 48
    levels = itertools.cycle((0, 9e5, 1e12, 1.2e6, 6e5, 2e6, 1e12)[int(os.environ["RANK"]) :])
    budget.headroom = lambda: next(levels)


def without_token_types():
    """With transformers 5.19, swift 4.6's GLM template passes on token types of the wrong length, and stock fails."""

    def forward(stock, model, args, kwargs):
        kwargs.pop("mm_token_type_ids", None)
        return stock(*args, **kwargs)

    wrap("mcore_bridge.model.mm_gpt_model", "MultimodalGPTModel.forward", forward)


def unknown_tower():
    from megatron_memfix.patches.vision import families

    families.FAMILIES = ()


def doubled_gradient():
    instruments.without_checks()  # They would catch it.

    def backward(stock, sums, args, kwargs):
        outputs, grads, inputs = args
        return [None if grad is None else grad / 2 for grad in stock(outputs, [2 * grad for grad in grads], inputs)]

    wrap("megatron_memfix.patches.common.gradient_sums", "GradientSums.backward", backward)


def no_apex():
    sys.modules["apex"] = None


def never_first_microbatch():
    """A fused layer overwrites `main_grad` in its very first call, so stock loses a second call's gradient."""

    def clear(trainer):
        for module in (module for model in trainer.unwrapped_models for module in model.modules()):
            if hasattr(module, "is_first_microbatch"):
                module.disable_parameter_transpose_cache = True

    before_training(clear)


def only_rank_1_is_short():
    from megatron_memfix.runtime import budget

    budget.headroom = lambda: 0 if os.environ["RANK"] == "1" else 1e12


def hook_on_rank_0():
    def watch(trainer):
        if os.environ["RANK"] == "0":
            trainer.unwrapped_models[0].decoder.layers[0].mlp.linear_fc2.register_forward_hook(lambda *_: None)

    before_training(watch)


def hook_on_rank_0s_experts():
    def watch(trainer):
        if os.environ["RANK"] == "0":
            trainer.unwrapped_models[0].decoder.layers[1].mlp.experts.register_forward_hook(lambda *_: None)

    before_training(watch)


def small_buckets():
    """Several to a layer, so that ranks whose gradients came in another order would pair the wrong reductions."""

    def start(stock, ddp, args, kwargs):
        arguments(stock, args, kwargs)["ddp_config"].bucket_size = 2000
        stock(*args, **kwargs)
        assert len(ddp.bucket_groups) > 12

    wrap("megatron.core.distributed", "DistributedDataParallel.__init__", start)


def short_in_step_2():
    from megatron_memfix.runtime import budget

    steps = itertools.count(1)

    def train_step(stock, trainer, args, kwargs):
        room = 0 if next(steps) == 2 else 1e12
        budget.headroom = lambda: room
        return stock(*args, **kwargs)

    wrap(TRAINER, "BaseMegatronTrainer.train_step", train_step)


def note_tiled_delta_nets():
    """Writes a line with the step's number and the groups of heads, for each call of a tiled delta net."""
    steps = []

    def call(stock, tiled, args, kwargs):
        if instruments.is_checking():
            return stock(*args, **kwargs)
        with (Path(os.environ[RUN_FILE]).parent / TILED_DELTA_NETS).open("a") as lines:
            print(len(steps), tiled.groups, file=lines)
        return stock(*args, **kwargs)

    wrap(TRAINER, "BaseMegatronTrainer.train_step", lambda stock, _, a, k: (steps.append(None), stock(*a, **k))[1])
    wrap("megatron_memfix.patches.attention_tiles.delta_net", "TiledDeltaNet.__call__", call)


def note_kept_graphs():
    """Writes how many graphs backward has used in each step."""
    from megatron_memfix.runtime import stats

    def train_step(stock, trainer, args, kwargs):
        before, result = stats.local().calls["skip_recompute"], stock(*args, **kwargs)
        with (Path(os.environ[RUN_FILE]).parent / KEPT_GRAPHS.format(os.environ["RANK"])).open("a") as lines:
            print(stats.local().calls["skip_recompute"] - before, file=lines)
        return result

    wrap(TRAINER, "BaseMegatronTrainer.train_step", train_step)


def one_length():
    """The tiny samples differ in length, and the first step's measurements now cover them all."""
    measurements.LARGEST_GROWTH = 8


def long_third_step():
    """Its samples are repeated until no measurement covers them."""
    steps = []

    def get_batch(stock, _, args, kwargs):
        batch = next(args[0])
        if len(steps) == 3:
            batch = batch | {name: batch[name].repeat(1, 20) for name in ("input_ids", "labels", "position_ids")}
        return stock(iter([batch]), *args[1:], **kwargs)

    wrap(TRAINER, "BaseMegatronTrainer.train_step", lambda stock, _, a, k: (steps.append(None), stock(*a, **k))[1])
    wrap(TRAINER, "BaseMegatronTrainer.get_batch", get_batch)


def room_for_two_graphs():
    """On rank 0. Its peer has room for them all."""
    if os.environ["RANK"] == "0":
        wrap("megatron_memfix.rules.request", "MemoryRequest.graphs_within", lambda stock, _, a, k: min(stock(*a), 2))
