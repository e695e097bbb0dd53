"""A detector's mean average precision, by pycocotools."""

import contextlib
import io
import math
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from onnxfit.data import boxes
from onnxfit.graph.stored import Array
from onnxfit.losses.detection import Detection
from onnxfit.schemas.descriptions import ClassScores

_MOST_CLASSES_LISTED = 1000
_LEAST_MAP50, _CLEAR_MAP50 = 0.01, 0.1  # of a model that finds anything, and of one that surely does
_CONFIDENT = 0.25  # the score from which a box counts for precision and recall


class DetectionMetrics:
    """Collects the true and the found boxes of all images, and scores them as COCO does."""

    def __init__(self, loss: Detection) -> None:
        self._loss = loss
        self._truths: list[Array] = []
        self._found: list[Array] = []

    def add(self, output: Tensor, target: Tensor) -> None:
        self._truths += [objects[objects[:, boxes.LABEL] != boxes.NO_OBJECT] for objects in target.cpu().numpy()]
        self._found += self._loss.detections(output)

    def score(self, metric: str) -> float:
        """Return `map50` or `map`: the mean over the classes that have objects."""
        by_class = self._average_precisions(metric)
        return float(by_class.mean()) if by_class.size else math.nan

    def quality(self) -> float:
        """Return the score that `preserve.max_drop` goes by."""
        return self.score("map50")

    def skill(self) -> float:
        """Return `map`, which is 0 for a constant guess."""
        return self.score("map")

    def beats_a_constant(self) -> bool:
        return not self.score("map50") < _LEAST_MAP50

    def is_far_off(self) -> bool:
        return False

    def finds_less_than(self, other: "DetectionMetrics") -> bool:
        """Whether this model's boxes are worse than another's, on the same images, whatever their losses say."""
        return self.score("map") < other.score("map")

    def has_learned_to_find(self, earlier: "DetectionMetrics") -> bool:
        """Whether this model clearly finds objects, where the earlier one found next to none."""
        return not earlier.beats_a_constant() and self.score("map50") > _CLEAR_MAP50

    def per_class(self) -> list[ClassScores] | None:
        """The scores of each class that has objects. Precision and recall are for an overlap of 0.5."""
        if len(self._labels) > _MOST_CLASSES_LISTED:
            return None
        names = self._loss.spec.classes
        assert names
        loose, strict = self._average_precisions("map50"), self._average_precisions("map")
        scores = []
        for place, label in enumerate(self._labels):
            objects, found, right = self._counts(label)
            scores.append(
                ClassScores(
                    name=names[label],
                    rows=objects,
                    precision=right / found if found else None,
                    recall=right / objects,
                    f1=2 * right / (objects + found),
                    map50=loose[place],
                    map=strict[place],
                )
            )
        return scores

    @cached_property
    def _labels(self) -> list[int]:
        objects = np.concatenate(self._truths)
        return np.unique(objects[objects[:, boxes.IS_CROWD] == 0, boxes.LABEL]).astype(int).tolist()

    def _average_precisions(self, metric: str) -> Array:
        if not self._labels:
            return np.empty(0)
        precisions = self._evaluation.eval["precision"][..., 0, 0]  # by overlap, recall and class
        return np.asarray(precisions[: 1 if metric == "map50" else None].mean(axis=(0, 1)))

    def _counts(self, label: int) -> tuple[int, int, int]:
        """How many objects a class has, how many confident boxes, and how many of those are right."""
        objects = found = right = 0
        for image in filter(None, self._evaluation.evalImgs):
            if image["category_id"] == label:
                counted = (np.array(image["dtScores"]) >= _CONFIDENT) & ~image["dtIgnore"][0]
                objects += int(np.count_nonzero(image["gtIgnore"] == 0))
                found += int(counted.sum())
                right += int(np.count_nonzero(image["dtMatches"][0][counted]))
        return objects, found, right

    @cached_property
    def _evaluation(self) -> Any:
        from pycocotools.cocoeval import COCOeval

        with contextlib.redirect_stdout(io.StringIO()):  # it narrates
            evaluation = COCOeval(_as_coco(self._truths, "iscrowd"), _as_coco(self._found, "score"), "bbox")
            settings = evaluation.params
            settings.catIds = self._labels
            # Objects of all sizes, and COCO's 100 boxes of a class in an image.
            settings.areaRng, settings.maxDets = settings.areaRng[:1], settings.maxDets[-1:]
            evaluation.evaluate()
            evaluation.accumulate()
        return evaluation


def _as_coco(images: list[Array], last_field: str) -> Any:
    """Index rows of corners, a label and one more field. Overlaps are the same in fractions as in pixels."""
    from pycocotools.coco import COCO

    annotations: list[dict[str, Any]] = []
    for image, rows in enumerate(images):
        for left, top, right, bottom, label, last in rows.tolist():
            box = [left, top, right - left, bottom - top]
            entry = {"id": len(annotations) + 1, "image_id": image, "category_id": int(label), "bbox": box}
            annotations.append(entry | {"area": abs(box[2] * box[3]), last_field: last})
    coco = COCO()
    coco.dataset = {"images": [{"id": image} for image in range(len(images))], "annotations": annotations}
    coco.dataset["categories"] = [{"id": label} for label in {each["category_id"] for each in annotations}]
    coco.createIndex()
    return coco
