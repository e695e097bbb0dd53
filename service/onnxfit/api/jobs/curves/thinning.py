"""Downsamples a curve to some of its own points, a chunk at a time, so that it is never in memory whole."""

from collections.abc import Iterable

import numpy as np

from onnxfit.drawing.thinning import landmarks
from onnxfit.store.jobs.packing import Points

FEWEST_POINTS = 5  # the two ends, and what one interval keeps


def at_most(most: int, chunks: Iterable[Points]) -> Points:
    """Downsample a curve to at most `most` points. A curve that is short enough stays whole.

    It keeps the first and the last point, and from each equal interval the lowest, the highest and the first that is
    not finite. `chunks` is iterated twice.
    """
    count = 0
    all_finite = True
    for chunk in chunks:
        count += len(chunk)
        all_finite = all_finite and bool(np.isfinite(chunk["value"]).all())
    if count <= most:
        return np.concatenate([*chunks])
    points_per_interval = 2 if all_finite else 3
    intervals = (most - 2) // points_per_interval
    starts = np.arange(intervals) * count // intervals
    # An interval may span chunks. Then each part gives its own candidates, and a second round picks among them.
    candidates, indices, offset = [], [], 0
    for chunk in chunks:
        inside = starts[np.searchsorted(starts, offset, "right") : np.searchsorted(starts, offset + len(chunk))]
        kept = landmarks(chunk["value"], np.concatenate([[0], inside - offset]))
        candidates.append(chunk[kept])
        indices.append(kept + offset)
        offset += len(chunk)
    points = np.concatenate(candidates)
    return points[landmarks(points["value"], np.searchsorted(np.concatenate(indices), starts))]
