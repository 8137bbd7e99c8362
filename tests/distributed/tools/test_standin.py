"""The stand-in's kernels under Transformer Engine's own Python, against references that share no code with them."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.utils import warm

pytestmark = pytest.mark.slow
HEADS, GROUPS, SIZE = 4, 2, 8


def _plain_attention(q, k, v, lengths, window):
    outputs = []
    for own in zip(*(x.split(lengths) for x in (q, k, v)), strict=True):
        allowed = torch.ones(len(own[0]), len(own[0]), dtype=torch.bool).tril().triu(-window if window > 0 else -999)
        heads_first = (x.transpose(0, 1)[None] for x in own)
        outputs.append(F.scaled_dot_product_attention(*heads_first, allowed, enable_gqa=True)[0].transpose(0, 1))
    return torch.cat(outputs).flatten(1)


def _attend(layout, window):
    from transformer_engine.pytorch import DotProductAttention

    rank, ranks = dist.get_rank(), dist.get_world_size()
    lengths = [12, 36, 24] if layout == "thd" else [48]
    torch.manual_seed(0)
    whole = [torch.randn(sum(lengths), heads, SIZE, requires_grad=True) for heads in (HEADS, GROUPS, GROUPS)]
    grad = torch.randn(sum(lengths), HEADS * SIZE)
    expected = _plain_attention(*whole, lengths, window)
    expected = [expected, *torch.autograd.grad(expected, whole, grad)]

    samples = torch.arange(sum(lengths)).split(lengths)
    held = torch.cat([rows.view(2 * ranks, -1)[[rank, -1 - rank]].flatten() for rows in samples])
    own = [x[held].detach().requires_grad_() for x in whole]
    options = {"cp_group": dist.group.WORLD, "cp_global_ranks": list(range(ranks)), "cp_stream": torch.cuda.Stream()}
    mask = "padding_causal" if layout == "thd" else "causal"
    attention = DotProductAttention(
        HEADS,
        SIZE,
        GROUPS,
        qkv_format=layout,
        attn_mask_type=mask,
        window_size=(window, 0),
        **options if ranks > 1 else {},
    )
    if layout == "thd":
        bounds = torch.tensor([0, *lengths]).cumsum(0).int()
        names = "cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_q_padded", "cu_seqlens_kv_padded"
        actual = attention(*own, **dict.fromkeys(names, bounds), max_seqlen_q=36, max_seqlen_kv=36)
    else:
        actual = attention(*(x[:, None] for x in own))[:, 0]
    for found, wanted in zip([actual, *torch.autograd.grad(actual, own, grad[held])], expected, strict=True):
        torch.testing.assert_close(found, wanted[held], rtol=1e-4, atol=1e-5)
    return type(attention).__module__


@pytest.mark.parametrize(
    ("layout", "window", "ranks"), [("thd", -1, 1), ("sbhd", 5, 1), ("thd", -1, 2), ("thd", -1, 3), ("sbhd", -1, 2)]
)
def test_attention_and_its_ring_give_plain_attentions_result(layout, window, ranks):
    for module in warm.call(_attend, layout, window, ranks=ranks):
        assert module.startswith("transformer_engine.")


def _permute_both_ways():
    import os

    from transformer_engine import pytorch as te
    from transformer_engine.pytorch.triton import permutation as launchers

    def results():
        torch.manual_seed(0)
        x, probs = torch.randn(3, 8, requires_grad=True), torch.rand(3, 4, requires_grad=True)
        routing = torch.tensor([[1, 0, 1, 0], [0, 1, 1, 0], [1, 0, 0, 1]]).bool()
        rows, row_probs, row_map = te.moe_permute_with_probs(x, probs, routing, num_out_tokens=6)
        order = torch.tensor([2, 1, 3]), torch.tensor([2, 0, 1])
        rows, row_probs = te.moe_sort_chunks_by_index_with_probs(rows, row_probs, *order)
        out = te.moe_unpermute(rows * row_probs[:, None], row_map, merging_probs=probs, restore_shape=x.shape)
        return [out, *torch.autograd.grad(out, [x, probs], torch.randn_like(out))]

    actual = results()
    os.environ["TRITON_INTERPRET"] = "1"
    replaced = {name: each for name, each in vars(launchers).items() if type(each).__name__ == "FunctionWrapper"}
    vars(launchers).update({name: each.__wrapped__ for name, each in replaced.items()})
    for kernel in vars(launchers).values():
        if hasattr(kernel, "configs"):
            kernel.configs = kernel.configs[:1]  # Choosing among them needs a GPU's timer.
    torch.testing.assert_close(actual, results())
    return len(replaced)


@pytest.mark.extended
def test_the_permutations_give_the_result_of_transformer_engines_triton_kernels():
    assert warm.call(_permute_both_ways) == [6]


def _fused_gradient():
    from transformer_engine.pytorch import Linear

    linear, x = Linear(8, 8, bias=False, fuse_wgrad_accumulation=True), torch.randn(4, 8)
    linear.weight.main_grad, linear.weight.grad_added_to_main_grad = torch.ones(8, 8), False
    linear(x).sum().backward()
    torch.testing.assert_close(linear.weight.main_grad, 1 + x.sum(0).expand(8, 8))
    assert linear.weight.grad_added_to_main_grad and linear.weight.grad.isnan().all()


def test_a_dummy_gradient_is_not_a_number():
    warm.call(_fused_gradient)


def _fp8_error(name):
    from transformer_engine import pytorch as te
    from transformer_engine.common import recipe

    torch.manual_seed(0)
    linear, results = te.Linear(256, 128, bias=False, params_dtype=torch.bfloat16), []
    x, grad = torch.randn(128, 256).bfloat16().requires_grad_(), torch.randn(128, 128).bfloat16()
    for enabled in (False, True):
        with te.fp8_autocast(enabled, fp8_recipe=getattr(recipe, name)(fp8_format=recipe.Format.E4M3)):
            out = linear(x)
        results.append([out, *torch.autograd.grad(out, [x, linear.weight], grad)])
    return [float((fp8 - bf16).float().norm() / bf16.float().norm()) for bf16, fp8 in zip(*results, strict=True)]


@pytest.mark.parametrize("recipe", ["DelayedScaling", "Float8CurrentScaling", "Float8BlockScaling"])
def test_fp8_gemms_have_the_error_of_three_mantissa_bits(recipe):
    assert all(0.02 < error < 0.06 for error in warm.call(_fp8_error, recipe)[0])


def _options_of_a_new_group():
    group = dist.new_group(timeout=timedelta(seconds=77))
    dist.all_reduce(total := torch.ones(()), group=group)
    options = group._get_backend(torch.device("cpu")).options
    return options._threads, options._timeout.seconds, total.item()


def test_a_gloo_group_has_one_thread_since_two_corrupt_the_heap():
    assert warm.call(_options_of_a_new_group, ranks=2) == [(1, 77, 2)] * 2
