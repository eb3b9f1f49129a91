"""Pictures of simple shapes on noise, to train on."""

import numpy as np
from PIL import Image, ImageDraw

TINY = {"backbone": "test_resnet.r160_in1k", "size": 64}
COLOURS = {"disc": (220, 60, 50), "square": (50, 170, 70), "wedge": (60, 80, 220)}


def draw_shape(kind, random, side=64):
    picture = Image.fromarray(random.integers(90, 170, (8, 8, 3), np.uint8)).resize((side, side))
    left, top = random.uniform(0.05, 0.4, 2) * side
    right, bottom = np.array([left, top]) + random.uniform(0.35, 0.55) * side
    pen, colour = ImageDraw.Draw(picture), tuple((COLOURS[kind] + random.integers(-30, 30, 3)).tolist())
    if kind == "wedge":
        pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], colour)
    else:
        (pen.ellipse if kind == "disc" else pen.rectangle)((left, top, right, bottom), colour)
    return picture


def write_shapes(root, each, *, kinds=tuple(COLOURS), seed=0):
    random = np.random.default_rng(seed)
    for kind in kinds:
        (root / kind).mkdir(parents=True, exist_ok=True)
        for number in range(each):
            draw_shape(kind, random).save(root / kind / f"{seed}-{number:03}.png")
    return root
