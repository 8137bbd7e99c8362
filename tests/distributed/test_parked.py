"""A parked tensor behaves as if it had stayed, and the host's ledger counts a node's ranks together."""

import contextlib
import copy
import gc
import io
import os
import random
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

from megatron_memfix.patches.common import kept_graph
from megatron_memfix.rules.memory import GIB, PAGE_BYTES
from megatron_memfix.rules.streaming import Tier
from megatron_memfix.runtime import handshake, host_ledger, parked, pinned, stats
from megatron_memfix.runtime.parked import Block
from megatron_memfix.runtime.session import session
from megatron_memfix.tools.standin import memory
from tests.utils import warm
from tests.utils.races import DelayedCopies

pytestmark = pytest.mark.slow


def linear(seed=0, **options):
    torch.manual_seed(seed)
    module = nn.Linear(32, 32, bias=False).requires_grad_(False)
    return module, Block("weight_offload", module.parameters, **options)


def saved_and_loaded(weight):
    torch.save(weight, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


def _assign(module, value):
    module.weight.data = value


def _gradient_of_input(module):
    inputs = torch.ones(2, 32, requires_grad=True)
    return torch.autograd.grad(module(inputs).sum(), inputs)[0]


def _edit_in_backward(module):
    inputs = torch.ones(1, requires_grad=True)
    inputs.register_hook(lambda grad: module.weight[:8].data.mul_(0.5).sum().view(1))
    inputs.sum().backward()


def _trained(module):
    module.requires_grad_(True)(torch.ones(2, 32)).sum().backward()
    torch.optim.SGD(module.parameters(), lr=0.1, foreach=True).step()
    module.requires_grad_(False).zero_grad()


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result * 2 if function in (torch.matmul, F.linear) and result is not NotImplemented else result


def _saved_with_another_gradient(module):
    module.weight.grad, module.weight.data = torch.ones(32, 32), module.weight.double()
    saved = saved_and_loaded(module.weight)
    module.float().zero_grad()
    return saved


USES = (
    lambda module: module(torch.ones(2, 32)),
    lambda module: F.linear(input=torch.ones(2, 32), weight=module.weight),
    lambda module: module.weight.data.mul_(1.5),
    lambda module: module.weight.mul_(0.5),
    lambda module: module.weight[3].data.add_(1),
    lambda module: module.weight.T[0].zero_(),
    lambda module: module.weight.detach().numpy().__iadd__(0.25),
    lambda module: torch.add(module.weight, 1, out=module.weight),
    lambda module: module.weight.__setitem__(0, 2.0),
    lambda module: torch._foreach_mul_([module.weight], 0.75) and None,
    lambda module: torch.cat([module.weight, module.weight]),
    lambda module: torch._foreach_norm(list(module.parameters()))[0],
    lambda module: _assign(module, module.weight + 1),
    lambda module: module.load_state_dict({"weight": module.state_dict()["weight"].flip(0)}).missing_keys,
    lambda module: module.double().float().weight,
    lambda module: copy.deepcopy(module).weight,
    lambda module: saved_and_loaded(module.weight),
    _gradient_of_input,
    _edit_in_backward,
    lambda module: torch.func.grad(lambda inputs: module(inputs).sum())(torch.ones(32)),
    _trained,
    _saved_with_another_gradient,
    lambda module: module(torch.ones(2, 32).as_subclass(Doubling)),
    lambda module: torch.matmul(module.weight, torch.ones(32).as_subclass(Doubling)),
)


def values(result):
    return result.tolist() if hasattr(result, "tolist") else result


def _use_at_random():
    (module, block), (twin, _), draw = linear(), linear(), random.Random(0)
    with DelayedCopies() as copies:
        for use in draw.sample(USES * 6, 6 * len(USES)):
            assert block.leave()
            if draw.random() < 0.3:
                block.start_returning()
            assert values(use(module)) == values(use(twin))
            assert block.leave() and torch.equal(module.weight, twin.weight)
    return copies.delayed


def test_any_use_of_a_parked_tensor_gives_what_it_would_have():
    assert warm.call(_use_at_random)[0] > 200


def _ask_without_fetching():
    module, block = linear()
    block.leave()
    weight = module.cuda().float().to(torch.float32).weight
    weight.requires_grad = False
    facts = weight.shape, weight.numel(), weight.dtype, len(weight), weight.grad, isinstance(weight, nn.Parameter)
    return facts, weight.type(), block.is_away


def test_questions_and_idle_conversions_fetch_nothing():
    facts = (32, 32), 1024, torch.float32, 32, None, True
    assert warm.call(_ask_without_fetching) == [(facts, "torch.cuda.FloatTensor", True)]


BYPASSES = (
    torch.tensor,
    lambda weight: torch.as_tensor(weight, dtype=torch.float64),
    lambda weight: torch.vmap(torch.sum)(weight),
    lambda weight: weight.as_subclass(torch.Tensor) + 1,
    lambda weight: setattr(other := torch.empty(0), "data", weight) or other + 1,
)


def _bypass():
    module, block = linear()
    for call in BYPASSES:
        assert block.leave()
        with pytest.raises(RuntimeError, match="cannot fetch it"):
            call(module.weight)
        assert call(module.weight.data).isfinite().all()


def test_a_call_that_cannot_fetch_raises_and_names_the_fix():
    warm.call(_bypass)


def _read_by_an_extension():
    module, block = linear()
    assert block.leave()
    with parked.read_by_extension([module.weight]):
        module.weight.data_ptr()
    return parked.on_host(module.weight) is not module.weight, block.leave()


def test_an_extensions_read_leaves_the_hosts_copy_current():
    assert warm.call(_read_by_an_extension) == [(True, True)]


def _classes_in_turn():
    (module, block), classes = linear(), []
    for change in (block.leave, lambda: parked.release([module.weight]), block.forget, block.close):
        change()
        classes.append(type(module.weight))
    return classes


def test_the_class_stays_changed_until_the_tensor_will_not_move_again():
    assert warm.call(_classes_in_turn) == [[parked.WatchedParameter] * 3 + [nn.Parameter]]


def _copy_a_parked_tensor():
    weight = torch.ones(4, requires_grad=True)
    weight.grad, weight.label = torch.full((4,), 2.0), "own"
    assert Block("optimizer_offload", lambda: [weight]).leave()
    first, second = copy.deepcopy([weight, weight])
    return first is second, type(first) is torch.Tensor, first.requires_grad, first.grad.tolist(), vars(first)


def test_a_copy_is_plain_and_whole():
    assert warm.call(_copy_a_parked_tensor) == [(True, True, True, [2.0] * 4, {"label": "own"})]


def _take_its_address(method, is_watched):
    module, block = linear()
    block.leave()
    if not is_watched:
        block.forget()
    getattr(module.weight, method)()
    held = block.leave()
    parked.forget_addresses()
    return held, block.leave()


@pytest.mark.parametrize("is_watched", [True, False])
@pytest.mark.parametrize("method", ["data_ptr", "untyped_storage", "storage"])
def test_an_address_is_not_reused_before_the_next_micro_batch(method, is_watched):
    assert warm.call(_take_its_address, method, is_watched) == [(False, True)]


def _look_at_its_storage_ourselves():
    module, block = linear()
    assert block.leave()
    block.forget()
    block.measure()
    kept_graph._lies_in(module.weight, torch.ones(1))
    return block.leave()


def test_the_plugins_own_look_at_a_storage_keeps_nothing_on_the_card():
    assert warm.call(_look_at_its_storage_ourselves) == [True]


COMPILED = (
    lambda inputs, weight: torch.matmul(inputs, weight.t()).sigmoid(),
    lambda inputs, weight: F.linear(inputs * 2, weight) / weight.shape[0],
    lambda inputs, weight: (inputs @ weight[:8].T).exp() + weight.norm(),
    lambda inputs, weight: inputs @ weight.mul_(0.5),
)


def _use_in_compiled_functions():
    torch._dynamo.config.disable = False  # The stand-in turns Dynamo off.
    (module, block), (twin, _) = linear(), linear()

    def result(function, weight):
        output = function(inputs := torch.ones(2, 32, requires_grad=True), weight)
        return output.tolist(), torch.autograd.grad(output.sum(), inputs)[0].tolist()

    for function in COMPILED:
        compiled = torch.compile(function, backend="aot_eager")
        for move in (bool, block.start_returning, block.forget):
            parked.forget_addresses()
            assert block.leave()
            move()
            assert result(compiled, module.weight) == result(function, twin.weight)
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_a_compiled_function_fetches_it():
    assert warm.call(_use_in_compiled_functions)[0] > 0


def _use_under_a_fake_mode():
    (module, block), (twin, _) = linear(), linear()
    assert block.leave()
    with FakeTensorMode(allow_non_fake_inputs=True):
        block.start_returning()
        assert block.leave() and copy.deepcopy(module) and block.leave()
    with FakeTensorMode() as mode:
        shape = mode.from_tensor(module.weight).shape
    return shape, torch.equal(module.weight, twin.weight)


def test_a_fake_mode_sees_its_shape_and_leaves_its_values():
    assert warm.call(_use_under_a_fake_mode) == [((32, 32), True)]


def _stream_beside_direct_readers():
    from megatron.core import parallel_state
    from megatron.core.transformer import TransformerConfig

    from megatron_memfix.patches.weight_offload import patch

    parallel_state.initialize_model_parallel()
    readers = [nn.MultiheadAttention(8, 2), nn.TransformerEncoderLayer(8, 2, 16)]
    with contextlib.suppress(ModuleNotFoundError):  # It came with megatron-core 0.20.
        from megatron.core.transformer.hyper_connection import HyperConnectionModule

        readers.append(HyperConnectionModule(TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=2), 1))
    layer = nn.Sequential(nn.Linear(8, 8), *readers)
    patch._register(layer, [layer], Tier.LAYER, 0).leave()
    return [name for name, each in layer.named_parameters() if type(each) is not nn.Parameter]


