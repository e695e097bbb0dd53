"""Gradients between the backward pass and the update: dense, or as the touched rows of a table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from onnxfit.runtime.sparse import SparseTable
from onnxfit.training.optim.row_operators import shared_places, sum_rows


@dataclass(frozen=True)
class SparseRows:
    """The gradient of a table, as the rows that a batch looked up.

    Its shapes do not depend on how many indices repeat, so it can be compiled.
    """

    indices: Tensor
    values: Tensor  # with the sum for an index at one of its places, and zeros at the others
    places: Tensor  # for each entry, where its index's sum is

    @classmethod
    def summed(cls, indices: Tensor, values: Tensor) -> "SparseRows":
        """Add up the rows of `values` that have the same index."""
        places = shared_places(indices)
        return cls(indices, sum_rows(values, places), places)

    def for_each_index(self) -> Tensor:
        """The summed row for each entry of `indices`, repeats included."""
        return self.values.index_select(0, self.places)


Gradients = dict[str, Tensor | SparseRows]


class GradientAccumulator:
    """Gradients, added up over the batches of one step."""

    def __init__(self) -> None:
        self.dense: dict[str, Tensor] = {}
        self.rows: dict[str, list[tuple[Tensor, Tensor]]] = {}

    def add(self, loss: Tensor, dense: dict[str, Tensor], tables: dict[str, SparseTable]) -> None:
        """Run the backward pass, and add its gradients for the dense weights and for the tables' looked-up rows."""
        if not loss.requires_grad:  # a branch with no weights was taken
            return
        lookups: list[tuple[str, Tensor]] = []
        leaves = list(dense.values())
        for name, table in tables.items():
            for indices, rows in zip(table.indices, table.rows, strict=True):
                lookups.append((name, indices))
                leaves.append(rows)
        gradients = torch.autograd.grad(loss, leaves, allow_unused=True)
        for name, gradient in zip(dense, gradients, strict=False):
            if gradient is not None:
                self.dense[name] = self.dense[name] + gradient if name in self.dense else gradient
        for (name, indices), gradient in zip(lookups, gradients[len(dense) :], strict=True):
            if gradient is not None:
                self.rows.setdefault(name, []).append((indices, gradient))

    def gradients(self) -> Gradients:
        """Hand over the sums, and keep none."""
        sums: Gradients = dict(self.dense)
        for name, parts in self.rows.items():
            indices, values = zip(*parts, strict=True)
            sums[name] = SparseRows.summed(torch.cat(indices), torch.cat(values))
        self.dense, self.rows = {}, {}
        return sums


def numbers(gradient: Tensor | SparseRows) -> Tensor:
    """The tensor that holds a gradient's values, whether it is dense or sparse."""
    return gradient.values if isinstance(gradient, SparseRows) else gradient


def change(gradients: Gradients, function: Callable[[Tensor], Tensor]) -> None:
    """Replace each gradient's values by `function` of them, one at a time, so that memory never holds all twice."""
    for name, gradient in gradients.items():
        if isinstance(gradient, SparseRows):
            gradients[name] = SparseRows(gradient.indices, function(gradient.values), gradient.places)
        else:
            gradients[name] = function(gradient)


def mask(gradients: Gradients, masks: Mapping[str, Tensor]) -> None:
    """Zero these weights' gradients where their masks are false. No optimizer then moves a weight of 0."""
    for name, kept in masks.items():
        gradient = gradients.get(name)
        if isinstance(gradient, SparseRows):
            values = torch.where(kept.index_select(0, gradient.indices), gradient.values, 0)
            gradients[name] = SparseRows(gradient.indices, values, gradient.places)
        elif gradient is not None:
            gradients[name] = torch.where(kept, gradient, 0)


def clip(gradients: Gradients, value: float | None, norm: float | None) -> None:
    """Clip by value and then by norm, as `torch.nn.utils` does. Its functions take no sparse gradients."""
    if value is not None:
        change(gradients, lambda each: each.clamp(-value, value))
    if norm is not None and gradients:
        total = torch.stack([torch.linalg.vector_norm(numbers(each)) for each in gradients.values()]).norm()
        factor = (norm / (total + 1e-6)).clamp(max=1)
        change(gradients, lambda each: each * factor)


class LossScale:
    """Dynamic loss scaling. Small gradients vanish in fp16, so the loss is scaled up for the backward pass.

    A step whose gradients overflow changes no weight, and halves the scale. A long run of good steps doubles it.
    """

    _FIRST, _LARGEST = 2.0**12, 2.0**24
    _GOOD_STEPS_TO_GROW = 1000

    def __init__(self, state: Tensor) -> None:
        self.state = state  # the scale, and the good steps since it changed

    @classmethod
    def first_state(cls, device: torch.device) -> Tensor:
        return torch.tensor([cls._FIRST, 0], device=device)

    def scaled(self, loss: Tensor) -> Tensor:
        return loss * self.state[0].clone()

    def unscale(self, gradients: Gradients) -> Tensor:
        """Divide the gradients by the scale, and adjust the scale. Returns whether all gradients are finite."""
        scale, good_steps = self.state.clone()
        change(gradients, lambda each: each / scale)
        finite = torch.stack([scale > 0, *(numbers(each).isfinite().all() for each in gradients.values())]).all()
        # No `if` here: a compiled or captured step cannot read these values.
        grows = good_steps + 1 >= self._GOOD_STEPS_TO_GROW
        after_good_step = torch.where(grows, (scale * 2).clamp(max=self._LARGEST), scale)
        scale = torch.where(finite, after_good_step, scale / 2)
        good_steps = torch.where(finite & ~grows, good_steps + 1, 0)
        self.state.copy_(torch.stack([scale, good_steps]))
        return finite
