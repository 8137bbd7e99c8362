"""A plain megatron-core model on one rank, trained in full with swift's default options.

It has Qwen3-30B-A3B's layers, or at a scale without experts Qwen3-8B's.
"""

import zlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.gpu.measure import Scale
from megatron_memfix.tools.trace import routing

EXPERT_SHARE = 768 / 2048  # of the hidden size
HEAD_SIZE, HEADS_PER_GROUP = 128, 8
DENSE_FACTOR, DENSE_HEADS_PER_GROUP = 3, 4


class PlainModel:
    """Its weights, tokens and routing are the same in every dtype and process."""

    def __init__(self, scale: Scale, dtype: torch.dtype, fused_accumulation: bool = True) -> None:
        from megatron.core.models.gpt import GPTModel
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec

        config, self.tokens = _config(scale, dtype, fused_accumulation), scale.layer_tokens
        spec = get_gpt_layer_with_transformer_engine_spec(
            config.num_moe_experts, moe_grouped_gemm=True, qk_layernorm=True
        )
        self.model = GPTModel(config, spec, scale.vocabulary, self.tokens, position_embedding_type="rope").cuda()
        _draw_weights(self.model)
        if scale.experts:
            _fix_routing(self.model)
        if dtype == torch.float32:
            for layer in self.model.decoder.layers:
                layer.self_attention.core_attention.forward = _attention_in_fp32
        self.ddp = _wrap_in_ddp(self.model)
        ids = torch.randint(scale.vocabulary, (1, self.tokens + 1), generator=torch.Generator().manual_seed(0))
        self.inputs = [each.contiguous().cuda() for each in (ids[:, :-1], torch.arange(self.tokens)[None], ids[:, 1:])]

    def step(self) -> Tensor:
        """Forward and backward. Returns each token's loss."""
        ids, positions, labels = self.inputs
        self.ddp.zero_grad_buffer()
        losses = self.ddp(ids, positions, None, labels=labels)
        losses.mean().backward()
        return losses.detach()

    def gradients(self) -> dict[str, Tensor]:
        return {name: parameter.main_grad for name, parameter in self.model.named_parameters()}

    def close(self) -> None:
        """Drop what upstream would keep of this model, and so add to the next one's peak."""
        from transformer_engine.pytorch.module import base

        vars(base).get("_dummy_wgrads", {}).clear()  # a placeholder gradient for each weight's shape and dtype
        if hasattr(rotary := self.model.rotary_pos_emb.forward, "cache_clear"):
            rotary.cache_clear()
        # Stock's dispatchers keep the last graph, whose hooks hold the model in a cycle that Python cannot see.
        for layer in self.model.decoder.layers:
            if hasattr(layer.mlp, "token_dispatcher"):
                vars(layer.mlp.token_dispatcher).clear()


def _wrap_in_ddp(model: Any) -> Any:
    """Build DDP on a side stream, as swift does. The parameters' gradient accumulators then belong to that stream."""
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        ddp = DistributedDataParallel(model.config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), model)
    main.wait_stream(side)
    return ddp


def _config(scale: Scale, dtype: torch.dtype, fused_accumulation: bool) -> Any:
    from megatron.core.transformer import TransformerConfig

    hidden, heads = scale.hidden // 2 if scale.experts else scale.hidden, scale.hidden // HEAD_SIZE
    return TransformerConfig(
        num_layers=scale.layers,
        hidden_size=hidden,
        ffn_hidden_size=DENSE_FACTOR * hidden,
        num_attention_heads=heads,
        num_query_groups=max(heads // (HEADS_PER_GROUP if scale.experts else DENSE_HEADS_PER_GROUP), 1),
        kv_channels=HEAD_SIZE,
        qk_layernorm=True,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        num_moe_experts=scale.experts or None,
        moe_ffn_hidden_size=int(hidden * EXPERT_SHARE) if scale.experts else None,
        moe_router_topk=scale.top_k,
        moe_router_dtype="fp32",
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="alltoall",
        moe_grouped_gemm=True,
        moe_permute_fusion=True,
        bias_activation_fusion=True,
        bias_dropout_fusion=True,
        gradient_accumulation_fusion=fused_accumulation,
        cross_entropy_loss_fusion=dtype != torch.float32,  # It rounds its gradient to bf16.
        recompute_granularity="full",
        recompute_method="uniform",
        recompute_num_layers=1,
        params_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        perform_initialization=False,
    )


@torch.no_grad()
def _draw_weights(model: nn.Module) -> None:
    """Each is a bf16 number, so that the fp32 model differs only in its arithmetic."""
    for name, weight in model.named_parameters():
        if weight.is_meta:
            continue
        generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(weight.shape, generator=generator, device=weight.device)
        weight.copy_((1 + noise / 10 if weight.dim() == 1 else noise / weight.shape[-1] ** 0.5).bfloat16())


def _fix_routing(model: nn.Module) -> None:
    """A token whose top-k flipped with a rounding would add an error that hides every other.

    The routers still learn, from the logits of the experts that are left to them.
    """
    routing.bar(model)
    routing.impose(model, skew=1)  # Fake tensors cannot find the same top-k by themselves.


def _attention_in_fp32(query: Tensor, key: Tensor, value: Tensor, *mask: Any, **options: Any) -> Tensor:
    """Transformer Engine would hold all the scores in fp32. Torch's memory-efficient kernel does not."""
    q, k, v = (x.repeat_interleave(query.shape[2] // x.shape[2], 2).permute(1, 2, 0, 3) for x in (query, key, value))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).permute(2, 0, 1, 3).flatten(2).contiguous()
