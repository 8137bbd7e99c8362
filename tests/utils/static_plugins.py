"""Changes to a training process for the tests of `optimizer_offload` and `weight_offload`."""

import itertools
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from megatron_memfix.rules.memory import GIB
from megatron_memfix.runtime import host_ledger, parked, static_memory
from megatron_memfix.runtime.session import session
from megatron_memfix.tools.doctor.hooks import wrap
from megatron_memfix.tools.doctor.runs import RUN_FILE
from megatron_memfix.tools.doctor.worker import TRAINER
from megatron_memfix.tools.standin import memory
from tests.utils import instruments, plugins

CARD_BYTES = "TEST_CARD_BYTES"


def own_file(name):
    return Path(os.environ[RUN_FILE]).parent / f"{name}-rank{os.environ['RANK']}"


def record_final_state():
    """Reads every weight, master weight and moment after the last step, as a user's callback would."""

    def finalize(stock, trainer, args, kwargs):
        stock(*args, **kwargs)
        models = *trainer.unwrapped_models, *getattr(trainer, "ref_models", ())
        state = {f"{n}.{name}": x.clone() for n, model in enumerate(models) for name, x in model.named_parameters()}
        for number, optimizer in enumerate(trainer.optimizer.chained_optimizers):
            for place, each in enumerate(optimizer.get_parameters()):
                own = {"main": each, **optimizer.optimizer.state[each]}
                own.pop("history", None)
                state |= {f"optimizer {number}.{place}.{name}": x.clone() for name, x in own.items()}
            steps = [group.get("step", -1) for group in optimizer.param_groups]
            state[f"optimizer {number}.steps"] = torch.tensor(steps)
        torch.save({name: x.detach() for name, x in state.items()}, own_file("state"))

    wrap(TRAINER, "BaseMegatronTrainer.finalize_training", finalize)


def record_moves():
    """Writes a line after each step and each save: what is parked, and the most units that were on the card at once."""
    most = {"weights": 0, "state": 0}

    def arrive(stock, block, args, kwargs):
        stock()
        for kind, is_state in (("weights", False), ("state", True)):
            units = [x for x in static_memory.units() if x.is_streamed and x.tier.is_state == is_state]
            most[kind] = max(most[kind], sum(unit.away_bytes < unit.size for unit in units))

    def moment(name):
        def record(stock, trainer, args, kwargs):
            result = stock(*args, **kwargs)
            blocks = [block for unit in static_memory.units() for block in unit.blocks]
            host_ledger.refresh()
            line = {"after": name, "on_card": dict(most), "node_bytes": session.state(host_ledger._Ledger).parked}
            line["copied_bytes"] = sum(block.size for block in blocks if block.copy)
            line["away_bytes"] = sum(block.size for block in blocks if block.is_away)
            trained = (x for model in trainer.unwrapped_models for x in model.parameters() if x.requires_grad)
            line["trained_classes"] = sorted({type(x).__name__ for x in trained})
            line["streamed"] = sum(unit.is_streamed for unit in static_memory.units())
            with own_file("moves").open("a") as lines:
                print(json.dumps(line), file=lines)
            most.update(weights=0, state=0)
            return result

        return record

    wrap(parked.__name__, "Block.start_returning", arrive)
    for method, name in (("__init__", "start"), ("train_step", "step"), ("save_checkpoint", "save")):
        wrap(TRAINER, f"BaseMegatronTrainer.{method}", moment(name))


def without_padding_flag():
    """Megatron 0.16 hands this flag to a precision-aware optimizer as if it were a tensor, and stock cannot resume."""

    def set_state(stock, optimizer, args, kwargs):
        return stock(args[0], {name: each for name, each in args[1].items() if name != "padding"})

    target = "DistributedOptimizer._set_main_param_and_optimizer_states"
    wrap("megatron.core.optimizer.distrib_optimizer", target, set_state)


def small_card():
    meter = memory.LiveBytes(int(os.environ[CARD_BYTES]))
    memory.use_meter(meter)
    wrap(TRAINER, "BaseMegatronTrainer.__init__", lambda stock, _, a, k: (meter.__enter__(), stock(*a, **k))[1])


def mark_the_load():
    def load(stock, bridge, args, kwargs):
        own_file("loaded").touch()
        return stock(*args, **kwargs)

    wrap("mcore_bridge.bridge.gpt_bridge", "GPTBridge.load_weights", load)


