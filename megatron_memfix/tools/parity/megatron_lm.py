"""Starts Megatron-LM's own `pretrain_gpt.py` from a checkout, under torchrun and on mock data."""

import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_memfix.tools.parity import runs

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
    env["PYTHONPATH"] = os.pathsep.join([str(checkout), env["PYTHONPATH"]])
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={run.ranks}"]
    torchrun += [f"--master-addr={env['MASTER_ADDR']}", f"--master-port={env['MASTER_PORT']}"]
    with (folder / runs.LOG).open("w") as log:
        command = [*torchrun, str(checkout / run.command), *run.words(folder)]
        process = subprocess.Popen(command, env=env, stdout=log, stderr=subprocess.STDOUT)
    try:
        status = process.wait(run.timeout_seconds)
    except subprocess.TimeoutExpired:
        raise runs.RunFailed(f"did not end in {run.timeout_seconds:g} s", folder) from None
    finally:
        runs.kill_tree(process)
    if status:
        raise runs.RunFailed(f"ended with status {status}", folder)
    return folder