def test_weights_that_a_module_reads_past_their_own_stay_plain():
    assert warm.call(_stream_beside_direct_readers) == [["0.weight"]]


def _leave_while_held():
    module, block = linear()
    results = []
    for hold in (
        lambda: module.weight.data,
        lambda: module.weight[1:],
        lambda: module(torch.ones(32).requires_grad_()),
    ):
        held = hold()
        results.append(block.leave())
        del held
        results.append(block.leave())
    return results


def test_a_tensor_stays_while_an_alias_or_a_graph_holds_it():
    assert warm.call(_leave_while_held) == [[False, True] * 3]


def _offload_as_swift_does():
    module, block = linear()
    expected = module.weight.clone()
    block.leave()
    block.fetch()
    with parked.held_still():
        module.weight.data = module.weight.data.to("cpu", non_blocking=True)
    return block.is_away, torch.equal(module.weight, expected)


def test_swifts_own_offload_sends_it_to_the_copy_that_it_has():
    assert warm.call(_offload_as_swift_does) == [(True, True)]


def _parked_on_node():
    dist.barrier()
    host_ledger.refresh()
    size = session.state(host_ledger._Ledger).parked
    dist.barrier()
    return size / 4096


def _share_and_diverge():
    handshake.verify()
    (module, block), (twin, _), counts = linear(sharers=3), linear(), []
    for change in (lambda: 0, lambda: 1, lambda: int(dist.get_rank() == 1)):
        for each in (module, twin):
            each.weight.data[5, 6] += change()  # The sample that names a copy misses this element.
        assert block.leave()
        counts.append(_parked_on_node())
        assert torch.equal(module.weight, twin.weight)
    block.close()
    return [*counts, _parked_on_node(), sum("memfix-" in os.path.realpath(x.path) for x in os.scandir("/proc/self/fd"))]


