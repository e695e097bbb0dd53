"""Cuts a long curve down to what a plot can show."""

import numpy as np
from numpy.typing import NDArray

from onnxfit.drawing.axes import Numbers


def thinned(values: Numbers, columns: int) -> NDArray[np.intp]:
    """The indices to draw, in order. Each column keeps its extremes and a gap, which every n-th point would miss."""
    if len(values) <= 2 * columns:
        return np.arange(len(values))
    return landmarks(values, np.linspace(0, len(values), columns + 1).astype(np.intp)[:-1])


def landmarks(values: Numbers, starts: NDArray[np.intp]) -> NDArray[np.intp]:
    """In order, the indices of both ends, and of each stretch's lowest, highest and first value that is not finite.

    The stretches begin at `starts`. Of equal values in one, the first stays.
    """
    finite, lengths = np.isfinite(values), np.diff(starts, append=len(values))
    marks = [~finite]
    for extreme, beyond in ((np.minimum, np.inf), (np.maximum, -np.inf)):
        numbers = np.where(finite, values, beyond)
        marks.append(numbers == np.repeat(extreme.reduceat(numbers, starts), lengths))
    kept = [np.array([0, len(values) - 1])]
    for marked in map(np.flatnonzero, marks):
        first = np.searchsorted(marked, starts)
        kept.append(marked[first[first < len(marked)]])
    return np.unique(np.concatenate(kept))
