"""What every loss provides.

A loss is a sum over rows and a count to divide it by. So batches of any size add up exactly, and sample weights,
accumulation and replicas work for each kind without its help.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import widened
from onnxfit.targets.output_and_target import OutputAndTarget
from onnxfit.targets.terms import LossTerm

Count = Tensor | int
CLASSES_BY_KIND: dict[str, type["LossFunction"]] = {}


class LossFunction(ABC):
    """A kind of loss. The class methods serve planning, and an instance computes one term."""

    couples_rows: ClassVar[bool] = False  # whether a row's loss depends on the other rows of its batch
    suits_the_solver: ClassVar[bool] = False  # whether L-BFGS is the default for a linear model with this loss
    can_skip_nan: ClassVar[bool] = False  # whether its `elements` are 0 where a term that `skips_nan` has NaN
    why_not_traceable: ClassVar[str | None] = None  # if it reads tensors' values in Python, so that no step compiles
    graph: OnnxModule | None = None  # that computes it, if any does

    @classmethod
    @abstractmethod
    def fit(cls, term: LossTerm, pair: OutputAndTarget) -> LossTerm:
        """Give the term its target, and fill in its options. Raises `InvalidSpec` if the pair does not suit."""

    @classmethod
    def usual_metrics(cls, term: LossTerm) -> list[str]:
        """What a job reports where its spec names no metrics."""
        return []

    def __init__(self, term: LossTerm, device: torch.device, absent: tuple[int, ...] = ()) -> None:
        self.term, self.spec = term, term.spec

    @abstractmethod
    def elements(self, output: Tensor, target: Tensor | None) -> Tensor:
        """The unreduced losses, with the rows along the first axis.

        For a term with `views`, `output` is [rows, 1 + views, ...], with the main pass first. A loss that reads
        a tensor's value in Python says so in `why_not_traceable`.
        """

    def elements_per_row(self) -> int:
        """How many of `elements` a mean counts for each row."""
        return math.prod(self.term.row_shape or ())

    def count(self, target: Tensor | None, weights: Tensor | None, rows: int) -> Count:
        """What a mean divides by: the elements or labels, each as much as it weighs. It needs no forward pass."""
        if self.spec.reduction == "sum":
            return rows
        if self.term.skips_nan and target is not None:
            return weighted_sum((~target.isnan()).double(), weights)
        return (rows if weights is None else weights.sum()) * self.elements_per_row()

    def distance(self, output: Tensor, at_start: Tensor) -> Tensor:
        """How far the output has moved from the starting model's, for `preserve.outputs`. The rows come first."""
        return (output - at_start).square()

    def drift(self, output: Tensor, at_start: Tensor) -> Tensor | None:
        """A penalty on moving what the model knew of the absent classes, if there are any. The rows come first."""
        return None

    def as_rows(self, output: Tensor, rows: int) -> Tensor:
        """The model's output with one entry for each row. Rows that only filled up a fixed batch are dropped."""
        output = widened(output)
        if self.term.row_shape is None:
            return self.shared_out(output, rows)
        output = output.reshape(-1, *self.term.row_shape)
        # A slice's gradient is a copy. An export leaves the number of rows open, so it always slices.
        if isinstance(rows, int) and output.shape[0] == rows:
            return output
        return output[:rows]

    def value(self, output: Tensor, target: Tensor | None, weights: Tensor | None, count: Count) -> Tensor:
        """The batch's loss. With the `count` of a larger batch, it is these rows' share of that batch's loss."""
        return self.reduced(weighted_sum(self.elements(output, target), weights), count)

    def by_row(self, output: Tensor, target: Tensor | None, weights: Tensor | None) -> Tensor:
        """Each row's part of the sum over the batch."""
        sums = self.elements(output, target).reshape(output.shape[0], -1).sum(1)
        return sums if weights is None else sums * weights.to(sums.dtype)

    def reduced(self, total: Tensor, count: Count) -> Tensor:
        """The loss, from its sum over the batch. A mean over nothing is 0."""
        if self.spec.reduction == "sum":
            return total
        if isinstance(count, Tensor):
            count = torch.where(count > 0, count, 1).to(total.dtype)
        return total / count

    def _where_real(self, losses: Callable[[Tensor, Tensor], Tensor], output: Tensor, target: Tensor) -> Tensor:
        """Compute a loss for each number of the target. That of any padding is 0."""
        if not self.term.skips_nan:
            return losses(output, target)
        # A NaN must not enter the loss at all, or its gradient would be NaN too.
        return losses(output, target.nan_to_num()).masked_fill(target.isnan(), 0)

    def shared_out(self, loss: Tensor, rows: int) -> Tensor:
        """A whole batch's loss, as equal parts for its rows."""
        part = loss.sum() / rows if self.spec.reduction == "sum" else loss.mean()
        return part.expand(rows)


class RegressionLoss(LossFunction):
    """A loss that compares each number of the output with one of the target."""

    suits_the_solver = True
    can_skip_nan = True

    @classmethod
    def fit(cls, term: LossTerm, pair: OutputAndTarget) -> LossTerm:
        return replace(on_numbers(term, pair), is_regression=True)

    @classmethod
    def usual_metrics(cls, term: LossTerm) -> list[str]:
        return ["mae", "rmse", "r2"]

    def elements(self, output: Tensor, target: Tensor | None) -> Tensor:
        assert target is not None
        return self._where_real(self.errors, output, target.to(output.dtype))

    @abstractmethod
    def errors(self, output: Tensor, target: Tensor) -> Tensor:
        """The loss of each number. Both tensors have the same shape and type."""


Function = TypeVar("Function", bound=LossFunction)


def implements(kind: str) -> Callable[[type[Function]], type[Function]]:
    """Decorates the class of a kind in `spec.losses.LOSS_KINDS`."""

    def register(function: type[Function]) -> type[Function]:
        CLASSES_BY_KIND[kind] = function
        return function

    return register


def on_values(term: LossTerm) -> LossTerm:
    """Have a term judge the output as it is, even if an activation made it."""
    if term.spec.output_kind != "auto":
        return term
    return term.choosing(output_kind="values")


def on_numbers(term: LossTerm, pair: OutputAndTarget) -> LossTerm:
    """Give a term a target of numbers in the output's shape."""
    if pair.has_mask_files:
        raise pair.mismatch(f"masks hold classes, and `{term.spec.kind}` is for numbers. Leave the loss's `kind` out")
    if not pair.lines_up:
        raise pair.mismatch(f"`{term.spec.kind}` needs the same shape in both")
    return replace(on_values(term), target=pair.numbers)


def weighted_sum(elements: Tensor, weights: Tensor | None) -> Tensor:
    """The sum of all elements, with a weight for each row if there are any."""
    if weights is None:
        return elements.sum()
    return (elements.reshape(weights.shape[0], -1).sum(1) * weights.to(elements.dtype)).sum()
