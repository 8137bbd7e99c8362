"""A module that the user compiles gives stock's gradients, and Dynamo traces none of the plugin's code."""

import pytest
import torch

from megatron_memfix.patches import PATCH_NAMES
from megatron_memfix.runtime import stats
from tests.utils import warm
from tests.utils.program import DENSE, FULL_RECOMPUTE, assert_same, build, step, use

pytestmark = pytest.mark.slow
extended = pytest.mark.extended
SHORT = {"gpu_gib": 0, "chunk_tokens": 16}


def _train_compiled(name, options):
    """Compile one submodule in place, or with None wrap the whole model."""
    model, traced = build(layers=1, **options), set()

    def backend(graph, inputs):
        traced.update(line for node in graph.graph.nodes for line in (node.stack_trace or "").splitlines())
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    use()
    expected = step(model)
    torch._dynamo.config.disable = False  # The stand-in turns Dynamo off.
    if name is None:
        model = torch.compile(model, backend=backend)
    else:
        model.get_submodule(name).compile(backend=backend)
    for chosen in ({}, {}, SHORT):
        use(*PATCH_NAMES, **chosen)
        assert_same({key.removeprefix("_orig_mod."): each for key, each in step(model).items()}, expected)
    return dict(stats.local().calls), [any(each in line for line in traced) for each in ("/megatron/", "_memfix/")]


@pytest.mark.parametrize(
    ("name", "options", "patch"),
    [
        (None, DENSE, "mlp_tiles"),
        pytest.param("", DENSE | FULL_RECOMPUTE, "attention_cache", marks=extended),
        pytest.param("decoder", {}, "moe_tiles", marks=extended),
        pytest.param("decoder.layers.0", FULL_RECOMPUTE, "moe_tiles", marks=extended),
        pytest.param("decoder.layers.0.self_attention", DENSE, "attention_tiles", marks=extended),
        pytest.param("decoder.layers.0.mlp", DENSE, "mlp_tiles", marks=extended),
    ],
)
def test_patches_work_inside_it(name, options, patch):
    for calls, traced in warm.call(_train_compiled, name, options, ranks=1 if "num_moe_experts" in options else 2):
        assert calls[patch] and traced == [True, False]
