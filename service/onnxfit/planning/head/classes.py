"""Reads a new head's classes from the spec and the target."""

from dataclasses import dataclass

import numpy as np

from onnxfit.data.columns import ColumnDataset
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.interface import Label
from onnxfit.targets.labels import numeric_labels, text_labels
from onnxfit.targets.output_and_target import squeezed


@dataclass(frozen=True)
class Target:
    dataset: ColumnDataset
    columns: list[str]

    @property
    def shape(self) -> tuple[int, ...]:
        """A row's, without axes of size 1."""
        return squeezed(self.dataset.row_shape(self.columns))

    def holds_labels_at(self, positions: tuple[int, ...]) -> bool:
        return len(self.columns) == 1 and self.shape == squeezed(positions)

    def fits(self, positions: tuple[int, ...]) -> bool:
        """Whether it has a label for each position of a row; or, for a whole row, a number for each class."""
        return self.holds_labels_at(positions) or (not squeezed(positions) and len(self.shape) == 1)


def choose_classes(target: Target, positions: tuple[int, ...], given: list[Label] | int | None) -> list[Label]:
    if not target.fits(positions):
        each = f"each of a row's {list(positions)} positions" if squeezed(positions) else "each row"
        raise InvalidSpec(
            f"The head gives scores for {each}, but the target {listed(target.columns)} has rows of shape "
            f"{list(target.shape)}. Give another `target`, or another `head.kind` or `head.pooling`.",
            "shape_mismatch",
        )
    has_labels = target.holds_labels_at(positions)
    found = _labels(target) if has_labels else _indicated(target)
    if given is None and len(found) < 2:
        raise _single_class(f"The column {target.columns[0]!r} has only the label {listed(found)}")
    if given is None:
        return found
    count = given if isinstance(given, int) else len(given)
    if isinstance(given, list) and len(set(map(str, given))) < count:
        raise InvalidSpec(f"The head's classes must all differ, but they are {listed(given, 30)}.")
    if isinstance(given, list) and (has_labels or count == len(found)):
        return given
    if count == len(found):
        return found
    if has_labels and all(isinstance(label, int) and 0 <= label < count for label in found):
        return list(range(count))
    raise InvalidSpec(
        f"The head is to have {count} classes, but the target has {len(found)}: {listed(found)}. List the classes in "
        "`head.classes`, or leave it out.",
        "unknown_class",
    )


def _labels(target: Target) -> list[Label]:
    column = target.columns[0]
    values = target.dataset.columns[column]
    found: list[Label]
    if values.dtype.kind == "U":
        found = list(text_labels(column, values))
        if set(found) == set(map(str, range(len(found)))):
            found.sort(key=int)
    else:
        found = list(numeric_labels(column, values, "a class label of the new head"))
    return found


def _indicated(target: Target) -> list[Label]:
    columns = [target.dataset.columns[name][:] for name in target.columns]
    if any(each.dtype.kind == "U" or each.min() < 0 or each.max() > 1 for each in columns):
        raise InvalidSpec(
            f"The target {listed(target.columns)} has {target.shape[0]} values in a row, so for a head each must be "
            "a class's probability, from 0 to 1.",
            "bad_target",
        )
    if all(np.array_equal(each.min(axis=0), each.max(axis=0)) for each in columns):
        raise _single_class(f"Every row of the target {listed(target.columns)} is the same")
    return list(target.columns) if len(columns) == target.shape[0] else list(range(target.shape[0]))


def _single_class(fact: str) -> InvalidSpec:
    return InvalidSpec(f"{fact}. A head needs rows of at least two classes to learn from.", "single_class")
