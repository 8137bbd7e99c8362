"""Send `torch.cuda` calls and CUDA devices to the CPU.

`torch.cuda.is_available()` stays false and tensors say that they are on the CPU, so torch itself takes its CPU paths.
`torch.cuda.current_device()` returns a `torch.device`, since an index would mean a GPU.
"""

from __future__ import annotations

import collections
import functools
import sys
import types
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any

import torch
import torch._dynamo
from torch.jit._builtins import _register_builtin
from torch.utils._device import _device_constructors

from . import gloo, memory, streams
from .edited_source import Finder

FACTORIES = (
    *("tensor", "as_tensor", "arange", "linspace", "eye", "randint", "randperm", "empty_strided"),
    *(kind + like for kind in ("empty", "zeros", "ones", "full", "rand", "randn") for like in ("", "_like")),
)
HOPPER = (9, 0)

device: torch.device | None = None


def install(target: str) -> None:
    global device
    if device is not None:
        return
    device = torch.device(target)
    _redirect_tensors()
    _redirect_named_devices()
    _replace(torch.cuda, _device_functions() | _memory_functions() | _stream_functions() | _random_functions())
    _replace(torch.cuda.random, _random_functions())
    _replace(torch.cuda.nvtx, {"range_push": lambda message: 0, "range_pop": lambda: 0})
    torch.version.cuda = torch.version.cuda or "13.0"  # Transformer Engine parses it.
    gloo.install()
    _tune_without_a_driver()
    torch._dynamo.config.disable = True  # compiling for the CPU would take minutes and say nothing about a GPU


def _replace(owner: Any, members: dict[str, Any]) -> None:
    for name, member in members.items():
        setattr(owner, name, member)


def _redirect(value: Any) -> Any:
    return device if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


def _redirected(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> torch.Tensor:
        if "device" in kwargs:
            kwargs["device"] = device if type(kwargs["device"]) is int else _redirect(kwargs["device"])
        if kwargs.pop("pin_memory", False):
            with memory.meter.on_host():
                return memory.mark_pinned(function(*args, **kwargs))
        return function(*map(_redirect, args), **kwargs)

    return call


def _redirect_tensors() -> None:
    _device_constructors()  # `with torch.device(...)` knows the factories by identity: let it cache the originals
    for name in FACTORIES:
        setattr(torch, name, _redirected(getattr(torch, name)))
        _register_builtin(getattr(torch, name), f"aten::{name}")  # so does TorchScript
    type_name = torch.Tensor.type

    @functools.wraps(type_name)
    def cuda_type_name(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Name a tensor's type as CUDA would, since Megatron's optimizers accept parameters by that name."""
        result = type_name(tensor, *args, **kwargs)
        return f"torch.cuda.{result.rpartition('.')[2]}" if isinstance(result, str) else result

    methods = {
        "to": _redirected(torch.Tensor.to),
        "cuda": lambda tensor, *args, **kwargs: tensor.to(device),
        "type": cuda_type_name,
        "pin_memory": memory.pin_memory,
        "is_pinned": memory.is_pinned,
        "record_stream": streams.record_stream,
    }
    _replace(torch.Tensor, methods)


def _redirect_named_devices() -> None:
    """Edit the few modules of Megatron that build a CUDA device by name, since `torch.device` cannot be wrapped."""
    modules = "megatron.core.distributed.fsdp", "megatron.core.models.common.embeddings.rotary_pos_embedding"
    current = "torch.cuda.current_device()"
    edits = {
        r'torch\.device\("cuda", torch\.cuda\.current_device\(\)\)': current,
        r"""torch\.device\(f["']cuda:\{torch\.cuda\.current_device\(\)\}["']\)""": current,
        r'device_type="cuda"': f"device_type={current}.type",
    }
    # It goes behind wrapt's finder, which must see an import to run its hooks.
    sys.meta_path.insert(sys.meta_path.index(PathFinder), Finder(modules, edits))


def name_the_card(name: str) -> None:
    """Make the stand-in pass for this card, so that the plugin decides by that card's rates."""
    torch.cuda.get_device_name = lambda device=None: f"stand-in {name}".strip()


def _device_functions() -> dict[str, Any]:
    def properties(device: Any = None) -> Any:
        return types.SimpleNamespace(
            name="stand-in",
            major=HOPPER[0],
            minor=HOPPER[1],
            multi_processor_count=132,
            total_memory=memory.meter.card_bytes,
        )

    return {
        "current_device": lambda: device,
        "device_count": lambda: 1,
        "set_device": lambda device: None,
        "get_device_properties": properties,
        "get_device_capability": lambda device=None: HOPPER,
        "get_device_name": lambda device=None: "stand-in",
        "is_current_stream_capturing": lambda: False,
    }


def _memory_functions() -> dict[str, Any]:
    """Return `torch.cuda`'s memory queries, answered from the meter. Nothing is cached, so reserved is allocated."""

    def statistics(device: Any = None) -> dict[str, int]:
        levels = {
            "current": memory.meter.allocated(),
            "peak": memory.meter.peak(),
            "allocated": memory.meter.ever_allocated(),
        }
        kinds = "allocated", "reserved", "active"
        return collections.defaultdict(int, {f"{k}_bytes.all.{when}": n for k in kinds for when, n in levels.items()})

    def free_and_total(device: Any = None) -> tuple[int, int]:
        return max(memory.meter.card_bytes - memory.meter.allocated(), 0), memory.meter.card_bytes

    # One function for each name: torch._dynamo refuses an object that it finds under two.
    return {
        "memory_allocated": lambda device=None: memory.meter.allocated(),
        "memory_reserved": lambda device=None: memory.meter.allocated(),
        "max_memory_allocated": lambda device=None: memory.meter.peak(),
        "max_memory_reserved": lambda device=None: memory.meter.peak(),
        "reset_peak_memory_stats": lambda device=None: memory.meter.reset_peak(),
        "memory_stats": statistics,
        "mem_get_info": free_and_total,
        "empty_cache": lambda: None,
        "ipc_collect": lambda: None,
        "cudart": lambda: types.SimpleNamespace(cudaHostRegister=memory.register, cudaHostUnregister=memory.unregister),
    }


def _stream_functions() -> dict[str, Any]:
    names = "Stream", "Event", "stream", "current_stream", "set_stream", "synchronize"
    return {name: getattr(streams, name) for name in names} | {"default_stream": lambda device=None: streams.MAIN}


def _random_functions() -> dict[str, Any]:
    """Return `torch.cuda`'s RNG functions on the CPU's generator, so that a recompute replays dropout as on a GPU."""
    generator = torch.default_generator

    def lazy_call(callback: Callable[[], None], **options: Any) -> None:
        # Torch's own callbacks set up a real device.
        if not callback.__module__.startswith("torch."):
            callback()

    return {
        "default_generators": collections.defaultdict(lambda: generator),
        "manual_seed": lambda seed: generator.manual_seed(seed),
        "manual_seed_all": lambda seed: generator.manual_seed(seed),
        "initial_seed": lambda: generator.initial_seed(),
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
        "_lazy_call": lazy_call,
    }


def _tune_without_a_driver() -> None:
    """Give Triton 3.2 a dummy timer. It asks the driver for one as soon as an autotuned kernel is defined."""
    if torch.__version__ < "2.7":
        from triton.runtime import autotuner

        idle = types.SimpleNamespace(get_benchmarker=lambda: lambda call, quantiles: [0.0] * len(quantiles))
        autotuner.driver = types.SimpleNamespace(active=idle)