def test_replicas_share_a_copy_only_while_their_bytes_are_equal():
    results = warm.call(_share_and_diverge, ranks=3)
    assert results[0] == results[1] == results[2] and results[0][:2] + results[0][3:] == [1, 1, 0, 0]
    assert results[0][2] == 2


def _fill_the_node_unevenly():
    session.settings = replace(session.settings, host_gib=8 * PAGE_BYTES / GIB)
    handshake.verify()
    pinned.pool().free += pinned.pool().take(4 * PAGE_BYTES)
    weights = [torch.zeros(PAGE_BYTES * pages, dtype=torch.uint8) for pages in (7, 2)]
    dist.barrier()
    if dist.get_rank() == 0:
        assert Block("weight_offload", lambda: weights[:1]).leave()
        assert pinned.pool().pinned_bytes == 0
    dist.barrier()
    with pytest.raises(host_ledger.HostFull, match="MEGATRON_MEMFIX_HOST_GIB"):
        Block("weight_offload", lambda: weights[1:]).leave()
    dist.barrier()
    host_ledger.refresh()
    return host_ledger.rank_bytes() / PAGE_BYTES


def test_one_rank_may_park_most_of_the_nodes_budget_and_activations_get_the_rest():
    assert warm.call(_fill_the_node_unevenly, ranks=2) == [0.5, 0.5]


def _drop_a_parked_module():
    module, block = linear()
    block.leave()
    before = memory.pinned_allocations()
    del module, block
    gc.collect()
    return before - memory.pinned_allocations()


def test_a_deleted_model_gives_its_pinned_memory_back():
    assert warm.call(_drop_a_parked_module) == [1]


def _park_without_pinning():
    memory.register = lambda address, size, flags: 2
    (module, block), (twin, _) = linear(), linear()
    return block.leave(), torch.equal(module.weight, twin.weight), stats.local().notes["weight_offload"][0][:18]


def test_memory_that_cuda_will_not_pin_still_serves():
    assert warm.call(_park_without_pinning) == [(True, True, "CUDA would not pin")]
