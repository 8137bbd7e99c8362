"""Where upstream keeps what the patches hook, how its versions differ, and whether each hook point is as expected."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any

import wrapt

from megatron_memfix.rules import settings
from megatron_memfix.runtime import report

MOE_LAYER = "megatron.core.transformer.moe.moe_layer"
DISPATCHER = "megatron.core.transformer.moe.token_dispatcher"
LAYER = "megatron.core.transformer.transformer_layer"
CORE_GPT = "megatron.core.models.gpt.gpt_model"
BRIDGE_GPT = "mcore_bridge.model.gpt_model"
SWIFT3_GPT = "swift.megatron.model.gpt_model"
MULTIMODAL_MODELS = ("mcore_bridge.model.mm_gpt_model", "swift.megatron.model.mm_gpt_model")
SCHEDULES = "megatron.core.pipeline_parallel.schedules"
TRAINER = "swift.megatron.trainers.base"
# Layers known to end in the sum of their MLP's output and the residual.
PLAIN_LAYERS = (f"{LAYER}.TransformerLayer", "mcore_bridge.model.modules.transformer_layer.TransformerLayer")

# Options of Megatron's config, with what the report calls them. A version that lacks one has it off.
CUDA_GRAPHS = dict.fromkeys(("cuda_graph_impl", "enable_cuda_graph", "external_cuda_graph"), "CUDA graphs")
QUANTISED = {"fp8": "FP8", "fp4": "FP4"} | dict.fromkeys(("quant_recipe", "use_kitchen"), "per-module quantisation")
FSDP = dict.fromkeys(("use_megatron_fsdp", "use_custom_fsdp", "use_torch_fsdp2"), "FSDP")
OWN_OFFLOAD = {
    "cpu_offloading": "Megatron's own offload",
    "fine_grained_activation_offloading": "Megatron's own offload",
    "moe_paged_stash": "Megatron's paged stash",
}
PADDED_ROUTING = dict.fromkeys(("moe_router_padding_for_quantization", "moe_router_padding_for_fp8"), "padded routing")

Wrapper = Callable[[Callable[..., Any], Any, tuple, dict[str, Any]], Any]
HOOKED, WAITING, ABSENT = "hooked", "not imported", "not in this version"


@dataclass
class Hook:
    patches: tuple[str, ...]
    module: str
    target: str
    wrapper: Wrapper
    parameters: tuple[str, ...]
    uses: tuple[str, ...]
    optional: bool
    state: str = WAITING

    def apply(self, module: ModuleType) -> None:
        if self.state != WAITING or (getattr(module.__spec__, "_initializing", False) and not self._target(module)):
            return
        target = self._target(module)
        if target is None and self.optional:
            self.state = ABSENT
        elif change := self._change(target):
            self.state = f"{self.module}.{self.target} {change} in this version"
            for patch in self.patches:
                _unhooked.add(patch)
                report.remark(patch, self.state)
        else:
            wrapt.wrap_function_wrapper(module, self.target, self._call)
            self.state = HOOKED

    def _call(self, wrapped: Callable[..., Any], instance: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self.patches and not any(map(is_on, self.patches)):
            return wrapped(*args, **kwargs)
        return self.wrapper(wrapped, instance, args, kwargs)

    def _target(self, owner: Any) -> Any:
        for name in self.target.split("."):
            owner = getattr(owner, name, None)
        return owner

    def _change(self, target: Any) -> str | None:
        if target is None:
            return "is missing"
        if self.parameters:
            names = [name for name in inspect.signature(target).parameters if name != "self"]
            if tuple(names[: len(self.parameters)]) != self.parameters:
                return "takes other arguments"
        if self.uses and (unused := set(self.uses) - _names(inspect.unwrap(target).__code__)):
            return f"does not use {', '.join(sorted(unused))}"
        return None


hooks: list[Hook] = []
_unhooked: set[str] = set()


def hook(
    patches: str | tuple[str, ...],
    module: str,
    target: str,
    wrapper: Wrapper,
    *,
    parameters: tuple[str, ...] = (),
    uses: tuple[str, ...] = (),
    optional: bool = False,
) -> None:
    """Wrap `target` once `module` is imported. The wrapper runs if any of `patches` is on, or none is named.

    The target's arguments must start with `parameters`, and its code must mention each name in `uses`. Otherwise
    upstream has changed, and the patches stand aside.
    """
    names = (patches,) if isinstance(patches, str) else patches
    hooks.append(Hook(names, module, target, wrapper, parameters, uses, optional))
    wrapt.register_post_import_hook(hooks[-1].apply, module)


def retry_hooks() -> None:
    """A module that was half imported when the plugin started could not be hooked then."""
    for waiting in hooks:
        if waiting.state == WAITING:
            wrapt.register_post_import_hook(waiting.apply, waiting.module)


def is_on(patch: str) -> bool:
    return patch not in settings.current.skip and patch not in _unhooked


def option_in_use(config: Any, options: Mapping[str, str]) -> str | None:
    """The reason to stand aside for the first of `options` that is on."""
    for name, label in options.items():
        if (getattr(config, name, None) or "none") != "none":
            return f"left to stock with {label} ({name})"
    return None


def stands_aside(patch: str, reason: str | None) -> bool:
    if reason:
        report.remark(patch, reason)
    return bool(reason)


def class_name(instance: object) -> str:
    return f"{type(instance).__module__}.{type(instance).__qualname__}"


def arguments(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, without the defaults."""
    return dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs if args else kwargs


@contextlib.contextmanager
def shadow(instance: object, name: str, value: Any) -> Iterator[None]:
    """Give one object another attribute for a while. It hides methods and submodules without unregistering them."""
    attributes = vars(instance)
    hidden = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(hidden)


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
