"""Seeded datasets of random words and noise images, whose samples all differ in length."""

import json
import random
from pathlib import Path
from typing import Any

from PIL import Image

WORDS = ("red", "green", "blue", "square", "circle", "line", "left", "right", "above", "below", "small", "large")
KINDS = ("text", "plain", "images", "video", "mixed", "preferences", "half_labelled", "judged", "hinted")


def write_data(kind: str, folder: Path, samples: int = 24, most_words: int = 12) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)

    def sentence() -> str:
        return " ".join(rng.choices(WORDS, k=rng.randint(3, most_words)))

    def picture(width: int, height: int) -> str:
        path = folder.resolve() / f"{rng.getrandbits(48):x}.png"
        Image.frombytes("RGB", (width, height), rng.randbytes(3 * width * height)).save(path)
        return str(path)

    def sample(number: int) -> dict[str, Any]:
        answer: dict[str, Any] = {"role": "assistant", "content": sentence()}
        if kind == "plain":
            return {"messages": [answer]}
        row: dict[str, Any] = {}
        if kind in ("images", "mixed", "preferences"):  # every fourth sample is text only
            row["images"] = [picture(128, rng.choice((64, 96))) for _ in range((2, 1, 3, 0)[number % 4])]
        if kind in ("video", "mixed"):
            row["videos"] = [[picture(96, 64) for _ in range((4, 2, 10)[number % 3])]]
        if kind == "preferences":
            row["rejected_response"] = sentence()
        if kind == "half_labelled":
            answer["loss"] = number % 2 == 0
        if kind == "judged":
            row["label"] = number % 3 > 0
        if kind == "hinted":  # The teacher gets a prompt of its own, and so has its answer in other places.
            row["teacher_prompt"] = f"{sentence()} {sentence()}"
        question = "<video>" * len(row.get("videos", ())) + "<image>" * len(row.get("images", ())) + sentence()
        return {"messages": [{"role": "user", "content": question}, answer], **row}

    path = folder / f"{kind}.jsonl"
    path.write_text("".join(json.dumps(sample(number)) + "\n" for number in range(samples)))
    return path
