"""Metrics other than the loss, accumulated batch by batch. Every row has the same weight in them."""

import math
from collections.abc import Collection, Iterable

import numpy as np
import torch
from torch import Tensor

from onnxfit.data.class_names import is_background
from onnxfit.graph.stored import Array
from onnxfit.losses.classification import ClassificationLoss
from onnxfit.planning.metrics import top_k
from onnxfit.schemas.descriptions import ClassScores, Predictions
from onnxfit.targets.labels import IGNORED

_MOST_CLASSES_LISTED = 1000
_MOST_CLASSES_CONFUSED = 50
_MOST_PREDICTIONS = 200
_FAR_OFF = 5  # times the error of a constant guess
LEAST_SKILL = 0.01


class RegressionMetrics:
    """Accumulates the errors of one regression output, and a random sample of its predictions."""

    def __init__(self, all_rows: int) -> None:
        self.rows = 0
        self.random = np.random.default_rng(0)
        self.picked = np.sort(self.random.choice(all_rows, min(all_rows, _MOST_PREDICTIONS), replace=False))
        self.pairs: list[Tensor] = []
        self.origin: Tensor | None = None  # sums are taken around the first target, or a large mean would swamp them
        self.sums: Tensor | float = 0.0

    def add(self, output: Tensor, target: Tensor) -> None:
        output, target = (each.reshape(len(each), -1).double() for each in (output, target))
        if self.origin is None:
            self.origin = target[0].clone()
        error, offset = output - target, target - self.origin
        self.sums += torch.stack([each.sum(0) for each in (error.abs(), error.square(), offset, offset.square())])
        first, end = self.picked.searchsorted([self.rows, self.rows + len(target)])  # the sampled rows in this batch
        if first < end:
            rows = torch.from_numpy(self.picked[first:end] - self.rows)
            places = torch.from_numpy(self.random.integers(target.shape[1], size=len(rows)))
            self.pairs.append(torch.stack([target[rows, places], output[rows, places]]))
        self.rows += len(target)

    def score(self, metric: str) -> float:
        """Return `r2`, `mae` or `rmse`."""
        absolute, square, offset, square_offset = torch.as_tensor(self.sums) / self.rows
        if metric == "r2":  # the mean over the outputs whose target varies
            variance = square_offset - offset.square()
            return float((1 - square / variance)[variance > 0].mean())
        if metric == "mae":
            return float(absolute.mean())
        return float(square.mean().sqrt())

    def skill(self) -> float:
        """Return 1 minus the squared error over that of a constant guess, or NaN if the target never varies."""
        _, square, offset, square_offset = torch.as_tensor(self.sums) / self.rows
        variance = float((square_offset - offset.square()).sum())
        return 1 - float(square.sum()) / variance if variance > 0 else math.nan

    def quality(self) -> float:
        """Return the score that `preserve.max_drop` goes by."""
        return self.skill()

    def beats_a_constant(self) -> bool:
        return not self.skill() <= LEAST_SKILL

    def is_far_off(self) -> bool:
        """Whether the error is several times that of a constant guess."""
        return self.score("r2") < -(_FAR_OFF**2)

    def predictions(self) -> Predictions:
        """Return the sampled targets and predictions, rounded to single precision since every list of jobs has them."""
        true, predicted = torch.cat(self.pairs, dim=1).tolist()
        return Predictions(true=list(map(_rounded, true)), predicted=list(map(_rounded, predicted)))


