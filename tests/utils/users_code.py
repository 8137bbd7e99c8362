"""Small jobs with some code of a user's own. Each builds a model, trains it on `loss`, and returns it.

A job's `seen` list, if it has one, holds what the user's hooks were shown.
"""

import itertools
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
import wrapt
from torch.utils.checkpoint import checkpoint

from tests.utils.program import DENSE, FULL_RECOMPUTE, build

SHARED = {"moe_shared_expert_intermediate_size": 32}
JOBS = {}


def job(function):
    JOBS[function.__name__] = function
    return function


def loss(model, seed=0, tokens=48):
    ids = torch.randint(64, (1, tokens + 1), generator=torch.Generator().manual_seed(seed + 9 * dist.get_rank()))
    return model(ids[:, :-1], torch.arange(tokens)[None], None, labels=ids[:, 1:]).mean()


def _plainly(model):
    return model, lambda: loss(model).backward()


def _hidden_states(args, kwargs):
    """A layer's input, which megatron-core passes by position from 0.21."""
    return args[0] if args else kwargs["hidden_states"]


def _first(value):
    return value[0] if isinstance(value, tuple) else value


@job
def norm_in_the_residual_sum():
    model = build(**FULL_RECOMPUTE)
    for layer in model.decoder.layers:
        layer.mlp_bda = lambda training, fused: lambda output, residual, rate: residual + F.rms_norm(output[0], (32,))
    return _plainly(model)


@job
def norm_after_the_mlp():
    """As slime's Megatron has it."""
    from megatron.core.transformer.moe.moe_layer import MoELayer

    stock = MoELayer.forward
    MoELayer.forward = lambda *args, **kwargs: (F.rms_norm(stock(*args, **kwargs)[0], (32,)), None)
    return _plainly(build(**FULL_RECOMPUTE | SHARED))


@job
def global_hook():
    def refuse_nan(module, inputs, output):
        assert not isinstance(_first(output), torch.Tensor) or not _first(output).isnan().any()

    torch.nn.modules.module.register_module_forward_hook(refuse_nan)
    return _plainly(build(**FULL_RECOMPUTE))


@job
def wrapped_attention():
    from megatron.core.transformer.attention import SelfAttention

    wrapt.wrap_function_wrapper(SelfAttention, "forward", lambda f, _, a, k: (f(*a, **k)[0].tanh(), None))
    return _plainly(build(**DENSE | FULL_RECOMPUTE))


@job
def function_replaced_in_its_module():
    from megatron.core.transformer import mlp

    model, seen = build(**DENSE | {"gated_linear_unit": True, "activation_func": F.silu}), []
    model.config.bias_activation_fusion = True

    def swiglu(inner, *args, **kwargs):
        gate, up = inner.chunk(2, -1)
        seen.append(F.silu(gate) * up)
        return seen[-1]

    mlp.bias_swiglu_impl = swiglu

    def train():
        seen.clear()
        value = loss(model)
        (value + sum(each.abs().mean() for each in seen)).backward()

    return model, train


@job
def experts_step_replaced():
    from megatron.core.transformer.moe.moe_layer import MoELayer

    def routed_experts_compute(self, hidden_states, probs, *_residual):  # megatron-core 0.15 passes the residual.
        output, bias = self.experts(*self.token_dispatcher.dispatch_postprocess(hidden_states, probs))
        return self.token_dispatcher.combine_preprocess(2 * output), bias

    model = build()
    MoELayer.routed_experts_compute = routed_experts_compute
    return _plainly(model)


@job
def loss_on_what_a_hook_saw():
    model, seen = build(**DENSE), []
    for layer in model.decoder.layers:
        layer.mlp.linear_fc2.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))

    def train():
        seen.clear()
        value = loss(model)
        (value + sum(each.abs().mean() for each in seen)).backward()

    return model, train


@job
def hooks_that_only_watch():
    model = build(**FULL_RECOMPUTE | SHARED)
    model.seen = []
    first, second = model.decoder.layers
    first.mlp.experts.register_forward_hook(lambda _, __, output: model.seen.append(output[0].detach().clone()))
    first.self_attention.linear_qkv.register_forward_pre_hook(lambda _, x: model.seen.append(x[0].detach().clone()))
    second.mlp.register_forward_hook(lambda _, __, output: model.seen.append(output[0].detach().clone()))
    second.self_attention.linear_proj.register_full_backward_hook(lambda _, __, grads: model.seen.append(grads[0]))
    return _plainly(model)


@job
def hooks_on_one_rank():
    model = build(**SHARED)
    if dist.get_rank() == 0:
        model.decoder.layers[0].mlp.experts.register_forward_hook(lambda *_: None)
    else:
        model.decoder.layers[1].self_attention.linear_proj.register_forward_pre_hook(lambda *_: None)
    return _plainly(model)


