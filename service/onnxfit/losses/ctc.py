"""Connectionist temporal classification: the chance of a text, summed over all ways to lay it along the frames."""

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.losses.base import LossFunction, implements
from onnxfit.targets.labels import IGNORED
from onnxfit.targets.output_and_target import OutputAndTarget
from onnxfit.targets.terms import LossTerm
from onnxfit.targets.transcripts.matching import fit_transcripts

_LEAST_LOG_PROBABILITY = -1e4  # torch's gradient is NaN at minus infinity


@implements("ctc")
class Ctc(LossFunction):
    """Its target is a `TranscriptFeed`'s. A mean divides each row's loss by the length of its text, as torch's does."""

    why_not_traceable = "the loss `ctc` depends on the length of each text"

    @classmethod
    def fit(cls, term: LossTerm, pair: OutputAndTarget) -> LossTerm:
        return fit_transcripts(term, pair)

    @classmethod
    def usual_metrics(cls, term: LossTerm) -> list[str]:
        return ["cer", "wer"]

    def __init__(self, term: LossTerm, device: torch.device, absent: tuple[int, ...] = ()) -> None:
        super().__init__(term, device)
        assert term.row_shape is not None
        assert term.frame_axis is not None
        assert term.spec.blank is not None
        self.blank, self.class_count = term.spec.blank, term.row_shape[1 - term.frame_axis]
        self._frame_axis = term.frame_axis

    def elements_per_row(self) -> int:
        return 1

    def by_frame(self, output: Tensor) -> Tensor:
        """The scores as [rows, frames, classes]."""
        return output.movedim(self._frame_axis + 1, 1)

    def log_probabilities(self, output: Tensor) -> Tensor:
        scores = self.by_frame(output)
        if self.term.holds == "probabilities":
            scores = scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
        return scores.log_softmax(-1)

    def elements(self, output: Tensor, target: Tensor | None) -> Tensor:
        assert target is not None
        return self.losses_of_texts(output, target, per_label=self.spec.reduction == "mean")

    def losses_of_texts(self, output: Tensor, target: Tensor, per_label: bool) -> Tensor:
        """Compute each row's loss on the host, since the gradient of CUDA's kernel is not deterministic."""
        target = target.cpu()
        frames, labels = target[:, 0], target[:, 1:]
        lengths = (labels != IGNORED).sum(1)

        # Of an alphabet of thousands, only the blank and the batch's own symbols need to be moved.
        labels = torch.where(labels == IGNORED, self.blank, labels)
        used, places = F.pad(labels, (1, 0), value=self.blank).unique(return_inverse=True)
        scores = self.log_probabilities(output.narrow(self._frame_axis + 1, 0, int(frames.max())))
        scores = scores.index_select(2, used.to(output.device)).cpu().clamp_min(_LEAST_LOG_PROBABILITY)
        losses = F.ctc_loss(scores.transpose(0, 1), places[:, 1:], frames, lengths, int(places[0, 0]), "none")

        # torch adds each probability to its gradient, which cancels only in a softmax over the very same classes.
        is_real = torch.arange(scores.shape[1]) < frames[:, None]
        surplus = (scores.exp().sum(2) * is_real).sum(1)
        losses = losses - (surplus - surplus.detach())
        if per_label:
            losses = losses / lengths.clamp_min(1)
        return losses.to(output.device)

    def distance(self, output: Tensor, at_start: Tensor) -> Tensor:
        """The Kullback-Leibler divergence of each frame's classes from the starting model's, averaged over frames."""
        now, start = (self.log_probabilities(each).clamp_min(_LEAST_LOG_PROBABILITY) for each in (output, at_start))
        return F.kl_div(now, start, reduction="none", log_target=True).sum(2).mean(1)
