"""Compares a patch with stock on a job's own module, weights, kernels and ranks, and leaves no trace in the job.

The module runs three times on a few tokens: as stock, patched, and as stock again with a scaled output gradient. The
scale changes every rounding in backward, so the two stock passes show how far rounding alone moves each gradient.
"""

import contextlib
import gc
import random
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from megatron_memfix.patches.common import gradient_order, hooks, peers, quantisation, recompute
from megatron_memfix.patches.common.gradient_sums import without_hooks
from megatron_memfix.patches.common.lockstep import Lockstep, PeerGaveUp, ReachesOutside
from megatron_memfix.patches.common.objects import override_attr
from megatron_memfix.patches.common.peers import Peers
from megatron_memfix.rules import support
from megatron_memfix.rules.conditions import SkipReason
from megatron_memfix.runtime import learning, offload, oom, pinned, stats, torch_compat
from megatron_memfix.runtime.session import session

# A patched result may be off by this many times the stock passes' difference, and by this share of its norm besides.
NOISE_FACTOR = 4
TOLERANCES = {torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
GRADIENT_SCALE = 1.3
# A gradient with more elements is compared by its product with a few random vectors, so that no copy is kept.
LARGEST_KEPT_GRADIENT = 2**18
# A pass holds each trained weight's gradient, an fp32 `main_grad`, and under tiles an fp32 total.
BYTES_PER_TRAINED_ELEMENT = 10
# A collective's tensors outlive `wait` until the backend's thread has run again. These pauses, in seconds, let it run.
PAUSES = 0, 0.01, 0.1, 1
ATTENTION_KERNELS = "transformer_engine.pytorch.attention"
STOCK_RAISED = "stock cannot run the check"
OTHER_TRAINED_TENSOR = "it trains a tensor that is not among its parameters"
OTHER_RANKS = "it has a collective with ranks that may run it another number of times"
SPARSE_ATTENTION = "megatron.core.transformer.experimental_attention_variant.dsa"
# Backward gives these a scale if they have none. The schedule cannot copy its own into that one, whose shape differs.
LOSS_SCALERS = {
    "megatron.core.transformer.moe.moe_utils": "MoEAuxLossAutoScaler",
    SPARSE_ATTENTION: "DSAIndexerLossAutoScaler",
}

Pass = Callable[..., Any]  # takes the inputs, and returns a tensor or a tuple with tensors in it


class Probe(NamedTuple):
    """A module, and inputs on which to run it. Every rank of `group` makes the same check at the same time."""

    module: nn.Module
    inputs: Sequence[Tensor]
    group: Peers  # the ranks that share the module's collectives, and so its verdict
    gradient_bytes: float  # The largest trained weights count as frozen, until the others' gradients fit in this.
    precision: torch.dtype | None = None  # that of the coarsest rounding inside, if it is not the inputs'


class _Unfit(Exception):
    """This rank's pass differs from stock's, or does something that no patch would repeat."""


class _Failed(Exception):
    """A pass has failed on some rank, and every rank of the group knows that."""


@dataclass
class _Running:
    scope: object = None


def apart_for(model: object) -> contextlib.AbstractContextManager[None]:
    """Give this model checks of its own for a while, even where another has passed with the same kinds of module."""
    return override_attr(session.state(_Running), "scope", vars(model).setdefault("_memfix_scope", object()))


def scope() -> object:
    """Return what modules must have in common, besides their kind, to share a check."""
    return session.state(_Running).scope


@torch.compiler.disable  # Inside a module that the user has compiled, torch refuses a change of stance.
def run(probe: Probe, stock: Pass, patched: Mapping[str, Pass]) -> dict[str, SkipReason]:
    """Return why each patch that differs from stock on any rank must be skipped. It is a collective.

    In a patch's pass only that patch is on, and in stock's none is.
    """
    errors: dict[str, str] = {}
    on_every_rank = partial(_on_every_rank, probe.group, Lockstep(probe.group))
    with _without_trace(probe):
        try:
            with on_every_rank(""):
                expected = _run_once(probe, stock, "")
            with on_every_rank(""):
                again = _run_once(probe, stock, "", GRADIENT_SCALE)
        except _Failed as error:
            errors = dict.fromkeys(patched, str(error))
        for patch, function in ({} if errors else patched).items():
            try:
                with on_every_rank(patch):
                    actual = _run_once(probe, function, patch)
                    if difference := _difference(actual, expected, again, probe.precision or probe.inputs[0].dtype):
                        raise _Unfit(difference)
            except _Failed as error:
                errors[patch] = str(error)
    name = type(probe.module).__name__
    return {patch: support.FAILED_CHECK.found(f"{name}: {error}") for patch, error in errors.items()}


@contextlib.contextmanager
def _on_every_rank(group: Peers, lockstep: Lockstep, patch: str) -> Iterator[None]:
    """Raise _Failed on every rank if the enclosed code raises on any. It is a collective."""
    grade, text = 0, ""
    try:
        with lockstep.one_pass():
            yield
    except torch.OutOfMemoryError:
        raise
    except PeerGaveUp:  # The rank that gave up first has the cause.
        pass
    except ReachesOutside:
        grade, text = 1, OTHER_RANKS
    except _Unfit as error:
        grade, text = 1, str(error)
    except Exception as error:  # Upstream's code raises whatever it likes.
        grade, text = (1, describe(error)) if patch else (2, f"{STOCK_RAISED}: {describe(error)}")
    if worst := peers.largest(grade, group):
        remote = "on another rank" if worst == 1 else f"{STOCK_RAISED} on another rank"
        raise _Failed(text if worst == grade else remote)


def random_like(shape: Sequence[int], like: Tensor, seed: int = 0) -> Tensor:
    """Return normal random numbers of this shape, with the dtype and device of `like`. The job's state is not used."""
    values = torch.randn(tuple(shape), generator=torch.Generator().manual_seed(seed), device="cpu")
    return values.to(like.device, like.dtype)


def _run_once(probe: Probe, function: Pass, patch: str, scale: float = 1) -> dict[str, Tensor]:
    """Return a pass's outputs, gradients and buffers by name, and put the module back as it was."""
    from megatron.core.tensor_parallel.random import _fork_rng

    modules = list(probe.module.modules())
    dispatchers = [each.token_dispatcher for each in modules if "token_dispatcher" in vars(each)]
    managers = [each._comm_manager for each in dispatchers if hasattr(each, "_comm_manager")]
    weights = {name: each for name, each in probe.module.named_parameters() if each.requires_grad}
    leaves = [each.detach().requires_grad_() for each in probe.inputs]
    first_leaf = weakref.ref(leaves[0])
    with hooks.only(patch), _fork_rng(), _attributes_kept(modules), _scratch_main_grads(weights):
        numbers = _numbers_on(probe.module)
        with _attributes_kept([*dispatchers, *managers]), _without_host_draws():
            outputs = _forward(function, leaves)
            others = list(_other_leaves(outputs, [*leaves, *weights.values()]))
            found = _differentiate(outputs, leaves, weights, scale)
        found |= {f"the buffer {name}": each.clone() for name, each in probe.module.named_buffers() if _is_small(each)}
        changed = _numbers_on(probe.module).items() - numbers.items()
        found |= {
            f"the attribute {name}": leaves[0].new_tensor(x, dtype=torch.float32)
            for name, x in changed
            if name in numbers
        }
        del leaves, outputs
        if _outlive_the_pass(others):
            raise _Unfit(OTHER_TRAINED_TENSOR)
        if not patch and _outlive_the_pass([first_leaf]):
            raise _Unfit("it keeps a tensor and its graph for other code, which a recompute would not")
    return found


def _outlive_the_pass(tensors: Sequence[weakref.ref]) -> bool:
    for pause in PAUSES:
        if any(each() is not None for each in tensors):
            time.sleep(pause)
            gc.collect()
    return any(each() is not None for each in tensors)


def _forward(function: Pass, leaves: list[Tensor]) -> list[Tensor]:
    result = function(*(leaf.clone() for leaf in leaves))
    outputs = [each for each in (result if isinstance(result, tuple) else (result,)) if isinstance(each, Tensor)]
    if len(outputs) == 2 and outputs[1].ndim == 1:  # Megatron returns a bias apart, and a tile adds it at once.
        return [outputs[0] + outputs[1]]
    return outputs


def _differentiate(
    outputs: list[Tensor], leaves: list[Tensor], weights: dict[str, Any], scale: float
) -> dict[str, Tensor]:
    """Return a pass's outputs and gradients by name."""
    found = {f"output {place}": each.detach() for place, each in enumerate(outputs)}
    outputs = [each for each in outputs if each.requires_grad]
    output_grads = [scale * random_like(each.shape, each) for each in outputs]
    grads = torch.autograd.grad(outputs, [*leaves, *weights.values()], output_grads, allow_unused=True)
    for place, leaf in enumerate(leaves):
        found[f"the gradient of input {place}"] = torch.zeros_like(leaf) if grads[place] is None else grads[place]
    for (name, weight), grad in zip(weights.items(), grads[len(leaves) :], strict=True):
        found[f"the gradient of {name}"] = _gradient_sample(weight, grad)
    return found


def _numbers_on(root: nn.Module) -> dict[str, float]:
    """Return the modules' numeric attributes, among which may be a count of calls."""
    attributes = ((path, *each) for path, module in root.named_modules() for each in vars(module).items())
    return {f"{path}.{name}".lstrip("."): value for path, name, value in attributes if type(value) in (int, float)}


@contextlib.contextmanager
def _without_host_draws() -> Iterator[None]:
    """Raise if the pass draws from Python's or NumPy's generator, which no recompute replays, and undo the draws."""
    python_state, numpy_state = random.getstate(), cast(tuple, np.random.get_state())
    try:
        yield
        now = cast(tuple, np.random.get_state())
        if random.getstate() != python_state or now[2:] != numpy_state[2:] or (now[1] != numpy_state[1]).any():
            raise _Unfit("it draws random numbers outside torch")
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _is_small(tensor: Tensor) -> bool:
    return tensor.numel() <= LARGEST_KEPT_GRADIENT


def _gradient_sample(weight: Any, grad: Tensor | None) -> Tensor:
    """Return what DDP's hook would leave in `main_grad`, or for a large weight a random projection of that."""
    is_dummy = getattr(weight, "grad_added_to_main_grad", False) and not getattr(weight, "zero_out_wgrad", False)
    terms = [each for each in (getattr(weight, "main_grad", None), None if is_dummy else grad) if each is not None]
    if _is_small(weight):
        return sum((each.float() for each in terms), torch.zeros(weight.shape, device=weight.device))
    columns = weight.shape[-1]
    total = torch.zeros(weight.numel() // columns, 4, device=weight.device)
    return sum((each.reshape(-1, columns) @ random_like((columns, 4), each) for each in terms), total)


def _other_leaves(outputs: Sequence[Tensor], known: Sequence[Tensor]) -> Iterator[weakref.ref]:
    """Yield the graph's leaves that are neither inputs nor weights. A patch would lose their gradients.

    That is harmless only for one that dies with the graph, as Transformers' `enable_input_require_grads` makes. A
    parameter or a hooked tensor is refused at once, since backward could add to its `main_grad`.
    """
    ids = set(map(id, known))
    seen, pending = set(), [each.grad_fn for each in outputs]
    while pending:
        node: Any = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable") and id(node.variable) not in ids and node.variable.numel():
                if isinstance(node.variable, nn.Parameter) or torch_compat.is_hooked(node.variable):
                    raise _Unfit(OTHER_TRAINED_TENSOR)
                yield weakref.ref(node.variable)


def _difference(actual: dict[str, Tensor], expected: dict[str, Tensor], again: dict[str, Tensor], dtype: Any) -> str:
    """Describe the result that is furthest beyond its tolerance, or return an empty string if none is."""
    if shapes := [name for name in expected | actual if _shape(actual, name) != _shape(expected, name)]:
        return f"{shapes[0]} is missing or has another shape"
    rows = []
    for name in expected:
        got, wanted, scaled = (results[name].float() for results in (actual, expected, again))
        # An auxiliary loss's gradient does not scale with the output's, and neither does an output.
        rounding = torch.minimum((scaled / GRADIENT_SCALE - wanted).norm(), (scaled - wanted).norm())
        rows.append(torch.stack([(got - wanted).norm(), rounding, wanted.norm()]))
    worst, text = 1.0, ""
    for name, (error, noise, size) in zip(expected, read_back(torch.stack(rows)), strict=True):
        allowed = NOISE_FACTOR * noise + TOLERANCES.get(dtype, 0) * size
        # Where stock's own result is not finite, as when fp16 overflows, there is nothing to compare with.
        if allowed < float("inf") and not error <= worst * allowed:
            worst = error / allowed if allowed and error == error else float("inf")
            text = f"{name} is off by {error / (size or 1):.1%}"
    return text


def read_back(norms: Tensor) -> list[list[float]]:
    """Wait for the device, and return the comparison's norms. A trace, which has no values, replaces this."""
    return norms.tolist()


def _shape(results: dict[str, Tensor], name: str) -> torch.Size | None:
    return results[name].shape if name in results else None


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


@contextlib.contextmanager
def _without_trace(probe: Probe) -> Iterator[None]:
    """Set the job's state aside, and switch off what could differ between two right passes or outlast them."""
    modules = list(probe.module.modules())
    with contextlib.ExitStack() as stack:
        stack.enter_context(learning.unmeasured())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        # A new shape would make Dynamo compile again, and would change the kernels that the job gets afterwards.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(quantisation.switched_off())
        stack.enter_context(recompute.suspended())
        stack.enter_context(recompute.unobserved())
        stack.enter_context(session.set_aside(stats.Stats, offload.Queue, pinned.PinnedPool, oom.Whereabouts))
        stack.callback(lambda: pinned.pool().unpin_idle())
        stats.local().table_is_near = True  # This silences the warnings of patches at work.
        if indexer_log := getattr(sys.modules.get(SPARSE_ATTENTION), "DSAIndexerLossLoggingHelper", None):
            stack.callback(setattr, indexer_log, "tracker", indexer_log.tracker)
            indexer_log.tracker = {}
        for source, name in LOSS_SCALERS.items():
            if scaler := getattr(sys.modules.get(source), name, None):
                stack.callback(setattr, scaler, "main_loss_backward_scale", scaler.main_loss_backward_scale)
        for module in modules:
            if isinstance(module, nn.Dropout):  # Tiles draw other masks.
                stack.enter_context(override_attr(module, "training", False))
            elif type(module).__module__.startswith(ATTENTION_KERNELS) or hasattr(module, "flash_attention"):
                stack.enter_context(
                    override_attr(module, "training", True)
                )  # Otherwise they save nothing for backward.
            stack.enter_context(_after_ddps_hooks(module))
        for weight in filter(torch_compat.gradient_hooks, probe.module.parameters()):
            stack.enter_context(without_hooks(weight))
        for weight in _to_freeze(modules, probe.gradient_bytes):
            stack.callback(weight.requires_grad_, True)
            weight.requires_grad_(False)
        yield


@contextlib.contextmanager
def _after_ddps_hooks(module: nn.Module) -> Iterator[None]:
    """Wait once for an overlapped gather of the module's weights, and hide that hook, which refuses frozen ones."""
    table = torch_compat.hook_tables(module)[0]
    hooks_before = dict(table)
    for key in gradient_order.ddps_hooks(module):
        table.pop(key)(module, ())
    try:
        yield
    finally:
        table.clear()
        table.update(hooks_before)


def _to_freeze(modules: Sequence[nn.Module], room: float) -> Iterator[nn.Parameter]:
    """Yield the trained weights of the largest modules, and quantised ones, which have no gradient with FP8 off.

    They go by modules, since a grouped GEMM needs all of its weights trained or none. A reference model's weights
    may require a gradient, and yet lack the `main_grad` that fused accumulation adds it to. Those are yielded too.
    """
    trained = [[each for each in module.parameters(recurse=False) if each.requires_grad] for module in modules]
    is_fused = any(getattr(getattr(each, "config", None), "gradient_accumulation_fusion", False) for each in modules)
    cannot_train = is_fused and not any(hasattr(each, "main_grad") for weights in trained for each in weights)
    for weights in sorted(trained, key=lambda weights: sum(map(Tensor.numel, weights))):
        room -= BYTES_PER_TRAINED_ELEMENT * sum(map(Tensor.numel, weights))
        if room < 0 or cannot_train or any(type(each) is not nn.Parameter for each in weights):
            yield from weights


@contextlib.contextmanager
def _attributes_kept(owners: Sequence[Any]) -> Iterator[None]:
    """Put back each object's attributes, such as `is_first_microbatch`, and a module's buffers with their contents."""
    buffer_tables = [each._buffers for each in owners if isinstance(each, nn.Module)]
    tables: list[Any] = [(table, dict(table)) for table in (*map(vars, owners), *buffer_tables)]
    buffers = (each for table in buffer_tables for each in table.values() if each is not None and _is_small(each))
    contents = [(each, each.clone()) for each in buffers]
    try:
        yield
    finally:
        for table, copy in tables:
            table.clear()
            table.update(copy)
        for buffer, values in contents:
            buffer.data.copy_(values)


@contextlib.contextmanager
def _scratch_main_grads(weights: Mapping[str, nn.Parameter]) -> Iterator[None]:
    """Give fused accumulation somewhere else to add. DDP's own hook does not run under `autograd.grad`."""
    with contextlib.ExitStack() as stack:
        for weight in weights.values():
            if (main_grad := getattr(weight, "main_grad", None)) is not None:
                stack.enter_context(override_attr(weight, "main_grad", torch.zeros_like(main_grad)))
                stack.enter_context(override_attr(weight, "grad_added_to_main_grad", False))
        yield
