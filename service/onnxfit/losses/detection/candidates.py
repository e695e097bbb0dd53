"""One image's candidates, as a detector gives them, and what their scores cost whichever way they are matched."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision import ops

from onnxfit.data import boxes
from onnxfit.losses.detection.decodings import BoxDecoder
from onnxfit.targets.detectors.detector import Detector

_LEAST_SCORE, _MOST_BEFORE_NMS, _MOST_DETECTIONS = 0.001, 3000, 300
_IN_A_CROWD = 0.5  # the share of a box that lies in one
_CANDIDATES_OF_AN_OBJECT = 10  # about so many find each, so that `moved_from` is on the scale of the loss


class Objects(NamedTuple):
    """An image's true objects."""

    corners: Tensor
    labels: Tensor
    may_be_background: Tensor  # for each candidate: it does not lie in a crowd, whose objects have no boxes


class CandidateReader:
    """Splits a detector's reading into each image's `Candidates`."""

    def __init__(self, detector: Detector, device: torch.device, absent: tuple[int, ...]) -> None:
        """Nothing is taught about the `absent` classes: an image may show them with no box."""
        layout = detector.layout
        self.decoder = BoxDecoder(detector, device)
        self.has_objectness = bool(layout.objectness)
        count = detector.width - 4 - self.has_objectness
        self.background = {"first": 0, "last": count - 1, "none": None}[layout.background or "none"]
        self.is_taught = torch.tensor(
            [place not in (*absent, self.background) for place in range(count)], device=device
        )

    def each_image(self, output: Tensor) -> Iterator["Candidates"]:
        output = output.float()
        for corners, logits in zip(self.decoder.corners(output[..., :4]), output[..., 4:], strict=True):
            if self.has_objectness:
                yield Candidates(self, corners, logits[:, 1:], logits[:, 0])
            else:
                yield Candidates(self, corners, logits, None)


@dataclass(frozen=True)
class Candidates:
    """The boxes and scores of one image."""

    reader: CandidateReader
    corners: Tensor  # [candidates, 4], in fractions of the input
    logits: Tensor  # [candidates, classes], with any background
    objectness: Tensor | None

    @cached_property
    def probabilities(self) -> Tensor:
        """The score of each class, as callers compute it. It has no gradient."""
        logits = self.logits.detach()
        if self.reader.background is not None:
            return logits.softmax(dim=1)
        if self.objectness is None:
            return logits.sigmoid()
        return logits.sigmoid() * self.objectness.detach().sigmoid()[:, None]

    def objects_among(self, target: Tensor) -> Objects:
        """Read one row of the loss's target."""
        target = target[target[:, boxes.LABEL] != boxes.NO_OBJECT]
        is_crowd = target[:, boxes.IS_CROWD] != 0
        crowds, own = target[is_crowd, None, boxes.CORNERS], self.corners.detach()
        shared = torch.minimum(crowds[..., 2:], own[:, 2:]) - torch.maximum(crowds[..., :2], own[:, :2])
        in_a_crowd = (shared.clamp_min(0).prod(dim=-1) > _IN_A_CROWD * ops.box_area(own).abs()).any(dim=0)
        return Objects(target[~is_crowd, boxes.CORNERS], target[~is_crowd, boxes.LABEL].long(), ~in_a_crowd)

    def box_losses(self, chosen: Tensor, truth: Tensor) -> Tensor:
        """1 minus the generalised IoU of the chosen candidates and their objects, which no stretching changes."""
        return ops.generalized_box_iou_loss(self.corners[chosen], truth, eps=1e-10)

    def score_losses(self, chosen: Tensor, labels: Tensor, wanted: Tensor, focus: float = 0) -> Tensor:
        """Each candidate's cross-entropy. The chosen are to score `wanted` for their labels, and all others 0.

        With a `focus`, that is the focal loss.
        """
        if self.reader.background is not None:
            logs = self.logits.log_softmax(dim=1)
            nothing = logs[:, ~self.reader.is_taught].logsumexp(dim=1)
            return -nothing.index_put((chosen,), wanted * logs[chosen, labels] + (1 - wanted) * nothing[chosen])
        taught = self.reader.is_taught.float()
        if self.objectness is None:
            target = torch.zeros_like(self.logits).index_put((chosen, labels), wanted)
            return _binary_losses(self.logits, target, focus) @ taught
        target = torch.zeros_like(self.objectness).index_put((chosen,), wanted)
        # A candidate that looks like an absent class may well be an object.
        weights = taught[self.logits.argmax(dim=1)].index_put((chosen,), torch.ones_like(wanted))
        is_the_class = F.one_hot(labels, len(taught)).float()
        of_classes = _binary_losses(self.logits[chosen], is_the_class, 0) @ taught
        return (weights * _binary_losses(self.objectness, target, focus)).index_add(0, chosen, of_classes)

    def moved_from(self, start: "Candidates", classes: tuple[int, ...] | None) -> Tensor:
        """How far the scores and boxes of these classes, or of all, are from the starting model's."""
        if classes is None:
            classes = tuple(place for place in range(self.logits.shape[1]) if place != self.reader.background)
        now, then = (each._log_probabilities()[:, classes].clamp_max(-1e-6) for each in (self, start))
        chance = then.exp()
        divergence = chance * (then - now) + (1 - chance) * ((-then.expm1()).log() - (-now.expm1()).log())
        sizes = (start.corners[:, 2:] - start.corners[:, :2]).abs().clamp_min(0.01).repeat(1, 2)
        shifts = ((self.corners - start.corners) / sizes).square().sum(dim=1)
        return (divergence.sum() + chance.amax(dim=1).square() @ shifts) / _CANDIDATES_OF_AN_OBJECT

    def detections(self, nms_overlap: float | None) -> Tensor:
        """The best boxes, within the image, each with its class and its score."""
        scores = self.probabilities.nan_to_num(0) * self.corners.isfinite().all(dim=1, keepdim=True)
        if self.reader.background is not None:
            scores[:, self.reader.background] = 0
        chosen, labels = torch.nonzero(scores > _LEAST_SCORE, as_tuple=True)
        best = scores[chosen, labels].argsort(descending=True, stable=True)[:_MOST_BEFORE_NMS]
        chosen, labels = chosen[best], labels[best]
        found = torch.column_stack([self.corners[chosen].clamp(0, 1), labels, scores[chosen, labels]])
        if nms_overlap is not None:
            found = found[ops.batched_nms(self.corners[chosen], found[:, 5], labels, nms_overlap)]
        return found[:_MOST_DETECTIONS]

    def _log_probabilities(self) -> Tensor:
        if self.reader.background is not None:
            return self.logits.log_softmax(dim=1)
        logs = F.logsigmoid(self.logits)
        return logs if self.objectness is None else logs + F.logsigmoid(self.objectness)[:, None]


def _binary_losses(logits: Tensor, target: Tensor, focus: float) -> Tensor:
    if focus:
        return ops.sigmoid_focal_loss(logits, target, gamma=focus)
    return F.binary_cross_entropy_with_logits(logits, target, reduction="none")
