"""Turns the measures of single batches into the values of curves."""

from dataclasses import dataclass

import numpy as np

from onnxfit.graph.stored import Array
from onnxfit.targets.terms import LossTerm


@dataclass(frozen=True)
class CurveLayout:
    """Says which curve each of a step's measures belongs to.

    The measures are each loss and then each penalty. Each has a value, and a count that weighs it in an epoch's mean.
    """

    terms: list[LossTerm]
    penalties: list[str]

    @property
    def width(self) -> int:
        return len(self.terms) + len(self.penalties)

    def named(self, values: Array) -> dict[str, Array]:
        """Split values into curves by name. Their last axis has an entry for each measure."""
        losses = {f"train/loss/{term.name}": values[..., index] for index, term in enumerate(self.terms)}
        penalties = {
            f"train/penalty/{name}": values[..., len(losses) + index] for index, name in enumerate(self.penalties)
        }
        with np.errstate(invalid="ignore"):
            weighted = sum(term.spec.weight * values[..., index] for index, term in enumerate(self.terms))
        return {"train/loss": np.asarray(weighted), **losses, **penalties}


class RunningMeans:
    """Weighted means over batches."""

    def __init__(self, width: int) -> None:
        self.sums = np.zeros((2, width))  # the weighted values, and the counts

    def add(self, measures: Array) -> None:
        """Add the measures of some batches, given as [batches, 2, width].

        They are added one by one, so that the rounding does not depend on how the batches are grouped into runs.
        """
        terms = np.concatenate([self.sums[None], measures])
        with np.errstate(invalid="ignore", over="ignore"):
            terms[1:, 0] *= measures[:, 1]
            self.sums = terms.cumsum(axis=0)[-1]

    def means(self) -> Array:
        return self.sums[0] / np.where(self.sums[1] > 0, self.sums[1], 1)
