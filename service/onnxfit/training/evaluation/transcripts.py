"""The character and word error rates of a recogniser, from the best class of each frame."""

import math

import numpy as np
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.losses.ctc import Ctc
from onnxfit.targets.labels import IGNORED
from onnxfit.targets.transcripts.alphabet import collapsed
from onnxfit.targets.transcripts.matching import alphabet_of
from onnxfit.training.evaluation.metrics import LEAST_SKILL

_RATES = ("cer", "wer")


class TranscriptMetrics:
    """Accumulates edits and lengths, so that a rate is that of all texts together, and not a mean of theirs."""

    def __init__(self, loss: Ctc) -> None:
        self._loss = loss
        self._alphabet = alphabet_of(loss.term, loss.class_count)
        self._edits, self._lengths = dict.fromkeys(_RATES, 0), dict.fromkeys(_RATES, 0)
        self._label_counts = np.zeros(loss.class_count, np.int64)
        self._rows, self._loss_per_label = 0, 0.0  # summed over the rows

    def add(self, output: Tensor, target: Tensor) -> Array:
        """Add a batch. Returns how many of each row's characters are right, less those that were inserted."""
        from rapidfuzz.distance import Levenshtein

        labels = target[:, 1:].cpu().numpy()
        self._label_counts += np.bincount(labels[labels != IGNORED], minlength=len(self._label_counts))
        self._loss_per_label += float(self._loss.losses_of_texts(output, target, per_label=True).sum())
        self._rows += len(labels)

        paths = self._loss.by_frame(output).argmax(2).cpu().numpy()
        hits = []
        for path, row in zip(paths, target.cpu().numpy(), strict=True):
            frames, true = row[0], row[1:][row[1:] != IGNORED].tolist()
            read = collapsed(path[:frames], self._loss.blank)
            for rate, split in zip(_RATES, (self._alphabet.characters, self._alphabet.words), strict=True):
                wanted = split(true)
                edits = Levenshtein.distance(wanted, split(read))
                self._edits[rate] += edits
                self._lengths[rate] += len(wanted)
                if rate == "cer":
                    hits.append(len(wanted) - edits)
        return np.array(hits, np.float64)

    def score(self, metric: str) -> float:
        """Return `cer` or `wer`, which is NaN if all texts are empty."""
        return self._edits[metric] / self._lengths[metric] if self._lengths[metric] else math.nan

    def quality(self) -> float:
        """Return the score that `preserve.max_drop` goes by."""
        return 1 - self.score("cer")

    def skill(self) -> float:
        """Return 1 minus the loss for a label over that of guessing the labels' frequencies, or NaN with one label."""
        shares = self._label_counts[self._label_counts > 0] / max(1, self._label_counts.sum())
        entropy = -float(shares @ np.log(shares))
        return 1 - self._loss_per_label / self._rows / entropy if entropy > 0 else math.nan

    def beats_a_constant(self) -> bool:
        """Whether it does better than reading nothing at all."""
        return not self.quality() <= LEAST_SKILL

    def finds_less_than(self, earlier: "TranscriptMetrics") -> bool:
        """Whether it made clearly more errors in the same texts: more by a standard deviation of such a count."""
        before = earlier._edits["cer"]
        return self._edits["cer"] > before + math.sqrt(before)

    def is_far_off(self) -> bool:
        return False
