"""Starts the real `megatron` command for a few fp32 steps, on the stand-in or on real GPUs."""

import contextlib
import os
import pickle
import re
import socket
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from megatron_memfix import settings
from megatron_memfix.handshake import installed_versions
from megatron_memfix.job.flags import to_words
from megatron_memfix.job.releases import NEGATED, RENAMED, Version, known_flags, parse_version

RUN_FILE = "MEMFIX_PARITY_RUN"
LOG = "output.log"
FLAGS: dict[str, Any] = {
    **dict.fromkeys(("bf16", "fp16", "add_version", "check_model", "dataloader_pin_memory", "merge_lora"), False),
    **dict.fromkeys(("finetune", "moe_grouped_gemm", "moe_permute_fusion", "save_safetensors"), True),
    **dict.fromkeys(("no_save_optim", "no_save_rng"), True),
    "torch_dtype": "float32",
    "cross_entropy_loss_fusion": False,  # it rounds its gradient to bf16
    "gradient_accumulation_fusion": False,
    "tuner_type": "lora",
    "target_modules": "all-linear",
    "lora_dropout": 0,  # tiles and groups of frames draw other masks
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
    "expert_tensor_parallel_size": 1,
    "moe_aux_loss_coeff": 1e-3,
    "attention_backend": "flash",
    "vit_attn_impl": "sdpa",
    "max_length": 4096,
    "micro_batch_size": 1,
    "global_batch_size": 2,
    "train_iters": 3,
    "lr": 1e-4,
    "logging_steps": 1,
    "save_steps": 100_000,
    "dataloader_num_workers": 0,
    "dataset_num_proc": 1,
}
TWO_RANK_MOE = {"tensor_model_parallel_size": 2, "expert_model_parallel_size": 2, "sequence_parallel": True}
SWIFT3_MODEL_TYPES = {"qwen3_vl_moe": "qwen3_moe_vl"}
# Flash attention has no fp32 kernel, and packed sequences need it.
ON_GPU = {"attention_backend": "unfused", "padding_free": False}


@dataclass(frozen=True)
class Run:
    flags: dict[str, Any]  # over FLAGS; None takes one away
    ranks: int = 2
    command: str = "sft"
    env: dict[str, str] = field(default_factory=dict)
    on_gpu: bool = False
    interpret_kernels: bool = False  # without a GPU: Triton's slow interpreter, in place of the torch references
    measure_memory: bool = False
    record_gradients: bool = True
    plugins: tuple[str, ...] = ()  # "module:function", each called on every rank before Megatron's first use
    timeout_seconds: float = 600

    def patched(self, chunk_tokens: int | None = 24, gpu_gib: float | None = 0, skip: str = "") -> "Run":
        """By default with tiles and offload forced, which a tiny job would never need."""
        chosen = {settings.CHUNK_TOKENS: chunk_tokens, settings.GPU_GIB: gpu_gib, settings.SKIP: skip}
        variables = {name: str(value) for name, value in chosen.items() if value is not None}
        return replace(self, env={settings.SWITCH: "1"} | variables | self.env)

    def words(self, folder: Path) -> list[str]:
        device = ON_GPU if self.on_gpu else {"ddp_backend": "gloo"}
        flags = FLAGS | device | {"output_dir": folder} | self.flags
        return to_words(_in_release(flags, swift_version()))


class RunFailed(RuntimeError):
    def __init__(self, how: str, folder: Path) -> None:
        self.log = (folder / LOG).read_text(errors="replace")
        self.cause = next(iter(re.findall(r"\w*(?:Error|Exception): .*", self.log)), how)[:300]
        start = self.log.find("Traceback (most recent call last)")
        excerpt = self.log[-3000:] if start < 0 else self.log[start:][:30_000]
        super().__init__(f"the run {how}. Its output is in {folder / LOG}:\n{excerpt}")


def prepare(run: Run, folder: Path) -> dict[str, str]:
    """Makes the run's folder, and returns its environment."""
    (folder / "site").mkdir(parents=True)
    (folder / "run.pickle").write_bytes(pickle.dumps(run))
    (folder / "site" / "sitecustomize.py").write_text(
        "import os\nif 'LOCAL_RANK' in os.environ:\n    import megatron_memfix.parity.worker as w\n    w.start()\n"
    )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {name: value for name, value in os.environ.items() if not name.startswith(settings.SWITCH)}
    env |= {
        RUN_FILE: str(folder / "run.pickle"),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder / "site"), env.get("PYTHONPATH")])),
        "MODELSCOPE_CACHE": str(folder / "cache"),  # swift caches each dataset there
        "NPROC_PER_NODE": str(run.ranks),
        "NNODES": "1",
        "NODE_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    if run.on_gpu:
        env |= {"NVIDIA_TF32_OVERRIDE": "0", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}  # TF32 would blur the comparison
    else:
        env |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        env["TRITON_INTERPRET"] = str(int(run.interpret_kernels))
    return env | run.env


def execute(run: Run, folder: Path) -> Path:
    """Raises RunFailed unless the command ends well, and in time."""
    env = prepare(run, folder)
    command = [sys.executable, "-m", "swift.cli._megatron.main", run.command, *run.words(folder)]
    with (folder / LOG).open("w") as log:
        process = subprocess.Popen(command, env=env, stdout=log, stderr=subprocess.STDOUT)
    try:
        status = process.wait(run.timeout_seconds)
    except subprocess.TimeoutExpired:
        raise RunFailed(f"did not end in {run.timeout_seconds:g} s", folder) from None
    finally:
        kill_tree(process)
    if status:
        raise RunFailed(f"ended with status {status}", folder)
    return folder


def kill_tree(process: subprocess.Popen) -> None:
    """Torchrun gives each worker a session of its own, so a signal to the group would miss them."""
    if process.poll() is None:
        root = psutil.Process(process.pid)
        for member in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def swift_version() -> Version:
    return parse_version(installed_versions()["ms-swift"])


def _in_release(flags: dict[str, Any], version: Version) -> dict[str, Any]:
    """The newest release's flags, as an earlier one spells them."""
    table, spelt = known_flags(), {}
    earlier = {now: before for before, now in (RENAMED | NEGATED).items() if table[before].exists_in(version)}
    earlier["vit_attn_impl"] = "attn_impl"
    for name, value in flags.items():
        if name not in table or table[name].exists_in(version):
            spelt[name] = value
        elif name in earlier and value is not None:
            spelt[earlier[name]] = not value if earlier[name] in NEGATED else value
    if version < (4, 6):
        spelt["merge_lora"] = True  # some cannot save an adapter of stacked experts alone
    if version < (4,):
        spelt |= {"load_safetensors": True, "max_position_embeddings": flags["max_length"]}
        spelt |= {"distributed_backend": flags.get("ddp_backend"), "save": flags["output_dir"]}
        spelt["model_type"] = SWIFT3_MODEL_TYPES.get(flags.get("model_type", ""), flags.get("model_type"))
        if flags["recompute_granularity"] == "none":  # the least that swift 3 offers is attention's core alone
            spelt["recompute_granularity"] = "selective"
    return spelt
