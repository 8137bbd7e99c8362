"""Registers every hook. Nothing upstream is imported here: each hook waits for its module."""

import importlib
from functools import partial

import wrapt

from megatron_memfix.patches import PATCH_NAMES, PATCHES
from megatron_memfix.patches.integrations import INTEGRATIONS
from megatron_memfix.patches.scheduler import (
    attention_kernel,
    checkpoint,
    kernel_limits,
    layer,
    model,
    static_room,
    unpinning,
)
from megatron_memfix.rules import settings
from megatron_memfix.runtime import handshake, torch_compat
from megatron_memfix.runtime.session import session

# Tiles and recompute call Megatron's compiled functions with further strides, sizes and modes. Past Dynamo's limit of 8
# variants, a recompute would run eagerly and draw other dropout masks than its compiled forward pass.
COMPILED_VARIANTS = 64


def install() -> None:
    """Install the scheduler, the patches and the integrations. A second call does nothing."""
    if session.patches:
        return
    session.settings = settings.read(PATCH_NAMES)
    session.patches = PATCHES
    for part in (model, checkpoint, layer, unpinning, kernel_limits, attention_kernel, static_room):
        part.install()
    for patch in PATCHES:
        importlib.import_module(f"{__package__}.{patch.module}").install()
    # A later hook runs outside an earlier one, so an event precedes all that the patches do in the same call.
    for integration in INTEGRATIONS:
        integration.install()
    raise_limit = partial(torch_compat.raise_recompile_limit, least=COMPILED_VARIANTS)
    wrapt.register_post_import_hook(raise_limit, "torch._dynamo.config")
    wrapt.register_post_import_hook(torch_compat.hide_from_dynamo, "torch._dynamo.trace_rules")
    handshake.publish()
