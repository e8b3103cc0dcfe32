"""A small generated data set, whose answers are in each line's `memory` and image alone."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

_NAMES = "Anna Ben Clara David Emma Frank Grace Henry Julia Kevin Laura Mark Nina Oscar Paul Rose"
_THINGS = "apples bread chess coffee dogs gardens horses jazz maps poetry rain rivers soup tea trains winter"
_COLOURS = ("red", "green", "blue", "yellow")
_FACTS = 4


def write_sample(folder: Path, lines: int, images: bool, seed: int) -> Path:
    """Writes `sample.jsonl`. With `images`, every fourth line shows a coloured disc."""
    rng, records = np.random.default_rng(seed), []
    for line in range(lines):
        names, things = (rng.permutation(words.split())[:_FACTS] for words in (_NAMES, _THINGS))
        facts = [f"{name} likes {thing}." for name, thing in zip(names, things, strict=True)]
        asked = rng.integers(_FACTS)
        record: dict[str, Any] = {
            "memory": " ".join(["Notes:", *facts]),
            "prompt": f"What does {names[asked]} like?",
            "completion": f"I recall that {facts[asked]}",
        }
        if images and line % 4 == 3:
            colour = rng.choice(_COLOURS)
            record["images"] = [_save_disc_image(folder / f"{colour}.png", colour)]
            record["prompt"] += " And what colour is the disc?"
            record["completion"] += f" The disc is {colour}."
        records.append(json.dumps(record) + "\n")
    (folder / "sample.jsonl").write_text("".join(records), encoding="utf-8")
    return folder / "sample.jsonl"


def _save_disc_image(path: Path, colour: str) -> str:
    image = Image.new("RGB", (64, 64), "white")
    ImageDraw.Draw(image).ellipse((12, 12, 52, 52), colour)
    image.save(path)
    return path.name
