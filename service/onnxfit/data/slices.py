"""Slices of a column's rows, as columns of their own: `data[-1]` is each row's last value, and `data[:-1]` the rest."""

import re
from collections.abc import Iterable

import numpy as np

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Array, LazyColumn, rows_with_nan
from onnxfit.errors import InvalidSpec

_SLICE = re.compile(r"(?P<column>.+)\[(?:(?P<index>-?\d{1,9})|(?P<start>-?\d{1,9})?:(?P<stop>-?\d{1,9})?)\]")


class _SlicedColumn(LazyColumn):
    def __init__(self, source: Array, key: int | slice) -> None:
        self.view = source[:, key]
        self.dtype, self.shape = source.dtype, self.view.shape

    def take(self, rows: Array, axis: int = 0) -> Array:
        return self.view[rows]  # NumPy's `take` would first copy the whole view

    def missing(self) -> Array:
        return rows_with_nan(self)


def with_slices(dataset: ColumnDataset, names: Iterable[str]) -> ColumnDataset:
    """Return the dataset with an extra column for each of `names` that is a slice, such as `data[:-1]`."""
    columns = dict(dataset.columns)
    for name in names:
        match = _SLICE.fullmatch(name)
        if name in columns or not match:
            continue
        source = columns.get(match["column"])
        if not isinstance(source, np.ndarray):
            continue
        index, start, stop = (None if match[part] is None else int(match[part]) for part in ("index", "start", "stop"))
        width = source.shape[1] if source.ndim > 1 else 0
        key: int | slice
        if index is None:
            key = slice(start, stop)
            picks_values = bool(range(width)[key])
        else:
            key = index
            picks_values = -width <= index < width
        if not picks_values:
            raise InvalidSpec(f"{name!r} picks nothing from rows of shape {list(source.shape[1:])}.", "unknown_column")
        columns[name] = _SlicedColumn(source, key)
    return ColumnDataset(columns, dataset.as_typed)
