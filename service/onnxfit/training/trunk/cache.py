"""The trunk's results, as columns in mapped files."""

import shutil
from dataclasses import replace
from pathlib import Path

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.feeds import Binding, ColumnFeed
from onnxfit.data.lazy import Column
from onnxfit.planning.examples import Examples
from onnxfit.training.disk import mapped_array
from onnxfit.training.trunk.cut import TrunkCut, input_name

_MOST_OF_FREE_DISK = 0.5  # checkpoints and the result need room too


def allocate(cut: TrunkCut, rows: int, scratch: Path) -> ColumnDataset | None:
    """Allocate a column in a temporary file for each of the cut's values. Returns None if the disk lacks room."""
    if cut.row_bytes * rows > _MOST_OF_FREE_DISK * shutil.disk_usage(scratch).free:
        return None
    columns: dict[str, Column] = {}
    for name, layout in cut.values.items():
        if (column := mapped_array((rows, *layout.row_shape), layout.dtype, scratch)) is None:
            return None
        columns[name] = column
    return ColumnDataset(columns)


def reading_from(cache: ColumnDataset, examples: Examples, cut: TrunkCut) -> Examples:
    """Return the same rows, targets and weights, with the cache's columns as their inputs."""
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
