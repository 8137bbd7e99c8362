"""The towers that no tiny checkpoint reaches through swift's templates, in mcore-bridge's own wrappers."""

import importlib
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from megatron_memfix.patches.vision import cuts
from megatron_memfix.rules import support
from megatron_memfix.runtime import report
from tests.utils import warm
from tests.utils.instruments import edit
from tests.utils.program import use

WIDTH, IMAGE, VIDEO, AUDIO = 32, 5, 6, 7
TEXT = {"hidden_size": WIDTH, "num_hidden_layers": 1, "vocab_size": 16, "pad_token_id": 0}
BLOCKS = {"hidden_size": 16, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
GRID_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 256, "num_heads": 2, "out_hidden_size": WIDTH}
GRID_TOWER |= {"patch_size": 2}
AUDIO_TOWER = {"d_model": 16, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 256}
AUDIO_TOWER |= {"output_dim": WIDTH}
# Clips that are cut, that are shorter than a chunk, and that end just after a window.
CLIP_FRAMES = 1730, 37, 801, 64


def _ids(**counts):
    words = {"image": IMAGE, "video": VIDEO, "audio": AUDIO}
    return torch.tensor([[1, *(word for kind, count in counts.items() for word in (*[words[kind]] * count, 2))]])


def _grids(**more):
    pixels = {"pixel_values": torch.randn(80, 24), "pixel_values_videos": torch.randn(12 * 32, 24)}
    grids = {"image_grid_thw": torch.tensor([[1, 4, 8], [1, 8, 6]]), "video_grid_thw": torch.tensor([[12, 4, 8]])}
    return pixels | grids | {"input_ids": _ids(video=96, **more, image=20)}


def _sound(tokens_of):
    mask = torch.arange(max(CLIP_FRAMES)) < torch.tensor(CLIP_FRAMES)[:, None]
    sound = {"input_features": torch.randn(len(mask), 128, mask.shape[1]), "feature_attention_mask": mask}
    return sound | _grids(audio=sum(map(tokens_of, CLIP_FRAMES)))


def internvl(tf, layer=-1):
    vision = BLOCKS | {"image_size": 16, "patch_size": 2}
    config = tf.InternVLConfig(vision_config=vision, text_config=TEXT, image_token_id=IMAGE, vision_feature_layer=layer)
    return (
        "internvl.InternvlHfVit",
        config,
        {"pixel_values": torch.randn(9, 3, 16, 16), "input_ids": _ids(image=9 * 16)},
    )


def internvl_checkpointed(tf):
    return internvl(tf)


def internvl_inner_layer(tf):
    return internvl(tf, layer=-2)


def llama4(tf):
    vision = BLOCKS | {"image_size": 16, "patch_size": 2, "intermediate_size": 64, "num_hidden_layers": 4}
    vision |= dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 24)
    config = tf.Llama4Config(vision_config=vision, text_config=TEXT, image_token_index=IMAGE)
    return "llama4.Llama4Vit", config, {"pixel_values": torch.randn(9, 3, 16, 16), "input_ids": _ids(image=9 * 16)}


def gemma4(tf):
    """Its images have different numbers of patches. mcore-bridge 1.6 needs transformers to give one tensor for all."""
    stock = tf.Gemma4Model.get_image_features

    def joined(*args, **kwargs):
        features = stock(*args, **kwargs).pooler_output
        return SimpleNamespace(pooler_output=features if torch.is_tensor(features) else torch.cat(features))

    tf.Gemma4Model.get_image_features = joined
    vision = BLOCKS | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "pooling_kernel_size": 2}
    ids = {"image_token_id": IMAGE, "video_token_id": VIDEO, "audio_token_id": AUDIO}
    config = tf.Gemma4Config(vision_config=vision | {"position_embedding_size": 8}, text_config=TEXT, **ids)
    config.hidden_size, config.dtype = WIDTH, torch.float32
    places = torch.cartesian_prod(torch.arange(8), torch.arange(8)).flip(1).repeat(9, 1, 1)
    places[::2, 32:] = -1
    batch = {
        "pixel_values": torch.rand(9, 64, 12),
        "image_position_ids": places,
        "input_ids": _ids(image=5 * 8 + 4 * 16),
    }
    return "gemma4.Gemma4Vit", config, batch


