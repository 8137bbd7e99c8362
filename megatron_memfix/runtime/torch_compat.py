"""Every private name of torch's that a job uses. A patch names the groups that it needs, and is skipped without one.

The probes only look names up. Running a backward pass here would start autograd's threads before a data loader forks.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import Enum
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import Variable

SavedTensor = Any  # torch._C._autograd.SavedTensor: one slot of a node, which takes a pack and an unpack hook


class Need(Enum):
    SAVED_TENSORS = "access to a node's saved tensors"
    HOOK_TABLES = "access to the hooks of modules and tensors"
    BACKWARD_PLAN = "a way to ask which nodes a backward pass will run"
    STORE = "access to torch.distributed's store"
    DEVICE_ASSERTIONS = "assertions that run on the device"  # `kernels/row_map.py` makes them.
    PINNED_CACHE = "a way to unpin cached host memory"
    USE_COUNTS = "a way to count the holders of a tensor, and to guard its memory"
    REAL_TENSORS = "a way to step out of fake tensors and function transforms"
    BACKENDS = "a way to list the process groups' backends"


@cache
def is_available(need: Need) -> bool:
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.ones(1, device="cpu", requires_grad=True)
        node = leaf.sin().grad_fn
    probes: dict[Need, Callable[[], Any]] = {
        Need.SAVED_TENSORS: lambda: (saved_by(node)[0][0].register_hooks, creation_order(node), version(leaf)),
        Need.HOOK_TABLES: lambda: (hook_tables(nn.Identity()), hook_tables(None), gradient_hooks(leaf)),
        Need.BACKWARD_PLAN: lambda: (torch._C._will_engine_execute_node, Variable._execution_engine.queue_callback),
        Need.STORE: lambda: (dist.distributed_c10d._get_default_store, dist.distributed_c10d._world.pg_map),
        Need.BACKENDS: lambda: (dist.distributed_c10d._world.pg_map, dist.ProcessGroup._get_backend),
        Need.USE_COUNTS: lambda: (is_unshared(leaf), is_in_backward(), torch._C._set_storage_data_ptr_access_error_msg),
        Need.REAL_TENSORS: untransformed()(bool),
        Need.DEVICE_ASSERTIONS: lambda: torch.ops.aten._assert_async.msg,
        Need.PINNED_CACHE: lambda: torch.backends.cuda.is_built() and torch._C._host_emptyCache,
    }
    try:
        probes[need]()
    except (AttributeError, IndexError):
        return False
    return True


def saved_by(node: Any) -> list[tuple[SavedTensor, Tensor | None]]:
    """Return each slot of an autograd node, with the tensor in it."""
    return [pair for name in _slot_names(node.__class__) for pair in _slots(node, name)]


def saved_by_function(node: Any) -> tuple[SavedTensor, ...]:
    """Return the slots that an `autograd.Function` filled with `save_for_backward`. This does not unpack them."""
    return node._raw_saved_tensors


def creation_order(node: Any) -> int:
    return node._sequence_nr()


def version(tensor: Tensor) -> int:
    return tensor._version


def lasting_node(tensor: Tensor) -> Any:
    """Return a node that backward will pass on its way from this tensor. A write to a view replaces the view's own."""
    return (tensor._base is not None and tensor._base.grad_fn) or tensor.grad_fn


def hook_tables(module: nn.Module | None) -> list[dict[int, Any]]:
    """Return the live tables of a module's hooks, or for None of the global hooks. Forward pre-hooks come first."""
    owner, prefix = (nn.modules.module, "_global") if module is None else (module, "")
    kinds = "forward_pre", "forward", "backward_pre", "backward"
    return [getattr(owner, f"{prefix}_{kind}_hooks") for kind in kinds]


def gradient_hooks(tensor: Tensor) -> dict[Any, Any]:
    """Return the live table of what `register_hook` has added."""
    return tensor._backward_hooks or {}


def is_hooked(leaf: Tensor) -> bool:
    """Return whether any hook reads this leaf's gradient, before or after it is accumulated."""
    return bool(gradient_hooks(leaf) or leaf._post_accumulate_grad_hooks)


