"""Finds out whether rows follow each other in time. A random split of those would leak the future into training."""

import re
from itertools import pairwise

import numpy as np

from onnxfit.data import dates, splits
from onnxfit.data.binding import columns_of
from onnxfit.data.lazy import Array
from onnxfit.errors import InvalidSpec
from onnxfit.planning.examples import Examples

_ALWAYS_TIME = re.compile(r"(?i:(.*[_ .-])?(date|datetime|timestamp))|.*[a-z](Date|DateTime|Timestamp)")
_TIME_IF_SORTED = re.compile(r"t|ts|time|year|quarter|month|week|day|period", re.IGNORECASE)
_LATEST, _USABLE_SHARES = 0.2, (0.05, 0.6)
_FEWEST_ROWS, _ROWS_TRIED, _NUMBERS_TRIED = 30, 2000, 2**21
_SMOOTH = 0.7  # the correlation of each row with the next


def time_column(examples: Examples) -> str | None:
    """Find a column of times that would divide the rows usefully. One that they are sorted by is preferred."""
    dataset = examples.dataset
    targets = {name for term in examples.terms for name in columns_of(term.spec.target)}
    numbers = [name for name, column in dataset.columns.items() if column.dtype.kind in "iuf" and column.ndim == 1]
    certain = [*dates.date_columns(dataset), *filter(_ALWAYS_TIME.fullmatch, numbers)]
    certain += [name for name in numbers if dates.holds_numbered_days(dataset.columns[name])]
    unsorted = []
    for name in (*certain, *filter(_TIME_IF_SORTED.fullmatch, numbers)):
        if name in targets:
            continue
        moments = _usable_moments(name, examples)
        if moments is None:
            continue
        if _is_sorted(moments):
            return name
        if name in certain:
            unsorted.append(name)
    return next(iter(unsorted), None)


def moments_of(name: str, examples: Examples) -> Array:
    """Rank the rows by a column of times. Rows of the same moment get the same number."""
    column = examples.dataset.columns[name]
    try:
        values = dates.moments(column, examples.rows) if column.size == len(column) else column[examples.rows]
    except dates.NoDates as why:  # sorting by letters would leak the future
        detail = f"The column {name!r} {why}. `order_by` needs numbers, or dates with their year, such as 2026-01-31."
        raise InvalidSpec(detail) from None
    return splits.numbered(name, values, "order_by")


def is_series(examples: Examples) -> bool:
    """Whether the rows are overlapping windows, or readings that change little from one row to the next."""
    feeds = list(examples.binding.rows.values())
    if examples.is_lazy and any(feed.take(examples.dataset, examples.rows[:1]).ndim > 3 for feed in feeds):
        return False  # images, which lie in the order of their folders
    if examples.are_clips:  # so do they, and their samples recur by chance
        return False
    width = sum(feed.take(examples.dataset, examples.rows[:1]).size for feed in feeds)
    rows = examples.rows[: min(_ROWS_TRIED, max(_FEWEST_ROWS, _NUMBERS_TRIED // max(width, 1)))]
    taken = [feed.take(examples.dataset, rows) for feed in feeds]
    taken = [values for values in taken if values.dtype.kind == "f"]
    if len(rows) < _FEWEST_ROWS or not taken:
        return False
    inputs = np.hstack([values.reshape(len(rows), -1) for values in taken]).astype(np.float64)
    inputs = inputs[np.r_[True, (inputs[1:] != inputs[:-1]).any(axis=1)]]  # copies side by side are no series
    if len(inputs) < _FEWEST_ROWS:
        return False
    return _overlap(inputs) or (_is_smooth(inputs) and not _is_sorted_by_target(examples))


def _usable_moments(name: str, examples: Examples) -> Array | None:
    """Rank the rows by a column, if it holds times whose latest ones make a validation set of a sensible size."""
    try:
        moments = moments_of(name, examples)
    except InvalidSpec:
        return None
    share = len(splits.hold_out_latest(moments, _LATEST)[1]) / len(moments)
    return moments if _USABLE_SHARES[0] <= share <= _USABLE_SHARES[1] else None


def _is_sorted(values: Array) -> bool:
    steps = np.diff(values)
    return bool((steps >= 0).all() or (steps <= 0).all())


def _overlap(inputs: Array) -> bool:
    """Whether most of each row's numbers come again in the next, but in other places."""
    pairs = pairwise(inputs[:_FEWEST_ROWS])
    recurring = np.mean([np.isin(row[row != following], following).sum() / len(row) for row, following in pairs])
    far_apart = zip(inputs[:_FEWEST_ROWS], inputs[::-1], strict=False)
    by_chance = np.mean([np.isin(row[row != other], other).sum() / len(row) for row, other in far_apart])
    return bool(recurring - by_chance >= 0.3)


def _is_smooth(inputs: Array) -> bool:
    """Tell whether most features change little from one row to the next."""
    varying = inputs[:, inputs.std(axis=0) > 0]
    if all(map(_is_sorted, varying.T)):  # a grid of points, as for a curve to fit
        return False
    correlations = 1 - np.square(np.diff(varying, axis=0)).mean(axis=0) / (2 * varying.var(axis=0))
    return bool(np.median(correlations) >= _SMOOTH)


def _is_sorted_by_target(examples: Examples) -> bool:
    """Tell whether the rows are sorted by class or by value. Such a table looks smooth too, but is no series."""
    for term in examples.terms:
        if term.labels_rows and term.target:
            labels = examples.labels(term)
            return int(np.count_nonzero(np.diff(labels))) < len(np.unique(labels))
        if term.target and not term.row_shape:
            return _is_sorted(term.target.take(examples.dataset, examples.rows).reshape(-1))
    return False