def glm5_next(tf):
    vision = tf.Glm5NextVisionConfig(**GRID_TOWER, projection_intermediate_size=24)
    return (
        "glm5_next.Glm5NextVit",
        SimpleNamespace(vision_config=vision, image_token_id=IMAGE, video_token_id=VIDEO),
        _grids(),
    )


def _thinker(vision, audio):
    ids = {"image_token_id": IMAGE, "video_token_id": VIDEO, "audio_token_id": AUDIO, "audio_token_index": AUDIO}
    return SimpleNamespace(
        thinker_config=SimpleNamespace(vision_config=vision, audio_config=audio, **ids), return_dict=True
    )


def qwen2_5_omni(tf):
    from transformers.models.qwen2_5_omni import configuration_qwen2_5_omni as configs

    vision = configs.Qwen2_5OmniVisionEncoderConfig(**GRID_TOWER, fullatt_block_indexes=[1], window_size=8)
    config = _thinker(vision, configs.Qwen2_5OmniAudioEncoderConfig(**AUDIO_TOWER))
    return "qwen.Qwen2_5Omni_Vit", config, _sound(lambda frames: ((frames - 1) // 2 - 1) // 2 + 1)


def qwen3_omni(tf):
    from transformers.models.qwen3_omni_moe import configuration_qwen3_omni_moe as configs

    vision = configs.Qwen3OmniMoeVisionEncoderConfig(
        **GRID_TOWER, num_position_embeddings=16, deepstack_visual_indexes=[0]
    )
    audio = configs.Qwen3OmniMoeAudioEncoderConfig(**AUDIO_TOWER, n_window_infer=200, downsample_hidden_size=4)
    return (
        "qwen3_omni.Qwen3Omni_Vit",
        _thinker(vision, audio),
        _sound(lambda frames: frames // 100 * 13 + -(frames % 100 // -8)),
    )


def qwen3_omni_unmasked(tf):
    """As in transformers 5.3, where every layer attends to all the frames of its call."""
    from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

    attention = modeling.Qwen3OmniMoeAudioAttention
    stock, modeling.Qwen3OmniMoeAudioEncoder._prepare_attention_mask = attention.forward, None
    attention.forward = lambda self, hidden_states, cu_seqlens, **rest: stock(
        self, hidden_states, cu_seqlens[[0, -1]], **rest
    )
    return qwen3_omni(tf)


def qwen3_omni_silent(tf):
    return *qwen3_omni(tf)[:2], _grids()


def _wrapper(name, hf_config):
    """Without the constructor, which wants a whole Megatron config only to choose the attention and the device."""
    module, _, kind = name.partition(".")
    kind = getattr(importlib.import_module(f"mcore_bridge.model.mm_gpts.{module}"), kind)
    wrapper = kind.__new__(kind)
    torch.nn.Module.__init__(wrapper)
    wrapper.config, wrapper.hf_config = SimpleNamespace(context_parallel_size=1, sequence_parallel=False), hf_config
    wrapper.prepare_model(hf_config)
    for parameter in wrapper.parameters():
        parameter.data.normal_(std=0.3 if parameter.dim() < 3 else 0.1)
    return wrapper


def _checkpoint_as_remote_code(layers):
    def forward(stock, *args):
        return torch.utils.checkpoint.checkpoint(stock, *args, use_reentrant=True)

    for layer in layers:
        layer.forward = partial(forward, layer.forward)


def _step(wrapper, batch, embed=None, before_backward=lambda: None):
    from megatron_memfix.tools.standin import memory

    generator = torch.Generator().manual_seed(0)
    embeddings = torch.randn(*batch["input_ids"].shape, WIDTH, generator=generator).requires_grad_()
    wrapper.zero_grad()
    with memory.LiveBytes() as meter:
        memory.use_meter(meter)
        result = (embed or wrapper.get_inputs_embeds)(embeddings, **batch)
        before_backward()
        named = result if isinstance(result, dict) else {"inputs_embeds": result}
        outputs = {name: each for name, each in named.items() if each.is_floating_point()}
        sum((each * torch.randn(each.shape, generator=generator)).sum() for each in outputs.values()).backward()
    gradients = {name: each.grad for name, each in wrapper.named_parameters() if each.grad is not None}
    return outputs | gradients | {"embeddings": embeddings.grad}, meter.peak()


def _assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    noise = 1e-6 * max(each.norm() for each in expected.values())
    for key, wanted in expected.items():
        assert (actual[key] - wanted).norm() <= 1e-4 * wanted.norm() + noise, key


def _compare(make):
    import transformers
    from megatron.core import parallel_state

    import megatron_memfix
    from megatron_memfix.patches.vision import patch

    megatron_memfix.enable()
    parallel_state.initialize_model_parallel(dist.get_world_size())
    use("vision", chunk_tokens=16)
    torch.manual_seed(0)
    name, hf_config, batch = make(transformers)
    wrapper, shares = _wrapper(name, hf_config), []
    if make is internvl_checkpointed:
        _checkpoint_as_remote_code(wrapper.vision_tower.encoder.layer)
    family = patch._family(SimpleNamespace(visual=wrapper))
    for is_trained in (True, False):
        expected, whole = _step(wrapper.requires_grad_(is_trained), batch)
        for _ in range(2):  # The numeric check's few frames are not small beside these.
            with patch.in_groups(family, wrapper):
                actual, grouped = _step(wrapper, batch)
        assert (len(actual) > 10) == is_trained
        _assert_close(actual, expected)
        shares.append(grouped / whole)
    return report.snapshot()["patches"]["vision"], shares


def _skip_without_bridge():
    from megatron_memfix.tools.doctor import runs

    if runs.swift_version() < (4, 6):
        pytest.skip("earlier stacks lack these models")


@pytest.mark.slow
@pytest.mark.parametrize("make", [internvl, llama4, gemma4, glm5_next, qwen2_5_omni, qwen3_omni, qwen3_omni_silent])
def test_same_features_and_gradients_from_less_memory(make):
    _skip_without_bridge()
    for row, (trained, frozen) in warm.call(_compare, make, ranks=2):
        print(row, trained, frozen)
        assert row["calls"] > 4 and not row["reason"]
        assert trained < 0.7 and frozen < 0.7


@pytest.mark.slow
def test_a_tower_may_call_torchs_reentrant_checkpoint():
    _skip_without_bridge()
    ((row, _),) = warm.call(_compare, internvl_checkpointed)
    assert row["calls"] > 4


@pytest.mark.slow
def test_features_of_an_inner_layer_are_left_to_stock():
    _skip_without_bridge()
    ((row, _),) = warm.call(_compare, internvl_inner_layer)
    assert row["state"] == "skipped" and support.INNER_FEATURES.label in row["reason"]


@pytest.mark.slow
def test_audio_that_attends_across_its_windows_is_left_to_stock():
    _skip_without_bridge()
    ((row, _),) = warm.call(_compare, qwen3_omni_unmasked)
    assert support.UNMASKED_AUDIO.label in row["reason"]


def hook_on_one_rank(wrapper):
    """The tower is frozen, so that the ranks would share its groups."""
    wrapper.requires_grad_(False)
    if dist.get_rank() == 0:
        wrapper.visual.blocks[0].register_forward_hook(lambda _, __, output: output - output.mean(0))


def own_placing(wrapper):
    stock = wrapper.get_inputs_embeds
    wrapper.get_inputs_embeds = lambda *args, **kwargs: stock(*args, **kwargs).tanh()


def features_scaled_in_upstreams_source(wrapper):
    name, line = (
        "mcore_bridge.model.mm_gpts.utils:HuggingFaceVit._hf_get_inputs_embeds",
        "= mixed_embeds[image_tokens:]",
    )
    edit(name, line, f"{line} * 0.5")


def images_mixed_in_upstreams_source(wrapper):
    name = "transformers.models.internvl.modeling_internvl:InternVLVisionMLP.forward"
    edit(name, "return hidden_states", "return hidden_states - hidden_states.mean(0)")


def wrong_backward(wrapper):
    edit("megatron_memfix.patches.vision.groups:_Groups._backward_group", "[grads[i] for", "[1.01 * grads[i] for")


def switched_before_backward(wrapper):
    """Dropout of everything draws no mask, so stock's gradients are known."""
    wrapper.visual.blocks[0].mlp = torch.nn.Sequential(wrapper.visual.blocks[0].mlp, torch.nn.Dropout(1.0))
    return wrapper.eval


def remote_code(wrapper):
    block = wrapper.visual.blocks[0]
    names = {"__name__": "transformers_modules.model.modeling", "Base": type(block)}
    source = "class Block(Base):\n    def forward(*args, **kwargs):\n        return Base.forward(*args, **kwargs)"
    exec(source, names)
    block.__class__ = names["Block"]


def _through_the_model(make, change=lambda wrapper: None, trained_input=None):
    import transformers
    from megatron.core import parallel_state

    import megatron_memfix
    from megatron_memfix.patches.common.hooks import Call
    from megatron_memfix.patches.vision import patch

    megatron_memfix.enable()
    parallel_state.initialize_model_parallel(dist.get_world_size())
    use("vision", chunk_tokens=16)
    torch.manual_seed(0)
    name, hf_config, batch = make(transformers)
    wrapper = _wrapper(name, hf_config)
    before_backward = change(wrapper) or (lambda: None)

    def stock(embeddings, **batch):
        return wrapper.get_inputs_embeds(embeddings, **batch)

    def patched(*args, **kwargs):
        return patch._forward(Call(stock, SimpleNamespace(visual=wrapper, config=None), args, kwargs, {}))

    expected = _step(wrapper.train(), batch, stock, before_backward)[0]
    for _ in range(2):
        _assert_close(_step(wrapper.train(), batch, patched, before_backward)[0], expected)
    if trained_input:  # It comes after the numeric check has passed.
        leaves = [batch[trained_input].clone().requires_grad_() for _ in range(2)]
        for leaf, embed in zip(leaves, (patched, stock), strict=True):
            _step(wrapper, batch | {trained_input: leaf}, embed)
        _assert_close(*({trained_input: leaf.grad} for leaf in leaves))
    return report.snapshot()["patches"]["vision"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "change", "rules"),
    [
        (glm5_next, hook_on_one_rank, (support.HOOKED_MODULE, support.OTHER_RANK)),
        (glm5_next, own_placing, (support.REPLACED_FUNCTION,)),
        (glm5_next, features_scaled_in_upstreams_source, (support.FAILED_CHECK,)),
        (internvl, images_mixed_in_upstreams_source, (support.FAILED_CHECK,)),
        (glm5_next, wrong_backward, (support.FAILED_CHECK,)),
    ],
)
def test_a_tower_in_doubt_is_left_to_stock(make, change, rules):
    _skip_without_bridge()
    for row, rule in zip(warm.call(_through_the_model, make, change, ranks=len(rules)), rules, strict=True):
        assert not row["calls"] and rule.label in row["reason"], row


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "name"),
    [(internvl, "pixel_values"), (glm5_next, "pixel_values_videos"), (qwen2_5_omni, "input_features")],
)
def test_a_learnt_prompt_in_the_media_gets_stocks_gradient(make, name):
    _skip_without_bridge()
    (row,) = warm.call(partial(_through_the_model, trained_input=name), make)
    assert row["calls"] and support.TRAINED_TENSOR.label in row["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("change", [switched_before_backward, remote_code])
def test_a_switched_tower_and_remote_code_still_run_in_groups(change):
    _skip_without_bridge()
    (row,) = warm.call(_through_the_model, glm5_next, change)
    assert row["calls"] and support.FAILED_CHECK.label not in row["reason"]


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ([650], [[200], [200], [250]]),
        ([400, 30], [[200], [200, 30]]),
        ([90, 90, 90, 100, 400], [[90, 90, 90, 100], [200], [200]]),
        ([90, 90, 90], [[90, 90, 90]]),
    ],
)
def test_audio_is_cut_between_windows_and_each_group_has_a_full_chunk(lengths, expected):
    frames = torch.arange(sum(lengths))[None]
    arguments = {"input_features": frames, "feature_lens": torch.tensor(lengths)}
    groups = cuts.by_window(SimpleNamespace(n_window=50, n_window_infer=200), arguments, most_positions=120)
    assert [group.arguments["feature_lens"].tolist() for group in groups] == expected
    assert torch.equal(torch.cat([group.arguments["input_features"] for group in groups], 1), frames)
