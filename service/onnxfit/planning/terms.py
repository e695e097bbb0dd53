"""Wires one loss to an output of the model and a target in the data, choosing what the spec leaves open."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from onnxfit.data.binding import columns_of
from onnxfit.data.casts import check_cast, refuse_first
from onnxfit.data.columns import Array, Dataset, blocks
from onnxfit.data.feeds import ColumnFeed, LabelFeed, RowFeed
from onnxfit.errors import InvalidSpec
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import classes_of
from onnxfit.graph.scores import Form, Reading, final_activation, nodes_for
from onnxfit.planning.labels import Classes, distinct, match_classes
from onnxfit.planning.probing import Output
from onnxfit.spec import Loss, LossKind, OutputKind

Holds = Literal["values", "logits", "probabilities", "log_probabilities"]
_SPATIAL = ("Conv", "ConvTranspose", "Resize")


@dataclass(frozen=True)
class Term:
    spec: Loss  # with every choice filled in
    reading: Reading
    holds: Holds  # what the reading gives
    row_shape: tuple[int, ...] | None  # how the loss views each row of it
    needs_single_rows: bool
    target: RowFeed | None = None
    class_axis: int | None = None  # within a row
    soft_labels: bool = False  # the target has a probability for each class
    classes: Classes | None = None

    @property
    def name(self) -> str:
        assert self.spec.name is not None
        return self.spec.name

    @property
    def class_count(self) -> int | None:
        return None if self.class_axis is None or self.row_shape is None else self.row_shape[self.class_axis]


class Wiring:
    """One output against one target. `term()` raises `InvalidSpec` if they do not go together."""

    def __init__(self, loss: Loss, output: Output, model: OnnxFile, dataset: Dataset) -> None:
        self.loss, self.output, self.model, self.dataset = loss, output, model, dataset
        self.activation = final_activation(model.program, output.name)
        self.columns = columns_of(loss.target)
        shapes = [dataset.columns[name].shape[1:] for name in self.columns]
        self.given_shape = shapes[0] if len(shapes) == 1 else (sum(map(math.prod, shapes)),)
        # Axes of size 1 say nothing about how the two line up.
        self.target_shape = tuple(size for size in self.given_shape if size != 1)
        self.shape = tuple(size for size in output.row_shape or () if size != 1)
        self.float = np.dtype(np.float64 if output.dtype == np.float64 else np.float32)

    def term(self) -> Term:
        kind = self.loss.kind or self._likely_kind()
        if kind == "output":
            return self._term(kind, "values", self.output.row_shape)
        if self.output.row_shape is None:
            raise self._mismatch("it is one number for the whole batch")
        if kind == "cross_entropy":
            return self._cross_entropy()
        if not self._lines_up():
            raise self._mismatch(f"`{kind}` needs the same shape in both")
        if kind == "binary_cross_entropy":
            return self._binary_cross_entropy()
        return self._term(kind, "values", self.shape, target=self._numbers())

    @property
    def _values(self) -> Array:
        return self.dataset.columns[self.columns[0]]

    def _likely_kind(self) -> LossKind:
        if not self.columns:
            return "output"
        if not self._lines_up():
            return "cross_entropy"
        if self._values.dtype.kind == "U":
            return "binary_cross_entropy"
        low = min(block.min() for name in self.columns for _, block in blocks(self.dataset.columns[name]))
        high = max(block.max() for name in self.columns for _, block in blocks(self.dataset.columns[name]))
        if not (low >= 0 and high <= 1):
            return "mse"
        if self.activation in ("softmax", "log_softmax") and self.shape:
            return (
                "cross_entropy" if self._sums_to_one(self._numbers().take(self.dataset, self._first_rows())) else "mse"
            )
        if self.activation in ("sigmoid", "bounded"):
            return "binary_cross_entropy"
        is_binary = all(np.isin(distinct(self.dataset.columns[name], 2), (0, 1)).all() for name in self.columns)
        if not is_binary or low == high or self._is_a_regressor():
            return "mse"
        one_hot = len(self.shape) == 1 and self._sums_to_one(self._numbers().take(self.dataset, self._first_rows()))
        return "cross_entropy" if one_hot else "binary_cross_entropy"

    def _is_a_regressor(self) -> bool:
        return self.model.proto.producer_name == "skl2onnx"  # its classifiers always end in probabilities

    def _first_rows(self) -> Array:
        return np.arange(min(self.dataset.rows, max(1, 2**20 // math.prod(self.shape))))

    def _sums_to_one(self, rows: Array, axis: int | None = None) -> bool:
        axes = range(1, rows.ndim) if axis is None else [axis + 1]
        return bool((rows >= 0).all()) and any(np.allclose(rows.sum(each), 1, atol=5e-3) for each in axes)

    def _lines_up(self) -> bool:
        flattened = 1 in (len(self.shape), len(self.target_shape))
        return self.shape == self.target_shape or (flattened and math.prod(self.shape) == math.prod(self.target_shape))

    def _numbers(self) -> ColumnFeed:
        for name in self.columns:
            check_cast(name, self.dataset.columns[name], self.float, "the loss")
        return ColumnFeed(tuple(self.columns), self.float, self.shape)

    def _probabilities(self) -> ColumnFeed:
        feed = self._numbers()
        for name in self.columns:
            why = "is outside 0 to 1, so it is no probability"
            refuse_first(name, self.dataset.columns[name], lambda block: (block < 0) | (block > 1), why, "bad_target")
        return feed

    def _classes(self, count: int) -> Classes:
        own = classes_of(self.model, self.output.name)
        return match_classes(self.columns[0], self._values, count, self.loss.classes, own)

    def _cross_entropy(self) -> Term:
        if not self.shape:
            raise self._mismatch("a single score needs `binary_cross_entropy`")
        soft = self._lines_up()
        axes = [axis for axis in range(len(self.shape)) if soft or self._without(axis) == self.target_shape]
        if not axes or (len(self.columns) > 1 and not soft):
            raise self._mismatch("the target must have the output's shape, or for labels, that shape less one axis")
        target: RowFeed
        classes = None
        if soft:
            target = self._probabilities()
            sample = target.take(self.dataset, self._first_rows())
            if not (axes := [axis for axis in axes if self._sums_to_one(sample, axis)]):
                raise self._mismatch("a target of the output's shape must sum to 1 over the classes")
        axis = self._class_axis(axes)
        if not soft:
            classes, index = self._classes(self.shape[axis]), np.dtype(np.int64)
            target = self._labels(classes, index, self.target_shape)
        kind = self._output_kind(axis)
        return self._term("cross_entropy", kind, self.shape, target, axis, soft, classes, "log_probabilities")

    def _binary_cross_entropy(self) -> Term:
        target: RowFeed
        classes = None
        if len(self.columns) == 1 and (self._values.dtype.kind == "U" or self.loss.classes):
            classes = self._classes(2)
            target = self._labels(classes, self.float, self.shape)
        else:
            target = self._probabilities()
        kind = self._output_kind(None)
        return self._term("binary_cross_entropy", kind, self.shape, target, classes=classes, before="logits")

    def _labels(self, classes: Classes, dtype: np.dtype, shape: tuple[int, ...]) -> RowFeed:
        if classes.in_column is None:
            return ColumnFeed(tuple(self.columns), dtype, shape)
        return LabelFeed(self.columns[0], classes.in_column, dtype, shape)

    def _without(self, axis: int) -> tuple[int, ...]:
        return self.shape[:axis] + self.shape[axis + 1 :]

    def _class_axis(self, possible: list[int]) -> int:
        """Where sizes alone cannot tell: the axis that sums to 1, else a convolution's channels, else the last."""
        if normalised := [axis for axis in possible if self._sums_to_one(self._sample(), axis)]:
            return normalised[-1]
        program, name = self.model.program, self.output.name
        while (node := program.producers.get(name)) and node.op_type in ("Identity", "Add", "Cast", "LogSoftmax"):
            name = node.inputs[0]
        return possible[0] if node and node.op_type in _SPATIAL else possible[-1]

    def _sample(self) -> Array:
        return self.output.sample.astype(np.float64).reshape(-1, *self.shape)

    def _output_kind(self, class_axis: int | None) -> OutputKind:
        if self.loss.output_kind != "auto":
            return self.loss.output_kind
        if self.activation == "log_softmax":
            return "log_probabilities"
        if self.activation or (class_axis is not None and self._sums_to_one(self._sample(), class_axis)):
            return "probabilities"
        return "logits"

    def _term(
        self,
        kind: LossKind,
        output_kind: OutputKind,
        row_shape: tuple[int, ...] | None,
        target: RowFeed | None = None,
        class_axis: int | None = None,
        soft_labels: bool = False,
        classes: Classes | None = None,
        before: Form = "values",
    ) -> Term:
        """`before` is the form to take probabilities in, if the graph shows how they were made."""
        name = self.output.name
        reading, holds = Reading(name), output_kind
        if output_kind == "probabilities" and nodes_for(self.model.program, Reading(name, before)):
            reading, holds = Reading(name, before), before
        chosen = {"kind": kind, "output": name, "output_kind": output_kind, "classes": classes and classes.names}
        spec = self.loss.model_copy(update=chosen | {"name": self.loss.name or name[:200]})
        single = self.output.needs_single_rows
        return Term(spec, reading, holds, row_shape, single, target, class_axis, soft_labels, classes)

    def _mismatch(self, why: str) -> InvalidSpec:
        shape = "" if self.output.row_shape is None else f", with rows of shape {list(self.output.row_shape)},"
        return InvalidSpec(
            f"The output {self.output.name!r}{shape} does not fit the target {self.loss.target!r}, with rows of "
            f"shape {list(self.given_shape)}: {why}.",
            "shape_mismatch",
        )
