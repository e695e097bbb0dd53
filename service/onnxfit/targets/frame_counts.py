"""Learns how many frames a model gives for each length of its input, from as few runs of it as can be."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from onnxfit.data.lazy import Array

Count = Callable[[int], int]  # runs the model on an input of this length. A longer one never gives fewer frames.


class Growth(NamedTuple):
    """The rule of strided layers: from so many `frames` at the length `start`, each `period` adds `gain` more."""

    start: int
    frames: int
    period: int
    gain: int

    def at(self, lengths: Any) -> Any:
        """The frames for a length, or for an array of them."""
        return self.frames + (lengths - self.start) // self.period * self.gain


def next_growth(count: Count, length: int, longest: int) -> int | None:
    """Find the least length that gives more frames than this one, if any up to `longest` does."""
    frames, low, reach = count(length), length, 1
    while low < longest:
        high = min(low + reach, longest)
        if count(high) > frames:
            return bisect_right(range(high), frames, low + 1, key=count)
        low, reach = high, 4 * reach
    return None


def counts_by_search(count: Count, lengths: Array) -> Array:
    """Count the frames of each length where no rule holds. A length between two with equal counts needs no run."""
    distinct, places = np.unique(lengths, return_inverse=True)
    counts = np.empty(len(distinct), np.int64)
    open_ranges = [(0, len(distinct) - 1)]
    while open_ranges:
        low, high = open_ranges.pop()
        counts[low : high + 1] = count(int(distinct[low]))
        counts[high] = count(int(distinct[high]))
        if counts[low] != counts[high] and high - low > 1:
            middle = (low + high) // 2
            open_ranges += [(low, middle), (middle, high)]
    return counts[places]
