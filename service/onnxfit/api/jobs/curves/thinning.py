"""Cuts a curve down to some of its own points, a chunk at a time, so that it is never in memory whole."""

from collections.abc import Iterable

import numpy as np

from onnxfit.drawing.thinning import landmarks
from onnxfit.store.jobs.packing import Points

FEWEST_POINTS = 5  # the two ends, and what one stretch keeps


def at_most(most: int, chunks: Iterable[Points]) -> Points:
    """The first and the last point, and of each equal stretch the lowest, the highest and the first that is not finite.

    A curve that is short enough stays whole. `chunks` is gone through twice.
    """
    count, all_finite = 0, True
    for chunk in chunks:
        count += len(chunk)
        all_finite = all_finite and bool(np.isfinite(chunk["value"]).all())
    if count <= most:
        return np.concatenate([*chunks])
    stretches = (most - 2) // (2 if all_finite else 3)
    starts = np.arange(stretches) * count // stretches
    # A stretch may lie across chunks. Then each part gives its own candidates, and a second round picks among them.
    candidates, places, offset = [], [], 0
    for chunk in chunks:
        inside = starts[np.searchsorted(starts, offset, "right") : np.searchsorted(starts, offset + len(chunk))]
        kept = landmarks(chunk["value"], np.concatenate([[0], inside - offset]))
        candidates.append(chunk[kept])
        places.append(kept + offset)
        offset += len(chunk)
    points = np.concatenate(candidates)
    return points[landmarks(points["value"], np.searchsorted(np.concatenate(places), starts))]
