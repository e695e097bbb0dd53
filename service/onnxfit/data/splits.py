"""Chooses the rows to hold out for validation, once or for each fold."""

import numpy as np

from onnxfit.data.casts import refuse_first
from onnxfit.data.lazy import Array
from onnxfit.errors import InvalidSpec
from onnxfit.random_streams import Stream, generator

Split = tuple[Array, Array]  # the rows to train on and those to validate on, each in order
_LATEST_SHARE = 0.4  # of a series, which its folds divide among them


def hold_out(units: Array, fraction: float, seed: int, classes: Array | None = None) -> Split:
    """Hold out random rows, stratified by `classes` if given. Rows with the same number in `units` stay together."""
    order = _shuffled(units, seed)
    if classes is not None:
        order = order[np.argsort(_place_within_class(classes[order]), kind="stable")]
    return _split(np.isin(units, units[order[: _count(len(order), fraction)]], kind="table"))


def hold_out_groups(groups: Array, fraction: float, seed: int) -> Split:
    """Hold out whole groups, as near to the fraction as their sizes allow. `groups` numbers them from 0."""
    sizes = np.bincount(groups)
    order = generator(seed, Stream.VALIDATION_SPLIT).permutation(len(sizes))
    left = _count(len(groups), fraction)
    held: list[int] = []
    for group in order.tolist():
        # A group is taken if that brings the count nearer to its target, and leaves a group to train on.
        if sizes[group] < 2 * left and len(held) < len(sizes) - 1:
            held.append(group)
            left -= sizes[group]
    return _split(np.isin(groups, held or [sizes.argmin()]))


def hold_out_latest(moments: Array, fraction: float) -> Split:
    """Hold out the latest rows. `moments` ranks them in time from 0, and rows of one moment stay together."""
    return _split(moments >= _first_held(moments, fraction))


def folds(units: Array, count: int, seed: int, classes: Array | None = None) -> list[Split]:
    """Make random folds that hold out each row once, stratified by `classes` if given. Units stay together."""
    order = _shuffled(units, seed)
    if len(order) < count:
        raise InvalidSpec(f"`validation.folds` is {count}, but the data has only {len(order)} distinct rows or groups.")
    if classes is not None:
        order = order[np.argsort(classes[order], kind="stable")]
    return [_split(np.isin(units, units[order[fold::count]])) for fold in range(count)]


def folds_in_time(moments: Array, count: int) -> list[Split]:
    """Make folds that each train on the past and hold out what follows it, the latest fold first.

    There are fewer than `count` if the rows have too few distinct moments.
    """
    firsts = {_first_held(moments, _LATEST_SHARE * (fold + 1) / count) for fold in range(count)}
    splits = []
    end = moments.max() + 1
    for first in sorted(firsts, reverse=True):
        splits.append((np.flatnonzero(moments < first), np.flatnonzero((first <= moments) & (moments < end))))
        end = first
    return splits


def numbered(name: str, values: Array, field: str) -> Array:
    """Rank each row's value among the column's distinct values, from 0. `field` is the spec's, for messages."""
    if values.size != len(values):
        raise InvalidSpec(f"`validation.{field}` needs one value for each row, but {name!r} has {values[0].size}.")
    if values.dtype.kind == "f":
        refuse_first(name, values, np.isnan, f"is a missing value, which `{field}` cannot place", "missing_values")
    distinct, places = np.unique(values.reshape(-1), return_inverse=True)
    if len(distinct) < 2:
        raise InvalidSpec(f"`validation.{field}` cannot split by the column {name!r}, which has a single value.")
    return places


def _shuffled(units: Array, seed: int) -> Array:
    """The first row of each unit, in random order. Units are numbered from 0."""
    firsts = np.full(units.max() + 1, len(units))
    np.minimum.at(firsts, units, np.arange(len(units)))
    firsts = np.sort(firsts[firsts < len(units)])
    return firsts[generator(seed, Stream.VALIDATION_SPLIT).permutation(len(firsts))]


def _first_held(moments: Array, fraction: float) -> int:
    """The earliest moment to hold out, so that the held-out share comes nearest to `fraction`."""
    count = _count(len(moments), fraction)
    sizes = np.bincount(moments)
    later = sizes[::-1].cumsum()[:-1]
    return len(sizes) - 1 - int(np.abs(later - count).argmin())


def _count(rows: int, fraction: float) -> int:
    """How many rows to hold out: at least one, and never all."""
    if rows < 2:
        raise InvalidSpec("`validation.fraction` needs a dataset of at least 2 rows that differ.")
    return min(max(1, round(rows * fraction)), rows - 1)


def _split(held: Array) -> Split:
    return np.flatnonzero(~held), np.flatnonzero(held)


def _place_within_class(classes: Array) -> Array:
    """Spread each class's rows evenly from 0 to 1, so that sorting by the result interleaves the classes.

    A class's last row gets 1, which comes last of all, so that every class keeps a row to train on.
    """
    _, index, sizes = np.unique(classes, return_inverse=True, return_counts=True)
    rank = np.empty(len(classes))
    rank[np.argsort(index, kind="stable")] = np.arange(len(classes)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return np.where(rank == sizes[index] - 1, 1.0, (rank + 0.5) / sizes[index])