class ClassificationMetrics:
    """Accumulates the counts and scores of one classifier output.

    A single yes-or-no output has two classes. With several such outputs, each is a class that a row is in or not.
    """

    def __init__(self, loss: ClassificationLoss, metrics: Collection[str]) -> None:
        self.loss, self.term, self.metrics = loss, loss.term, metrics
        shape = self.term.row_shape or ()
        self.multi_label = self.term.is_multi_label
        classes = shape[0] if self.multi_label else self.term.class_count or 2
        self.counts = np.zeros((3, classes), np.int64)  # how often each was the truth, the prediction, and both
        self.confusion: Array | None = None  # by truth, then prediction
        if classes <= _MOST_CLASSES_CONFUSED and not self.multi_label:
            self.confusion = np.zeros((classes, classes), np.int64)
        self.sums = dict.fromkeys([*metrics, "accuracy", "perplexity"], 0.0)  # the last sums the cross-entropy
        self.entries = 0
        self.ranked: list[tuple[Array, Array]] = []  # scores and truths, for AUC

    def add(self, output: Tensor, target: Tensor) -> Array:
        """Add a batch. Returns how many of each row's labels are right, weighted by class."""
        logits, labels = self.loss.logits(output), self.term.labels(target.cpu().numpy())
        if self.multi_label:
            scores = logits.cpu().numpy()
            self._add_many_labels(scores, labels == 1)
            return np.asarray(((scores > 0) == (labels == 1)).sum(axis=1))
        if self.term.class_axis is None:
            logits = torch.stack([torch.zeros_like(logits), logits], dim=-1)
        logits, labels = logits.flatten(end_dim=-2), labels.reshape(len(output), -1)
        predicted = logits.max(1).indices.cpu().numpy().reshape(labels.shape)
        kept = labels != IGNORED
        if not kept.all():
            logits = logits[torch.from_numpy(kept.reshape(-1))]
        self._add_one_label(logits, labels[kept], predicted[kept])
        return self._row_scores(labels, predicted)

    def _row_scores(self, labels: Array, predicted: Array) -> Array:
        """Score each row by itself. Both arrays are [rows, positions]."""
        hits = (labels == predicted).astype(np.float64)
        if isinstance(class_weights := self.term.spec.class_weights, list):
            hits *= np.array(class_weights)[labels.clip(0)]
        return np.asarray(hits.sum(axis=1))

    def _add_one_label(self, logits: Tensor, labels: Array, predicted: Array) -> None:
        """Add entries that have one class each."""
        places = torch.as_tensor(labels, device=logits.device)[:, None]
        for row, each in zip(self.counts, (labels, predicted, labels[predicted == labels]), strict=True):
            row += np.bincount(each, minlength=len(row))
        if (confusion := self.confusion) is not None:
            cells = np.bincount(labels * len(confusion) + predicted, minlength=confusion.size)
            confusion += cells.reshape(confusion.shape)
        self.entries += len(labels)
        self.sums["accuracy"] += np.count_nonzero(predicted == labels)
        for metric in self.metrics:
            if k := top_k(metric):
                self.sums[metric] += int((logits.topk(min(k, logits.shape[1])).indices == places).sum())
        self.sums["perplexity"] += float((logits.logsumexp(1, keepdim=True) - logits.gather(1, places)).sum())
        if "auc" in self.metrics:
            scores = logits.double().log_softmax(1).cpu().numpy()
            self.ranked.append((scores, labels[:, None] == np.arange(scores.shape[1])))

    def _add_many_labels(self, logits: Array, true: Array) -> None:
        predicted = logits > 0
        self.counts += np.stack([true, predicted, true & predicted]).sum(axis=1)
        self.entries += true.size
        self.sums["perplexity"] += float(np.logaddexp(0, np.where(true, -logits, logits)).sum())
        self.sums["accuracy"] += np.count_nonzero(predicted == true)
        if "auc" in self.metrics:
            self.ranked.append((logits, true))

    def score(self, metric: str) -> float:
        """Return a metric by name. `f1` and `auc` are means over the classes for which they are defined."""
        if metric == "f1":
            return _mean_where_defined(self._f1())
        if metric in ("dice", "iou"):
            return self._of_the_foreground(self._f1() if metric == "dice" else self._iou())
        if metric == "auc":
            return _mean_where_defined(self._auc())
        if not self.entries:
            return math.nan
        mean = self.sums[metric] / self.entries
        if metric == "perplexity":
            return math.exp(min(mean, 700))  # a little more would overflow
        return float(mean)

    def _of_the_foreground(self, by_class: Array) -> float:
        """Return the foreground's score where there are two classes, and otherwise the mean over the classes."""
        if len(by_class) > 2 or self.multi_label:
            return _mean_where_defined(by_class)
        _, second = self.term.spec.classes or (0, 1)
        return float(by_class[0] if is_background(second) else by_class[1])

    def quality(self) -> float:
        """Return the score that `preserve.max_drop` goes by."""
        return self.score("accuracy")

    def skill(self) -> float:
        """Return 1 minus the cross-entropy over that of guessing the class frequencies, or NaN with a single class."""
        counts, rows = self.counts[0], self._rows()
        if self.multi_label:
            counts = np.concatenate([counts, rows - counts])
        counts = counts[counts > 0]
        entropy = -float(np.sum(counts * np.log(counts / rows)))
        return 1 - self.sums["perplexity"] / entropy if entropy > 0 else math.nan

    def beats_a_constant(self) -> bool:
        """Whether the loss shows skill, or the answers are right clearly more often than by chance.

        A model that is overconfident, or trained with balanced classes, may have a poor loss and still tell them apart.
        """
        if not self.skill() <= LEAST_SKILL:
            return True
        true, predicted, right = self.counts
        rows = self._rows()
        by_chance = true * predicted / rows
        spread = math.sqrt(np.sum(by_chance * (1 - true / rows) * (1 - predicted / rows)))
        return bool(np.sum(right - by_chance) > 3 * spread + 1)

    def is_far_off(self) -> bool:
        """Whether the cross-entropy is several times that of a uniform guess."""
        return self.sums["perplexity"] > _FAR_OFF * math.log(self.term.class_count or 2) * self.entries

    def per_class(self) -> list[ClassScores] | None:
        """Return each class's scores, or None if there are too many classes to list."""
        true, predicted, right = self.counts
        if len(true) > _MOST_CLASSES_LISTED:
            return None
        columns = {
            "precision": _share(right, predicted),
            "recall": _share(right, true),
            "f1": self._f1(),
            "auc": self._auc(),
        }
        scores = []
        for index, name in enumerate(self._class_names()):
            defined = {key: None if np.isnan(values[index]) else values[index] for key, values in columns.items()}
            scores.append(ClassScores.model_validate({"name": name, "rows": true[index]} | defined))
        return scores

    def _class_names(self) -> Iterable[object]:
        """Return the classes' names, which are the target's columns for a multi-label output, or else their numbers."""
        spec, count = self.term.spec, self.counts.shape[1]
        if not self.multi_label:
            return spec.classes or range(count)
        if isinstance(spec.target, list) and len(spec.target) == count:
            return spec.target
        return range(count)

    def _rows(self) -> float:
        if self.multi_label:  # each row has an entry for every class
            return self.entries / self.counts.shape[1]
        return self.entries

    def _f1(self) -> Array:
        true, predicted, right = self.counts
        return _share(2 * right, true + predicted)

    def _iou(self) -> Array:
        true, predicted, right = self.counts
        return _share(right, true + predicted - right)

    def _auc(self) -> Array:
        if not self.ranked:
            return np.full(self.counts.shape[1], np.nan)
        scores, true = (np.concatenate(part) for part in zip(*self.ranked, strict=True))
        return np.array([_area_under_curve(*each) for each in zip(scores.T, true.T, strict=True)])


