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
_PAIRS_AT_ONCE = 2**20  # of an object and a candidate, which bounds the memory


def aligned_loss(found: Candidates, objects: Objects) -> Tensor:
    """Task-aligned matching, after Feng and others (2021). An object takes the candidates inside it that fit it best.

    Their scores learn how well they fit, so that NMS keeps the best box.
    """
    with torch.no_grad():
        step = max(_PAIRS_AT_ONCE // len(found.corners), 1)
        groups = zip(objects.corners.split(step), objects.labels.split(step), strict=True)
        best, fit, overlaps = map(torch.cat, zip(*(_best_fits(found, *group) for group in groups), strict=True))
        is_match = _one_of_its_takers(best, overlaps.masked_fill(fit <= 0, -1), len(found.corners)) & (fit > 0)
        fit = fit * is_match
        owners, ranks = torch.nonzero(is_match, as_tuple=True)
        chosen = best[owners, ranks]
        shares = fit[owners, ranks] / fit.sum(dim=1)[owners]
        wanted = fit[owners, ranks] * ((overlaps * is_match).amax(dim=1) / fit.amax(dim=1))[owners]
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


def _best_fits(found: Candidates, corners: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each of some objects, its best candidates, their fit and their overlap. Those outside it have a fit of 0."""
    distances = _distances(corners, found.reader.decoder.anchors)
    is_near = distances <= distances.amin(dim=1, keepdim=True).clamp_min(1)  # a small object may hold no anchor
    near = torch.nonzero(is_near, as_tuple=True)
    owners, places = near
    own = _paired_overlaps(corners[owners], found.corners[places])
    own_fit = found.probabilities[places, labels[owners]] ** _POWER_OF_SCORE * own**_POWER_OF_OVERLAP
    fit = torch.zeros_like(distances).index_put_(near, own_fit + _TINY / (1 + distances[near]))
    fit, best = fit.topk(min(_MOST_ALIGNED, fit.shape[1]), dim=1)
    return best, fit, _paired_overlaps(corners[:, None], found.corners[best])


def _paired_overlaps(first: Tensor, second: Tensor) -> Tensor:
    """The IoU of each box with the one in its place. torchvision's compares each with all."""
    shared = torch.minimum(first[..., 2:], second[..., 2:]) - torch.maximum(first[..., :2], second[..., :2])
    intersection = shared.clamp_min(0).prod(dim=-1)
    areas = [(each[..., 2:] - each[..., :2]).prod(dim=-1) for each in (first, second)]
    return (intersection / (areas[0] + areas[1] - intersection)).nan_to_num(0).clamp(0, 1)


def _one_of_its_takers(taken: Tensor, preference: Tensor, candidates: int) -> Tensor:
    """`taken` has each object's candidates. Mark the one entry of each candidate that it prefers, or the first."""
    order = preference.flatten().argsort(descending=True, stable=True)
    ranks = order.argsort().reshape(taken.shape)
    first = ranks.new_full((candidates,), len(order)).scatter_reduce(0, taken.flatten(), ranks.flatten(), "amin")
    return ranks == first[taken]


def _distances(objects: Tensor, anchors: Tensor) -> Tensor:
    """How far each anchor's centre is from each object's. It is 1 on the object's edge."""
    centres, middles = ((each[:, :2] + each[:, 2:]).T for each in (anchors, objects))
    sizes = (objects[:, 2:] - objects[:, :2]).T
    across, down = ((centres[axis] - middles[axis, :, None]).abs() / sizes[axis, :, None] for axis in (0, 1))
    return torch.maximum(across, down)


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
