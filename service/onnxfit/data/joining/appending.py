"""Writes one dataset's rows after another's, as one dataset with the first one's columns."""

from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from onnxfit.data.binding import column_like
from onnxfit.data.columns import ColumnDataset, ColumnSource, RaggedSource, write_dataset
from onnxfit.data.joining.classes import joined_files
from onnxfit.data.lazy import Column, FileColumn, Ragged, RowSubset, TextColumn, blocks


def write_appended(path: Path, first: ColumnDataset, second: ColumnDataset) -> frozenset[str]:
    """Write the rows of `first` and then those of `second`, with the columns of `first`.

    Returns the columns that `second` lacks, or has another kind of value in. Its rows get a filler there.
    """
    sources, lacking = [], set()
    for name, column in first.columns.items():
        other_name = column_like(second, name) or ""
        other = _counterpart(column, second, other_name)
        if other is None:
            lacking.add(name)
            other = RowSubset(column, np.zeros(second.rows, np.int64))
        sources.append(_concatenated(name, column, other))
        typed = [first.as_typed.get(name, column), second.as_typed.get(other_name, other)]
        keeps_text = name in first.as_typed or other_name in second.as_typed
        if keeps_text and all(isinstance(each, TextColumn) for each in typed):
            sources.append(_concatenated(name, typed[0], typed[1], {"as_typed": True}))
    write_dataset(path, sources)
    return frozenset(lacking)


def _counterpart(column: Column, dataset: ColumnDataset, name: str) -> Column | None:
    """Find the dataset's column of that name, if it holds the same kind of values as `column`."""
    for other in (dataset.columns.get(name), dataset.as_typed.get(name)):
        if other is None or type(other) is not type(column) or other.size // len(other) != column.size // len(column):
            continue
        if isinstance(other, FileColumn) and isinstance(column, FileColumn) and other.kind != column.kind:
            continue
        if (other.dtype.kind == "U") == (column.dtype.kind == "U"):
            return other
    return None


def _concatenated(
    name: str, first: Column, second: Column, facts: dict[str, Any] | None = None
) -> ColumnSource | RaggedSource:
    if not isinstance(first, Ragged):
        dtype = np.promote_types(first.dtype, second.dtype)
        shape = (len(first) + len(second), *first.shape[1:])
        parts = chain(blocks(first), blocks(second))
        return ColumnSource(name, dtype, shape, (np.ascontiguousarray(block, dtype).data for _, block in parts))
    if isinstance(first, FileColumn) and isinstance(second, FileColumn):
        return joined_files(name, [first, second])
    facts = first.facts | (facts or {})
    if isinstance(second, Ragged):
        offsets, content = second.offsets, second.content
    else:  # a filler: the first row, again and again
        offsets = np.arange(len(second) + 1) * first.offsets[1]
        content = np.tile(first.content[: first.offsets[1]], len(second))
    joined = np.concatenate([first.offsets, first.offsets[-1] + offsets[1:]])
    cells = [first.content.data, content.data]
    return RaggedSource(name, first.kind, joined, cells, facts)
