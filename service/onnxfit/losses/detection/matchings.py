"""The ways to match an image's candidates to its objects. Each gives the image's loss, as a sum over its objects."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision import ops

from onnxfit.losses.detection.candidates import Candidates, Objects
from onnxfit.spec.detectors import Matching

_MOST_ALIGNED, _POWER_OF_SCORE, _POWER_OF_OVERLAP = 10, 0.5, 6
_ALIGNED_BOXES, _ALIGNED_SCORES = 2.0, 0.1
_LEAST_OVERLAP, _NEGATIVES_FOR_A_POSITIVE, _FEWEST_NEGATIVES = 0.35, 3, 16
_OVERLAP_BOXES, _ANCHORS_OF_AN_OBJECT = 4.0, 10
_SET_L1, _SET_GIOU, _SET_FOCAL, _NO_OBJECT = 5.0, 2.0, 2.0, 0.1
_TINY = 1e-20


def aligned_loss(found: Candidates, objects: Objects) -> Tensor:
    """Task-aligned matching, after Feng and others (2021). An object takes the candidates inside it that fit it best.

    Their scores learn how well they fit, so that NMS keeps the best box.
    """
    with torch.no_grad():
        overlaps = ops.box_iou(objects.corners, found.corners).nan_to_num(0).clamp(0, 1)
        scores = found.probabilities[:, objects.labels].T
        fit = scores**_POWER_OF_SCORE * overlaps**_POWER_OF_OVERLAP
        distances = _distances(objects.corners, found.reader.decoder.anchors)
        is_near = distances <= distances.amin(dim=1, keepdim=True).clamp_min(1)  # a small object may hold no anchor
        fit = (fit + _TINY / (1 + distances)) * is_near
        best = fit.topk(min(_MOST_ALIGNED, fit.shape[1]), dim=1).indices
        is_match = _one_object_each(torch.zeros_like(is_near).scatter(1, best, True) & is_near, overlaps)
        fit = fit * is_match
        owners, chosen = torch.nonzero(is_match, as_tuple=True)
        shares = fit[owners, chosen] / fit.sum(dim=1)[owners]
        wanted = fit[owners, chosen] * ((overlaps * is_match).amax(dim=1) / fit.amax(dim=1))[owners]
    of_boxes = shares @ found.box_losses(chosen, objects.corners[owners])
    of_scores = found.score_losses(chosen, objects.labels[owners], wanted) @ _counted(objects, chosen)
    return _ALIGNED_BOXES * of_boxes + _ALIGNED_SCORES * of_scores


def overlap_loss(found: Candidates, objects: Objects) -> Tensor:
    """SSD's matching, after Liu and others (2016). An object takes the anchors that overlap it, and at least its best.

    Of the other candidates, only the most wrong ones count.
    """
    with torch.no_grad():
        overlaps = ops.box_iou(objects.corners, found.reader.decoder.anchors)
        is_best = torch.zeros_like(overlaps, dtype=torch.bool).scatter(1, overlaps.argmax(dim=1, keepdim=True), True)
        is_match = _one_object_each(is_best | (overlaps >= _LEAST_OVERLAP), overlaps + is_best)
        owners, chosen = torch.nonzero(is_match, as_tuple=True)
    losses = found.score_losses(chosen, objects.labels[owners], overlaps.new_ones(len(chosen)))
    others = (losses * objects.may_be_background).index_fill(0, chosen, 0)
    count = min(max(_NEGATIVES_FOR_A_POSITIVE * len(chosen), _FEWEST_NEGATIVES), len(others))
    of_scores = losses[chosen].sum() + others.topk(count).values.sum()
    of_boxes = found.box_losses(chosen, objects.corners[owners]).sum()
    return (_OVERLAP_BOXES * of_boxes + of_scores) / _ANCHORS_OF_AN_OBJECT


def one_to_one_loss(found: Candidates, objects: Objects) -> Tensor:
    """DETR's matching, after Carion and others (2020). Each object takes one candidate, at the least total cost."""
    centred, true_centred = (ops.box_convert(each, "xyxy", "cxcywh") for each in (found.corners, objects.corners))
    has_background = found.reader.background is not None
    with torch.no_grad():
        costs = _SET_L1 * torch.cdist(true_centred, centred, p=1)
        costs -= _SET_GIOU * ops.generalized_box_iou(objects.corners, found.corners)
        costs -= (1 if has_background else _SET_FOCAL) * found.probabilities[:, objects.labels].T
        pairs = linear_sum_assignment(costs.nan_to_num(0).cpu().numpy())
        owners, chosen = (torch.from_numpy(each).to(costs.device) for each in pairs)
    of_boxes = _SET_L1 * (centred[chosen] - true_centred[owners]).abs().sum()
    of_boxes = of_boxes + _SET_GIOU * found.box_losses(chosen, objects.corners[owners]).sum()
    labels, wanted, counted = objects.labels[owners], costs.new_ones(len(chosen)), _counted(objects, chosen)
    if not has_background:
        return of_boxes + _SET_FOCAL * found.score_losses(chosen, labels, wanted, focus=2) @ counted
    weights = (_NO_OBJECT * counted).index_fill(0, chosen, 1)
    mean = found.score_losses(chosen, labels, wanted) @ weights / weights.sum().clamp_min(_NO_OBJECT)
    return of_boxes + max(len(objects.labels), 1) * mean


def _distances(objects: Tensor, anchors: Tensor) -> Tensor:
    """How far each anchor's centre is from each object's. It is 1 on the object's edge."""
    offsets = (anchors[:, :2] + anchors[:, 2:]) - (objects[:, :2] + objects[:, 2:])[:, None]
    return (offsets.abs() / (objects[:, 2:] - objects[:, :2])[:, None]).amax(dim=2)


def _one_object_each(is_match: Tensor, preference: Tensor) -> Tensor:
    """Leave a candidate that several objects take to the one that it prefers."""
    if not len(is_match):
        return is_match
    owners = torch.where(is_match, preference, -1).argmax(dim=0)
    return is_match & (owners == torch.arange(len(is_match), device=owners.device)[:, None])


def _counted(objects: Objects, chosen: Tensor) -> Tensor:
    """1 for each candidate that is matched or known to be background, and 0 for the others."""
    return objects.may_be_background.float().index_fill(0, chosen, 1)


class MatchingRule(NamedTuple):
    loss: Callable[[Candidates, Objects], Tensor]
    nms_overlap: float | None  # at which the callers of such a model usually drop the weaker of two boxes


MATCHINGS: dict[Matching, MatchingRule] = {
    "aligned": MatchingRule(aligned_loss, 0.7),
    "overlap": MatchingRule(overlap_loss, 0.5),
    "one_to_one": MatchingRule(one_to_one_loss, None),
}
