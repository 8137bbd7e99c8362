"""What a parity run adds to each of its training processes, stock and patched alike: the stand-in and a recorder."""

import itertools
import json
import os
import pickle
import pkgutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from megatron_memfix import standin
from megatron_memfix.parity import earlier_swift
from megatron_memfix.parity.hooks import wrap
from megatron_memfix.parity.launch import RUN_FILE, Run, swift_version

TRAINER = "swift.megatron.trainers.base"
QWEN_TEMPLATES = "swift.template.templates.qwen", "swift.llm.template.template.qwen"  # swift 4 and 3


def start() -> None:
    file = Path(os.environ[RUN_FILE])
    run: Run = pickle.loads(file.read_bytes())
    if not run.on_gpu:
        standin.install()
    if swift_version() < (4, 6):
        earlier_swift.install(run.on_gpu)
    for templates in QWEN_TEMPLATES:
        wrap(templates, "Qwen2VLTemplate.encode", _use_own_vision_ids)
    recorder = Recorder(run, file.parent)
    wrap("megatron.core.distributed", "DistributedDataParallel.__init__", recorder.take_model)
    wrap("megatron.core.optimizer", "ChainedOptimizer.step", recorder.step)
    wrap(TRAINER, "BaseMegatronTrainer.train_step", recorder.train_step)
    if run.measure_memory and not run.on_gpu:
        wrap(TRAINER, "BaseMegatronTrainer.__init__", _start_meter)
    for plugin in run.plugins:
        pkgutil.resolve_name(plugin)()


def _use_own_vision_ids(stock: Callable[..., Any], template: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Swift's Qwen templates have the released ids written into them, which a tiny vocabulary does not reach."""
    ids = template.tokenizer.convert_tokens_to_ids(["<|image_pad|>", "<|video_pad|>"])
    template.image_token_id, template.video_token_id = ids
    return stock(*args, **kwargs)


def _start_meter(stock: Callable[..., Any], trainer: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    from megatron_memfix.standin import memory

    meter = memory.LiveBytes()
    memory.use_meter(meter)
    meter.__enter__()  # for the life of the process
    stock(*args, **kwargs)


class Recorder:
    def __init__(self, run: Run, folder: Path) -> None:
        self.run, self.folder = run, folder
        self.models: list[Any] = []
        self.steps = itertools.count(1)

    def take_model(self, stock: Callable[..., Any], ddp: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        """A new adapter's B is zero, which would make A's gradient zero too."""
        model = kwargs["module"] if "module" in kwargs else args[2]
        for name, weight in model.named_parameters():
            if "lora_B" in name and weight.requires_grad and not weight.any():
                by_name = torch.Generator().manual_seed(zlib.crc32(name.encode()))  # so that replicas agree
                weight.data.copy_(0.02 * torch.randn(weight.shape, generator=by_name))
        self.models.append(model)
        stock(*args, **kwargs)

    def step(self, stock: Callable[..., Any], optimizer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Gradients are taken before clipping, since Adam would hide one that is doubled."""
        if self.run.record_gradients:
            gradients = {
                f"{chunk}.{name}": torch.from_numpy(weight.main_grad.float().cpu().numpy())  # not the whole buffer
                for chunk, model in enumerate(self.models)
                for name, weight in model.named_parameters()
                if weight.requires_grad
            }
            torch.save(gradients, self.folder / f"gradients-step{next(self.steps)}-rank{os.environ['RANK']}.pt")
        return stock(*args, **kwargs)

    def train_step(self, stock: Callable[..., Any], trainer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        torch.cuda.reset_peak_memory_stats()
        result = stock(*args, **kwargs)
        levels = {"peak": torch.cuda.max_memory_allocated(), "resting": torch.cuda.memory_allocated()}
        with (self.folder / f"memory-rank{os.environ['RANK']}.jsonl").open("a") as lines:
            print(json.dumps(levels), file=lines)
        return result