def will_accumulate(parameter: Tensor) -> bool:
    """Return whether the running backward pass hands this leaf's gradient, unchanged, to the hook that accumulates it.

    It does not under `autograd.grad`, with `backward(inputs=...)` that leave it out, or past a tensor hook.
    """
    if not (parameter.is_leaf and parameter.requires_grad) or gradient_hooks(parameter):
        return False
    try:
        return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(parameter).node)
    except RuntimeError:  # torch refuses the question for a leaf whose gradient `autograd.grad` returns.
        return False


def call_after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward pass ends. Inside a reentrant checkpoint, that is the checkpoint's own."""
    Variable._execution_engine.queue_callback(callback)


def forbid_access(tensor: Tensor, message: str) -> None:
    """Make any kernel that asks for this tensor's memory, through any alias, raise this error."""
    torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, message)


def is_unshared(tensor: Any) -> bool:
    """Return whether no graph holds this tensor, and no other tensor its memory."""
    storage = tensor.untyped_storage()  # This object is the storage's second holder.
    return tensor._use_count() == 1 and torch._C._storage_Use_Count(storage._cdata) == 2


def is_in_backward() -> bool:
    """Return whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1


def as_plain_tensors() -> AbstractContextManager[None]:
    """Return a context in which no tensor's `__torch_function__` runs."""
    return torch._C.DisableTorchFunctionSubclass()


@contextmanager
def untransformed() -> Iterator[None]:
    """Have operators make real tensors, even under a `FakeTensorMode` or a transform such as `torch.func.grad`."""
    with torch._subclasses.fake_tensor.unset_fake_temporarily(), torch._C._DisableFuncTorch():
        yield


def step_hooks(optimizer: Any) -> list[Any]:
    """Return the hooks around an optimizer's `step`, the global ones included."""
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return [
        hook for table in (*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks) for hook in table.values()
    ]


def has_store(group: dist.ProcessGroup) -> bool:
    """Return whether the group's store is recorded. `shrink_group` makes its group the default before that."""
    return group in dist.distributed_c10d._world.pg_map


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def cuda_backend_names() -> set[str]:
    """Return the classes that carry CUDA tensors in this process's groups, such as `ProcessGroupNCCL`."""
    groups = (group for group in dist.distributed_c10d._world.pg_map if torch.device("cuda") in group._device_types)
    return {type(group._get_backend(torch.device("cuda"))).__name__ for group in groups}


def empty_pinned_cache() -> None:
    torch._C._host_emptyCache()


def allocator_settings() -> str:
    """Return what the program has passed to torch's own setter.

    It raises AttributeError where torch has no way to tell.
    """
    if hasattr(torch._C, "_accelerator_getAllocatorSettings"):
        return torch._C._accelerator_getAllocatorSettings()
    snapshot = torch.cuda.memory._snapshot() if torch.cuda.is_initialized() else {}
    return snapshot.get("allocator_settings", {}).get("PYTORCH_CUDA_ALLOC_CONF", "")


def set_allocator_settings(text: str) -> None:
    setter = getattr(torch._C, "_accelerator_setAllocatorSettings", None) or torch.cuda.memory._set_allocator_settings
    setter(text)


def hide_from_dynamo(trace_rules: Any) -> None:
    """Have a compiled module break its graph at the plugin's code. Upstream's code that this calls is still compiled.

    Dynamo would otherwise trace the plugin's copies, streams and autograd graphs, whose order it need not keep.
    """
    if hasattr(trace_rules, "add"):
        trace_rules.add("megatron_memfix")


def raise_recompile_limit(dynamo_config: Any, least: int) -> None:
    """Let Dynamo keep this many variants of a function, on every thread.

    Later releases keep an assigned value in a context variable, which autograd's threads do not see. So the default
    is raised too.
    """
    name = "recompile_limit" if hasattr(dynamo_config, "recompile_limit") else "cache_size_limit"  # torch 2.6
    if (entry := getattr(dynamo_config, "_config", {}).get(name)) is not None and hasattr(entry, "default"):
        entry.default = max(entry.default, least)
    if getattr(dynamo_config, name) < least:
        setattr(dynamo_config, name, least)


@cache
def _slot_names(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def _slots(node: Any, name: str) -> Iterator[tuple[SavedTensor, Tensor | None]]:
    slots = getattr(node, name)
    tensors = node.saved_tensors if name == "_raw_saved_tensors" else getattr(node, name.removeprefix("_raw"))
    yield from zip(slots, tensors, strict=True) if isinstance(slots, tuple) else [(slots, tensors)]
