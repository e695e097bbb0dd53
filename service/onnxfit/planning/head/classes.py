"""Reads a new head's classes from the spec and the target."""

from dataclasses import dataclass

import numpy as np

from onnxfit.data.columns import ColumnDataset
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.interface import Label
from onnxfit.planning.clips.span_labels import holds_spans, span_classes
from onnxfit.spec import Head
from onnxfit.targets.labels import numeric_labels, text_labels
from onnxfit.targets.masks import mask_classes
from onnxfit.targets.output_and_target import squeezed


@dataclass(frozen=True)
class HeadTarget:
    """The columns that hold a new head's labels."""

    dataset: ColumnDataset
    columns: list[str]
    steps: int = 1  # of a streaming model, each of which has all the positions of a call

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row's target, without axes of size 1."""
        return squeezed(self.dataset.row_shape(self.columns))

    @property
    def mask_classes(self) -> list[Label] | None:
        """The classes of a column of mask files. None for any other target."""
        return mask_classes(self.dataset.columns[self.columns[0]])

    def holds_labels_at(self, positions: tuple[int, ...]) -> bool:
        """Tell whether the target is one column with a label for each of these positions in a row."""
        if holds_spans(self.dataset.columns[self.columns[0]]):  # they become a label for each frame
            return len(squeezed((self.steps, *positions))) == 1
        if self.steps > 1:  # the calls' frames may be joined, and the last chunk cut short
            return len(self.columns) == 1 and len(self.shape) in (1, len(squeezed((self.steps, *positions))))
        return len(self.columns) == 1 and self.shape == squeezed(positions)

    def fits(self, positions: tuple[int, ...]) -> bool:
        """Tell whether the target has a label for each position, or for a whole row a number for each class."""
        return self.holds_labels_at(positions) or (not squeezed(positions) and len(self.shape) == 1)


def choose_classes(target: HeadTarget, positions: tuple[int, ...], given: list[Label] | int | None) -> list[Label]:
    """Settle a head's classes from those that are `given`, as a list or a count, and those in the target.

    `positions` is the shape over which each row has labels, such as its tokens or its pixels.
    """
    if not target.fits(positions):
        scored = "each row"
        if squeezed(positions):
            scored = f"each of a row's {list(positions)} positions"
        raise InvalidSpec(
            f"The head gives scores for {scored}, but the target {listed(target.columns)} has rows of shape "
            f"{list(target.shape)}. Give another `target`, or another `head.kind` or `head.pooling`.",
            "shape_mismatch",
        )
    has_labels = target.holds_labels_at(positions)
    in_target = _labels(target) if has_labels else _indicated(target)
    if given is None and len(in_target) < 2:
        raise _single_class(f"The column {target.columns[0]!r} has only the label {listed(in_target)}")
    if given is None:
        return in_target
    count = given if isinstance(given, int) else len(given)
    if isinstance(given, list):
        check_all_differ(given)
    if isinstance(given, list) and (has_labels or count == len(in_target)):
        return given
    if count == len(in_target):
        return in_target
    if has_labels and all(isinstance(label, int) and 0 <= label < count for label in in_target):
        return list(range(count))
    raise InvalidSpec(
        f"The head is to have {count} classes, but the target has {len(in_target)}: {listed(in_target)}. List the "
        "classes in `head.classes`, or leave it out.",
        "unknown_class",
    )


def check_all_differ(classes: list[Label]) -> None:
    if len(set(map(str, classes))) < len(classes):
        raise InvalidSpec(f"The head's classes must all differ, but they are {listed(classes, 30)}.")


def numbered_classes(head: Head, classes: list[Label], count: int) -> list[Label] | None:
    """Number a model's `count` unnamed classes from 0, if the spec says so or the new `classes` go on from those."""
    numbers: list[Label] = list(range(count))
    is_numbered = head.numbered
    if is_numbered is None:
        is_numbered = set(map(str, numbers)) < set(map(str, classes))
    return numbers if is_numbered else None


def _labels(target: HeadTarget) -> list[Label]:
    """List the distinct labels of a target column, in sorted order."""
    column = target.columns[0]
    values = target.dataset.columns[column]
    labels: list[Label]
    if holds_spans(values):
        labels = span_classes(values)
    elif values.dtype.kind == "U":
        labels = list(text_labels(column, values))
        if set(labels) == set(map(str, range(len(labels)))):
            labels.sort(key=int)
    else:
        labels = list(numeric_labels(column, values, "a class label of the new head"))
    return labels


def _indicated(target: HeadTarget) -> list[Label]:
    """List the classes of a target that has a probability for each: the columns' names, or else their positions."""
    columns = [target.dataset.columns[name][:] for name in target.columns]
    if any(column.dtype.kind == "U" or column.min() < 0 or column.max() > 1 for column in columns):
        raise InvalidSpec(
            f"The target {listed(target.columns)} has {target.shape[0]} values in a row, so for a head each must be "
            "a class's probability, from 0 to 1.",
            "bad_target",
        )
    if all(np.array_equal(column.min(axis=0), column.max(axis=0)) for column in columns):
        raise _single_class(f"Every row of the target {listed(target.columns)} is the same")
    if len(columns) == target.shape[0]:
        return list(target.columns)
    return list(range(target.shape[0]))


def _single_class(fact: str) -> InvalidSpec:
    return InvalidSpec(f"{fact}. A head needs rows of at least two classes to learn from.", "single_class")
