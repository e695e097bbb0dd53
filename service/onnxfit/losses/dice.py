"""The soft Dice loss, which counts a small object as much as its large background. Cross-entropy may be added to it.

Each row has a Dice loss of its own: the mean over the classes that the row has, the background among them. So a row's
loss does not depend on its batch, and a model earns nothing for the classes that it rightly leaves out.
"""

import torch
from torch import Tensor

from onnxfit.losses.base import implements
from onnxfit.losses.binary_cross_entropy import BinaryCrossEntropy
from onnxfit.targets.classification import fit_sigmoids, fit_softmax
from onnxfit.targets.defaults import has_a_softmax
from onnxfit.targets.labels import IGNORED
from onnxfit.targets.output_and_target import OutputAndTarget
from onnxfit.targets.terms import LossTerm

_TINY = 1e-12  # keeps 0 / 0 from being NaN


@implements("dice")
class DiceLoss(BinaryCrossEntropy):
    suits_the_solver = False
    can_skip_nan = False

    @classmethod
    def fit(cls, term: LossTerm, pair: OutputAndTarget) -> LossTerm:
        if term.spec.cross_entropy_weight is None:
            was_asked_for = pair.loss.kind is not None
            term = term.choosing(cross_entropy_weight=0.0 if was_asked_for else 1.0)
        term = fit_softmax(term, pair) if has_a_softmax(pair) else fit_sigmoids(term, pair)
        if term.labels_rows:
            raise pair.mismatch("`dice` needs a label for each pixel or position, and not one for the whole row")
        return term

    def elements(self, output: Tensor, target: Tensor | None) -> Tensor:
        assert target is not None
        losses, labels = self._dice_by_row(self.logits(output), target)
        if self.spec.reduction == "mean":  # which divides by the labels, so that the cross-entropy is the usual one
            losses = losses * labels
        if self.has_nothing_to_learn:
            losses = losses * 0
        if weight := self.spec.cross_entropy_weight:
            losses = losses + weight * super().elements(output, target).flatten(1).sum(1)
        return losses

    def _dice_by_row(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's Dice loss, and how many labels `count` finds in the row."""
        if self.term.class_axis is None:
            overlap, found, true = self._sums_of_two_classes(logits.flatten(1), target.flatten(1))
        else:
            overlap, found, true = self._sums_by_class(logits.movedim(-1, 1).flatten(2), target)
        weights = true.new_ones(true.shape[1])
        if self.class_weights is not None:
            weights = self.class_weights.to(true.dtype)
        if self.term.class_axis is not None and self.class_weights is not None and self.present is not None:
            weights = weights[self._present_classes]

        dice = 2 * overlap / (found + true).clamp_min(_TINY)
        shares = (true > 0) * weights
        losses = (shares * (1 - dice)).sum(1) / shares.sum(1).clamp_min(_TINY)
        if self.term.soft_labels:
            return losses, true.sum(1)
        return losses, (true * weights).sum(1)

    def _sums_by_class(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Sum the overlap, the prediction and the truth, each to [rows, classes]. `logits` has the pixels last."""
        assert self.term.class_axis is not None
        classes = torch.arange(logits.shape[1], device=logits.device)
        if self.present is not None:
            classes = self._present_classes
            logits = logits.index_select(1, classes)
        probabilities = logits.sigmoid() if self.term.uses_sigmoids else logits.softmax(1)
        if self.term.soft_labels:
            truth = target.movedim(self.term.class_axis + 1, 1).flatten(2).index_select(1, classes).to(logits.dtype)
            found = probabilities.sum(2)
        else:
            labels = target.flatten(1).unsqueeze(1)
            truth = (labels == classes[:, None]).to(logits.dtype)
            # A product sums the pixels that are not ignored, with no copy of all the probabilities.
            found = ((labels != IGNORED).to(logits.dtype) @ probabilities.transpose(1, 2)).squeeze(1)
        return (probabilities * truth).sum(2), found, truth.sum(2)

    def _sums_of_two_classes(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Do what `_sums_by_class` does, where each logit is that of the foreground against the background."""
        probabilities, truth = logits.sigmoid(), target.to(logits.dtype)
        probabilities, truth = (torch.stack([1 - each, each], 1) for each in (probabilities, truth))
        return (probabilities * truth).sum(2), probabilities.sum(2), truth.sum(2)
