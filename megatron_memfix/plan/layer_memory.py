"""What one transformer layer keeps for backward, and what it needs for a moment on top of that. Sizes are bytes.

Each count is of the tensors that a trace shows alive at that moment.
"""

from dataclasses import dataclass
from functools import cached_property

from megatron_memfix.job import Job
from megatron_memfix.plan.architecture import Architecture, Layer
from megatron_memfix.plan.layout import Layout
from megatron_memfix.plan.state import Tuning
from megatron_memfix.sizing import LayerShape

# A step's worst pack, padded to samples x longest: eight samples, one of which fills half of it.
REPADDED_PACKS = 4


def repads_packs(job: Job) -> bool:
    return bool(job.flag("packing")) and job.may_predate((3, 9))


@dataclass(frozen=True)
class Use:
    """Bytes in the two terms that a layer has."""

    activations: float = 0
    moe: float = 0

    def __add__(self, other: "Use") -> "Use":
        return Use(self.activations + other.activations, self.moe + other.moe)

    def __mul__(self, factor: float) -> "Use":
        return Use(self.activations * factor, self.moe * factor)

    @property
    def total(self) -> float:
        return self.activations + self.moe


def largest(*uses: Use) -> Use:
    return max(uses, key=lambda use: use.total)


class LayerMemory:
    def __init__(self, job: Job, model: Architecture, layout: Layout, layer: Layer) -> None:
        self.job, self.model, self.layout, self.layer = job, model, layout, layer
        self.tuning = tuning = Tuning(job)
        self.gathered_tokens = job.length * job.flag("micro_batch_size") / layout.cp
        self.tokens = self.gathered_tokens / (layout.tp if layout.sequence_parallel else 1)
        self.hidden = self.tokens * model.hidden * tuning.element  # one copy of the residual stream
        self.gathered = self.gathered_tokens * model.hidden * tuning.element
        self.recomputed = job.flag("recompute_modules") if job.flag("recompute_granularity") == "selective" else []
        self.sent_rows = self.tokens * model.top_k * layer.is_moe
        local = max(model.experts / layout.ep, 1)
        most_skew = min(model.top_k, local) * layout.ep / max(model.top_k, 1)
        skew = min(job.skew, max(most_skew, 1), max(job.flag("moe_expert_capacity_factor") or job.skew, 1))
        self.rows = self.sent_rows * skew * layout.etp
        self.sorts = local > 1

    @cached_property
    def shape(self) -> LayerShape:
        """As the runtime budget sees this layer."""
        model, layout, attention = self.model, self.layout, self.layer.attention
        widths = attention.query_width, attention.key_value_width
        if attention.kind == "linear":
            widths = model.heads * model.head_size, 2 * model.key_value_heads * model.head_size
        experts = (model.expert_width, model.top_k) if self.layer.is_moe else (0, 0)
        return LayerShape(
            model.hidden,
            *widths,
            self.layer.mlp_width,
            *experts,
            layout.tp,
            layout.sequence_parallel,
            self.tuning.element,
        )

    def _sharded(self, width: float) -> float:
        return self.gathered_tokens * width / self.layout.tp * self.tuning.element

    def _input_copies(self, name: str, held_anyway: bool = False) -> float:
        """Of a matrix's input. Dropout keeps its output and a mask of one byte an element."""
        tuning = self.tuning
        if tuning.adapts(name) and tuning.dropout:
            return held_anyway + 1 + 1 / tuning.element
        quantised = 0.5 if self.job.flag("fp8_format") and not tuning.lora else 1
        return 1 if held_anyway else quantised * (tuning.adapts(name) or tuning.trains(name))

    def _normed_input(self, name: str) -> float:
        """A norm keeps its input, and hands an adapter an output that it keeps too."""
        return self.hidden * (1 + self._input_copies(name, held_anyway=self.tuning.adapts(name)))

    def _outputs(self, name: str) -> int:
        """An adapter's result, that result scaled, and the base matrix's are alive together."""
        return 3 if self.tuning.adapts(name) else 1

    @cached_property
    def attention_kept(self) -> float:
        attention = self.layer.attention
        query, key_value = attention.query_width, attention.key_value_width
        inward, outward = attention.matrices[0].name, attention.matrices[-1].name
        if attention.kind == "linear":  # it gathers the sequence before its norm
            width = 3 * key_value + (8 + self._input_copies(outward)) * query
            padding = REPADDED_PACKS if repads_packs(self.job) else 1
            return self._normed_input(inward) * self.gathered / self.hidden + padding * self._sharded(width)
        width = self._input_copies(outward, held_anyway=True) * query
        if attention.kind == "latent":
            width += query + 1.5 * key_value
        else:
            turned = query + key_value / 2
            width += query + key_value + turned * (1 + attention.normed) + 4 * query * attention.gated
        angles = 4 * self.gathered_tokens * self.model.head_size * self.tuning.element
        scores = self._sharded(self.model.heads * self.job.length) * (
            self.job.flag("attention_backend") in ("unfused", "local")
        )
        return (
            self._normed_input(inward) + self._sharded(width) + angles + scores * ("core_attn" not in self.recomputed)
        )

    @cached_property
    def mlp_kept(self) -> float:
        """Of the dense MLP or the shared experts, with the norm before them."""
        inner = self._sharded(self.layer.mlp_width) * (2 + self._input_copies("linear_fc2"))
        if not self.layer.is_moe:
            return self._normed_input("linear_fc1") + inner
        shared = inner + self.hidden * self._input_copies("linear_fc1", held_anyway=True) if inner else 0
        return 2 * self.hidden + shared

    def experts_kept(self, rows: float) -> float:
        inner = 2 + self._input_copies("linear_fc2") * ("moe_act" not in self.recomputed)
        width = self.model.hidden * self._input_copies("linear_fc1") + inner * self.model.expert_width / self.layout.etp
        return rows * width * self.tuning.element

    @cached_property
    def routing_kept(self) -> float:
        """The router's scores and maps, which stock's dispatcher also holds on to between steps."""
        return self.tokens * self.model.experts * (13 if self.job.flag("moe_permute_fusion") else 5) * self.layer.is_moe

    @cached_property
    def whole(self) -> Use:
        """All that a forward pass with a graph keeps."""
        return Use(self.attention_kept + self.mlp_kept, self.experts_kept(self.rows) + self.routing_kept)

    @cached_property
    def kept(self) -> Use:
        """The same after selective recompute."""
        if "mlp" in self.recomputed or ("moe" in self.recomputed and self.layer.is_moe):
            return Use(self.attention_kept + 2 * self.hidden, self.routing_kept)
        return self.whole

    def worst(self, tile_rows: float | None = None) -> Use:
        """The layer's worst moment with a graph: stock's, or with tiles of that many received rows."""
        attention, before = self.layer.attention, self.attention_kept
        query, key_value = self._sharded(attention.query_width), self._sharded(attention.key_value_width)
        ring = (self.layout.cp > 1) * (query + 5 * key_value)
        moments = [Use(before + 6 * query + key_value + ring + self.hidden)]
        before += self.mlp_kept
        if width := self._sharded(self.layer.mlp_width):
            rest = before - width * self._input_copies("linear_fc2")
            gathered = self.gathered * (1 + (self.layout.sequence_parallel and self.tuning.trains("linear_fc1")))
            moments += [
                Use(rest + 3 * width + 2 * self.hidden),
                Use(rest + 2 * width * (self._outputs("linear_fc1") - 1)),
                Use(before + width + self.gathered + self.hidden),
                Use(rest + gathered + self.hidden),
            ]
        if self.layer.is_moe:
            experts = self._stock_experts() if tile_rows is None else self._tile(tile_rows)
            moments.append(Use(before + self.hidden, experts + self.routing_kept))
        return largest(*moments)

    def _stock_experts(self) -> float:
        row = self.model.hidden * self.tuning.element
        arrivals = (self.layout.ep > 1) + (self.layout.etp > 1) + self.sorts
        outputs = max(self._outputs("linear_fc2"), 1 + self.sorts)
        kept_as_is = min(self._input_copies("linear_fc1"), 1) * (not self.tuning.dropout)
        computing = self.sent_rows + self.rows * (arrivals + outputs - kept_as_is)
        combining = 2 * self.sent_rows + self.rows * (1 + (self.layout.ep > 1) - (not self.sorts) * kept_as_is)
        return self.experts_kept(self.rows) + row * max(computing, combining)

    def _tile(self, rows: float) -> float:
        copies = 4 if self.tuning.adapts("linear_fc2") else 3
        return self.experts_kept(rows) + rows * copies * self.model.hidden * self.tuning.element + 2 * self.hidden
