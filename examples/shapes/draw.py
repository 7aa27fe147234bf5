"""Draws the pictures and rows of job.yaml, into drawn/ beside this file."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ("red", "blue", "green", "orange", "purple")
QUESTION = "<image>How many circles are there? Answer with a number."


def draw_row(path: Path, chance: random.Random) -> dict:
    """One to five circles among up to three squares, each in a cell of its own."""
    image, circles, squares = (
        Image.new("RGB", (256, 256), "white"),
        chance.randint(1, 5),
        chance.randint(0, 3),
    )
    pen = ImageDraw.Draw(image)
    for number, cell in enumerate(chance.sample(range(16), circles + squares)):
        left, top = (64 * place + chance.randint(4, 16) for place in divmod(cell, 4))
        shape = pen.ellipse if number < circles else pen.rectangle
        shape((left, top, left + 44, top + 44), chance.choice(COLOURS))
    image.save(path)
    return {"prompt": QUESTION, "images": [path.name], "answer": circles}


if __name__ == "__main__":
    folder, chance = Path(__file__).with_name("drawn"), random.Random(0)
    folder.mkdir(exist_ok=True)
    for split, count in (("train", 800), ("test", 200)):
        rows = (draw_row(folder / f"{split}-{number}.png", chance) for number in range(count))
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
