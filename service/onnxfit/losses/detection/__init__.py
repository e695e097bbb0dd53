"""The loss of a detector: its candidates are matched to an image's objects, and learn their boxes and classes.

It is a sum over the objects and the unmatched candidates of each image, divided by the number of objects.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from onnxfit.data import boxes
from onnxfit.data.lazy import Array
from onnxfit.losses.base import Count, LossFunction, implements, weighted_sum
from onnxfit.targets.output_and_target import OutputAndTarget
from onnxfit.targets.terms import LossTerm

if TYPE_CHECKING:
    from onnxfit.losses.detection.candidates import Candidates


@implements("detection")
class Detection(LossFunction):
    """`planning/detection.py` makes its terms, since they read several of the model's values."""

    why_not_traceable = "a detector's loss matches boxes anew in each step"

    @classmethod
    def fit(cls, term: LossTerm, pair: OutputAndTarget) -> LossTerm:
        raise pair.mismatch("`detection` needs the column `boxes` of a COCO, YOLO or Pascal VOC dataset")

    @classmethod
    def usual_metrics(cls, term: LossTerm) -> list[str]:
        return ["map50", "map"]

    def __init__(self, term: LossTerm, device: torch.device, absent: tuple[int, ...] = ()) -> None:
        # These import torchvision, which takes a second.
        from onnxfit.losses.detection.candidates import CandidateReader
        from onnxfit.losses.detection.matchings import MATCHINGS

        super().__init__(term, device)
        assert term.detector
        assert term.detector.layout.matching
        self._reader = CandidateReader(term.detector, device, absent)
        self._matching = MATCHINGS[term.detector.layout.matching]
        self._absent = absent

    def elements(self, output: Tensor, target: Tensor | None) -> Tensor:
        assert target is not None
        images = zip(self._reader.each_image(output), target, strict=True)
        return torch.stack([self._matching.loss(found, found.objects_among(objects)) for found, objects in images])

    def count(self, target: Tensor | None, weights: Tensor | None, rows: int) -> Count:
        """The objects. An image that has none counts for one."""
        assert target is not None
        if self.spec.reduction == "sum":
            return rows
        is_object = (target[..., boxes.LABEL] != boxes.NO_OBJECT) & (target[..., boxes.IS_CROWD] == 0)
        return weighted_sum(is_object.sum(dim=1).clamp_min(1).double(), weights)

    def distance(self, output: Tensor, at_start: Tensor) -> Tensor:
        return torch.stack([now.moved_from(then, None) for now, then in self._pairs(output, at_start)])

    def drift(self, output: Tensor, at_start: Tensor) -> Tensor | None:
        if not self._absent:
            return None
        return torch.stack([now.moved_from(then, self._absent) for now, then in self._pairs(output, at_start)])

    @torch.no_grad()
    def detections(self, output: Tensor) -> list[Array]:
        """What a caller would find in each image, best first: rows of the corners, the class and the score."""
        overlap = self._matching.nms_overlap
        return [found.detections(overlap).cpu().numpy() for found in self._reader.each_image(output)]

    def _pairs(self, output: Tensor, at_start: Tensor) -> "zip[tuple[Candidates, Candidates]]":
        return zip(self._reader.each_image(output), self._reader.each_image(at_start), strict=True)
