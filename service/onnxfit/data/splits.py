"""Chooses the rows to hold out for validation."""

from datetime import UTC, datetime

import numpy as np

from onnxfit.data.casts import refuse_first
from onnxfit.data.lazy import Array
from onnxfit.errors import InvalidSpec

Split = tuple[Array, Array]  # the rows to train on and those to validate on, each in order


def hold_out(rows: int, fraction: float, seed: int, classes: Array | None = None) -> Split:
    """Every class gives up its share."""
    order = np.random.default_rng([seed, 1]).permutation(rows)
    if classes is not None:
        order = order[np.argsort(_place_within_class(classes[order]), kind="stable")]
    count = _count(rows, fraction)
    return np.sort(order[count:]), np.sort(order[:count])


def hold_out_groups(name: str, values: Array, fraction: float, seed: int) -> Split:
    """Whole groups, as near to the fraction as their sizes allow."""
    index, sizes = _distinct(name, values, "group_by")
    order = np.random.default_rng([seed, 1]).permutation(len(sizes))
    left = _count(len(values), fraction)
    held: list[int] = []
    for group in order.tolist():
        if sizes[group] < 2 * left and len(held) < len(sizes) - 1:
            held.append(group)
            left -= sizes[group]
    return _split(np.isin(index, held or [sizes.argmin()]))


def hold_out_latest(name: str, values: Array, fraction: float) -> Split:
    """Rows of the same moment stay together."""
    index, sizes = _distinct(name, _moments(name, values) if values.dtype.kind == "U" else values, "order_by")
    later = sizes[::-1].cumsum()[:-1]
    moments_held = 1 + np.abs(later - _count(len(values), fraction)).argmin()
    return _split(index >= len(sizes) - moments_held)


def _count(rows: int, fraction: float) -> int:
    if rows < 2:
        raise InvalidSpec("`validation.fraction` needs a dataset of at least 2 rows.")
    return min(max(1, round(rows * fraction)), rows - 1)


def _split(held: Array) -> Split:
    return np.flatnonzero(~held), np.flatnonzero(held)


def _distinct(name: str, values: Array, field: str) -> tuple[Array, Array]:
    """For each row, the place of its value among all values; and how many rows have each."""
    if values.size != len(values):
        raise InvalidSpec(f"`validation.{field}` needs one value for each row, but {name!r} has {values[0].size}.")
    if values.dtype.kind == "f":
        refuse_first(name, values, np.isnan, f"is a missing value, which `{field}` cannot place", "missing_values")
    _, index, sizes = np.unique(values.reshape(-1), return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise InvalidSpec(f"`validation.{field}` cannot split by the column {name!r}, which has a single value.")
    return index, sizes


def _moments(name: str, values: Array) -> Array:
    """Text in any other form would sort by its letters, and leak the future into training."""
    texts, index = np.unique(values, return_inverse=True)
    moments = []
    for text in texts.tolist():
        try:
            moment = datetime.fromisoformat(f"{text}-01" if len(text) == len("2026-01") else text)
        except ValueError:
            why = f"The column {name!r} holds {text!r}, but `order_by` needs numbers or ISO dates, such as 2026-01-31."
            raise InvalidSpec(why) from None
        moments.append(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
    return np.array(moments)[index]


def _place_within_class(classes: Array) -> Array:
    """From 0 to 1, evenly spaced within each class. A class's last row comes last of all, so that it still trains."""
    _, index, sizes = np.unique(classes, return_inverse=True, return_counts=True)
    rank = np.empty(len(classes))
    rank[np.argsort(index, kind="stable")] = np.arange(len(classes)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return np.where(rank == sizes[index] - 1, 1.0, (rank + 0.5) / sizes[index])
