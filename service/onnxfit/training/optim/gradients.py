"""Gradients between the backward pass and the update: dense, or as the touched rows of a table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from onnxfit.runtime.sparse import SparseTable
from onnxfit.training.optim.row_operators import shared_places, sum_rows


@dataclass(frozen=True)
class SparseRows:
    """A sparse gradient. Its shapes do not depend on how many indices repeat, so it can be compiled."""

    indices: Tensor
    values: Tensor  # with the sum for an index at one of its places, and zeros at the others
    places: Tensor  # for each entry, where its index's sum is

    @classmethod
    def summed(cls, indices: Tensor, values: Tensor) -> "SparseRows":
        places = shared_places(indices)
        return cls(indices, sum_rows(values, places), places)

    def for_each_index(self) -> Tensor:
        return self.values.index_select(0, self.places)


Gradients = dict[str, Tensor | SparseRows]


class Accumulator:
    """Gradients, added up over the batches of one step."""

    def __init__(self) -> None:
        self.dense: dict[str, Tensor] = {}
        self.rows: dict[str, list[tuple[Tensor, Tensor]]] = {}

    def add(self, loss: Tensor, dense: dict[str, Tensor], tables: dict[str, SparseTable]) -> None:
        if not loss.requires_grad:  # a branch with no weights was taken
            return
        looked_up = [
            (name, *each) for name, table in tables.items() for each in zip(table.indices, table.rows, strict=True)
        ]
        found = torch.autograd.grad(loss, [*dense.values(), *(rows for *_, rows in looked_up)], allow_unused=True)
        for name, gradient in zip(dense, found, strict=False):
            if gradient is not None:
                self.dense[name] = self.dense[name] + gradient if name in self.dense else gradient
        for (name, indices, _), gradient in zip(looked_up, found[len(dense) :], strict=True):
            if gradient is not None:
                self.rows.setdefault(name, []).append((indices, gradient))

    def gradients(self) -> Gradients:
        """It hands them over, and keeps none."""
        found: Gradients = dict(self.dense)
        for name, parts in self.rows.items():
            found[name] = SparseRows.summed(*(torch.cat(each) for each in zip(*parts, strict=True)))
        self.dense, self.rows = {}, {}
        return found


def numbers(gradient: Tensor | SparseRows) -> Tensor:
    return gradient.values if isinstance(gradient, SparseRows) else gradient


def change(gradients: Gradients, function: Callable[[Tensor], Tensor]) -> None:
    """One at a time, so that the old and the new never both fill memory."""
    for name, gradient in gradients.items():
        changed = function(numbers(gradient))
        gradients[name] = (
            SparseRows(gradient.indices, changed, gradient.places) if isinstance(gradient, SparseRows) else changed
        )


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
    """As `torch.nn.utils.clip_grad_value_` and then `clip_grad_norm_`, which take no sparse gradients."""
    if value is not None:
        change(gradients, lambda each: each.clamp(-value, value))
    if norm is not None and gradients:
        total = torch.stack([torch.linalg.vector_norm(numbers(each)) for each in gradients.values()]).norm()
        factor = (norm / (total + 1e-6)).clamp(max=1)
        change(gradients, lambda each: each * factor)


class LossScale:
    """Small gradients vanish in fp16, so the loss is scaled up for the backward pass.

    A step whose gradients overflow changes no weight, and halves the scale. A long run of good steps doubles it.
    """

    _FIRST, _GOOD_STEPS_TO_GROW = 2.0**12, 1000

    def __init__(self, state: Tensor) -> None:
        self.state = state  # the scale, and the good steps since it changed

    @classmethod
    def first_state(cls, device: torch.device) -> Tensor:
        return torch.tensor([cls._FIRST, 0], device=device)

    def scaled(self, loss: Tensor) -> Tensor:
        return loss * self.state[0].clone()

    def unscale(self, gradients: Gradients) -> Tensor:
        """Whether all are finite."""
        scale, good = self.state.clone()
        change(gradients, lambda each: each / scale)
        finite = torch.stack([scale > 0, *(numbers(each).isfinite().all() for each in gradients.values())]).all()
        grows = good + 1 >= self._GOOD_STEPS_TO_GROW
        scale = torch.where(finite, torch.where(grows, (scale * 2).clamp(max=2.0**24), scale), scale / 2)
        self.state.copy_(torch.stack([scale, torch.where(finite & ~grows, good + 1, 0)]))
        return finite