def _rounded(number: float) -> float | None:
    return float(f"{number:.7g}") if math.isfinite(number) else None


def _mean_where_defined(by_class: Array) -> float:
    if np.isnan(by_class).all():
        return math.nan
    return float(np.nanmean(by_class))


def _share(part: Array, whole: Array) -> Array:
    return np.where(whole > 0, part / np.maximum(whole, 1), np.nan)


def _area_under_curve(scores: Array, positive: Array) -> float:
    """The chance that a positive row scores above a negative one, with a tie counted as half."""
    if positive.all() or not positive.any():
        return math.nan
    negatives = np.sort(scores[~positive])
    below = sum(np.searchsorted(negatives, scores[positive], side).sum() for side in ("left", "right"))
    return float(below / (2 * len(negatives) * positive.sum()))


class FrameRegressionMetrics(RegressionMetrics):
    """The errors of an output whose numbers follow each other in time, as a denoiser's samples do.

    All of a target's numbers count as values of one quantity, and NaN marks the padding.
    """

    def __init__(self, all_rows: int) -> None:
        super().__init__(1)
        self._by_row = RegressionMetrics(all_rows)  # for its sample of predictions

    def add(self, output: Tensor, target: Tensor) -> None:
        output, target = output.reshape(len(output), -1), target.reshape(len(target), -1)
        is_real = ~target.isnan()
        super().add(output[is_real], target[is_real])
        # One real number of each row, from a place that does not depend on its batch.
        ranks = is_real.cumsum(1)
        middles = torch.searchsorted(ranks, (ranks[:, -1:] + 1) // 2)
        self._by_row.add(output.gather(1, middles), target.gather(1, middles))

    def predictions(self) -> Predictions:
        return self._by_row.predictions()
