"""Measures how far each weight of a retrained model is from its parent's."""

import math

import numpy as np

from onnxfit.graph.stored import StoredValue
from onnxfit.schemas.descriptions import WeightChange

_NUMBERS_AT_ONCE = 2**22  # in double precision, a whole weight may not fit in memory


def weight_change(name: str, now: StoredValue, before: StoredValue | None) -> WeightChange:
    """The distances between two versions of a weight. It has none if the weight is new, or has another shape."""
    if before is None or before.shape != now.shape:
        return WeightChange(name=name)
    new, old = now.read().reshape(-1), before.read().reshape(-1)
    moved = size = largest = 0.0
    for start in range(0, len(old), _NUMBERS_AT_ONCE):
        first, last = (each[start : start + _NUMBERS_AT_ONCE].astype(np.float64) for each in (old, new))
        finite = np.isfinite(first) & np.isfinite(last)  # a frozen mask may hold infinities
        first, difference = first[finite], last[finite] - first[finite]
        moved, size = moved + float(difference @ difference), size + float(first @ first)
        largest = max(largest, np.abs(difference).max(initial=0))
    relative = math.sqrt(moved / size) if size else None
    return WeightChange(name=name, distance=math.sqrt(moved), relative=relative, largest=largest)
