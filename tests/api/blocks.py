"""Small datasets of coloured blocks, with boxes or with masks, and a segmenter for them."""

import numpy as np
from PIL import Image

from tests import models
from tests.data.images.pictures import saved, zipped
from tests.detectors.scenes import as_yolo, scenes

TRAIN, HELD = scenes(24), scenes(5, seed=1)
SCALED = {"image": {"kind": "image", "scale": 1 / 255}}


def with_boxes():
    return as_yolo(train=TRAIN, val=HELD)


def mask_of(objects):
    """1 on every block."""
    mask = np.zeros(TRAIN[0].shape[1:3], np.uint8)
    for _, left, top, right, bottom in objects:
        mask[top:bottom, left:right] = 1
    return mask


def with_masks():
    files = {}
    for part, (images, objects) in {"train": TRAIN, "val": HELD}.items():
        for number, (image, own) in enumerate(zip(images, objects, strict=True)):
            files[f"{part}/images/{number:03}.png"] = saved(Image.fromarray(image))
            files[f"{part}/masks/{number:03}.png"] = saved(Image.fromarray(255 * mask_of(own)))
    return zipped(files)


def segmenter(height=64, width=96):
    """One logit for each pixel, from its colour alone. At first it marks what is red, and some of the noise."""
    stored = {"W": np.float32([4, -2, -2]).reshape(1, 3, 1, 1), "b": np.float32([-0.2])}
    nodes = [models.node("Conv", ["images", "W", "b"], ["logits"])]
    return models.model_of(nodes, {"images": ["N", 3, height, width]}, {"logits": ["N", 1, height, width]}, stored)


def scene_of(item):
    """The pixels and the objects of a gallery's item, found by its file's name."""
    images, objects = HELD if "val/" in item["name"] else TRAIN
    number = int(item["name"][-7:-4])
    return images[number], objects[number]
