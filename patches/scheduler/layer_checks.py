"""Runs each patch's numeric check on a real layer, just before the first call of that kind of layer.

Attention, the MLP and the experts are checked apart, so that a patch's check runs only code that the patch would, and
so that rounding in one cannot change a route in the next.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megatron_memfix.patches import dispatcher_leak, layer_recompute, moe_offload, unpermute
from megatron_memfix.patches.attention_cache import patch as attention_cache
from megatron_memfix.patches.attention_tiles import patch as attention_tiles
from megatron_memfix.patches.common import compat, numeric_check, peers, recompute
from megatron_memfix.patches.common.first_passes import FirstPasses
from megatron_memfix.patches.common.hooks import Call
from megatron_memfix.patches.common.numeric_check import Pass, Probe
from megatron_memfix.patches.common.objects import override_attr
from megatron_memfix.patches.common.peers import Peers
from megatron_memfix.patches.common.plan import SKIPPED_OUTPUT, LayerPlan
from megatron_memfix.patches.integrations.layer_shapes import moe_of, unknown_part
from megatron_memfix.patches.mlp_tiles import patch as mlp_tiles
from megatron_memfix.patches.moe_tiles import patch as moe_tiles
from megatron_memfix.patches.scheduler import probe_inputs
from megatron_memfix.patches.scheduler.eligibility import DISPATCHER_PATCHES
from megatron_memfix.patches.skip_recompute import patch as skip_recompute
from megatron_memfix.rules import pinning, policy, support
from megatron_memfix.rules.conditions import SkipReason
from megatron_memfix.rules.memory import GIB, MIB
from megatron_memfix.rules.memory.shapes import WHOLE, Tiling
from megatron_memfix.runtime import offload, pinned, stats
from megatron_memfix.runtime.session import session
from megatron_memfix.runtime.usage import Usage

TILES = 3  # a first, a middle and a last
# The real call will need several times this many copies of the hidden states, so the check raises no peak.
GRADIENT_ROOM_IN_INPUTS, LEAST_GRADIENT_ROOM, MOST_GRADIENT_ROOM = 4, 64 * MIB, 2 * GIB

Apply = Callable[[LayerPlan], AbstractContextManager[None]]


def run(
    call: Call[Any], plan: LayerPlan, group: Peers, voters: Mapping[str, Peers], apply: Apply
) -> dict[str, SkipReason]:
    """Check the plan's unchecked patches with the ranks of `group`, and return the reasons of those that fail.

    Only a patch's `voters` cut the same tiles, so its module may have no collective with other ranks.
    """
    config = call.instance.config
    failures: dict[str, SkipReason] = {}
    # These buffers take only the job's own length, and the other flex backends size theirs in their first call.
    is_flex = bool(plan.shape.experts) and support.OTHER_FLEX in (
        x.rule for x in support.in_config("moe_tiles", config)
    )
    if not config.tp_comm_overlap:
        checks = _Checks(call, plan, group, voters, apply)
        for check in (checks.attention, checks.mlp, *(() if is_flex else (checks.experts, checks.whole_layer))):
            failures |= check(plan.unchecked, plan.patches.difference(failures))
    if (config.tp_comm_overlap or is_flex) and not plan.shape.known and layer_recompute.PATCH in plan.unchecked:
        failures[layer_recompute.PATCH] = support.UNKNOWN_LAYER.found(unknown_part(call.instance))
    for patch in failures.keys() & {unpermute.PATCH, dispatcher_leak.PATCH}:
        compat.switch_off(patch, failures.pop(patch))
    if SKIPPED_OUTPUT in failures:
        for patch in plan.patches.difference(failures) & {mlp_tiles.PATCH, moe_tiles.PATCH}:
            stats.note(patch, "a layer reads its MLP's output in backward, so its recompute runs the tiles once more")
    return failures


class _Checks:
    """Each check takes the patches that are due and those that still stand, and returns its failures."""

    def __init__(
        self, call: Call[Any], plan: LayerPlan, group: Peers, voters: Mapping[str, Peers], apply: Apply
    ) -> None:
        real = call["hidden_states"]
        self.layer, self.group, self.voters, self.apply = call.instance, group, voters, apply
        self.is_positional = bool(call.args)
        with torch.inference_mode(False):
            self.hidden, self.arguments = probe_inputs.like(call, plan.shape)
        self.gradient_bytes = min(max(GRADIENT_ROOM_IN_INPUTS * real.nbytes, LEAST_GRADIENT_ROOM), MOST_GRADIENT_ROOM)
        tokens = self.hidden.shape[:2].numel()
        self.chunk_tokens = -(-tokens // TILES)
        self.plan = plan._replace(
            shape=replace(plan.shape, tiling=WHOLE),
            tokens=tokens,
            possible=frozenset(),
            recomputed=False,
            ends=None,
            has_graph=True,
            cache=None,
            graphs=None,
            first_passes=None,
            usage=Usage(),
            state=None,
        )

    def attention(self, due: frozenset[str], standing: frozenset[str]) -> dict[str, SkipReason]:
        module = getattr(self.layer, "self_attention", None)
        due &= {attention_tiles.PATCH, attention_cache.PATCH}
        if module is None or not due:
            return {}
        accepted = inspect.signature(module.forward).parameters
        takes_any = any(each.kind == each.VAR_KEYWORD for each in accepted.values())
        passed = ((name, x) for name, x in self.arguments.items() if name in accepted or (takes_any and x is not None))
        arguments = {"attention_mask": None, **dict(passed)}

        def forward(hidden: Tensor) -> Any:
            return module.forward(hidden, **probe_inputs.fresh(arguments))

        ways = policy.tilings(self.plan.shape, self.plan.tokens, frozenset({attention_tiles.PATCH}), self.chunk_tokens)
        tiling = next((way.tiling for way in ways if way.tiling.head_groups > 1), ways[-1].tiling)
        passes = {
            attention_tiles.PATCH: self._patched(forward, {attention_tiles.PATCH}, tiling),
            attention_cache.PATCH: self._recomputed(module, forward, {attention_cache.PATCH}),
        }
        return self._compare(module, self.voters[attention_tiles.PATCH], forward, passes, due)

    def mlp(self, due: frozenset[str], standing: frozenset[str]) -> dict[str, SkipReason]:
        if mlp_tiles.PATCH not in due or mlp_tiles.needs_moe_tiles(self.layer):
            return {}
        module = self.layer.get_submodule(mlp_tiles.path_in(self.layer))

        def forward(hidden: Tensor) -> Any:
            return module.forward(hidden)

        passes = {mlp_tiles.PATCH: self._patched(forward, {mlp_tiles.PATCH}, Tiling(TILES))}
        return self._compare(module, self.voters[mlp_tiles.PATCH], forward, passes, due)

    def experts(self, due: frozenset[str], standing: frozenset[str]) -> dict[str, SkipReason]:
        moe = moe_of(self.layer)
        if moe is None:
            return {}
        is_overlapped = mlp_tiles.needs_moe_tiles(self.layer)
        if DISPATCHER_PATCHES in due:
            due |= {each for each in (unpermute.PATCH, dispatcher_leak.PATCH) if compat.is_supported(each, moe.config)}

        def forward(hidden: Tensor) -> Any:
            return moe.forward(hidden)

        def offloaded(hidden: Tensor) -> Any:
            result = self._patched(forward, {moe_offload.PATCH})(hidden)
            offload.evict_all()
            return result

        passes = {
            unpermute.PATCH: forward,
            dispatcher_leak.PATCH: forward,
            moe_offload.PATCH: offloaded,
            moe_tiles.PATCH: self._patched(forward, {moe_tiles.PATCH}),
        }
        if is_overlapped:
            passes[mlp_tiles.PATCH] = self._patched(forward, {moe_tiles.PATCH, mlp_tiles.PATCH}, Tiling(TILES))
        # A shared expert that runs by itself may hold the user's code, and no patch here touches it.
        with _fixed_routing(moe), override_attr(moe, "use_shared_expert", is_overlapped):
            return self._compare(moe, self.group, forward, passes, due)

    def whole_layer(self, due: frozenset[str], standing: frozenset[str]) -> dict[str, SkipReason]:
        def forward(hidden: Tensor) -> Any:
            # megatron-core 0.21 takes the hidden states by position only, and some subclasses read them by name.
            if self.is_positional:
                return self.layer.forward(hidden, **probe_inputs.fresh(self.arguments))
            return self.layer.forward(hidden_states=hidden, **probe_inputs.fresh(self.arguments))

        tiled = standing & {mlp_tiles.PATCH, moe_tiles.PATCH}
        passes = {
            layer_recompute.PATCH: self._recomputed(self.layer, forward, set()),
            skip_recompute.PATCH: skip_recompute.checked_pass(self.layer, forward),
            SKIPPED_OUTPUT: self._recomputed(self.layer, forward, {SKIPPED_OUTPUT, *tiled}, Tiling(TILES)),
        }
        moe, may_keep = moe_of(self.layer), skip_recompute.PATCH in due
        due |= {layer_recompute.PATCH} if may_keep else set()
        with contextlib.nullcontext() if moe is None else _fixed_routing(moe, layer_recompute.PATCH in due):
            failures = self._compare(self.layer, self.group, forward, passes, due)
        # One pass may stand for a checkpoint's two only if two could stand for one.
        if may_keep and layer_recompute.PATCH in failures:
            failures[skip_recompute.PATCH] = failures[layer_recompute.PATCH]
        return failures

    def _compare(
        self, module: Any, within: Peers, stock: Pass, passes: dict[str, Pass], due: frozenset[str]
    ) -> dict[str, SkipReason]:
        """Run the passes that are due with the ranks `within`, and return the failures of all of the layer's ranks."""
        chosen = {patch: function for patch, function in passes.items() if patch in due}
        if not chosen:
            return {}
        # With hyper-connections, the layer's input is wider than that of its parts.
        hidden = self.hidden if module is self.layer else self.hidden[..., : self.plan.shape.hidden].contiguous()
        if module is not self.layer and self.layer.config.fp32_residual_connection:  # Its norms hand on 16 bits.
            hidden = hidden.to(self.layer.config.params_dtype)
        with override_attr(session, "settings", replace(session.settings, chunk_tokens=self.chunk_tokens)):
            failures = numeric_check.run(Probe(module, [hidden], within, self.gradient_bytes), stock, chosen)
        for patch in chosen if within != self.group else ():
            if peers.largest(patch in failures, self.group):
                failures.setdefault(patch, support.OTHER_RANK.found())
        return failures

    def _patched(self, forward: Pass, patches: set[str], tiling: Tiling = WHOLE, **fields: Any) -> Pass:
        plan = self.plan._replace(shape=replace(self.plan.shape, tiling=tiling), patches=frozenset(patches), **fields)

        def patched(hidden: Tensor) -> Any:
            with self.apply(plan):
                return forward(hidden)

        return patched

    def _recomputed(self, module: nn.Module, forward: Pass, patches: set[str], tiling: Tiling = WHOLE) -> Pass:
        """Return a pass that runs the module in a checkpoint, with these patches in both of its passes."""

        def one_pass(cache: Any, hidden: Tensor) -> Any:
            checkpoint = recompute.current()
            assert checkpoint is not None
            checkpoint.note_layer(self.layer, hidden, is_tiled=False)
            ends = checkpoint if SKIPPED_OUTPUT in patches else None
            return self._patched(forward, patches, tiling, ends=ends, cache=cache)(hidden)

        def recomputed(hidden: Tensor) -> Any:
            is_cached = attention_cache.PATCH in patches
            cache = attention_cache.empty_cache(self.layer, FirstPasses()) if is_cached else None
            result = layer_recompute.checkpointed(module, partial(one_pass, cache), hidden)
            if cache is not None and pinned.pool().room_bytes(pinning.HOST_RESERVE_BESIDE_CACHE) > LEAST_GRADIENT_ROOM:
                offload.evict_all()  # The outputs then come back from the host, as they may in the job.
            return result

        return recomputed


