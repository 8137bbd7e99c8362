"""The scheduler's one wrapper on the model, the checkpoint and the layer, beside other code that wraps them."""

import random
import runpy
import traceback
from collections import Counter

import pytest
import torch

import megatron_memfix
from megatron_memfix import patches
from megatron_memfix.patches import PATCH_NAMES, install
from megatron_memfix.patches.common import events, hooks
from megatron_memfix.patches.common.events import Event
from megatron_memfix.patches.integrations import mcore
from megatron_memfix.runtime import report, stats
from tests.utils import ROOT, instruments, warm
from tests.utils.program import DENSE, FULL_RECOMPUTE, assert_same, build, step, use

pytestmark = pytest.mark.slow
SHORT = {"gpu_gib": 0, "chunk_tokens": 16}
SHARED_EXPERT = {"moe_shared_expert_intermediate_size": 32}


def _calls_in_a_short_step(model):
    use()
    expected = step(model)
    use(*PATCH_NAMES, **SHORT)
    assert_same(step(model), expected)
    return {patch: calls for patch, calls in stats.local().calls.items() if calls}


def _installed_in_order(seed, options):
    if seed:
        install.PATCHES = tuple(random.Random(seed).sample(install.PATCHES, len(install.PATCHES)))
    return _calls_in_a_short_step(build(**SHARED_EXPERT | options))


@pytest.mark.parametrize("options", [{}, FULL_RECOMPUTE], ids=["kept", "recomputed"])
def test_the_order_of_the_registry_changes_nothing(options):
    listed, *shuffled = (warm.call(_installed_in_order, seed, options)[0] for seed in range(3))
    assert {"attention_tiles", "mlp_tiles", "moe_tiles", "checkpoint_offload", "cross_entropy"} <= listed.keys()
    assert shuffled == [listed, listed]


def _wrappers_by_site():
    build()
    return Counter(hook.site for hook in hooks.registered() if hook.wrapper is not None)


def test_the_model_the_checkpoint_and_the_layer_each_have_one_wrapper():
    (counts,) = warm.call(_wrappers_by_site)
    sites = mcore.MODEL_CALL, mcore.FORWARD_STEP, mcore.CHECKPOINT, mcore.QUANTISED_CHECKPOINT, mcore.LAYER_CALL
    assert [counts[site] for site in sites] == [1] * len(sites)


class Base:
    def pair(self, value):
        return value, "stock"


class Heir(Base):
    pass


def _call_a_hooked_method_each_way():
    site = hooks.Site(__name__, "Heir.pair", ("value",))
    hooks.hook(hooks.BUDGET, site, lambda call: (call()[0], type(call.instance).__name__))
    calls = Heir().pair(1), Heir.pair(Heir(), value=2), Heir.pair(self=Heir(), value=3)
    return *calls, Heir.pair(None, 4), Heir.pair(Base(), 5)


def test_a_hooked_method_takes_every_call_that_stocks_does():
    expected = (1, "Heir"), (2, "Heir"), (3, "stock"), (4, "stock"), (5, "stock")
    assert warm.call(_call_a_hooked_method_each_way) == [expected]


def _beside_another_library(comes_first, options):
    """How often its wrappers ran in a stock step and in a short one, and the calls of the patches."""
    from megatron.core.models.common.language_module.language_module import LanguageModule
    from megatron.core.transformer.transformer_layer import TransformerLayer

    instruments.allow_spies()
    seen = Counter()

    def wrap(owner, kind):
        inner = owner.__call__

        def call(self, *args, **kwargs):
            seen[owner.__name__, kind.__name__] += isinstance(self, kind)
            return inner(self, *args, **kwargs)

        owner.__call__ = call

    if not comes_first:
        megatron_memfix.enable()
    wrap(torch.nn.Module, LanguageModule)
    if comes_first:
        wrap(LanguageModule, LanguageModule)
    else:  # It wraps the plugin's own wrapper.
        wrap(TransformerLayer, TransformerLayer)
    calls = _calls_in_a_short_step(build(**DENSE | options))
    return sorted(seen.values()), calls


