"""Lists the sets of a long table's columns that a forecaster's input may be meant to take."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxfit.data.binding import column_like
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Array
from onnxfit.data.windows.runs import Runs

_STEPS_SAMPLED = 2**16
_ROLE_IN_A_NAME = re.compile(r"^(past|future|static|known|x)_|_(past|future|history|seq|input)$", re.IGNORECASE)


@dataclass(frozen=True)
class Features:
    """The columns that may feed a model unasked. The lists keep the table's order, but for the targets'."""

    table: ColumnDataset
    runs: Runs
    usable: list[str]  # all but dates, the series, the first of `order_by`, and those that the spec puts aside
    targets: list[str]
    ignored: frozenset[str]
    parts_of_the_time: list[str]  # the rest of `order_by`, such as the hour

    def named_like(self, input_name: str) -> str | None:
        """The column that an input is called after, as `past_sales` is after `sales`."""
        name = column_like(self.table, input_name) or column_like(self.table, _ROLE_IN_A_NAME.sub("", input_name))
        return None if name in self.ignored else name

    def of_the_past(self, taken: set[str]) -> Iterator[list[str]]:
        """The sets for a model's main input, the likeliest first. Its other inputs have `taken` some columns."""
        for columns in self._with_fewer(self.usable):
            # A model that predicts all of its columns takes them in the same order.
            yield self.targets if set(columns) == set(self.targets) else columns
        yield _without(self.targets, set(self.ignored))
        yield from self._with_fewer(_without(self.usable, self._static))
        yield from self._with_fewer(_without(self.usable, taken.difference(self.targets)))
        yield from self._with_fewer(_without(self.usable, set(self.targets)))

    def beside_the_target(self, taken: set[str]) -> Iterator[list[str]]:
        """The sets for a further input, which never have a target in them."""
        others = _without(self.usable, set(self.targets))
        for columns in (_without(others, self._static), others):
            yield from self._with_fewer(_without(columns, taken))
            yield from self._with_fewer(columns)

    def static(self) -> Iterator[list[str]]:
        """The set for an input that has no steps."""
        yield [name for name in self.usable if name in self._static and name not in self.targets]

    def _with_fewer(self, columns: list[str]) -> Iterator[list[str]]:
        """Yield the columns, and then without those that a model is often not given: text, row numbers and times."""
        yield columns
        numbers = [name for name in columns if self.table.columns[name].dtype.kind != "U"]
        yield numbers
        yield _without(numbers, self._counters)
        yield _without(numbers, set(self.parts_of_the_time))
        yield _without(numbers, self._counters.union(self.parts_of_the_time))

    @cached_property
    def _static(self) -> set[str]:
        """The columns that have one value for each series."""
        return {name for name in self.usable if np.array_equal(*self._neighbours(name))}

    @cached_property
    def _counters(self) -> set[str]:
        """The columns that number the rows."""
        numbers = (
            name for name in _without(self.usable, set(self.targets)) if self.table.columns[name].dtype.kind in "iuf"
        )
        steps = {name: np.subtract(*self._neighbours(name), dtype=np.float64) for name in numbers}
        return {name for name, each in steps.items() if len(each) and abs(each[0]) >= 1 and (each == each[0]).all()}

    def _neighbours(self, name: str) -> tuple[Array, Array]:
        """A sample of a column's values, and those one step later."""
        runs, column = self.runs, self.table.columns[name]
        places = np.unique(np.linspace(0, len(runs.order) - 1, _STEPS_SAMPLED).astype(np.int64))
        run = (np.searchsorted(runs.starts, places, "right") - 1).clip(0)
        places = places[(runs.starts[run] <= places) & (places + 1 < runs.starts[run] + runs.lengths[run])]
        return column[runs.order[places]], column[runs.order[places + 1]]


def _without(columns: list[str], left_out: set[str]) -> list[str]:
    return [name for name in columns if name not in left_out]
