"""Beside a user's code, an edit in upstream's source or a fault of its own, the chunked head gives stock's result."""

import pytest
import torch
import torch.distributed as dist

from megatron_memfix.patches.heads import lazy_logits, log_probs
from megatron_memfix.rules import support
from megatron_memfix.runtime import report
from tests.distributed.test_heads import TOKENS, _config
from tests.utils import warm
from tests.utils.instruments import edit
from tests.utils.program import DENSE, assert_same, build, use

pytestmark = pytest.mark.slow
CORE, WORDS = "megatron.core", 64
LANGUAGE = f"{CORE}.models.common.language_module.language_module"
POSTPROCESS, LOSS_LINE = f"{CORE}.models.gpt.gpt_model:GPTModel._postprocess", "    loss = self.compute_language_model_"
JOBS = {}


def job(rule, calls=0):
    """Register a change to the model, the rule that the report must name, and the heads that stay chunked."""
    return lambda change: JOBS.setdefault(change.__name__, (change, rule, calls)) and change


def _before_the_loss(line):
    edit(POSTPROCESS, f"\n{LOSS_LINE}", f"\n    {line}\n{LOSS_LINE}")


def _after_the_loss(line):
    edit(POSTPROCESS, "\n    return loss", f"\n    {line}\n    return loss")


@job(None, calls=1)
def labels_outside_the_vocabulary(model):
    model.strays = -1, WORDS


@job(None, calls=1)
def forward_called_directly(model):
    model.is_called_directly = True


@job(support.HOOKED_MODULE)
def hook_on_one_rank(model):
    if dist.get_rank() == 0:
        model.output_layer.register_forward_hook(lambda _, __, output: model.seen.append(output[0].detach().max()))


@job(support.HOOKED_MODULE)
def hook_on_one_rank_and_forward_called_directly(model):
    hook_on_one_rank(model)
    forward_called_directly(model)


@job(support.HOOKED_MODULE)
def backward_hook(model):
    """In fp32 the loss would overwrite the view that such a hook makes."""
    _before_the_loss("logits = logits.clone()")
    model.output_layer.register_full_backward_pre_hook(lambda _, grads: (2 * grads[0], None))


@job(support.REPLACED_FUNCTION)
def loss_on_class(model):
    from megatron.core.models.common.language_module.language_module import LanguageModule

    stock = LanguageModule.compute_language_model_loss
    LanguageModule.compute_language_model_loss = lambda self, labels, logits: (
        0.1 * logits.logsumexp(-1).square().T + stock(self, labels, logits.clone())
    )


@job(support.REPLACED_FUNCTION)
def loss_in_its_module(model):
    from megatron.core import tensor_parallel

    stock = tensor_parallel.vocab_parallel_cross_entropy
    tensor_parallel.vocab_parallel_cross_entropy = lambda logits, labels: stock(logits, labels).square()


@job(support.NEEDS_LOGITS)
def logits_halved(model):
    _before_the_loss("logits = logits * 0.5")


@job(support.NEEDS_LOGITS)
def word_banned_through_a_view_on_one_rank(model):
    _before_the_loss(
        "logits = logits.contiguous(); torch.distributed.get_rank() or logits.transpose(0, 1)[..., 0].sub_(9)"
    )


@job(support.NEEDS_LOGITS)
def logits_clamped_through_a_contiguous_alias(model):
    _before_the_loss("logits.contiguous().view(-1).clamp_(-1, 1); logits = logits.clone()")


@job(support.NEEDS_LOGITS)
def contiguous_alias_of_logits_that_are_then_scaled(model):
    _before_the_loss("alias = logits.contiguous(); logits.mul_(2); logits = alias.clone()")


@job(support.NEEDS_LOGITS)
def single_sample_scaled_through_its_transpose(model):
    model.samples = 1
    _before_the_loss("logits.transpose(0, 1).contiguous().mul_(2); logits = logits.clone()")


@job(support.NEEDS_LOGITS)
def maximum_logged_on_one_rank(model):
    _before_the_loss("torch.distributed.get_rank() or self.seen.append(logits.detach().max())")


@job(support.NEEDS_LOGITS, calls=1)
def maximum_logged_after_the_loss_on_one_rank(model):
    _after_the_loss("torch.distributed.get_rank() or self.seen.append(logits.detach().max())")


@job(support.NEEDS_LOGITS, calls=1)
def logits_kept_on_one_rank(model):
    _after_the_loss("torch.distributed.get_rank() or self.seen.append(logits)")


@job(support.NEEDS_LOGITS, calls=1)
def z_loss_after_the_loss(model):
    _after_the_loss("loss = loss + logits.logsumexp(-1).square().T")


