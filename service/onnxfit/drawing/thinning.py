"""Cuts a long curve down to what a plot can show."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from onnxfit.drawing.axes import Numbers


def thinned(values: Numbers, columns: int) -> NDArray[np.intp]:
    """The indices to draw, in order. Each column keeps its extremes and a gap, which every n-th point would miss."""
    if len(values) <= 2 * columns:
        return np.arange(len(values))
    kept = {0, len(values) - 1}
    for start, end in pairwise(np.linspace(0, len(values), columns + 1).astype(int)):
        column = values[start:end]
        finite = np.isfinite(column)
        lowest, highest = np.where(finite, column, np.inf).argmin(), np.where(finite, column, -np.inf).argmax()
        kept |= {start + lowest, start + highest}
        if not finite.all():
            kept.add(start + finite.argmin())
    return np.array(sorted(kept))
