"""Turns command-line words into typed flags under swift 4.6's names, reading them as swift's own parser does."""

import math
from dataclasses import dataclass, field
from typing import Any

from megatron_memfix.rules.errors import InputError
from megatron_memfix.tools.job.launch import Word, ask_for, holes, is_hole, readable
from megatron_memfix.tools.job.releases import NEGATED, NEWEST, RENAMED, Flag, known_flags

TRUTH = dict.fromkeys(("yes", "true", "t", "y", "1"), True) | dict.fromkeys(("no", "false", "f", "n", "0"), False)
LARGEST_SIZE = 2**31 - 1

COUNTS = frozenset(
    """tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size expert_model_parallel_size
    expert_tensor_parallel_size virtual_pipeline_model_parallel_size num_layers_per_virtual_pipeline_stage
    micro_batch_size global_batch_size max_length packing_length recompute_num_layers lora_rank num_labels
    decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers max_pixels""".split()  # noqa: SIM905
)
# A hole in one of these stops the plan. In any other flag it changes no figure.
AFFECTS_MEMORY = COUNTS | frozenset(
    """tuner_type target_modules modules_to_save freeze_llm freeze_vit freeze_aligner freeze_parameters_ratio
    sequence_parallel recompute_granularity recompute_method recompute_modules packing padding_free task_type
    cross_entropy_loss_fusion cross_entropy_fusion_impl optimizer optimizer_cpu_offload optimizer_offload_fraction
    use_precision_aware_optimizer use_distributed_optimizer main_grads_dtype exp_avg_dtype exp_avg_sq_dtype
    mtp_num_layers attention_backend torch_dtype fp8_format pipeline_model_parallel_layout
    vit_gradient_checkpointing moe_token_dispatcher_type moe_expert_capacity_factor""".split()  # noqa: SIM905
)
NAMES_THE_MODEL = ("model", "mcore_model")
FRACTIONS = ("optimizer_offload_fraction", "freeze_parameters_ratio", "lora_dropout")


@dataclass
class Flags:
    values: dict[str, Any] = field(default_factory=dict)  # under swift 4.6's names
    removed: dict[str, Any] = field(default_factory=dict)  # swift 3 flags with no successor
    written: dict[str, Word] = field(default_factory=dict)  # the last of each flag, by the name that the user wrote
    unknown: dict[str, Word] = field(default_factory=dict)  # flags that no release has
    overridden: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # repeated with another value
    stray: list[Word] = field(default_factory=list)  # holes that stand where further flags could


def group(words: list[Word]) -> list[tuple[Word, list[Word]]]:
    """Pairs each flag, spelt with underscores, with the words up to the next one. Leading words get no name."""
    groups: list[tuple[Word, list[Word]]] = [(Word(""), [])]
    for word in words:
        if word.text.startswith("--") and " " not in word.text.partition("=")[0]:
            name, equals, value = word.text[2:].partition("=")
            groups.append((Word(name.replace("-", "_"), word.line), [Word(value, word.line)] if equals else []))
        else:
            groups[-1][1].append(word)
    return groups


def parse(words: list[Word]) -> Flags:
    flags = Flags()
    (_, leading), *groups = group(words)
    _set_aside(flags, leading, "comes before any flag")
    for name, values in groups:
        if holes(name.text):
            raise ask_for(name, "a flag's name")
        _add(flags, name, values)
    return flags


def _add(flags: Flags, written: Word, words: list[Word]) -> None:
    table = known_flags()
    name = _complete(written.text)
    switched_off = written.text.removeprefix("no_")
    if switched_off != written.text and not words and switched_off in table and table[switched_off].default(NEWEST):
        flags.values[switched_off] = False  # HfArgumentParser's spelling of `false`
        return
    if name is None:
        flags.unknown[written.text] = written
        return
    flags.written[name] = written
    successor = RENAMED.get(name) or NEGATED.get(name) or name
    if table[name].type != "list":
        _set_aside(flags, words[1:], f"is a second value for --{name}, which takes one")
        words = words[:1]
    elif undecided := [word for word in words[1:] if word.undecided]:
        raise ask_for(undecided[0], "the list of flags")
    if missing := [word for word in words if holes(word.text)]:
        if successor in AFFECTS_MEMORY:
            raise ask_for(missing[0], f"--{name}", "pass --max-length" if name == "max_length" else "")
        if successor not in NAMES_THE_MODEL:
            flags.values.pop(successor, None)
            return
    value = _convert(Word(name, written.line), table[name if name != "train_type" else successor], words)
    if name in NEGATED:
        value = not value
    target = flags.values if table[successor].exists_in(NEWEST) else flags.removed
    if successor in target and target[successor] != value:
        flags.overridden[successor] = (target[successor], value)
    target[successor] = value


def _complete(name: str) -> str | None:
    """argparse accepts any prefix that names one flag."""
    table = known_flags()
    if name in table:
        return name
    matches = [known for known, flag in table.items() if known.startswith(name) and flag.exists_in(NEWEST)]
    return matches[0] if len(matches) == 1 else None


def _set_aside(flags: Flags, words: list[Word], problem: str) -> None:
    for word in words:
        if word.undecided:
            raise ask_for(word, "the list of flags")
        if not is_hole(word.text):
            raise InputError(f"{word.place}{readable(word.text)!r} {problem}. Remove it, or check quotes and dashes.")
        flags.stray.append(word)


def _convert(name: Word, flag: Flag, words: list[Word]) -> Any:
    if not words:
        if flag.type == "bool":
            return True
        raise InputError(f"{name.place}--{name.text} has no value. Give it one, or remove it.")
    if flag.type == "list":
        return [word.text for word in words]
    return convert(name, flag.type, words[0].text, flag.choices)


def convert(name: Word, kind: str, text: str, choices: tuple[str, ...] = ()) -> Any:
    def refuse(expected: str) -> InputError:
        return InputError(f"{name.place}--{name.text} must be {expected}, not {readable(text)[:80]!r}.")

    if kind == "bool":
        if text.lower() not in TRUTH:
            raise refuse("true or false")
        return TRUTH[text.lower()]
    if kind == "str":
        if choices and text == "None":
            return None
        if choices and text not in choices and name.text in AFFECTS_MEMORY | {"train_type"}:
            raise refuse("one of " + ", ".join(choices))
        return text
    try:
        number = int(text) if kind == "int" else float(text)
    except ValueError:
        raise refuse("a whole number" if kind == "int" else "a number") from None
    if name.text in COUNTS and not 1 <= number <= LARGEST_SIZE:
        raise refuse(f"between 1 and {LARGEST_SIZE:,}")
    if name.text in FRACTIONS and not 0 <= number <= 1:
        raise refuse("between 0 and 1")
    if kind == "float" and not math.isfinite(number):
        raise refuse("a finite number")
    return number


def to_words(values: dict[str, Any]) -> list[str]:
    words = []
    for name, value in values.items():
        items = value if isinstance(value, list) else [value]
        if value is not None and items:
            words += [f"--{name}", *(str(item).lower() if isinstance(item, bool) else str(item) for item in items)]
    return words