@pytest.mark.parametrize(
    ("comes_first", "options", "counts"), [(True, FULL_RECOMPUTE, [2, 2]), (False, {}, [2, 4])], ids=["before", "after"]
)
def test_another_librarys_wrappers_run_once_for_each_call(comes_first, options, counts):
    ((seen, calls),) = warm.call(_beside_another_library, comes_first, options)
    assert seen == counts and {"attention_tiles", "cross_entropy"} <= calls.keys()


def _frames_above_the_layer(options):
    instruments.allow_spies()
    model, counts = build(**options), []

    def count(*_):
        counts.append(sum("/megatron_memfix/" in frame.filename for frame in traceback.extract_stack()))

    model.decoder.layers[0].self_attention.register_forward_pre_hook(count)
    step(model)
    return max(counts)


@pytest.mark.parametrize("options", [{}, FULL_RECOMPUTE], ids=["kept", "recomputed"])
def test_a_layer_that_fits_runs_under_few_of_the_plugins_frames(options):
    assert 0 < warm.call(_frames_above_the_layer, options)[0] <= 10


def _announced(options, settings, is_frozen_below):
    instruments.allow_spies()
    model, heard = build(**DENSE | options), []
    model.embedding.requires_grad_(not is_frozen_below)
    for event, letter in ((Event.BEFORE_FORWARD, "F"), (Event.BEFORE_BACKWARD, "("), (Event.AFTER_BACKWARD, ")")):
        events.subscribe(
            "recompute", event, lambda plan, letter=letter: heard.append(letter + str(plan.layer.layer_number))
        )
    for layer in model.decoder.layers:
        layer.mlp.linear_fc1.weight.register_hook(lambda _, number=layer.layer_number: heard.append(f"w{number}"))
    use("recompute", **settings)
    step(model)
    return " ".join(heard)


@pytest.mark.parametrize(
    ("options", "settings", "is_frozen_below", "expected"),
    [
        ({}, {}, False, "F1 F2 (2 w2 )2 (1 w1 )1"),
        ({}, {}, True, "F1 F2 (2 w2 )2 (1 w1 )1"),
        (FULL_RECOMPUTE, {}, False, "F1 F2 F2 (2 w2 )2 F1 (1 w1 )1"),
        # Here autograd gets the weights' gradients only once the layer's own backward pass has ended.
        ({}, {"gpu_gib": 0}, False, "F1 F2 F2 (2 )2 w2 F1 (1 )1 w1"),
    ],
    ids=["kept", "frozen embeddings", "full recompute", "recomputed by the budget"],
)
def test_each_pass_through_a_layer_is_announced(options, settings, is_frozen_below, expected):
    assert warm.call(_announced, options, settings, is_frozen_below) == [expected]


def _left_on_the_modules():
    model = build(**SHARED_EXPERT)
    before = [dict(vars(module)) for module in model.modules()]
    _calls_in_a_short_step(model)
    names = "forward", "routed_experts_compute", "token_dispatcher"
    after = map(vars, model.modules())
    return [
        name for old, new in zip(before, after, strict=True) for name in names if old.get(name) is not new.get(name)
    ]


def test_the_patches_leave_nothing_on_the_modules():
    assert warm.call(_left_on_the_modules) == [[]]


def _with_a_patch_in(folder):
    patches.__path__.append(str(folder))
    registry = runpy.run_path(patches.__file__, {"__path__": patches.__path__})
    install.PATCHES, install.PATCH_NAMES = registry["PATCHES"], registry["PATCH_NAMES"]
    step(build(**DENSE))
    return report.snapshot()["patches"]["count_tokens"]


def test_the_example_in_the_guide_is_a_whole_patch(tmp_path):
    guide = (ROOT / "CONTRIBUTING.md").read_text()
    (tmp_path / "count_tokens.py").write_text(guide.split("```python\n")[1].split("```")[0])
    (row,) = warm.call(_with_a_patch_in, tmp_path)
    assert (row["state"], row["reason"], row["did"]) == ("active", "", f"worked in {2 * 48} calls")
