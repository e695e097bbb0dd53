"""Chooses among a dataset's own parts: which trains, which validates, and which an evaluation measures."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np

from onnxfit.data.columns import open_dataset
from onnxfit.data.lazy import Array, RowSubset
from onnxfit.data.parts import Part
from onnxfit.errors import InvalidSpec, listed
from onnxfit.planning.examples import Examples
from onnxfit.spec.base import PartName, Parts


@dataclass(frozen=True)
class OwnParts:
    """A dataset's examples, with the part of each. In a dataset with no parts, all rows count as `train`."""

    examples: Examples
    parts: Array | None  # for each of the examples

    @classmethod
    def of(cls, examples: Examples, file: Path, first_row: int = 0) -> "OwnParts":
        """Look up the parts in the stored dataset, whose rows begin at `first_row` of the one that the job reads."""
        parts = open_dataset(file).parts
        if parts is None:
            return cls(examples, None)
        rows = examples.rows
        column = next(iter(examples.dataset.columns.values()))
        if isinstance(column, RowSubset):  # rows with missing values were dropped
            rows = column.rows[rows]
        return cls(examples, parts[rows - first_row])

    @property
    def names(self) -> list[PartName]:
        """The parts that have any rows. It is empty for a dataset with no parts."""
        codes = [] if self.parts is None else np.unique(self.parts).tolist()
        return [cast(PartName, Part(code).label) for code in codes]

    def first_of(self, *wanted: PartName) -> PartName | None:
        """The first of these parts that the dataset has."""
        return next((name for name in wanted if name in self.names), None)

    def only(self, given: Parts | None, field: str) -> Examples:
        """The examples of these parts, or all if none is `given`. `field` is the spec's, for messages."""
        wanted = names_in(given)
        if not wanted or (self.parts is None and wanted == ["train"]):
            return self.examples
        if self.parts is None or not set(wanted) <= set(self.names):
            has = f"the parts {listed(self.names)}" if self.names else "no parts"
            raise InvalidSpec(f"`{field}` is {listed(wanted)}, but the dataset has {has}.", "unknown_part")
        is_wanted = np.isin(self.parts, [Part[name.upper()] for name in wanted])
        return replace(self.examples, rows=self.examples.rows[is_wanted])

    def to_train_on(self, given: Parts | None) -> Parts | None:
        """Settle a job's `part`."""
        if "test" in names_in(given):
            raise InvalidSpec(
                "A job never trains on a dataset's test part, so `part` cannot be 'test'.", "unknown_part"
            )
        if given is None and self.names:
            return "train"
        return given


def names_in(parts: Parts | None) -> list[PartName]:
    return [parts] if isinstance(parts, str) else list(parts or ())
