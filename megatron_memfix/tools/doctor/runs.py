"""Starts the real `megatron` command for a few steps, on the stand-in or on real GPUs."""

import contextlib
import os
import pickle
import re
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from megatron_memfix.rules import attention_kernels, settings
from megatron_memfix.rules.cards import FLASH_2
from megatron_memfix.runtime.handshake import installed_versions
from megatron_memfix.tools.job.flags import to_words
from megatron_memfix.tools.job.releases import NEGATED, RENAMED, Version, known_flags, parse_version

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
# Swift's defaults for precision, packing and fusion. Routing diverges once the weights do, so one step is compared.
AS_USERS_TRAIN = {"bf16": True, "torch_dtype": "bfloat16", "padding_free": True, "train_iters": 1}
AS_USERS_TRAIN |= {"cross_entropy_loss_fusion": True, "gradient_accumulation_fusion": True}
LOW_PRECISION = re.compile("bf16|torch_dtype|fp8_|cross_entropy_|main_grads_dtype|use_precision_aware")
PACKED = {"micro_batch_size": 2, "global_batch_size": 4}
SWIFT3_MODEL_TYPES = {"qwen3_vl_moe": "qwen3_moe_vl"}
# Flash attention has no fp32 kernel, and packed sequences need it.
FP32_ON_GPU = {"attention_backend": "unfused", "padding_free": False}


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
    recorder: str = f"{__package__}.worker:Recorder"  # the class that watches each rank, as "module:class"
    timeout_seconds: float = 600

    def patched(
        self, chunk_tokens: int | None = 24, gpu_gib: float | None = 0, skip: str = "", host_gib: float | None = None
    ) -> "Run":
        """Return the run with the plugin on. The defaults force tiles and offload, which a tiny job never needs."""
        chosen = {
            settings.CHUNK_TOKENS: chunk_tokens,
            settings.GPU_GIB: gpu_gib,
            settings.SKIP: skip,
            settings.HOST_GIB: host_gib,
        }
        variables = {name: str(value) for name, value in chosen.items() if value is not None}
        return replace(self, env={settings.SWITCH: "1"} | variables | self.env)

    def in_fp32(self) -> "Run":
        """Return the run in fp32, as the reference for one in bf16 or FP8."""
        flags = {name: value for name, value in self.flags.items() if not LOW_PRECISION.match(name)}
        if self.on_gpu:
            flags |= FP32_ON_GPU
        return replace(self, flags=flags)

    def words(self, folder: Path) -> list[str]:
        on_gpu = self._bf16_on_gpu() if self.flags.get("bf16") else FP32_ON_GPU
        device = on_gpu if self.on_gpu else {"ddp_backend": "gloo"}
        flags = FLAGS | device | {"output_dir": folder} | self.flags
        version = swift_version()
        return to_words(in_release(flags, version) | _needed_by_release(flags, version))

    def _bf16_on_gpu(self) -> dict[str, Any]:
        """Return the attention flags: flash attention if it is installed, in the tower too, and otherwise cuDNN."""
        installed = attention_kernels.installed()
        backend = self.flags.get("attention_backend", "flash" if installed else "fused")
        in_tower = {"vit_attn_impl": None} if backend == "flash" and FLASH_2 in installed else {}
        return {"attention_backend": backend} | in_tower


class RunFailed(RuntimeError):
    def __init__(self, how: str, folder: Path) -> None:
        self.log = (folder / LOG).read_text(errors="replace")
        self.cause = next(iter(re.findall(r"\w*(?:Error|Exception): .*", self.log)), how)[:300]
        start = self.log.find("Traceback (most recent call last)")
        excerpt = self.log[-3000:] if start < 0 else self.log[start:][:30_000]
        super().__init__(f"the run {how}. Its output is in {folder / LOG}:\n{excerpt}")


