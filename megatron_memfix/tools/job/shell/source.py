"""Parses a script, after undoing what copying and pasting does to one. Every line keeps its number."""

import re
import time
from collections.abc import Iterator
from itertools import pairwise

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from megatron_memfix.rules.errors import InputError

LONGEST_PARSE_SECONDS = 3.0
_READ_BYTES = 4096
_LANGUAGE = Language(tree_sitter_bash.language())
_FENCE = re.compile(r"\s*(```|~~~)[\w+-]*\s*")
_SPACE_AFTER_BACKSLASH = re.compile(r"(?<=[^\\])\\[ \t]+(?:#.*)?$", re.MULTILINE)
_FLATTENED_BACKSLASH = re.compile(r"(?<=[ \t])\\[ \t]+")
_INLINE_COMMENT = re.compile(r"`[ \t]*#[^`\n]*`")
_SIMPLE = ("command", "variable_assignment", "variable_assignments", "redirected_statement", "pipeline", "list")
_BLOCKS = ("compound_statement", "subshell", "do_group", "function_definition", "case_item")


class Source:
    """A parsed script. `damaged` lists the lines at which bash itself would cut a command short."""

    def __init__(self, text: str, first_line: int = 1) -> None:
        self.first_line = first_line
        text = _INLINE_COMMENT.sub("", _unfence(text))
        lines = enumerate(text.split("\n"), first_line)
        self.damaged = [n for n, line in lines if _SPACE_AFTER_BACKSLASH.search(line) and line.lstrip()[0] != "#"]
        text = _FLATTENED_BACKSLASH.sub("", _SPACE_AFTER_BACKSLASH.sub(r"\\", text))
        self._parse(text.rstrip().removesuffix("\\").encode(errors="replace") + b"\n")
        if breaks := sorted(_breaks(self, self.root)):
            self._join(breaks)

    def text(self, node: Node) -> str:
        return self.between(node.start_byte, node.end_byte)

    def between(self, start: int, end: int) -> str:
        return self.data[start:end].decode(errors="replace")

    def line(self, node: Node) -> int:
        return node.start_point[0] + self.first_line

    def error_line(self, node: Node) -> int:
        """Of the first syntax error in a statement, which may span many lines."""
        while faulty := next((child for child in node.children if child.has_error and not child.is_missing), None):
            node = faulty
        return self.line(node)

    def _parse(self, data: bytes) -> None:
        deadline = time.monotonic() + LONGEST_PARSE_SECONDS

        def read(offset: int, _: object) -> bytes:  # error recovery can take quadratic time: end the input instead
            return data[offset : offset + _READ_BYTES] if time.monotonic() < deadline else b""

        self.data, self.root = data, Parser(_LANGUAGE).parse(read).root_node
        if time.monotonic() >= deadline:
            raise InputError("the script is too tangled to parse. Give its training command alone.")

    def _join(self, breaks: list[tuple[int, int, int]]) -> None:
        pieces, position = [], 0
        for start, end, line in breaks:
            pieces += [self.data[position:start], b" \\\n " * self.data.count(b"\n", start, end)]
            position = end
            self.damaged.append(line)
        self._parse(b"".join([*pieces, self.data[position:]]))


def _unfence(text: str) -> str:
    """Blanks Markdown fences, and the prose around them when they hold the command."""
    lines = text.split("\n")
    inside, fenced = False, []
    for line in lines:
        is_fence = _FENCE.fullmatch(line) is not None
        inside ^= is_fence
        fenced.append(line if inside and not is_fence else "")
    if any("--" in line or ".y" in line for line in fenced):
        return "\n".join(fenced)
    return "\n".join("" if _FENCE.fullmatch(line) else line for line in lines)


def _breaks(source: Source, block: Node) -> Iterator[tuple[int, int, int]]:
    """The gaps before lines that start with a flag, which no command does: a backslash was lost there."""
    statements = [node for node in block.named_children if node.type != "comment"]
    for node in statements:
        if node.type in _BLOCKS or (node.type.endswith(("_statement", "_clause")) and node.type not in _SIMPLE):
            yield from _breaks(source, node)
    gaps = list(pairwise(statements))
    joined = [False] * (len(gaps) + 1)
    for index, (before, after) in reversed(list(enumerate(gaps))):
        if before.type not in _SIMPLE or after.type not in _SIMPLE or before.end_point[0] == after.start_point[0]:
            continue
        text = source.text(after)
        adjacent = after.start_point[0] - before.end_point[0] == 1
        is_value = source.text(before).startswith("--") and len(text.split()) == 1
        is_prefix = joined[index + 1] and adjacent and _is_prefix(source, before)
        # A value on its own line, or a variable just above the command, belongs to it only if the command is broken.
        joined[index] = text.startswith("--") or (joined[index + 1] and is_value) or is_prefix
        if joined[index]:
            yield before.end_byte, after.start_byte, before.end_point[0] + source.first_line


def _is_prefix(source: Source, node: Node) -> bool:
    """A prefix assignment is invisible to the command's own words, so one that they read was a statement."""
    if not node.type.startswith("variable_assignment") or any(child.type == "array" for child in node.children):
        return False
    name = re.escape(source.text(node).partition("=")[0]).encode()
    return re.compile(rb"\b" + name + rb"\b").search(source.data, node.end_byte) is None
