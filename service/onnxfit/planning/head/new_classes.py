"""Places a longer head's new classes among old ones that the data has no rows of.

With only its own rows, the loss would teach a new class to win everywhere. So stand-ins for the old classes are made
from those rows: each one's features are moved until the old head is sure of some old class. The new classes are then
fitted to tell their rows from these.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.graph.files import OnnxFile
from onnxfit.graph.stored import Array
from onnxfit.planning.examples import Examples
from onnxfit.planning.head.last_layer import LastLayer
from onnxfit.runtime.batches import run_reference
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.system import liveness
from onnxfit.torch_internals.eager import LBFGS

_ROWS_OF_A_CLASS, _BATCH, _STAND_INS = 256, 32, 2000
_LEAST_LEAD = 4.0  # of a stand-in's logit over the mean
_STAND_INS_WEIGHT, _PULL = 1.3, 0.1  # in doubt, an old class keeps its rows


@dataclass(frozen=True)
class NewHead:
    """What `head` did to the model."""

    loss: int  # the place of the loss that trains it
    layer: LastLayer | None  # the one that it replaced
    weights: list[str]  # its matrix, then any biases
    kept: tuple[int, ...]  # the places of the classes that kept their weights


class NewClasses:
    """Fits the starting weights of a head's new classes, against stand-ins for the old ones."""

    def __init__(self, head: NewHead, layer: LastLayer, model: OnnxFile, train: Examples) -> None:
        self._head, self._layer, self._model, self._train = head, layer, model, train
        self._term = train.terms[head.loss]
        self._fitted: dict[bytes, dict[str, Array]] = {}
        labels = train.labels(self._term)
        new = [label for label in np.unique(labels).tolist() if label >= 0 and label not in head.kept]
        places = [np.random.default_rng(0).permutation(np.flatnonzero(labels == label)) for label in new]
        picked = np.sort(np.concatenate([[], *(own[:_ROWS_OF_A_CLASS] for own in places)])).astype(np.int64)
        self._rows, self._labels = train.rows[picked], labels[picked]

    @classmethod
    def among(
        cls, absent: list[tuple[int, ...]], head: NewHead | None, model: OnnxFile, train: Examples
    ) -> Self | None:
        """Make one if the job needs it.

        It does if the rows bring a new class and lack an old one, and the head is a matrix on one vector for each row.
        """
        if head is None or head.layer is None or not absent[head.loss] or len(head.kept) < 2:
            return None
        term, shape = train.terms[head.loss], model.program.stored[head.weights[0]].shape
        if not term.labels_rows or term.class_axis is None or set(shape[2:]) - {1}:
            return None
        new_classes = cls(head, head.layer, model, train)
        return new_classes if len(new_classes._rows) else None

    def head_for(self, rows: Array) -> dict[str, Array]:
        """The head's starting weights, from those of the new classes' rows that are among `rows`."""
        usable = np.isin(self._rows, rows)
        if usable.any() and usable.tobytes() not in self._fitted:
            self._fitted[usable.tobytes()] = self._fit(self._features[usable], self._labels[usable])
        return self._fitted.get(usable.tobytes(), {})

    @cached_property
    def _features(self) -> Array:
        """What the head is given for each of the rows. A map of features counts by its mean."""
        name, train = self._layer.node.inputs[0], self._train
        runner = reference_runner_for(self._model, [name])
        width = self._matrix().shape[1]
        parts = []
        for rows in np.split(self._rows, range(_BATCH, len(self._rows), _BATCH)):
            liveness.tick()
            features = run_reference(runner, train.binding, train.batch(train.take(rows)).inputs, len(rows))[name]
            filled_up = len(rows) + -len(rows) % (train.binding.fixed_rows or 1)
            parts.append(np.reshape(features, (filled_up, width, -1))[: len(rows)].astype(np.float64).mean(axis=2))
        return np.concatenate(parts)

    @property
    def _by_column(self) -> bool:
        node = self._layer.node
        return node.op_type in ("MatMul", "Gemm") and not node.attributes.get("transB")

    def _matrix(self) -> Array:
        """Read the head's matrix, with a row for each class."""
        matrix = self._model.program.stored[self._head.weights[0]].read().astype(np.float64)
        if self._by_column:
            return matrix.T.copy()
        return matrix.reshape(self._term.class_count or 2, -1)

    def _fit(self, features: Array, labels: Array) -> dict[str, Array]:
        stored = self._model.program.stored
        matrix_name, *bias_names = self._head.weights
        matrix = self._matrix()
        old = list(self._head.kept)
        biases = [stored[name].read().astype(np.float64).reshape(-1) for name in bias_names]
        new, places = np.unique(labels, return_inverse=True)
        old_bias = sum(biases, np.zeros(len(matrix)))[old]
        rows, wanted, old_rows, old_shifts = map(torch.from_numpy, (features, places, matrix[old], old_bias))
        matrix[new], bias = _fit_rows(rows, wanted, old_rows, old_shifts, has_bias=bool(biases))
        for place, vector in enumerate(biases):
            vector[new] = 0 if place else bias  # several biases add up, so the first takes it all
        if self._by_column:
            matrix = matrix.T
        values = {matrix_name: matrix, **dict(zip(bias_names, biases, strict=True))}
        return {name: array.reshape(stored[name].shape) for name, array in values.items()}


