"""The trunk's results, as columns in mapped files."""

import math
import os
import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.feeds import Binding, ColumnFeed
from onnxfit.data.lazy import Array, Column
from onnxfit.planning.examples import Examples
from onnxfit.training.trunk.cut import Cut, input_name

_MOST_OF_FREE_DISK = 0.5  # checkpoints and the result need room too


def allocate(cut: Cut, rows: int, scratch: Path) -> ColumnDataset | None:
    """A column for each of the cut's values, or None if the disk lacks room. The files go when the columns do."""
    if cut.row_bytes * rows > _MOST_OF_FREE_DISK * shutil.disk_usage(scratch).free:
        return None
    columns: dict[str, Column] = {}
    for name, layout in cut.values.items():
        if (column := mapped_array((rows, *layout.row_shape), layout.dtype, scratch)) is None:
            return None
        columns[name] = column
    return ColumnDataset(columns)


def mapped_array(shape: tuple[int, ...], dtype: np.dtype[Any], scratch: Path) -> Array | None:
    """An array in a file that goes when it does, or None if the disk lacks room."""
    try:
        with TemporaryFile(dir=scratch) as file:
            if hasattr(os, "posix_fallocate"):  # a write to a mapped file on a full disk would kill the process
                os.posix_fallocate(file.fileno(), 0, math.prod(shape) * dtype.itemsize)
            return np.asarray(np.memmap(file, dtype, "r+", shape=shape))
    except OSError:
        return None


def reading_from(cache: ColumnDataset, examples: Examples, cut: Cut) -> Examples:
    """The same rows, targets and weights, with the inputs that the rest of the graph takes."""
    dataset, binding = examples.dataset, examples.binding
    prefix = "_" * (1 + max(map(len, dataset.columns)))  # longer than any name that is taken
    columns = dataset.columns | {prefix + name: column for name, column in cache.columns.items()}
    feeds = {
        input_name(name, layout): ColumnFeed((prefix + name,), layout.dtype, layout.row_shape)
        for name, layout in cut.values.items()
    }
    constants = {name: feed for name, feed in binding.constants.items() if name in cut.rest.graph.inputs}
    row_axes: dict[str, int | None] = {name: None for name, layout in cut.values.items() if layout.axis is None}
    return replace(
        examples,
        dataset=replace(dataset, columns=columns),
        binding=Binding(feeds, constants | cut.shapes, row_axes, binding.fixed_rows),
        padding=None,
    )
