"""Joins columns of files. Boxes and masks count through a list of classes, which each column has its own of."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from onnxfit.data import boxes, masks
from onnxfit.data.columns import Bytes, RaggedSource
from onnxfit.data.lazy import Array, FileColumn, common_shape
from onnxfit.errors import InvalidDataset, listed

Name = str | int


def joined_files(name: str, columns: Sequence[FileColumn]) -> RaggedSource:
    """Put the rows of these columns, which are all of one kind, after each other. Classes are matched by name."""
    facts: dict[str, Any] = columns[0].facts | {"shape": common_shape(columns)}
    places: list[Array | None] = [None] * len(columns)
    if all("classes" in column.facts for column in columns):
        places = _with_common_classes(facts, name, columns)
    sizes: list[Array] = []
    content: list[Bytes] = []
    for column, own in zip(columns, places, strict=True):
        if own is None:
            sizes.append(np.diff(column.offsets))
            content.append(column.content.data)
        else:
            cells = list(_renumbered(column, own))
            sizes.append(np.array(list(map(len, cells)), np.int64))
            content += cells
    return RaggedSource(name, columns[0].kind, np.cumsum(np.concatenate([[0], *sizes])), content, facts)


def _with_common_classes(facts: dict[str, Any], name: str, columns: Sequence[FileColumn]) -> list[Array | None]:
    """Add the classes of all columns to `facts`. Returns each column's new class numbers, or None if they stay."""
    lists: list[list[Name]] = [column.facts["classes"] for column in columns]
    if columns[0].kind == masks.KIND:
        named = next((classes for classes in lists if isinstance(classes[0], str)), lists[0])
        lists = [masks.classes_beside(column.facts, named) for column in columns]
    if len({isinstance(classes[0], str) for classes in lists}) > 1:
        named, numbered = (next(each for each in lists if isinstance(each[0], kind)) for kind in (str, int))
        raise InvalidDataset(
            f"Column {name!r} has the classes {listed(named, 5)} in one dataset, but {listed(numbered, 5)} in another. "
            "Give both the same list of classes.",
            "files_differ",
        )
    if all(classes == lists[0] for classes in lists):
        common = lists[0]
    elif isinstance(lists[0][0], str):
        common = list(dict.fromkeys(each for classes in lists for each in classes))
        facts.pop("values", None)
    else:
        # A mask of two values is stored as 0 and 1, so only what was uploaded tells which classes those are.
        lists = [column.facts.get("values", column.facts["classes"]) for column in columns]
        common = _common_numbers(facts, columns, lists)
    if columns[0].kind == masks.KIND and len(common) > masks.MOST_CLASSES:
        raise InvalidDataset(f"Together, the masks have more than {masks.MOST_CLASSES} classes.", "files_differ")

    numbers = {each: number for number, each in enumerate(common)}
    places = [np.array([numbers.get(each, masks.IGNORED) for each in classes]) for classes in lists]
    facts["classes"] = common
    for key in ("rows", "counts"):
        totals = np.zeros(max(len(common), masks.IGNORED + 1), np.int64)
        for column, own in zip(columns, places, strict=True):
            np.add.at(totals, own, column.facts.get(key, 0))
        facts[key] = totals[: len(common)].tolist()
    if columns[0].kind == boxes.KIND:
        facts["most"] = max(column.facts["most"] for column in columns)
    return [None if np.array_equal(own, np.arange(len(own))) else own for own in places]


def _common_numbers(facts: dict[str, Any], columns: Sequence[FileColumn], lists: list[list[Name]]) -> list[Name]:
    """Join classes that have no names: class numbers, among which 255 is ignored, or else grey levels."""
    values = sorted({int(each) for classes in lists for each in classes})
    if all("values" in column.facts for column in columns):
        facts["values"] = values
        return [*values]
    facts.pop("values", None)
    if columns[0].kind == masks.KIND:
        values = [value for value in values if value != masks.IGNORED]
    return [*range(values[-1] + 1)]


def _renumbered(column: FileColumn, places: Array) -> Iterator[bytes]:
    for row in range(len(column)):
        content = column[row]
        if not content:
            yield content
        elif column.kind == boxes.KIND:
            objects = boxes.unpack(content).copy()
            objects["label"] = places[objects["label"]]
            yield boxes.pack(objects)
        else:
            table = np.full(256, masks.IGNORED, np.uint8)
            table[: len(places)] = places
            yield masks.pack(table[masks.unpack(content)])
