"""An output of the model beside a target in the data: the facts that a loss is chosen and checked by."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from onnxfit.data.binding import columns_of
from onnxfit.data.casts import check_cast
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.feeds import ColumnFeed, TokenMask
from onnxfit.data.lazy import Array, Column, blocks
from onnxfit.errors import InvalidSpec
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.outputs.decisions import decisions_behind
from onnxfit.graph.outputs.readings import final_activation, is_sampled
from onnxfit.spec import Loss
from onnxfit.targets.labels import distinct
from onnxfit.targets.masks import mask_classes
from onnxfit.targets.ml_classifiers import classes_by_score
from onnxfit.targets.probing import ProbedOutput, rows_to_try

_WHITE = 255  # in a mask that was stored as an image


class TokenColumns(NamedTuple):
    """The columns that feed a language model."""

    ids: str
    mask: TokenMask | None


class OutputAndTarget:
    """One output of the model beside its target in the data, with the facts that a loss is chosen and checked by.

    Shapes describe one row, and leave out axes of size 1. For a classifier whose output is `[batch, 10]`:

        target column              shape   target_shape   lines_up   label_axes
        an integer in each row     (10,)   ()             False      [0]
        ten probabilities in each  (10,)   (10,)          True       []

    `defaults.loss_kind` chooses a loss from such facts, and the loss then uses them to build its `LossTerm`, or raises
    `mismatch`. Facts that need a pass over the data or a run of the model are computed on first use.
    """

    def __init__(
        self,
        output: ProbedOutput,
        loss: Loss,
        model: OnnxFile,
        dataset: ColumnDataset,
        tokens: TokenColumns | None,
        loss_graph: OnnxFile | None = None,
    ) -> None:
        self.loss_graph = loss_graph  # the upload that the loss's `model_id` names
        self.output = output
        self.loss = loss
        self.target = loss.target
        self.model = model
        self.dataset = dataset
        self.tokens = tokens
        self.decisions = decisions_behind(model.program, output.name)  # if it is a label
        self.is_sampled = is_sampled(model.program, output.name)
        self.activation = final_activation(model.program, output.name)
        self.columns = columns_of(loss.target)
        self.given_shape = dataset.row_shape(self.columns)  # of the target, with its axes of size 1
        self.target_shape = squeezed(self.given_shape)
        self.shape = squeezed(output.row_shape or ())  # of the output
        self.float = np.dtype(np.float64 if output.dtype == np.float64 else np.float32)

    @property
    def values(self) -> Column:
        """The target's first column."""
        return self.dataset.columns[self.columns[0]]

    @property
    def is_text(self) -> bool:
        return len(self.columns) == 1 and self.values.dtype.kind == "U"

    @property
    def has_mask_files(self) -> bool:
        """Whether the target is a column of masks that were uploaded as files, and so are known to hold classes."""
        return len(self.columns) == 1 and mask_classes(self.values) is not None

    @property
    def lines_up(self) -> bool:
        """Whether the target has a number for each number of the output."""
        flattened = 1 in (len(self.shape), len(self.target_shape))
        return self.shape == self.target_shape or (flattened and math.prod(self.shape) == math.prod(self.target_shape))

    @property
    def label_axes(self) -> list[int]:
        """The axes of `shape` that could hold the classes, if the target has a label for each position."""
        if (axis := self.decided_axis) is not None:
            rest = self.without(axis)
            is_reshaped = len(rest) == 1 and rest[0] == math.prod(self.target_shape)
            return [axis] if rest == self.target_shape or is_reshaped else []
        return [axis for axis in range(len(self.shape)) if self.without(axis) == self.target_shape]

    @property
    def decided_axis(self) -> int | None:
        """The axis of `shape` along which the graph chooses the label."""
        axis = self.decisions[0].axis if self.decisions else None
        if axis is None:
            return None
        if self.output.reading.branches and axis >= 0:
            axis += 1  # the axis of the branches comes before it
        return self.squeezed_axis(axis)

    def without(self, axis: int) -> tuple[int, ...]:
        """Return `shape` without this axis."""
        return self.shape[:axis] + self.shape[axis + 1 :]

    def squeezed_axis(self, axis: int) -> int | None:
        """Convert an axis of the whole output to one of `shape`. Returns None for the batch axis, or one of size 1."""
        in_row = self.output.axes[axis] if self.output.axes else None
        row_shape = self.output.row_shape or ()
        if in_row is None or row_shape[in_row] == 1:
            return None
        return len(squeezed(row_shape[:in_row]))

    @cached_property
    def numbers(self) -> ColumnFeed:
        """A feed of the target as floats, in the output's shape if it lines up with that."""
        for name in self.columns:
            check_cast(name, self.dataset.columns[name], self.float, "the loss")
        shape = self.shape if self.lines_up else self.target_shape
        return ColumnFeed(tuple(self.columns), self.float, shape)

    @cached_property
    def two_values(self) -> list[float] | None:
        """The target's values, if it has no more than two."""
        values = np.unique(np.concatenate([distinct(self.dataset.columns[name], 2) for name in self.numbers.columns]))
        return values.tolist() if len(values) <= 2 else None

    @cached_property
    def extremes(self) -> tuple[float, float]:
        """The target's smallest and largest numbers."""
        parts = (block for name in self.numbers.columns for _, block in blocks(self.dataset.columns[name]))
        bounds = np.array([(block.min(), block.max()) for block in parts], np.float64)
        return float(bounds.min()), float(bounds.max())

    @cached_property
    def scale(self) -> float:
        """The number in the target that stands for a probability of 1: 255 for a mask, unless that names a class."""
        if self.loss.target_scale or self.is_text or self.loss.classes:
            return self.loss.target_scale or 1
        if self.extremes not in ((0, _WHITE), (_WHITE, _WHITE)):
            return 1
        values = self._spread_target()
        grey = values[(values > 0) & (values < _WHITE)]
        # Soft edges take all shades. Small numbers alone are classes, beside which 255 marks what to leave out.
        has_soft_edges = 0 < grey.size < values.size / 2 and grey.max() > _WHITE / 2 and (grey % 1 == 0).all()
        is_mask = self.two_values is not None or (has_soft_edges and bool(self.target_shape))
        if is_mask and _WHITE not in (classes_by_score(self.model, self.output.name) or ()):
            return _WHITE
        return 1

    @property
    def holds_probabilities(self) -> bool:
        """Whether all of the target lies from 0 to `scale`."""
        return not self.is_text and self.extremes[0] >= 0 and self.extremes[1] <= self.scale

    @property
    def holds_fractions(self) -> bool:
        """Whether a sample of the target has numbers that are not whole."""
        return bool((self._spread_target() % 1).any())

    def holds_labels(self, most: int) -> bool:
        """Whether the target is text, or whole numbers of at most so many values."""
        columns = [self.dataset.columns[name] for name in self.columns]
        if any(column.dtype.kind not in "biuf" for column in columns):
            return self.is_text
        by_column = [distinct(column, most) for column in columns]
        return all(len(values) <= most and not (values % 1).any() for values in by_column)

    @cached_property
    def tried(self) -> tuple[Array, Array]:
        """The indices of some rows from all over the dataset, and the model's output for them."""
        feeds = self.output.probe.binding.rows.values()
        numbers = math.prod(self.shape) + sum(feed.take(self.dataset, np.arange(1)).size for feed in feeds)
        rows = rows_to_try(self.model.program, np.arange(self.dataset.rows), numbers)
        return rows, self.output.on_rows(rows).astype(np.float64).reshape(-1, *self.shape)

    def target_sample(self) -> Array:
        """Return the target of the first rows, divided by `scale`."""
        return self.numbers.take(self.dataset, np.arange(self._rows_in_a_sample)) / self.scale

    def _spread_target(self) -> Array:
        rows = np.linspace(0, self.dataset.rows - 1, self._rows_in_a_sample).astype(np.int64)
        return self.numbers.take(self.dataset, rows)

    @property
    def _rows_in_a_sample(self) -> int:
        return min(self.dataset.rows, 1 + 2**20 // math.prod(self.target_shape))

    def output_sample(self) -> Array:
        """Return the output for the few rows that it was probed with."""
        return self.output.sample().astype(self.float, copy=False).reshape(-1, *self.shape)

    def mismatch(self, why: str) -> InvalidSpec:
        """Build the error which says that the output and the target do not fit, and `why`."""
        shape = ""
        if self.output.row_shape is not None:
            shape = f", with rows of shape {list(self.output.row_shape)},"
        return InvalidSpec(
            f"The output {self.output.name!r}{shape} does not fit the target {self.target!r}, with rows of shape "
            f"{list(self.given_shape)}: {why}.",
            "shape_mismatch",
        )


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Drop the axes of size 1, which say nothing about how an output and a target line up."""
    return tuple(size for size in shape if size != 1)


def sums_to_one(rows: Array, axis: int) -> bool:
    """Whether the numbers are probabilities along `axis`, which does not count the batch axis."""
    return bool((rows >= 0).all()) and np.allclose(rows.sum(axis + 1), 1, atol=5e-3)
