"""Reads the small text files that describe a job."""

import json
from pathlib import Path
from typing import Any

import yaml

from megatron_memfix.rules.errors import InputError
from megatron_memfix.tools.job.launch import Word

LARGEST_FILE = 1_000_000
PASTED_SPACES = {0xA0: " ", 0x3000: " ", 0x200B: None}
SETTINGS_SUFFIXES = (".yaml", ".yml", ".json")


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(LARGEST_FILE + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    if len(text.encode()) > LARGEST_FILE:
        raise InputError(f"{path} is larger than 1 MB, the limit for a script or a config.")
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text.translate(PASTED_SPACES)


def read_settings(path: Path, line: int | None = None) -> tuple[list[Word], dict[str, str]]:
    """A YAML or JSON file as the words that swift makes of it, and its `ENV` block."""
    settings = _load(path)
    env = settings.pop("ENV", None) or {}
    if not isinstance(env, dict):
        raise InputError(f"{path}: ENV must map variables to values.")
    words: list[str] = []
    for name, value in settings.items():
        if value is not None and value != []:
            words += [f"--{name}", *map(_spell, value if isinstance(value, list) else [value])]
    return [Word(word, line) for word in words], {str(name): _spell(value) for name, value in env.items()}


def _load(path: Path) -> dict[str, Any]:
    text = "\n".join("" if line.lstrip().startswith("```") else line for line in read_text(path).split("\n"))
    try:
        settings = json.loads(text) if path.suffix.lower() == ".json" else yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid {path.suffix[1:].upper()}: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} must map flag names to values, as in `max_length: 8192`.")
    return settings


def _spell(value: Any) -> str:
    if not isinstance(value, dict | list):
        return str(value)
    text = ""
    try:
        for piece in json.JSONEncoder(default=str, skipkeys=True).iterencode(value):
            text += piece
            if len(text) > LARGEST_FILE:  # YAML aliases can nest a small file into a huge value
                raise ValueError("it grows past 1 MB")
    except (ValueError, RecursionError) as error:
        raise InputError(f"a nested value cannot be written as a flag: {error}.") from None
    return text
