"""Naive Bayes is a dense layer on the features, and for a Gaussian on their squares too.

Adding the same to every class's weight for a feature changes no probability. That freedom turns any solution back
into proper variances or probabilities.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.runtime.values import to_numpy
from onnxfit.training.solving.parts.dense import DensePart

# Of a feature's range. A class in which a feature never varied has a variance that would outweigh all else.
_NARROWEST, _WIDEST = 0.02, 1.0
_MOST_LOG_ODDS = 4.0  # above that, single precision loses the digits of `1 - p`


class _NaiveBayesPart(DensePart):
    """What the kinds of naive Bayes share: every cell of the table moves, and the scores are the result."""

    def _moves(self) -> Tensor:
        return torch.full(self.old_table.shape, self.trains_matrix)

    def _finished(self, scores: Tensor) -> Tensor:
        return scores

    def _as_stored(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: weight.reshape(-1, *self.start[name].shape) for name, weight in weights.items()}


class GaussianBayesPart(_NaiveBayesPart):
    """Gaussian naive Bayes, as a dense layer on the centred features and their squares."""

    @property
    def _centre(self) -> Tensor:
        return self.start[self.layer.matrix][0].mean(0)

    def features(self, given: Tensor) -> Array:
        centred = given.double() - self._centre
        return to_numpy(torch.cat([centred, centred.square()], 1).to(given.dtype))

    def _read(self) -> tuple[Tensor, Tensor]:
        variances, normaliser = (self.start[name][0] for name in self.layer.others)
        means = self.start[self.layer.matrix][0] - self._centre
        self._feature_ranges = self.ranges[: means.shape[1]]
        widened = variances.maximum((_NARROWEST * self._feature_ranges).square())
        self._widest = widened.amax(0).maximum((_WIDEST * self._feature_ranges).square())
        at_the_centre = (means.square() / widened + (widened / variances).log()).sum(1)
        bias = self.start[self.layer.bias][0] + normaliser - at_the_centre / 2
        return torch.cat([means / widened, -0.5 / widened], 1).T, bias

    def _written(self, table: Tensor, bias: Tensor) -> dict[str, Tensor]:
        linear, quadratic = table.mT.chunk(2, dim=2)
        precisions = -2 * quadratic
        variances = 1 / (precisions + (1 / self._widest - precisions.amin(1, keepdim=True)).clamp(min=0))
        common = (linear * variances).sum(1, keepdim=True) / variances.sum(1, keepdim=True)
        means = (linear - common) * variances  # their mean stays where it was
        normaliser = -(2 * math.pi * variances).log().sum(2) / 2
        priors = bias - normaliser + (means.square() / variances).sum(2) / 2
        values = (means + self._centre, priors.log_softmax(1), variances, normaliser)
        return self._as_stored(dict(zip(self.layer.weights, values, strict=True)))


class BernoulliBayesPart(_NaiveBayesPart):
    """Bernoulli naive Bayes, as a dense layer whose table holds each feature's log-odds."""

    def _read(self) -> tuple[Tensor, Tensor]:
        if_set = self.start[self.layer.matrix]
        if_not_set = torch.log1p(-if_set.exp())
        return if_set - if_not_set, self.start[self.layer.bias][0] + if_not_set.sum(0)

    def _written(self, table: Tensor, bias: Tensor) -> dict[str, Tensor]:
        log_odds = table - (table.amax(2, keepdim=True) - _MOST_LOG_ODDS).clamp(min=0)
        priors = bias - F.logsigmoid(-log_odds).sum(1)
        return self._as_stored({self.layer.matrix: F.logsigmoid(log_odds), self.layer.bias: priors.log_softmax(1)})
