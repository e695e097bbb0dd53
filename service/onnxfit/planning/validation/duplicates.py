"""Finds rows that are copies of each other. A copy on each side of a split would reward memorising."""

import math

import numpy as np

from onnxfit.data.hashing import mixed, row_hashes
from onnxfit.data.lazy import Array
from onnxfit.planning.examples import Examples
from onnxfit.planning.inputs.kinds.base import UNITS

_ROWS_SAMPLED, _WIDEST_SAMPLED = 2000, 1024
_TWINS_BY_CHANCE = 0.5  # that a row may be expected to have, before equal rows are taken for coincidence
_FEWEST_UNITS = 10  # of a kind's own. So few prompts or anchors will be met again, and could not be split.
_LONGEST_NAME = 24  # characters, on average. Longer texts are no categories.


def units_of(examples: Examples) -> Array:
    """Give each row a number that only its copies share. Copies have the same inputs, whatever their targets.

    A column kind may know better, as when the inputs have the answers in them.
    """
    if UNITS in examples.dataset.columns:
        asked, units = np.unique(examples.dataset.columns[UNITS][examples.rows], return_inverse=True)
        if len(asked) >= _FEWEST_UNITS:
            return units
    hashes = np.zeros(examples.dataset.rows, np.uint64)
    for name in dict.fromkeys(name for names in examples.binding.columns().values() for name in names):
        hashes = mixed(hashes + row_hashes(examples.dataset.columns[name]))
    distinct, units = np.unique(hashes[examples.rows], return_inverse=True)
    if len(distinct) < len(units) and _repeat_by_chance(examples, hashes, len(distinct)):
        return np.arange(len(units))
    return units


def _repeat_by_chance(examples: Examples, hashes: Array, distinct: int) -> bool:
    """Whether the inputs have so few values, as ids and categories do, that equal rows are separate observations.

    The model will meet those very inputs again, so holding all of one kind out would misjudge it.
    """
    sample = examples.sample(_ROWS_SAMPLED, 0)
    feeds = examples.binding.rows.values()
    if sum(feed.take(sample.dataset, sample.rows[:1]).size for feed in feeds) > _WIDEST_SAMPLED:
        return False
    chance_of_a_match = 1.0
    distinct_in_sample = len(np.unique(hashes[sample.rows]))
    for feed in feeds:
        for values in feed.take(sample.dataset, sample.rows).reshape(len(sample.rows), -1).T:
            shares = np.unique(values, return_counts=True)[1] / len(values)
            # A value that tells all rows apart would explain any copies as chance, so it is judged by its kind.
            if len(shares) >= distinct_in_sample and not _are_categories(values):
                return False
            chance_of_a_match *= math.fsum(shares**2)
    return distinct * chance_of_a_match >= _TWINS_BY_CHANCE


def _are_categories(values: Array) -> bool:
    """Tell whether values may be categories: whole numbers and short names may, measurements and sentences not."""
    if values.dtype.kind in "OU":
        return bool(np.mean([len(text) for text in values.tolist()]) <= _LONGEST_NAME)
    return values.dtype.kind != "f" or np.array_equal(values, values.round(), equal_nan=True)