class _FixedRouter(nn.Module):
    """Sends tokens to random experts. It records no auxiliary loss or expert bias, and runs no code of the user's.

    If a patch would repeat the real router, that runs too, without gradients, so that its side effects are seen.
    """

    def __init__(self, router: nn.Module, config: Any, runs_router: bool) -> None:
        super().__init__()
        vars(self).update(router=router, config=config)
        if runs_router:
            self._modules["router"] = router

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        from megatron.core.transformer.moe.moe_utils import apply_router_token_dropping

        for router in self.children():
            with torch.no_grad():
                router(hidden, *args, **kwargs)
        config, hidden_TD = self.config, hidden.flatten(0, -2)
        scores_TE = numeric_check.random_like((len(hidden_TD), config.num_moe_experts), hidden_TD.new_empty(0).float())
        chosen_TK = scores_TE.topk(config.moe_router_topk).indices
        routing_map_TE = torch.zeros_like(scores_TE, dtype=torch.bool).scatter_(1, chosen_TK, True)
        dtype = {"fp32": torch.float32, "fp64": torch.float64}.get(config.moe_router_dtype, hidden.dtype)
        probs_TE = scores_TE.sigmoid().to(dtype) * routing_map_TE
        if config.moe_expert_capacity_factor is not None:
            limit = config.moe_expert_capacity_factor, config.moe_token_drop_policy
            probs_TE, routing_map_TE = apply_router_token_dropping(
                probs_TE, routing_map_TE, config.moe_router_topk, *limit, config.moe_pad_expert_input_to_capacity
            )
        # The probabilities depend on the input, so that their gradient is checked too.
        return probs_TE * (1 + hidden_TD[:, :1].tanh().to(dtype) / 2), routing_map_TE

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["router"], name)


@contextlib.contextmanager
def _fixed_routing(moe: Any, is_repeated: bool = False) -> Iterator[None]:
    # Under `unpermute` the job never runs Transformer Engine's sorts, so the check does not wait for their autotuning.
    is_fused = moe.config.moe_permute_fusion and not compat.is_supported(unpermute.PATCH, moe.config)
    # Forced routes come from a generator of their own, which a check could not put back.
    is_forced = moe.config.moe_router_force_load_balancing or getattr(moe.config, "moe_router_force_biased", None)
    router = _FixedRouter(moe.router, moe.config, runs_router=is_repeated and not is_forced)
    with override_attr(moe, "router", router), override_attr(moe.config, "moe_permute_fusion", is_fused):
        yield