@job(support.NEEDS_LOGITS)
def logits_through_a_function_that_returns_them(model):
    _before_the_loss("logits = MTPLossAutoScaler.apply(logits, hidden_states.square().mean()).clone()")


@job(support.NEEDS_LOGITS)
def logits_through_a_function_that_reads_them(model):
    edit(
        POSTPROCESS,
        "loss(labels, logits)",
        "loss; loss = tensor_parallel.vocab_parallel_cross_entropy(logits, labels.T.contiguous(), 0.1).T",
    )


@job(support.NEEDS_LOGITS)
def logits_through_a_compiled_function(model):
    model.squash = torch.compile(lambda logits: logits.tanh() * 2, backend="aot_eager")
    _before_the_loss("logits = self.squash(logits)")


@job(support.FAILED_CHECK)
def clamp_in_upstreams_loss(model):
    edit(f"{LANGUAGE}:LanguageModule.compute_language_model_loss", "return loss", "return loss.clamp(max=20)")


@job(support.FAILED_CHECK)
def upstreams_product_scaled(model):
    edit(f"{CORE}.tensor_parallel.layers:ColumnParallelLinear._forward_impl", "return linear_", "return 1.01 * linear_")


@job(support.FAILED_CHECK)
def wrong_weight_gradient(model):
    edit("megatron_memfix.kernels.chunked_head:_hand_over", "return total_VD.to", "return 1.01 * total_VD.to")


def _step(model):
    ids = torch.randint(WORDS, (model.samples, TOKENS), generator=torch.Generator().manual_seed(0))
    labels = ids.roll(-1, 1)
    labels[0, -5:], labels[-1, -9:] = model.strays
    model.zero_grad()
    model.seen = []
    call = model.forward if model.is_called_directly else model
    losses = call(ids, torch.arange(TOKENS).expand_as(ids), None, labels=labels)
    seen = {f"seen {place}": each.detach().clone() for place, each in enumerate(model.seen)}
    (losses * (labels >= 0)).mean().backward()
    return {"losses": losses.detach(), **seen, **{name: each.grad for name, each in model.named_parameters()}}


def _compare(name):
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs

    spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
    model = GPTModel(_config(num_layers=1), spec, WORDS, TOKENS, True, True, False, True, True, "rope")
    model.strays, model.samples, model.is_called_directly = (1, 2), 2, False
    JOBS[name][0](model)
    use()
    expected = _step(model)
    use("cross_entropy", chunk_tokens=16)
    for _ in range(2):
        assert_same(_step(model), expected)
    return report.snapshot()["patches"]["cross_entropy"]


@pytest.mark.parametrize("name", JOBS)
def test_stocks_result_under_sequence_parallelism_and_the_true_cause(name):
    _, rule, calls = JOBS[name]
    first, second = warm.call(_compare, name, ranks=2)
    assert first["calls"] == second["calls"] == 2 * calls
    for row, cause in ((first, rule), (second, support.OTHER_RANK if "one_rank" in name else rule)):
        assert cause.label in row["reason"] if cause else not row["reason"], row


def _divided_after_leaving(line, samples):
    """Return the number of chunked heads, once the gradients through all names of the logits are stock's."""
    from swift.megatron.trainers.vocab_parallel_utils import compute_logps_and_entropy_from_logits as stock

    model = build(layers=1, **DENSE)
    returned = "        return logits.transpose(0, 1).contiguous()"
    edit(POSTPROCESS, returned, f"        {line}\n{returned}")
    ids = torch.randint(WORDS, (samples, TOKENS), generator=torch.Generator().manual_seed(0))
    results = []
    for patches in ((), ("log_probs",)):
        use(*patches)
        model.zero_grad()
        model.seen = []
        with lazy_logits.leaving("log_probs", model):
            logits = model(ids, torch.arange(TOKENS).expand_as(ids), None).div_(0.7)
            penalty = sum(each.clone().square().mean() for each in model.seen)
            log_probs_BS, _ = log_probs._from_logits(stock, logits, ids.roll(-1, 1))
        (log_probs_BS.mean() + penalty).backward()
        results.append({name: each.grad for name, each in model.named_parameters()})
    assert_same(results[1], results[0])
    return report.snapshot()["patches"]["log_probs"]["calls"]


@pytest.mark.parametrize("samples", [1, 2])
@pytest.mark.parametrize("line", ["pass", "self.seen.append(logits)", "logits.transpose(0, 1).contiguous().mul_(2)"])
def test_a_temperature_waits_only_if_no_other_code_has_the_logits(line, samples):
    assert warm.call(_divided_after_leaving, line, samples) == [int(line == "pass")]
