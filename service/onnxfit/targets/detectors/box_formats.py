"""Converts a detector's boxes to corners, and tells their format from its anchors."""

from typing import Any, get_args

import numpy as np

from onnxfit.graph.stored import Array
from onnxfit.spec.detectors import BoxFormat, DetectorLayout

# Each maps a box's four numbers to its left, top, right and bottom.
_TO_CORNERS: dict[BoxFormat, list[list[float]]] = {
    "xyxy": [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]],
    "yxyx": [[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1], [0, 0, 1, 0]],
    "xywh": [[1, 0, 1, 0], [0, 1, 0, 1], [0, 0, 1, 0], [0, 0, 0, 1]],
    "cxcywh": [[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]],
}
_MOST_OFF_CENTRE = 0.2  # of the image, for the mean of the anchors' centres
_UNIFORM_SPREAD = 12**-0.5


def to_corners(layout: DetectorLayout, size: tuple[int, int]) -> Array:
    """The matrix that takes decoded boxes to corners in fractions of the input, whose `size` is height and width."""
    assert layout.box_format
    matrix = np.array(_TO_CORNERS[layout.box_format], np.float32)
    if layout.units == "pixels":
        return matrix / np.array(size[::-1] * 2, np.float32)
    return matrix


def with_format(layout: DetectorLayout, anchors: Array, size: tuple[int, int]) -> DetectorLayout | None:
    """Fill in the format and the units in which the anchors cover the image best. None if they do so in none."""
    formats = [layout.box_format] if layout.box_format else get_args(BoxFormat)
    units = [layout.units] if layout.units else ["fractions", "pixels"]
    choices: list[dict[str, Any]] = [{"box_format": each, "units": unit} for each in formats for unit in units]
    layouts = [layout.model_copy(update=choice) for choice in choices]
    misfits = [_misfit(anchors @ to_corners(each, size)) for each in layouts]
    return layouts[int(np.argmin(misfits))] if np.isfinite(min(misfits)) else None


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