def prepare(run: Run, folder: Path) -> dict[str, str]:
    """Make the run's folder, and return its environment, all but MASTER_PORT."""
    (folder / "site").mkdir(parents=True)
    (folder / "run.pickle").write_bytes(pickle.dumps(run))
    (folder / "site" / "sitecustomize.py").write_text(
        "import os\nif 'LOCAL_RANK' in os.environ:\n"
        "    from megatron_memfix.tools.doctor import worker\n    worker.start()\n"
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith(settings.SWITCH)}
    env |= {
        RUN_FILE: str(folder / "run.pickle"),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder / "site"), env.get("PYTHONPATH")])),
        "MODELSCOPE_CACHE": str(folder / "cache"),  # swift caches each dataset there
        "NPROC_PER_NODE": str(run.ranks),
        "NNODES": "1",
        "NODE_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
    }
    if run.on_gpu:
        env |= {"NVIDIA_TF32_OVERRIDE": "0", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}  # TF32 would blur the comparison
        env["CUDA_VISIBLE_DEVICES"] = first_devices(env.get("CUDA_VISIBLE_DEVICES"), run.ranks)
    else:
        env |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        env["TRITON_INTERPRET"] = str(int(run.interpret_kernels))
    return env | run.env


@contextlib.contextmanager
def reserved_port() -> Iterator[str]:
    """Hold a free port for a run's ranks to meet on, so that the kernel gives it to nobody else while they import.

    torch's store can still listen there, since both sockets set SO_REUSEADDR and this one never listens.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield str(holder.getsockname()[1])


def first_devices(visible: str | None, count: int) -> str:
    """Return one visible GPU for each rank. With more, swift would refuse the job or spread a rank over them."""
    return ",".join(visible.split(",")[:count] if visible else map(str, range(count)))


def execute(run: Run, folder: Path) -> Path:
    """Run the `megatron` command and return its folder. Raise RunFailed unless it ends well, and in time."""
    env = prepare(run, folder)
    command = [sys.executable, "-m", "swift.cli._megatron.main", run.command, *run.words(folder)]
    with reserved_port() as port:
        return supervise(command, env | {"MASTER_PORT": port}, folder, run.timeout_seconds)


def supervise(command: list[str], env: dict[str, str], folder: Path, timeout_seconds: float) -> Path:
    with (folder / LOG).open("w") as log:
        process = subprocess.Popen(command, env=env, stdout=log, stderr=subprocess.STDOUT)
    try:
        status = process.wait(timeout_seconds)
    except subprocess.TimeoutExpired:
        raise RunFailed(f"did not end in {timeout_seconds:g} s", folder) from None
    finally:
        kill_tree(process)
    if status:
        raise RunFailed(f"ended with status {status}", folder)
    return folder


def kill_tree(process: subprocess.Popen) -> None:
    """Kill a process and its descendants. A signal to its group would miss torchrun's workers."""
    if process.poll() is None:
        root = psutil.Process(process.pid)
        for member in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def swift_version() -> Version:
    return parse_version(installed_versions()["ms-swift"])


def in_release(flags: dict[str, Any], version: Version) -> dict[str, Any]:
    """Translate the newest release's flags into those of `version`."""
    table, spelt = known_flags(), {}
    earlier = {now: before for before, now in (RENAMED | NEGATED).items() if table[before].exists_in(version)}
    earlier["vit_attn_impl"] = "attn_impl"
    for name, value in flags.items():
        if name not in table or table[name].exists_in(version):
            spelt[name] = value
        elif name in earlier and value is not None:
            spelt[earlier[name]] = not value if earlier[name] in NEGATED else value
    return spelt


def _needed_by_release(flags: dict[str, Any], version: Version) -> dict[str, Any]:
    needed: dict[str, Any] = {}
    if version < (4, 6):
        needed["merge_lora"] = True  # some cannot save an adapter of stacked experts alone
    if version < (4,):
        needed |= {"load_safetensors": True, "max_position_embeddings": flags["max_length"]}
        needed |= {"distributed_backend": flags.get("ddp_backend"), "save": flags["output_dir"]}
        needed["model_type"] = SWIFT3_MODEL_TYPES.get(flags.get("model_type", ""), flags.get("model_type"))
        if flags["recompute_granularity"] == "none":  # the least that swift 3 offers is attention's core alone
            needed["recompute_granularity"] = "selective"
    return needed
