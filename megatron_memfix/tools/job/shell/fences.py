"""Takes a script out of the Markdown that it was pasted with. Every line keeps its number."""

import re

_FENCE = re.compile(r"\s*(```|~~~)[\w+-]*\s*")
_HERE_DOCUMENT = re.compile(r"(?<!<)<<-?[ \t]*['\"\\]?([A-Za-z_]\w*)")


def unfence(text: str) -> str:
    """Blanks the fences, and the prose around them when they hold the command."""
    if "```" not in text and "~~~" not in text:
        return text
    lines = text.split("\n")
    fences = _fences(lines)
    inside, fenced = False, []
    for number, line in enumerate(lines):
        inside ^= number in fences
        fenced.append(line if inside and number not in fences else "")
    if any("--" in line or ".y" in line for line in fenced):
        return "\n".join(fenced)
    return "\n".join("" if number in fences else line for number, line in enumerate(lines))


def _fences(lines: list[str]) -> set[int]:
    """A fence in a here document or in a string in single quotes is the script's own text."""
    last_seen = {line.strip(): number for number, line in enumerate(lines)}
    fences, marker, in_string = set(), "", False
    for number, line in enumerate(lines):
        if marker:
            marker *= line.strip() != marker
        elif in_string:
            in_string = "'" not in line
        elif _FENCE.fullmatch(line):
            fences.add(number)
        elif (opened := _HERE_DOCUMENT.search(line)) and last_seen.get(opened[1], 0) > number:
            marker = opened[1]
        else:
            in_string = line.count("'") == 1 and "#" not in line and re.search(r"[= ]'", line) is not None
    return fences
