"""The blood cells (BCCD): as Ultralytics needs them, and as the judge of an exported YOLO file."""

import contextlib
import io
import zipfile
from xml.etree import ElementTree

import numpy as np
import onnxruntime
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision import ops

CLASSES = ["Platelets", "RBC", "WBC"]
WIDTH, HEIGHT = 640, 480


def images_of(archive, part):
    """Yield the name, the file and the objects (class, left, top, right, bottom) of each image of a part."""
    with zipfile.ZipFile(archive) as files:
        for name in files.read(f"BCCD/ImageSets/Main/{part}.txt").decode().split():
            objects = []
            for entry in ElementTree.fromstring(files.read(f"BCCD/Annotations/{name}.xml")).iter("object"):
                box = [float(entry.findtext(f"bndbox/{side}")) for side in ("xmin", "ymin", "xmax", "ymax")]
                if box[0] < box[2] and box[1] < box[3]:
                    objects.append((CLASSES.index(entry.findtext("name")), *box))
            yield name, files.read(f"BCCD/JPEGImages/{name}.jpg"), objects


def write_for_yolo(archive, folder):
    """Write the training and validation parts in YOLO's form, and return the `data.yaml`."""
    for part in ("train", "val"):
        for kind in ("images", "labels"):
            (folder / kind / part).mkdir(parents=True, exist_ok=True)
        for name, image, objects in images_of(archive, part):
            (folder / "images" / part / f"{name}.jpg").write_bytes(image)
            lines = [
                f"{label} {(x + x2) / 2 / WIDTH} {(y + y2) / 2 / HEIGHT} {(x2 - x) / WIDTH} {(y2 - y) / HEIGHT}\n"
                for label, x, y, x2, y2 in objects
            ]
            (folder / "labels" / part / f"{name}.txt").write_text("".join(lines))
    settings = folder / "data.yaml"
    settings.write_text(f"path: {folder}\ntrain: images/train\nval: images/val\nnames: {CLASSES}\n")
    return settings


def scores_on_the_test_part(model, archive, side):
    """Run a YOLO file in onnxruntime on letterboxed images, and return pycocotools' mAP50 and mAP."""
    session = onnxruntime.InferenceSession(model)
    truths, found = [], []
    for number, (_, image, objects) in enumerate(images_of(archive, "test")):
        for label, x, y, x2, y2 in objects:
            entry = {"id": len(truths) + 1, "image_id": number, "category_id": label, "iscrowd": 0}
            truths.append(entry | {"bbox": [x, y, x2 - x, y2 - y], "area": (x2 - x) * (y2 - y)})
        for box, label, score in _detections(session, image, side):
            found.append({"image_id": number, "category_id": label, "bbox": box, "score": score})
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {
            "info": {},
            "images": [{"id": each} for each in range(number + 1)],
            "annotations": truths,
            "categories": [{"id": each} for each in range(len(CLASSES))],
        }
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats[1], evaluation.stats[0]


def _detections(session, image, side):
    scale = side / WIDTH
    height = round(HEIGHT * scale)
    top = (side - height) // 2
    pixels = torch.from_numpy(np.array(Image.open(io.BytesIO(image)), np.float32)).permute(2, 0, 1)[None]
    padded = torch.full((1, 3, side, side), 114.0)
    # With no antialiasing, as OpenCV resizes.
    padded[:, :, top : top + height] = torch.nn.functional.interpolate(pixels, (height, side), mode="bilinear")
    rows = torch.from_numpy(session.run(None, {"images": padded.numpy() / 255})[0][0].T)
    chosen, labels = torch.nonzero(rows[:, 4:] > 0.001, as_tuple=True)
    scores = rows[chosen, 4 + labels]
    corners = (ops.box_convert(rows[chosen, :4], "cxcywh", "xyxy") - torch.tensor([0, top, 0, top])) / scale
    kept = ops.batched_nms(corners, scores, labels, 0.7)[:300]
    boxes = ops.box_convert(ops.clip_boxes_to_image(corners[kept], (HEIGHT, WIDTH)), "xyxy", "xywh")
    return zip(boxes.tolist(), labels[kept].tolist(), scores[kept].tolist(), strict=True)
