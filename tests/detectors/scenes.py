"""Made-up images of coloured blocks, as a YOLO dataset, and jobs on them."""

import contextlib
import io
import zipfile

import numpy as np
import onnxruntime
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.detectors.networks import HEIGHT, WIDTH

COLOURS = {"red": (230, 30, 30), "green": (30, 200, 30), "blue": (40, 40, 240), "white": (255, 255, 255)}
THREE = ["red", "green", "blue"]
PIXELS = {"image": {"kind": "image", "scale": 1 / 255}}


def scenes(count, shown=THREE, seed=0):
    """Returns the images, and for each its objects as (name, left, top, right, bottom) in pixels. Some have none."""
    random = np.random.default_rng(seed)
    images = random.integers(90, 130, (count, HEIGHT, WIDTH, 3), np.uint8)
    objects = [[] for _ in images]
    for image, own in zip(images, objects, strict=True):
        for half in np.flatnonzero(random.random(2) < 0.8):
            name, (width, height) = random.choice(shown), random.integers(16, 36, 2)
            left, top = half * WIDTH // 2 + random.integers(WIDTH // 2 - width), random.integers(HEIGHT - height)
            image[top : top + height, left : left + width] = COLOURS[name]
            own.append((str(name), left, top, left + width, top + height))
    return images, objects


def as_yolo(names=THREE, **parts):
    """A zip with a part for each result of `scenes`."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        folders = "".join(f"{part}: images/{part}\n" for part in parts)
        archive.writestr("data.yaml", f"{folders}names: {names}\n")
        for part, (images, objects) in parts.items():
            for number, (image, own) in enumerate(zip(images, objects, strict=True)):
                Image.fromarray(image).save(file := io.BytesIO(), "PNG")
                archive.writestr(f"images/{part}/{number:03}.png", file.getvalue())
                archive.writestr(f"labels/{part}/{number:03}.txt", "".join(_line(names, *each) for each in own))
    return packed.getvalue()


def _line(names, name, left, top, right, bottom):
    box = (left + right) / 2 / WIDTH, (top + bottom) / 2 / HEIGHT, (right - left) / WIDTH, (bottom - top) / HEIGHT
    return f"{names.index(name)} {' '.join(map(str, box))}\n"


def as_input(images):
    return torch.from_numpy(images).permute(0, 3, 1, 2).float() / 255


def settings(network, **more):
    """What a job on this network must be told."""
    return {"preprocess": PIXELS, "losses": [{"layout": network.layout}], **more}


def run(model, images):
    """A file's outputs for each image by itself."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return [session.run(None, {"images": image[None].numpy()}) for image in as_input(images)]


def pycocotools_scores(truths, found, size):
    """mAP50 and mAP from each image's rows of corners in fractions, a class, and whether it is a crowd or its score."""

    def entries(images, last):
        for image, rows in enumerate(images):
            for row in rows:
                left, top, right, bottom = np.multiply(row[:4], size * 2).tolist()
                box = [left, top, right - left, bottom - top]
                yield {
                    "image_id": image,
                    "category_id": int(row[4]),
                    "bbox": box,
                    "area": box[2] * box[3],
                    last: row[5],
                }

    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": each} for each in range(len(truths))],
        "categories": [{"id": each} for each in range(5)],
        "annotations": [entry | {"id": at + 1} for at, entry in enumerate(entries(truths, "iscrowd"))],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(list(entries(found, "score"))), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats[1], evaluation.stats[0]
