"""Downsamples a long curve to what a plot can show."""

import numpy as np
from numpy.typing import NDArray

from onnxfit.drawing.axes import Numbers


def thinned(values: Numbers, columns: int) -> NDArray[np.intp]:
    """Choose the indices to draw, in order, for a plot that is `columns` pixels wide.

    Each column keeps its extremes and any gap, which taking every n-th point would miss.
    """
    if len(values) <= 2 * columns:
        return np.arange(len(values))
    return landmarks(values, np.linspace(0, len(values), columns + 1).astype(np.intp)[:-1])


def landmarks(values: Numbers, starts: NDArray[np.intp]) -> NDArray[np.intp]:
    """Find the indices that outline a curve: both ends, and each stretch's minimum, maximum and first gap.

    The stretches begin at `starts`. A gap is a value that is not finite. Of equal values in a stretch, the first is
    kept. The indices come in order.
    """
    finite = np.isfinite(values)
    lengths = np.diff(starts, append=len(values))
    marks = [~finite]
    for extreme, beyond in ((np.minimum, np.inf), (np.maximum, -np.inf)):
        numbers = np.where(finite, values, beyond)
        marks.append(numbers == np.repeat(extreme.reduceat(numbers, starts), lengths))
    kept = [np.array([0, len(values) - 1])]
    for marked in map(np.flatnonzero, marks):
        first = np.searchsorted(marked, starts)
        kept.append(marked[first[first < len(marked)]])
    return np.unique(np.concatenate(kept))
