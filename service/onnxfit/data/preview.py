"""A dataset's first rows as they were understood, each column's range, and the sizes of its parts and classes."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from onnxfit.data import boxes
from onnxfit.data.audio import spans
from onnxfit.data.audio.files import AUDIO, ClipFormat
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Column, FileColumn, TextColumn, blocks
from onnxfit.data.parts import Part
from onnxfit.schemas.descriptions import ClassCount, ColumnPreview, Preview

_MOST_VALUES, _MOST_LETTERS, _MOST_DISTINCT = 64, 500, 100
_MOST_CLASSES = 1000
_MOST_CELLS = 100_000
_TEXTS_AT_ONCE = 4096


def preview(dataset: ColumnDataset, rows: int) -> Preview:
    """Describe each column, and show up to `rows` rows. A wide dataset shows fewer."""
    count = min(rows, dataset.rows, max(1, _MOST_CELLS // len(dataset.columns)))
    shown = dataset.as_uploaded
    columns = [
        ColumnPreview(**info.model_dump(), **_range(column))
        for info, column in zip(dataset.describe(), shown.values(), strict=True)
    ]
    first = [{name: cell(column, row) for name, column in shown.items()} for row in range(count)]
    return Preview(columns=columns, rows=first)


def rows_by_part(dataset: ColumnDataset) -> dict[str, int]:
    if dataset.parts is None:
        return {}
    return {Part(code).label: rows for code, rows in enumerate(np.bincount(dataset.parts).tolist()) if rows}


def class_counts(dataset: ColumnDataset) -> dict[str, list[ClassCount]]:
    """Count the classes of a dataset of images or audio, for each column that has any."""
    counted = {}
    for name, column in dataset.columns.items():
        if isinstance(column, FileColumn) and "counts" in column.facts:
            figures = zip(column.facts["classes"], column.facts["rows"], column.facts["counts"], strict=True)
        elif isinstance(column, FileColumn) and column.kind == spans.KIND:
            figures = zip(*spans.census(column), strict=True)
        elif name == "label" and dataset.file_names is not None and column.ndim == 1 and column.dtype.kind in "iU":
            labels = Counter(label for _, block in blocks(column) for label in block.tolist() if label != "")
            names = sorted(labels)
            figures = zip(map(_plain, names), map(labels.get, names), map(labels.get, names), strict=True)
        else:
            continue
        shown = islice(figures, _MOST_CLASSES)
        counted[name] = [ClassCount(name=label, rows=rows, count=count) for label, rows, count in shown]
    return counted


def _range(column: Column) -> dict[str, Any]:
    """The minimum and maximum of a column of numbers, or the distinct values of text if there are few."""
    if isinstance(column, FileColumn) or not column.size:
        return {}
    if column.dtype.kind == "U":
        distinct: set[str] = set()
        for texts in _texts(column):
            distinct.update(texts)
            distinct.discard("")
            if len(distinct) > _MOST_DISTINCT:
                return {}
        return {"distinct": [_plain(text) for text in sorted(distinct)]}
    finite = (block[np.isfinite(block)] for _, block in blocks(column))
    ends = [end.item() for block in finite if block.size for end in (block.min(), block.max())]
    return {"min": min(ends, default=None), "max": max(ends, default=None)}


def _texts(column: Column) -> Iterator[list[str]]:
    if isinstance(column, TextColumn):  # as arrays, one long text would make all rows as wide
        for start in range(0, len(column), _TEXTS_AT_ONCE):
            yield column.texts(np.arange(start, min(start + _TEXTS_AT_ONCE, len(column))))
    else:
        yield from (np.unique(block).tolist() for _, block in blocks(column))


def cell(column: Column, row: int) -> Any:
    """One cell, as JSON can hold it. A row with too many values to read is flattened and cut short."""
    if isinstance(column, FileColumn):
        size = int(column.offsets[row + 1] - column.offsets[row])
        if size and column.kind == boxes.KIND:
            count = len(boxes.unpack(column[row]))
            return f"{count:,} {'box' if count == 1 else 'boxes'}"
        if size and column.kind == spans.KIND:
            return _plain(spans.in_words(spans.unpack(column[row])))
        if size and column.kind == AUDIO.kind:
            return str(ClipFormat.of(column, row))
        return f"{column.kind} of {size:,} bytes" if size else None
    values = np.asarray(column[row])
    if values.size > _MOST_VALUES:
        values = values.reshape(-1)[:_MOST_VALUES]
    return _plain(values.tolist())


def _plain(value: Any) -> Any:
    """Make a value fit for JSON: text is shortened, and NaN, infinity and empty text become None."""
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, str):
        return value[:_MOST_LETTERS].encode(errors="replace").decode() or None
    return value if math.isfinite(value) else None