@job
def steering_vector():
    model = build(**DENSE)
    model.steering = torch.nn.Parameter(torch.full((32,), 0.1))

    def steer(_, args, kwargs):
        steered = _hidden_states(args, kwargs) + model.steering
        return ((steered, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": steered})

    model.decoder.layers[0].register_forward_pre_hook(steer, with_kwargs=True)
    return _plainly(model)


@job
def input_edited_in_place():
    def shift(_, args, kwargs):
        _hidden_states(args, kwargs)[:4] += 0.5

    model = build(layers=3, **DENSE)
    model.decoder.layers[1].register_forward_pre_hook(shift, with_kwargs=True)
    return _plainly(model)


@job
def weight_made_outside():
    model = build(**DENSE)
    linear = model.decoder.layers[0].mlp.linear_fc2
    model.base, model.gain = linear._parameters.pop("weight"), torch.nn.Parameter(torch.ones(()))

    def train():
        linear.weight = model.gain * model.base
        loss(model).backward()

    return model, train


class Adapted(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.is_on, self.delta = base, True, torch.nn.Parameter(torch.eye(32) / 10)

    def forward(self, hidden):
        output, bias = self.base(hidden)
        return (output + hidden @ self.delta if self.is_on else output), bias


@job
def own_adapter_off_in_the_first_pass():
    model = build(**DENSE)
    adapter = model.decoder.layers[0].self_attention.linear_proj = Adapted(
        model.decoder.layers[0].self_attention.linear_proj
    )

    def train():
        adapter.is_on = False
        first = loss(model)
        adapter.is_on = True
        (first + loss(model, seed=1)).backward()

    return model, train


@job
def hook_for_the_second_pass_only():
    model = build(**DENSE)

    def train():
        first = loss(model)
        with model.decoder.layers[0].mlp.linear_fc2.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0]):
            (first + loss(model, seed=1)).backward()

    return model, train


@job
def eval_before_backward():
    model = build(hidden_dropout=0.2, **DENSE)

    def train():
        value = loss(model.train())
        model.eval()
        value.backward()

    return model, train


@job
def frozen_before_backward():
    model = build(**DENSE)

    def train():
        model.requires_grad_(True)
        value = loss(model)
        model.decoder.layers[0].mlp.requires_grad_(False)
        value.backward()

    return model, train


@job
def saved_on_the_cpu():
    model = build(**FULL_RECOMPUTE)

    def train():
        with torch.autograd.graph.save_on_cpu():
            value = loss(model)
        value.backward()

    return model, train


def _in_torchs_checkpoint(path, use_reentrant):
    model = build(**SHARED)
    for layer in model.decoder.layers:
        module = layer.get_submodule(path)
        stock = module.forward
        module.forward = lambda *a, stock=stock, **k: checkpoint(partial(stock, **k), *a, use_reentrant=use_reentrant)
    return _plainly(model)


JOBS["layer_in_torchs_checkpoint"] = partial(_in_torchs_checkpoint, "", False)
JOBS["experts_in_a_reentrant_checkpoint"] = partial(_in_torchs_checkpoint, "mlp", True)


@job
def reference_pass_in_inference_mode():
    model = build(**DENSE | FULL_RECOMPUTE)

    def train():
        for tokens in (16, 64):
            value = loss(model, tokens=tokens)
            with torch.inference_mode():
                reference = float(loss(model, tokens=56))
            (value - reference + 1).square().backward()

    return model, train


@job
def layer_twice_in_one_checkpoint():
    model = build(**FULL_RECOMPUTE | {"recompute_num_layers": 2})
    model.decoder.layers[1] = model.decoder.layers[0]
    return _plainly(model)


@job
def hook_on_a_weight():
    model = build(**DENSE)
    model.seen = []
    model.decoder.layers[0].mlp.linear_fc2.weight.register_hook(lambda grad: model.seen.append(grad.clone()))
    return _plainly(model)


@job
def hook_that_reads_the_bias():
    model = build(add_bias_linear=True, **DENSE)
    torch.nn.init.normal_(model.decoder.layers[0].mlp.linear_fc2.bias)
    model.decoder.layers[0].mlp.register_forward_hook(lambda _, __, result: (result[0] / 2, result[1]))
    return _plainly(model)


@job
def hook_that_reads_the_dispatcher():
    model = build()
    model.seen = []
    moe = model.decoder.layers[0].mlp
    moe.register_forward_hook(lambda *_: model.seen.append(moe.token_dispatcher.routing_map.sum(0).float()))
    return _plainly(model)


@job
def hook_added_by_a_pre_hook():
    model, handles = build(**DENSE), []
    layer = model.decoder.layers[0]
    add = partial(layer.mlp.linear_fc2.register_forward_pre_hook, lambda _, inputs: 2 * inputs[0])
    layer.register_forward_pre_hook(lambda *_: handles.append(add()))
    layer.register_forward_hook(lambda *_: handles.pop().remove())
    return _plainly(model)


@job
def top_k_changed_between_passes():
    model = build(**SHARED)

    def with_top_k(top_k):
        model.config.moe_router_topk = top_k
        for layer in model.decoder.layers:
            layer.mlp.router.topk = top_k
        return loss(model, seed=top_k)

    return model, lambda: (with_top_k(1) + with_top_k(2)).backward()


@job
def packing_reused():
    from megatron.core.packed_seq_params import PackedSeqParams

    model, packing = build(**DENSE), PackedSeqParams("thd", max_seqlen_q=48, max_seqlen_kv=48)

    def cut_at(place):
        packing.cu_seqlens_q = packing.cu_seqlens_kv = torch.tensor([0, place, 48], dtype=torch.int32)
        ids = torch.arange(48)[None]
        return model(ids, ids, None, labels=ids.roll(1), packed_seq_params=packing).mean()

    return model, lambda: (cut_at(8) + cut_at(32)).backward()


@job
def torchs_function_replaced():
    model, stock = build(**DENSE | {"activation_func": F.silu, "gated_linear_unit": True}), torch.chunk
    torch.chunk = lambda tensor, *args, **kwargs: stock(tensor * next(model.gains), *args, **kwargs)

    def train():
        model.gains = itertools.count(1)
        loss(model).backward()

    return model, train


@job
def dict_for_the_layers():
    model = build(**DENSE)
    model.decoder.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"context": {}}), with_kwargs=True)
    return _plainly(model)
