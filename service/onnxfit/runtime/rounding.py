"""Tells whether two results differ only by rounding, which is small beside the scale of their numbers."""

import numpy as np

from onnxfit.graph.stored import Array

# A graph hides a logit by adding -10,000 or less to it. The others then lie far above it.
_MASKED, _GAP_TO_THE_MASKED = -9000, 30


def scale_of(values: Array) -> float:
    """The size of the largest finite number. Masked logits do not count, or they would hide any difference."""
    lowest, highest = float(values.min(initial=0)), float(values.max(initial=0))
    if lowest > _MASKED and np.isfinite(highest):
        return max(-lowest, highest)
    finite = values[np.isfinite(values)].astype(np.float64)
    others = float(np.abs(finite[finite > _MASKED]).max(initial=0))
    if 0 < others * _GAP_TO_THE_MASKED < -_MASKED:
        return others
    return float(np.abs(finite).max(initial=0))


def differ_by_rounding(found: Array, expected: Array, share: float) -> bool:
    """Whether each number is within this share of the scale, or of its own size if that is larger."""
    if found.shape != expected.shape:
        return False
    allowed = share * np.maximum(np.abs(expected), scale_of(expected))
    with np.errstate(invalid="ignore"):
        return bool(((np.abs(found - expected) <= allowed) & np.isfinite(expected) | (found == expected)).all())
