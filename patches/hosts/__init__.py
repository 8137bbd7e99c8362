"""A host is a program that trains with megatron-core. This folder holds all that the patches know about each."""

import re

from megatron_memfix.patches.common.objects import class_name
from megatron_memfix.patches.hosts import mcore, megatron_lm, swift3, swift4

HOSTS = mcore.HOST, megatron_lm.HOST, swift3.HOST, swift4.HOST


def is_plain_layer(layer: object) -> bool:
    return any(class_name(layer) in host.plain_layers for host in HOSTS)


def is_known_part(module: object) -> bool:
    return any(class_name(module) in host.known_parts for host in HOSTS)


def is_tiled_moe_layer(layer: object) -> bool:
    return any(class_name(layer) in host.tiled_moe_layers for host in HOSTS)


def is_layer_loop(function: object) -> bool:
    name = getattr(function, "__qualname__", "")
    return any(re.match(rf"{host.layer_loop}\.<locals>\.", name) for host in HOSTS if host.layer_loop)
