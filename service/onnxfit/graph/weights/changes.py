"""Measures how far each weight of a retrained model is from its parent's."""

import math

import numpy as np

from onnxfit.graph.stored import StoredValue
from onnxfit.schemas.descriptions import WeightChange

_NUMBERS_AT_ONCE = 2**22  # in double precision, a whole weight may not fit in memory


def weight_change(name: str, now: StoredValue, before: StoredValue | None) -> WeightChange:
    """Measure the distance between two versions of a weight. Only the name is set if it is new or has another shape."""
    if before is None or before.shape != now.shape:
        return WeightChange(name=name)
    new, old = now.read().reshape(-1), before.read().reshape(-1)
    squared_distance = squared_norm = largest = 0.0
    for start in range(0, len(old), _NUMBERS_AT_ONCE):
        old_part, new_part = (values[start : start + _NUMBERS_AT_ONCE].astype(np.float64) for values in (old, new))
        finite = np.isfinite(old_part) & np.isfinite(new_part)  # a frozen mask may hold infinities
        difference = new_part[finite] - old_part[finite]
        old_part = old_part[finite]
        squared_distance += float(difference @ difference)
        squared_norm += float(old_part @ old_part)
        largest = max(largest, np.abs(difference).max(initial=0))
    relative = math.sqrt(squared_distance / squared_norm) if squared_norm else None
    return WeightChange(name=name, distance=math.sqrt(squared_distance), relative=relative, largest=largest)