@torch.enable_grad()
def _fit_rows(features: Tensor, labels: Tensor, old: Tensor, old_bias: Tensor, has_bias: bool) -> tuple[Array, Array]:
    """Fit each new class's row and bias. They start at the old classes' mean, and are pulled towards that."""
    mean_row = old.mean(dim=0)
    row_size = (old - mean_row).square().sum(dim=1).mean().sqrt()
    centre = features.mean(dim=0) * has_bias
    stand_ins = _stand_ins(features, old - mean_row, old_bias - old_bias.mean())
    change = features.new_zeros(int(labels.max()) + 1, features.shape[1]).requires_grad_()
    shift = features.new_zeros(len(change)).requires_grad_()

    def head() -> tuple[Tensor, Tensor]:
        return mean_row + row_size * change, old_bias.mean() + shift * has_bias - row_size * change @ centre

    def loss_on(rows: Tensor, wanted: Tensor) -> Tensor:
        any_old = F.linear(rows, old, old_bias).logsumexp(dim=1, keepdim=True)
        return F.cross_entropy(torch.cat([any_old, F.linear(rows, *head())], dim=1), wanted)

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = loss_on(features, labels + 1) + _STAND_INS_WEIGHT * loss_on(stand_ins, labels.new_zeros(_STAND_INS))
        loss = loss + _PULL * change.square().sum(dim=1).mean()
        loss.backward()
        return loss

    optimizer = LBFGS([change, shift], max_iter=100, line_search_fn="strong_wolfe")
    optimizer.step(closure)
    rows, bias = head()
    return rows.detach().numpy(), bias.detach().numpy()


def _stand_ins(features: Tensor, old: Tensor, old_bias: Tensor) -> Tensor:
    """Make features as the old classes might have them. `old` and `old_bias` have a mean of 0 over the classes."""
    random, count = torch.Generator().manual_seed(0), len(old)
    mean = features.mean(dim=0)
    deviations = features - mean
    # Features move the way that they vary from row to row, or any way where there are too few rows to tell.
    directions = (old @ deviations.T) @ deviations + deviations.square().mean(dim=1).sum().clamp(min=1e-12) * old
    lead = F.linear(features, old, old_bias).amax(dim=1).quantile(0.9).clamp(min=_LEAST_LEAD)
    wanted = lead * (torch.eye(count, dtype=old.dtype) * count - 1) / (count - 1)
    amounts = (wanted - F.linear(mean, old, old_bias)) @ torch.linalg.pinv(directions @ old.T, rtol=1e-4)
    means = mean + amounts @ directions
    classes, rows = (torch.randint(size, (_STAND_INS,), generator=random) for size in (count, len(features)))
    stand_ins = means[classes] + deviations[rows]
    if features.min() >= 0:  # as after a ReLU
        return stand_ins.clamp(min=0)
    return stand_ins