def rank_1_is_short_in_steps_2_and_4():
    steps = itertools.count(1)

    def train_step(stock, trainer, args, kwargs):
        is_short = next(steps) in (2, 4) and os.environ["RANK"] == "1"
        session.settings = replace(session.settings, gpu_gib=1 / GIB if is_short else None)
        return stock(*args, **kwargs)

    wrap(TRAINER, "BaseMegatronTrainer.train_step", train_step)


def killed_in_the_second_save():
    calls = itertools.count(1)

    def write(stock, writer, args, kwargs):
        if next(calls) == 2:  # The data is on disk by now, and its metadata is not.
            os.kill(os.getpid(), signal.SIGKILL)
        return stock(*args, **kwargs)

    wrap("megatron.core.dist_checkpointing.strategies.filesystem_async", "FileSystemWriterAsync.finish", write)


def edits_weights_between_steps():
    """In every way that a callback might, and keeps a view of one for the whole run."""
    kept = []

    def train_step(stock, trainer, args, kwargs):
        layers = trainer.unwrapped_models[0].decoder.layers
        weights = [next(x for x in layer.self_attention.linear_proj.parameters() if x.dim() == 2) for layer in layers]
        kept[:] = kept or [weights[3].detach()[:2]]
        weights[0].data.mul_(0.9)
        weights[1].data = weights[1] * 1.1
        with torch.no_grad():
            weights[2][0] = weights[0][1]
        kept[0].add_(0.01)
        layers[1].self_attention.linear_qkv(torch.ones(4, 1, weights[0].shape[0], dtype=weights[0].dtype))
        return stock(*args, **kwargs)

    wrap(TRAINER, "BaseMegatronTrainer.train_step", train_step)


def compiles_the_mlps():
    def compile_them(trainer):
        torch._dynamo.config.disable = False  # The stand-in turns Dynamo off.
        for name, module in trainer.unwrapped_models[0].named_modules():
            if name.endswith(".mlp"):
                module.compile(backend="aot_eager")

    plugins.before_training(compile_them)


def reads_in_a_thread():
    """Its thread calls a method of each weight again and again, from the first step to the end."""

    def start(trainer):
        weights = [each for each in trainer.unwrapped_models[0].parameters() if not each.requires_grad]
        expected = [each.abs().max() for each in weights]

        def read():
            for weight, value in itertools.cycle(zip(weights, expected, strict=True)):
                assert weight.abs().max() == value
                if has_ended.wait(0.01):
                    return

        readers.append(pool.submit(read))

    def finalize(stock, trainer, args, kwargs):
        has_ended.set()
        readers[0].result()
        return stock(*args, **kwargs)

    pool, readers, has_ended = ThreadPoolExecutor(1), [], threading.Event()
    plugins.before_training(start)
    wrap(TRAINER, "BaseMegatronTrainer.finalize_training", finalize)


def own_saved_tensor_hooks():
    """They hand autograd the parameters themselves, so that no graph holds a weight on the card."""

    def forward(stock, model, args, kwargs):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: [x], lambda held: held[0]):
            return stock(*args, **kwargs)

    wrap("mcore_bridge.model.gpt_model", "GPTModel.forward", forward)


def resets_and_extends_adams_state():
    def train_step(stock, trainer, args, kwargs):
        adam = trainer.optimizer.chained_optimizers[0].optimizer
        if trainer.state.iteration == 1:
            adam.state.clear()
        for state in adam.state.values():
            state.setdefault("history", []).append(1.0)
        return stock(*args, **kwargs)

    wrap(TRAINER, "BaseMegatronTrainer.train_step", train_step)


def hook_on_adam():
    def shrink(adam, args, kwargs):
        weights = [each for group in adam.param_groups for each in group["params"]]
        torch._foreach_mul_(weights, 1 - 1e-3 * len(weights))

    def add(trainer):
        trainer.optimizer.chained_optimizers[0].optimizer.register_step_post_hook(shrink)

    plugins.before_training(add)


def adam_counts_its_parameters():
    """As if upstream's source had been edited: the step depends on how many tensors it is given."""
    from megatron_memfix.tools.standin.extension import operators

    instruments.count_as_upstream()

    def adam(chunk, skip, lists, lr, *settings):
        operators.multi_tensor_adam(chunk, skip, lists, lr / len(lists[0]), *settings)

    def start(stock, optimizer, args, kwargs):
        stock(*args, **kwargs)
        optimizer.multi_tensor_adam = adam

    wrap("transformer_engine.pytorch.optimizers.fused_adam", "FusedAdam.__init__", start)


def stale_write_back():
    """A fault in the patch: a block that has a copy is never written back."""

    def write_back(stock, block, args, kwargs):
        return None if block.copy else stock(*args, **kwargs)

    wrap(parked.__name__, "Block._write_back", write_back)
