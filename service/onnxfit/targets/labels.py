"""Matches a column of labels to a model's classes."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfit.data.casts import check_cast, refuse_first
from onnxfit.data.lazy import Array, Column, blocks
from onnxfit.data.tables.spellings import TRUE_WORDS, are_truth_values
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.interface import Label
from onnxfit.user_text import is_unicode

IGNORED = -100  # the label that a loss skips, as with PyTorch's `ignore_index`
_WHOLE = re.compile(r"[-+]?[0-9]{1,18}")


@dataclass(frozen=True)
class ClassMapping:
    """How the labels in a column correspond to an output's classes."""

    names: list[Label] | None  # in the order of the output, where they are more than 0, 1, 2, …
    in_column: tuple[Any, ...] | None  # as the column spells them; None if it holds their positions
    guessed: bool = False  # nothing named the classes, so they were taken in sorted order


def distinct(values: Column, most: int | None = None) -> Array:
    """Return a column's distinct values, sorted. It stops early once there are more than `most`."""
    seen = np.unique(values[:1])
    for _, block in blocks(values):
        seen = np.union1d(seen, block)
        if most is not None and len(seen) > most:
            break
    return seen


def text_labels(column: str, values: Column) -> list[str]:
    """Return the distinct labels of a text column, sorted."""
    labels: list[str] = distinct(values).tolist()
    if not all(map(is_unicode, labels)):
        raise InvalidSpec(f"The column {column!r} has a label that is not valid Unicode text.")
    return labels


def numeric_labels(column: str, values: Column, taker: str) -> list[int]:
    """Return the distinct labels of a numeric column, sorted and without `IGNORED`.

    `taker` names what needs whole numbers, for the error about any other number.
    """
    check_cast(column, values, np.dtype(np.int64), taker)
    return [int(label) for label in distinct(values) if label != IGNORED]


def match_classes(
    column: str, values: Column, count: int, given: list[Label] | None, own: list[Label] | None
) -> ClassMapping:
    """Match a column's labels to an output's `count` classes.

    `given` is the spec's class list, and `own` the model's.
    """
    # The model's own list may repeat a name, as ImageNet's does for the bird and the machine called crane.
    if given and (len(given) != count or (len(set(map(str, given))) != count and given != own)):
        raise InvalidSpec(f"`classes` must name {count} different classes, as the model's output has that many.")
    names = given or (own if own and len(own) == count else None)
    if values.dtype.kind == "U":
        return _match_text(column, values, count, names)
    present = numeric_labels(column, values, "a class label")
    if not present:
        raise InvalidSpec(f"Every label in the column {column!r} is {IGNORED}, which is ignored.")
    numbers = _as_numbers(names or [], values.dtype.kind == "b")
    # Labels are positions, unless the names are numbers themselves, or spell one of the labels.
    if names and (not isinstance(names[0], str) or not set(present).isdisjoint(numbers)):
        _refuse_unknown(column, values, [*numbers, IGNORED], f"is not among the model's classes, {listed(names)}")
        are_positions = numbers == list(range(count))
        return ClassMapping(names, None if are_positions else tuple(numbers))
    if not names and len(present) == count and present != list(range(count)):
        return ClassMapping(list(present), tuple(present), guessed=True)
    why = f"is not a class of this model, whose output has the classes 0 to {count - 1}. `classes` can name others"
    _refuse_unknown(column, values, [*range(count), IGNORED], why)
    return ClassMapping(names, None)


def _match_text(column: str, values: Column, count: int, names: list[Label] | None) -> ClassMapping:
    if names:
        spelled = [str(name) for name in names]
        why = f"is not among the model's classes, {listed(names)}. `classes` can name them anew"
        _refuse_unknown(column, values, spelled, why)
        return ClassMapping(names, tuple(spelled))
    present = text_labels(column, values)
    if len(present) != count:
        raise InvalidSpec(
            f"The column {column!r} has {len(present)} classes ({listed(present)}), but the model's output has "
            f"{count} and the model does not name them. List all {count} in `classes`, in the output's order.",
            "unknown_class",
        )
    if set(present) == {str(position) for position in range(count)}:
        return ClassMapping(None, tuple(sorted(present, key=int)))
    return ClassMapping(list(present), tuple(present), guessed=True)


def _as_numbers(names: list[Label], for_truth_values: bool) -> list[int]:
    """Return the numeric label that each name spells. A name that spells none gets a number that no label has."""
    if for_truth_values and are_truth_values({str(name).lower() for name in names}):
        truths = [int(str(name).lower() in TRUE_WORDS) for name in names]
        if len(set(truths)) == len(truths):
            return truths
    return [int(name) if _WHOLE.fullmatch(str(name)) else -(2**62) - at for at, name in enumerate(names)]


def _refuse_unknown(column: str, values: Column, known: list[Any], why: str) -> None:
    refuse_first(column, values, lambda block: ~np.isin(block, known), why, "unknown_class")
