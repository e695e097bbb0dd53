"""Finds a row that holds the totals of the others."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Array
from onnxfit.planning.examples import Examples

_MOST_CELLS, _MOST_COLUMNS = 2**23, 64
_FEWEST_SUMMED = 8
_ROUNDING = 1e-3


@dataclass(frozen=True)
class TotalsRow:
    """A row that holds the totals of the others, with the message that says so."""

    row: int
    column: str  # one of those that it sums up
    value: float
    detail: str

    def is_in(self, examples: Examples) -> bool:
        """Tell whether the row is among these, and was not left out for its gaps."""
        column = examples.dataset.columns.get(self.column)
        return column is not None and bool((column[examples.rows] == self.value).any())


def find_totals(dataset: ColumnDataset) -> TotalsRow | None:
    """Find a row of totals.

    Look through a dataset as it is stored, where such a row's label and gaps have not yet been refused.
    """
    rows = dataset.rows
    columns = list(islice(_number_columns(dataset), min(_MOST_COLUMNS, _MOST_CELLS // rows)))
    summing = [(row, name, values) for name, values in columns if (row := _row_of_sum(values)) is not None]
    if not summing:
        return None
    ((row, count),) = Counter(row for row, _, _ in summing).most_common(1)
    is_last = row == rows - 1
    # Some row may be the sum of one sparse column by accident, but hardly the last one.
    if not is_last and count < max(2, len(columns) / 4):
        return None
    name, value = next((name, float(values[row])) for own_row, name, values in summing if own_row == row)
    fix = "Remove it."
    if is_last:
        fix = f"Remove it, or upload a table with the option max_rows={rows - 1}."
    detail = (
        f"Row {row + 1} is a row of totals. In {count} of {len(columns)} columns of numbers it is the sum of all other "
        f"rows, as {value:.7g} is in {name!r}. {fix}"
    )
    return TotalsRow(row, name, value, detail)


def _number_columns(dataset: ColumnDataset) -> Iterator[tuple[str, Array]]:
    for name, column in dataset.columns.items():
        if not isinstance(column, np.ndarray) or column.dtype.kind not in "fiu":
            continue
        if column.size <= len(column) * _MOST_COLUMNS:
            yield from ((name, values) for values in column.reshape(len(column), -1).T)


def _row_of_sum(values: Array) -> int | None:
    """Find the row whose value is the sum of a column's other values."""
    values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0).clip(-1e300, 1e300)
    row = int(np.abs(values).argmax())
    total = values[row]
    values[row] = 0
    # Each term of a series that doubles is nearly the sum of those before it, but a total stands further out.
    stands_out = abs(total) > 2.5 * np.abs(values).max() and np.count_nonzero(values) >= _FEWEST_SUMMED
    if stands_out and abs(values.sum() - total) <= _ROUNDING * abs(total):
        return row
    return None
