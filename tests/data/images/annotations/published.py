"""One small set of scenes, as each format would publish it."""

import json

import numpy as np
from PIL import Image

from onnxfit.data import boxes, masks
from tests.data.images.pictures import noise, saved

WIDTH, HEIGHT = 40, 20
CLASSES = ["cat", "ünï dog"]
# For each image its part, and its objects as a class number and corners in pixels
SCENES = {
    "a": ("train", [(0, (4, 2, 20, 10)), (1, (10, 5, 40, 20))]),
    "b": ("train", []),
    "c": ("val", [(1, (0, 0, 8, 6))]),
    "d": ("test", [(0, (30, 10, 36, 18))]),
}
PHOTOS = {stem: saved(noise(seed, HEIGHT, WIDTH)) for seed, stem in enumerate(SCENES)}
PARTS = {"train": "train", "val": "validation", "test": "test"}
WANTED = {stem: (PARTS[part], [(CLASSES[at], box) for at, box in objects]) for stem, (part, objects) in SCENES.items()}


def voc_xml(objects, size=(WIDTH, HEIGHT), filename="old.jpg"):
    elements = "".join(
        f"<object>\n<name>{CLASSES[at]}</name><bndbox><xmin>{left}</xmin><ymin>{top}</ymin><xmax>{right}</xmax>"
        f"<ymax>{bottom}</ymax></bndbox></object>\n"
        for at, (left, top, right, bottom) in objects
    )
    head = f"<filename>{filename}</filename><size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotation>\n{head}{elements}</annotation>\n'


def voc():
    files = {f"JPEGImages/{stem}.png": photo for stem, photo in PHOTOS.items()}
    files |= {f"Annotations/{stem}.xml": voc_xml(objects) for stem, (_, objects) in SCENES.items()}
    lists = {"train": "a\nb\n", "val": "c\n", "test": "d\n", "trainval": "a\nb\nc\n", "train_val": "c -1\n"}
    files |= {f"ImageSets/Main/{name}.txt": text for name, text in lists.items()}
    return files | {"ImageSets/Layout/train.txt": "c 1\nd 1\n"}


def yolo_text(objects):
    return "".join(
        f"{at} {(left + right) / 2 / WIDTH} {(top + bottom) / 2 / HEIGHT} {(right - left) / WIDTH} "
        f"{(bottom - top) / HEIGHT}\n"
        for at, (left, top, right, bottom) in objects
    )


def yolo(image="images/{part}/{stem}.png", label="labels/{part}/{stem}.txt", places=None):
    files = {}
    for stem, (part, objects) in SCENES.items():
        files[image.format(part=part, stem=stem)] = PHOTOS[stem]
        files[label.format(part=part, stem=stem)] = yolo_text(objects)
    if places is None:
        places = "path: ../datasets/pets\ntrain: images/train\nval: images/val\ntest: images/test\n"
    return files | {"data.yaml": f"{places}names:\n  0: {CLASSES[0]}\n  1: {CLASSES[1]}\n"}


def coco_json(stems, name="{}.png", categories=None):
    images, annotations = [], []
    for id, stem in enumerate(stems, 100):
        images.append({"id": id, "file_name": name.format(stem), "width": WIDTH, "height": HEIGHT})
        for at, (left, top, right, bottom) in SCENES[stem][1]:
            box = [left, top, right - left, bottom - top]
            annotations.append({"id": len(annotations), "image_id": id, "category_id": (3, 18)[at], "bbox": box})
    categories = categories or [{"id": 18, "name": CLASSES[1]}, {"id": 3, "name": CLASSES[0]}]
    return {"images": images, "annotations": annotations, "categories": categories}


def coco(image="{part}2017/{stem}.png", file="annotations/instances_{part}2017.json", **options):
    files = {image.format(part=part, stem=stem): PHOTOS[stem] for stem, (part, _) in SCENES.items()}
    for part in PARTS:
        stems = [stem for stem in SCENES if SCENES[stem][0] == part]
        files[file.format(part=part)] = json.dumps(coco_json(stems, **options), indent=1, ensure_ascii=False)
    return files


def regions(*values, dtype=np.uint8):
    """A mask with an upright stripe for each of these values or colours."""
    stripes = np.arange(WIDTH) * len(values) // WIDTH
    return np.ascontiguousarray(
        np.broadcast_to(np.array(values, dtype)[stripes], (HEIGHT, WIDTH, *np.shape(values[0])))
    )


def with_masks(*pictures, kind="PNG", image="images/{}.png", mask="masks/{}.png"):
    """Photos with these masks, which are arrays or Pillow's images."""
    files = {}
    for number, picture in enumerate(pictures):
        picture = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
        files[image.format(number)] = saved(noise(number, picture.height, picture.width))
        files[mask.format(number)] = saved(picture, kind)
    return files


def scenes_in(dataset, size=(WIDTH, HEIGHT)):
    """What a stored dataset holds, in the form of `WANTED`."""
    stems = {photo: stem for stem, photo in PHOTOS.items()}
    column, found = dataset.columns["boxes"], {}
    for row in range(dataset.rows):
        objects = boxes.unpack(column[row])
        corners = (objects["corners"] * np.tile(size, 2)).round(3).tolist()
        names = [column.facts["classes"][label] for label in objects["label"]]
        stem = stems.get(dataset.columns["image"][row], row)
        found[stem] = dataset.part_of(row), list(zip(names, map(tuple, corners), strict=True))
    return found


def masks_in(dataset):
    return [masks.unpack(content) for content in dataset.columns["mask"][:]]
