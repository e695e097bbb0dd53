"""What the losses on classes share: logits, class weights, ignored labels, and classes that the data lacks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.losses.base import Count, LossFunction, weighted_sum
from onnxfit.runtime.values import widened
from onnxfit.targets.labels import IGNORED
from onnxfit.targets.masks import PixelLayout
from onnxfit.targets.terms import LossTerm


class ClassificationLoss(LossFunction):
    """A subclass gives `softmax_losses`, `sigmoid_losses` or both, as its `fit` may choose either."""

    suits_the_solver = True
    can_skip_nan = True

    @classmethod
    def usual_metrics(cls, term: LossTerm) -> list[str]:
        names = ["dice", "iou", "accuracy"] if term.segments else ["accuracy"]
        if term.pixels:
            return names
        if (term.class_count or 0) > 5:
            names.append("top_5_accuracy")
        names += ["f1", "auc"]
        if len(term.row_shape or ()) == 2 and not term.on_frames:  # a label for each position of a sequence
            names.append("perplexity")
        return names

    def __init__(self, term: LossTerm, device: torch.device, absent: tuple[int, ...] = ()) -> None:
        super().__init__(term, device)
        self.has_nothing_to_learn = term.has_nothing_to_learn(absent)
        self.present: Tensor | None = None  # by class, if any is absent
        if absent:
            self.present = torch.tensor([each not in absent for each in range(term.classes_to_keep)], device=device)
            self._present_classes = self.present.nonzero().flatten()
            self._places_among_present = self.present.cumsum(0) - 1
        weights = self.spec.class_weights
        self.class_weights = torch.tensor(weights, dtype=torch.float64, device=device) if weights else None

    def softmax_losses(self, logits: Tensor, labels: Tensor, class_weights: Tensor | None) -> Tensor:
        """A loss for each row of `logits`. `labels` are indices, which may be `IGNORED`, or rows of probabilities."""
        raise NotImplementedError

    def sigmoid_losses(self, logits: Tensor, target: Tensor) -> Tensor:
        """A loss for each logit. `target` has the same shape, and lies from 0 to 1."""
        raise NotImplementedError

    def as_rows(self, output: Tensor, rows: int) -> Tensor:
        if self.term.pixels:
            output = self._pixel_logits(widened(output), self.term.pixels)
        return super().as_rows(output, rows)

    def _pixel_logits(self, output: Tensor, layout: PixelLayout) -> Tensor:
        """Turn a segmenter's output into logits of [rows, classes, height, width], at the size of the masks."""
        assert self.term.row_shape is not None
        size, mask_size = (layout.height, layout.width), self.term.row_shape[1:]
        logits = self._as_logits(output, self.term.uses_sigmoids or layout.channels == 1)
        if layout.class_axis:
            logits = logits.reshape(-1, *size, layout.channels).movedim(-1, 1)
        else:
            logits = logits.reshape(-1, layout.channels, *size)
        if size != mask_size:  # as the callers of such models do
            logits = F.interpolate(logits, mask_size, mode="bilinear", align_corners=False)
        if layout.channels == 1:  # the softmax of 0 and a logit is that logit's sigmoid
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        return logits

    def logits(self, output: Tensor) -> Tensor:
        """Scores that softmax or sigmoid turns into the probabilities, with any class axis last.

        `output` comes from `as_rows`.
        """
        if not self.term.pixels:
            output = self._as_logits(output, self.term.uses_sigmoids)
        return output if self.term.class_axis is None else output.movedim(self.term.class_axis + 1, -1)

    def _as_logits(self, output: Tensor, of_sigmoids: bool) -> Tensor:
        holds, limits = self.term.holds, torch.finfo(output.dtype)
        if of_sigmoids and holds == "probabilities":
            return torch.logit(output, limits.eps)
        if of_sigmoids and holds == "log_probabilities":
            return torch.logit(output.exp(), limits.eps)
        if holds == "probabilities":
            return output.clamp_min(limits.tiny).log()
        return output

    def elements(self, output: Tensor, target: Tensor | None) -> Tensor:
        assert target is not None
        logits = self.logits(output)
        if not self.term.uses_sigmoids:
            return self._over_classes(logits, target)
        if self.term.is_one_against_the_rest:
            return self._one_against_the_rest(logits, target)
        target = target.to(output.dtype)
        losses = self._where_real(self._score_by_score, logits, target)
        return losses if self.class_weights is None else losses * self._binary_weights(target)

    def by_row(self, output: Tensor, target: Tensor | None, weights: Tensor | None) -> Tensor:
        if not self.term.pixels or target is None:
            return super().by_row(output, target, weights)
        # One image at a time, since a loss makes several copies of its scores.
        sums = torch.stack([self.elements(*row).sum() for row in zip(output.split(1), target.split(1), strict=True)])
        return sums if weights is None else sums * weights.to(sums.dtype)

    def elements_per_row(self) -> int:
        return super().elements_per_row() // (self.term.class_count or 1)

    def count(self, target: Tensor | None, weights: Tensor | None, rows: int) -> Count:
        assert target is not None
        if self.spec.reduction == "sum" or self.term.soft_labels:
            return super().count(target, weights, rows)
        if self.term.class_axis is not None:
            labels = (target != IGNORED).double()
            if self.class_weights is not None:
                labels = labels * self.class_weights[target.clamp_min(0)]
            return weighted_sum(labels, weights)
        if self.class_weights is not None:
            return weighted_sum(self._binary_weights(target.double()), weights)
        return super().count(target, weights, rows)

    def _over_classes(self, logits: Tensor, target: Tensor) -> Tensor:
        """A loss for each label, from a softmax over the classes that are present."""
        scores, labels = logits.flatten(end_dim=-2), target.flatten()
        if self.term.soft_labels:
            assert self.term.class_axis is not None
            labels = target.movedim(self.term.class_axis + 1, -1).flatten(end_dim=-2).to(logits.dtype)
        weights = None if self.class_weights is None else self.class_weights.to(logits.dtype)
        if self.present is not None:
            scores, labels, weights = self._among_present(scores, labels, weights)
        return self.softmax_losses(scores, labels, weights).reshape(logits.shape[:-1])

    def _among_present(
        self, scores: Tensor, labels: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        present = self._present_classes
        if self.term.soft_labels:
            labels = labels.index_select(1, present)
        else:
            labels = torch.where(labels == IGNORED, labels, self._places_among_present[labels.clamp_min(0)])
        return scores.index_select(1, present), labels, None if weights is None else weights[present]

    def _one_against_the_rest(self, logits: Tensor, labels: Tensor) -> Tensor:
        """A loss for each label: the sum over a sigmoid for each class."""
        is_the_class = labels[..., None] == torch.arange(logits.shape[-1], device=logits.device)
        losses = self._score_by_score(logits, is_the_class.to(logits.dtype)).sum(dim=-1) * (labels != IGNORED)
        if self.class_weights is None:
            return losses
        return losses * self.class_weights.to(losses.dtype)[labels.clamp_min(0)]

    def _score_by_score(self, logits: Tensor, target: Tensor) -> Tensor:
        if smoothing := self.spec.label_smoothing:
            target = target * (1 - smoothing) + smoothing / 2
        losses = self.sigmoid_losses(logits, target)
        if self.present is None:
            return losses
        return losses * (0 if self.has_nothing_to_learn else self.present)

    def _binary_weights(self, target: Tensor) -> Tensor:
        assert self.class_weights is not None
        negative, positive = self.class_weights.to(target.dtype)
        weights = negative + (positive - negative) * target
        return weights.nan_to_num() if self.term.skips_nan else weights
