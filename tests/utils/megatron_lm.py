"""Starts Megatron-LM's own `pretrain_gpt.py` from a checkout, under torchrun and on mock data."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch.distributed as dist
import wrapt

from megatron_memfix.tools.doctor import runs
from megatron_memfix.tools.doctor.earlier_swift import INITIALIZE, allow_fp32_experts, allow_no_gpu
from megatron_memfix.tools.doctor.hooks import wrap
from megatron_memfix.tools.doctor.worker import Recorder
from tests.utils import ROOT, older_python

FLAGS: dict[str, Any] = {
    **dict.fromkeys(("mock_data", "swiglu", "disable_bias_linear", "untie_embeddings_and_output_weights"), True),
    **dict.fromkeys(("moe_grouped_gemm", "moe_permute_fusion", "no_create_attention_mask_in_dataloader"), True),
    "tokenizer_type": "NullTokenizer",
    "vocab_size": 4096,  # Before 0.16, the mock data counts up to this whatever the vocabulary.
    "num_layers": 4,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "normalization": "RMSNorm",
    "position_embedding_type": "rope",
    "init_method_std": 0.08,
    "num_experts": 8,
    "moe_ffn_hidden_size": 48,
    "moe_router_topk": 2,
    "moe_token_dispatcher_type": "alltoall",
    "moe_aux_loss_coeff": 1e-3,
    "expert_tensor_parallel_size": 1,
    "hidden_dropout": 0,
    "attention_dropout": 0,
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
    "seq_length": 128,
    "max_position_embeddings": 128,
    "micro_batch_size": 1,
    "global_batch_size": 2,
    "train_iters": 3,
    "lr": 1e-4,
    "log_interval": 1,
    "eval_iters": 0,
    "eval_interval": 100_000,
    "num_workers": 0,
    "distributed_backend": "gloo",
}


@dataclass(frozen=True)
class PretrainRun(runs.Run):
    """Its flags lie over this module's FLAGS. True gives a flag with no value, and False or None takes one away."""

    command: str = "pretrain_gpt.py"
    recorder: str = f"{__name__}:PretrainRecorder"

    def words(self, folder: Path) -> list[str]:
        words = []
        for name, value in (FLAGS | {"tensorboard_dir": folder} | self.flags).items():
            if value is not None and value is not False:
                words += [f"--{name.replace('_', '-')}"] + [str(value)] * (value is not True)
        return words


def execute(run: PretrainRun, checkout: Path, folder: Path) -> Path:
    """Raises RunFailed unless the script ends well, and in time."""
    # Megatron-LM refuses tensor parallelism without this variable.
    env = runs.prepare(replace(run, env={"CUDA_DEVICE_MAX_CONNECTIONS": "1"} | run.env), folder)
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(checkout), env["PYTHONPATH"]])  # Both have a `tests`.
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={run.ranks}"]
    with runs.reserved_port() as port:
        torchrun += [f"--master-addr={env['MASTER_ADDR']}", f"--master-port={port}"]
        command = [*torchrun, str(checkout / run.command), *run.words(folder)]
        return runs.supervise(command, env, folder, run.timeout_seconds)


class PretrainRecorder(Recorder):
    """Lets the checkout train in fp32 with nothing compiled, and logs its losses as swift does."""

    def join_trainer(self) -> None:
        older_python.install()
        wrap("megatron.training.arguments", "validate_args", allow_fp32_experts)
        wrap(INITIALIZE, "initialize_megatron", allow_no_gpu)
        wrap(INITIALIZE, "_compile_dependencies", lambda *_: None)
        wrapt.register_post_import_hook(_borrow_index_builder, "megatron.core.datasets")
        wrap("megatron.training.training", "train_step", self.train_step)

    def train_step(self, stock: Callable[..., Any], _: None, args: tuple, kwargs: dict[str, Any]) -> Any:
        from megatron import core
        from megatron.training import get_args

        self.effects.note_settings(get_args(), SimpleNamespace(megatron_core=core.__file__))
        result = stock(*args, **kwargs)
        if dist.get_rank() == dist.get_world_size() - 1:
            with (self.folder / "logging.jsonl").open("a") as lines:
                print(json.dumps({name: float(loss) for name, loss in result[0].items()}), file=lines)
        return result


def _borrow_index_builder(datasets: ModuleType) -> None:
    """Import the dataset index builder from the installed wheel. The checkout would compile it, with pybind11."""
    for wheel in metadata.distributions(name="megatron-core"):
        datasets.__path__.append(str(wheel.locate_file("megatron/core/datasets")))
