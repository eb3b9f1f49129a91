"""Short training runs whose notes can be read back."""

import csv

import numpy as np
from PIL import Image
from shapes import COLOURS, TINY, draw_shape

import regraft

DINO = {"backbone": "vit_small_patch14_dinov2.lvd142m", "size": 56}
FROZEN = {"effort": "fast", **TINY}
TUNED = {"epochs": 2, **TINY}
PLAIN = {"effort": "manual", "epochs": 5, "batch_size": 8, "lr": 3e-3, "schedule": "cosine", **TINY}
ROUTES = {"frozen": FROZEN, "tuned": TUNED, "plain": PLAIN}


class Notes(regraft.Progress):
    text = ""

    def note(self, text):
        self.text += text + "\n"


def train(data, out=None, **settings):
    """The classifier, with what training said as `notes`."""
    progress = Notes()
    model = regraft.train(data, out, progress=progress, **settings)
    model.notes = progress.text
    return model


def probabilities(model, images):
    return np.stack([prediction.probabilities for prediction in model.predict(images)])


def rows_of(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def shape_pairs(each, seed=0, kinds=tuple(COLOURS)):
    random = np.random.default_rng(seed)
    return [(draw_shape(kind, random), kind) for kind in kinds for _ in range(each)]


def write_multilabel(root, count=120):
    """A table of pictures that hold a disc on the left, a square on the right, both or neither."""
    random, rows = np.random.default_rng(0), ["file,disc,square,split"]
    for number in range(count):
        picture = Image.fromarray(random.integers(90, 170, (8, 8, 3), np.uint8)).resize((64, 64))
        present = number % 2, number // 2 % 2
        for left, kind, there in zip((0, 32), ("disc", "square"), present, strict=True):
            if there:
                picture.paste(draw_shape(kind, random).resize((32, 64)), (left, 0))
        picture.save(root / f"{number}.png")
        rows.append(f"{number}.png,{present[0]},{present[1]},{'test' if number < 24 else 'train'}")
    (root / "labels.csv").write_text("\n".join(rows))
    return root
