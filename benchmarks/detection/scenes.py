"""Made-up scenes of shapes on clouded backgrounds, to pretrain a detector on where none can be downloaded."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

SHAPES = ("disc", "ring", "box", "triangle", "cross", "cluster")


def write_scenes(folder, side, training, validation):
    """Write a dataset in YOLO's form, and return its `data.yaml`."""
    random = np.random.default_rng(0)
    for part, count in (("train", training), ("val", validation)):
        for kind in ("images", "labels"):
            (folder / kind / part).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            image, lines = _scene(random, side)
            image.save(folder / "images" / part / f"{number}.jpg", quality=90)
            (folder / "labels" / part / f"{number}.txt").write_text("".join(lines))
    settings = folder / "data.yaml"
    settings.write_text(f"path: {folder}\ntrain: images/train\nval: images/val\nnames: {list(SHAPES)}\n")
    return settings


def _scene(random, side):
    clouds = random.integers(0, 256, 3) + random.normal(0, 25, (6, 6, 3))
    image = Image.fromarray(clouds.clip(0, 255).astype(np.uint8)).resize((side, side), Image.BICUBIC)
    draw, lines = ImageDraw.Draw(image), []
    for size in sorted(np.exp(random.uniform(np.log(0.05), np.log(0.45), random.integers(2, 12))), reverse=True):
        extent = size * np.exp(random.uniform(-0.25, 0.25, 2))
        centre = random.uniform(extent / 2, 1 - extent / 2)
        shape = random.integers(len(SHAPES))
        _draw(draw, SHAPES[shape], side * (centre - extent / 2), side * (centre + extent / 2), random)
        lines.append(f"{shape} {centre[0]:.5f} {centre[1]:.5f} {extent[0]:.5f} {extent[1]:.5f}\n")
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0, 1.2))), lines


def _draw(draw, shape, start, end, random):
    colour = tuple(random.integers(0, 256, 3).tolist())
    (left, top), (right, bottom), (x, y) = start, end, (start + end) / 2
    width = max(2, round((right - left) / 6))
    if shape == "disc":
        draw.ellipse((*start, *end), colour)
    elif shape == "ring":
        draw.ellipse((*start, *end), outline=colour, width=width)
    elif shape == "box":
        draw.rectangle((*start, *end), colour)
    elif shape == "triangle":
        draw.polygon([(x, top), (right, bottom), (left, bottom)], colour)
    elif shape == "cross":
        draw.line((left, y, right, y), colour, width)
        draw.line((x, top, x, bottom), colour, width)
    else:
        size = (end - start) / 3
        for place in ((0, 1), (1, 0), (2, 1), (1, 2), (1, 1)):
            corner = start + size * place
            draw.ellipse((*corner, *(corner + size)), colour)
