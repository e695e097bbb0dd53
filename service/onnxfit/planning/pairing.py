"""An output of the model beside a target in the data: the facts that a loss is chosen and checked by."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from onnxfit.data.binding import columns_of
from onnxfit.data.casts import check_cast
from onnxfit.data.columns import Dataset
from onnxfit.data.feeds import ColumnFeed
from onnxfit.data.lazy import Array, Column
from onnxfit.errors import InvalidSpec
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.scores import final_activation
from onnxfit.planning.labels import distinct
from onnxfit.planning.probing import Output
from onnxfit.spec import Columns


class Tokens(NamedTuple):
    """The columns that feed a language model."""

    ids: str
    mask: str | None


class Pairing:
    def __init__(
        self, output: Output, target: Columns | None, model: OnnxFile, dataset: Dataset, tokens: Tokens | None
    ) -> None:
        self.tokens = tokens
        self.output, self.target, self.model, self.dataset = output, target, model, dataset
        self.activation = final_activation(model.program, output.name)
        self.columns = columns_of(target)
        self.given_shape = dataset.row_shape(self.columns)
        self.target_shape, self.shape = squeezed(self.given_shape), squeezed(output.row_shape or ())
        self.float = np.dtype(np.float64 if output.dtype == np.float64 else np.float32)

    @property
    def values(self) -> Column:
        return self.dataset.columns[self.columns[0]]

    @property
    def is_text(self) -> bool:
        return len(self.columns) == 1 and self.values.dtype.kind == "U"

    @property
    def lines_up(self) -> bool:
        """Whether the target has a number for each number of the output."""
        flattened = 1 in (len(self.shape), len(self.target_shape))
        return self.shape == self.target_shape or (flattened and math.prod(self.shape) == math.prod(self.target_shape))

    @cached_property
    def numbers(self) -> ColumnFeed:
        """The target in the output's shape."""
        for name in self.columns:
            check_cast(name, self.dataset.columns[name], self.float, "the loss")
        return ColumnFeed(tuple(self.columns), self.float, self.shape)

    @cached_property
    def two_values(self) -> list[float] | None:
        """The target's values, if it has no more than two."""
        found = np.unique(np.concatenate([distinct(self.dataset.columns[name], 2) for name in self.numbers.columns]))
        return found.tolist() if len(found) <= 2 else None

    def target_sample(self) -> Array:
        return self.numbers.take(self.dataset, np.arange(min(self.dataset.rows, 1 + 2**20 // math.prod(self.shape))))

    def output_sample(self) -> Array:
        return self.output.sample.astype(np.float64).reshape(-1, *self.shape)

    def mismatch(self, why: str) -> InvalidSpec:
        shape = "" if self.output.row_shape is None else f", with rows of shape {list(self.output.row_shape)},"
        return InvalidSpec(
            f"The output {self.output.name!r}{shape} does not fit the target {self.target!r}, with rows of shape "
            f"{list(self.given_shape)}: {why}.",
            "shape_mismatch",
        )


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Axes of size 1 say nothing about how an output and a target line up."""
    return tuple(size for size in shape if size != 1)


def sums_to_one(rows: Array, axis: int) -> bool:
    """`axis` counts within a row."""
    return bool((rows >= 0).all()) and np.allclose(rows.sum(axis + 1), 1, atol=5e-3)
