"""Converts a detector's boxes to corners, and tells their format from its anchors."""

from itertools import product
from typing import get_args

import numpy as np

from onnxfit.graph.detectors.tables import Table
from onnxfit.graph.stored import Array
from onnxfit.spec.detectors import BoxFormat, DetectorLayout
from onnxfit.targets.detectors.probe import DecoderProbe

# Each maps a box's four numbers to its left, top, right and bottom.
_TO_CORNERS: dict[BoxFormat, list[list[float]]] = {
    "xyxy": [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]],
    "yxyx": [[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1], [0, 0, 1, 0]],
    "xywh": [[1, 0, 1, 0], [0, 1, 0, 1], [0, 0, 1, 0], [0, 0, 0, 1]],
    "cxcywh": [[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]],
}
_MOST_OFF_CENTRE = 0.2  # of the image, for the mean of the anchors' centres
_UNIFORM_SPREAD = 12**-0.5
_OF_QUERIES = ("xyxy", "cxcywh")  # in this order, since corners would pass for a centre and a size too
_LEAST_SOUND = 0.95  # the share of a set's anchors


def to_corners(layout: DetectorLayout, size: tuple[int, int]) -> Array:
    """The matrix that takes decoded boxes to corners in fractions of the input, whose `size` is height and width."""
    assert layout.box_format
    matrix = np.array(_TO_CORNERS[layout.box_format], np.float32)
    if layout.units == "pixels":
        return matrix / np.array(size[::-1] * 2, np.float32)
    return matrix


def with_format(
    layout: DetectorLayout, boxes: Table, probe: DecoderProbe, size: tuple[int, int]
) -> tuple[DetectorLayout, tuple[int, int]] | None:
    """Fill in the format and the units that suit a table's anchors best. None if there are none.

    Also returns the size that pixels refer to. In a graph that resizes its image, that may be the new one.
    """
    anchors = boxes.take(probe.at_zero[boxes.value])
    are_queries = probe.is_of_queries(boxes)
    resized, padded = probe.inner_sizes or (size, size)
    covered = np.tile(np.maximum(np.divide(padded, resized), 1)[::-1], 2)  # there are anchors in the padding too
    formats = [layout.box_format] if layout.box_format else _OF_QUERIES if are_queries else get_args(BoxFormat)
    best, least = None, np.inf
    for units in [layout.units] if layout.units else ["fractions", "pixels"]:
        for box_format, frame in product(formats, (size, resized)):
            choice = layout.model_copy(update={"box_format": box_format, "units": units})
            corners = anchors @ to_corners(choice, frame)
            misfit = _misfit_of_queries(corners) if are_queries else _misfit(corners / covered)
            if misfit < least:
                best, least = (choice, frame), misfit
    return best


def _misfit_of_queries(corners: Array) -> float:
    """Queries may start from where an image's objects are, so any boxes will do that have an area and lie in it."""
    centres, sizes = (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]
    is_a_box = ((sizes > 0) & (centres >= 0) & (centres <= 1)).all(axis=1)
    return 0 if is_a_box.mean() > _LEAST_SOUND else np.inf


def _misfit(corners: Array) -> float:
    """How far boxes are from lying evenly over the image, row by row, with sizes that do not depend on their place."""
    centres, sizes = (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]
    off_centre = float(np.abs(centres.mean(axis=0) - 0.5).max())
    if not off_centre < _MOST_OFF_CENTRE or (sizes < -1e-4).mean() > 0.01:
        return np.inf
    unevenness = np.abs(centres.std(axis=0) - _UNIFORM_SPREAD).max()
    size_by_place = np.abs(((centres - centres.mean(axis=0)) * sizes).mean(axis=0)).max() / _UNIFORM_SPREAD**2
    steps = np.count_nonzero(np.abs(np.diff(centres, axis=0)) > 1e-4, axis=0)
    goes_down_first = steps[1] > 2 * steps[0]
    return round(off_centre + float(unevenness + size_by_place + goes_down_first), 4)
