"""Measures how far each weight of a retrained model is from its parent's."""

import math
from pathlib import Path

import numpy as np

from onnxfit.graph.files import open_model
from onnxfit.graph.stored import StoredValue
from onnxfit.schemas.descriptions import WeightChange
from onnxfit.schemas.resources import Changes, Model

_NUMBERS_AT_ONCE = 2**22  # in double precision, a whole weight may not fit in memory


def run(model: Model, files: dict[str, Path], scratch: Path) -> Changes:
    assert model.parent_id is not None
    now, before = (open_model(files[id], scratch).program.stored for id in (model.id, model.parent_id))
    weights = [_change(each.name, now[each.name], before.get(each.name)) for each in model.weights]
    return Changes(parent_id=model.parent_id, weights=weights)


def _change(name: str, now: StoredValue, before: StoredValue | None) -> WeightChange:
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
