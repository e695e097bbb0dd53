"""A support vector machine is a dense layer on its kernel's values. The vectors stay, and their coefficients move."""

import torch
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.runtime.ops.ml.svms import cells_of_coefficients, kernel_values, pairs_of
from onnxfit.runtime.values import to_numpy
from onnxfit.training.solving.parts.base import Packing
from onnxfit.training.solving.parts.dense import DensePart


class SvmPart(DensePart):
    """The coefficients and intercepts of a support vector machine.

    A label follows the margins' signs, and a probability is a half at `-prob_b / prob_a`. So that the two agree,
    `prob_b` goes into the margins, and is written as 0.
    """

    def features(self, given: Tensor) -> Array:
        settings, values = self.layer.node.attributes, given.double()
        if settings.get("n_supports") or settings.get("vectors_per_class"):
            kernel = settings.get("kernel_type", "LINEAR"), settings.get("kernel_params", (0.0, 0.0, 0.0))
            values = kernel_values(values, settings["support_vectors"], *kernel)
        return to_numpy(values.float())

    def _spreads(self) -> Tensor:
        """Return each vector's unit, with a floor so that one far from all new rows gets no larger steps."""
        spreads = super()._spreads()
        if self.layer.node.attributes.get("support_vectors"):
            return spreads.clamp(min=spreads.mean())
        return spreads

    def _read(self) -> tuple[Tensor, Tensor]:
        layer, settings = self.layer, self.layer.node.attributes
        rho, vectors = self.start[layer.bias], len(self.mean)
        by_class = settings.get("vectors_per_class", ())
        self.classes = len(by_class)
        cells = torch.from_numpy(cells_of_coefficients(by_class)) if by_class else torch.arange(vectors)
        self._matrix = Packing(cells, (vectors, len(rho)))
        self._bias = Packing(torch.arange(len(rho)), (len(rho),))
        self._slopes: Tensor | None = None
        if layer.others and settings.get("prob_a"):
            self._slopes = torch.tensor(settings["prob_a"])
            rho = rho + torch.where(self._slopes == 0, 0, self.start[layer.others[0]] / self._slopes)
        return self._matrix.packed(self.start[layer.matrix]), rho

    def _written(self, table: Tensor, bias: Tensor) -> dict[str, Tensor]:
        return super()._written(table, bias) | {name: torch.zeros_like(bias) for name in self.layer.others}

    def contests(self, features: Tensor, table: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
        """Return logits that make cross-entropy a loss on the margins between each row's class and the others.

        With more than two classes, the label is a vote of the pairs. A loss on the file's own scores would be content
        with margins that outvote the right class, as long as its score is high.
        """
        margins = self.scores(features, table, bias)
        return self._odds_against(margins)[torch.arange(len(margins)), labels.reshape(-1).clamp(min=0)]

    def _finished(self, scores: Tensor) -> Tensor:
        if self._slopes is None:
            return torch.cat([-scores, scores], 1) if self.classes == 2 else scores
        # libsvm's coupling of the pairs stops short of its solution, so it is not smooth. This closed form (Price and
        # others, 1994) has the same solution wherever the pairs agree with each other.
        return (-self._odds_against(scores).logsumexp(2)).softmax(1)

    def _odds_against(self, margins: Tensor) -> Tensor:
        """Return, for each class, the log-odds of each other class against it."""
        first, second = torch.from_numpy(pairs_of(self.classes)).T
        second_wins = -margins if self._slopes is None else margins * self._slopes
        odds = margins.new_zeros(len(margins), self.classes, self.classes)
        odds[:, first, second], odds[:, second, first] = second_wins, -second_wins
        return odds
