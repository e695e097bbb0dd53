"""Measures of a model's quality other than its loss, gathered batch by batch. Every row counts alike in them."""

import math
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.losses.classification import ClassificationLoss
from onnxfit.planning.metrics import top_k
from onnxfit.schemas.descriptions import ClassScores, Predictions
from onnxfit.targets.labels import IGNORED

_MOST_CLASSES_LISTED = 1000
_MOST_CLASSES_CONFUSED = 50
_MOST_PREDICTIONS = 200
_FAR_OFF = 5  # times the error of a constant guess
_LEAST_SKILL = 0.01


class Regression:
    def __init__(self, all_rows: int) -> None:
        self.rows = 0
        self.random = np.random.default_rng(0)
        self.picked = np.sort(self.random.choice(all_rows, min(all_rows, _MOST_PREDICTIONS), replace=False))
        self.pairs: list[Tensor] = []
        self.origin: Tensor | None = None  # sums are taken around the first target, or a large mean would swamp them
        self.sums: Tensor | float = 0.0

    def add(self, output: Tensor, target: Tensor) -> None:
        output, target = (each.reshape(len(each), -1).double() for each in (output, target))
        self.origin = target[0].clone() if self.origin is None else self.origin
        error, offset = output - target, target - self.origin
        self.sums += torch.stack([each.sum(0) for each in (error.abs(), error.square(), offset, offset.square())])
        first, end = self.picked.searchsorted([self.rows, self.rows + len(target)])
        if first < end:
            rows = torch.from_numpy(self.picked[first:end] - self.rows)
            places = torch.from_numpy(self.random.integers(target.shape[1], size=len(rows)))
            self.pairs.append(torch.stack([target[rows, places], output[rows, places]]))
        self.rows += len(target)

    def score(self, metric: str) -> float:
        absolute, square, offset, square_offset = torch.as_tensor(self.sums) / self.rows
        if metric == "r2":  # the mean over the outputs whose target varies
            variance = square_offset - offset.square()
            return float((1 - square / variance)[variance > 0].mean())
        return float(absolute.mean() if metric == "mae" else square.mean().sqrt())

    def skill(self) -> float:
        """1 less the squared error's share of a constant guess's. NaN if the target never varies."""
        _, square, offset, square_offset = torch.as_tensor(self.sums) / self.rows
        variance = float((square_offset - offset.square()).sum())
        return 1 - float(square.sum()) / variance if variance > 0 else math.nan

    def beats_a_constant(self) -> bool:
        return not self.skill() <= _LEAST_SKILL

    def is_far_off(self) -> bool:
        return self.score("r2") < -(_FAR_OFF**2)

    def predictions(self) -> Predictions:
        """To the digits of single precision, as each list of jobs carries them."""
        true, predicted = (
            [float(f"{each:.7g}") if math.isfinite(each) else None for each in side]
            for side in torch.cat(self.pairs, dim=1).tolist()
        )
        return Predictions(true=true, predicted=predicted)


class Classification:
    """A single yes-or-no output has two classes. With several, each is a class that rows are in or not."""

    def __init__(self, loss: ClassificationLoss, metrics: Collection[str]) -> None:
        self.loss, self.term, self.metrics = loss, loss.term, metrics
        shape = self.term.row_shape or ()
        self.multi_label = self.term.is_multi_label
        classes = shape[0] if self.multi_label else self.term.class_count or 2
        self.counts = np.zeros((3, classes), np.int64)  # how often each was the truth, the prediction, and both
        is_small = classes <= _MOST_CLASSES_CONFUSED and not self.multi_label
        self.confusion = np.zeros((classes, classes), np.int64) if is_small else None  # by truth, then prediction
        self.sums = dict.fromkeys([*metrics, "accuracy", "perplexity"], 0.0)
        self.entries = 0
        self.ranked: list[tuple[Array, Array]] = []  # scores and truths, for AUC

    def add(self, output: Tensor, target: Tensor) -> Array:
        """Returns how many of each row's labels are right, each as much as its class weighs."""
        logits, labels = self.loss.logits(output), self.term.labels(target.cpu().numpy())
        if self.multi_label:
            self._add_many_labels(scores := logits.cpu().numpy(), labels == 1)
            return np.asarray(((scores > 0) == (labels == 1)).sum(axis=1))
        if self.term.class_axis is None:
            logits = torch.stack([torch.zeros_like(logits), logits], dim=-1)
        kept = labels.reshape(-1) != IGNORED
        logits, labels = logits.flatten(end_dim=-2), labels.reshape(-1)[kept]
        hits = np.zeros(len(kept))
        hits[kept] = self._add_one_label(logits if kept.all() else logits[torch.from_numpy(kept)], labels)
        if isinstance(class_weights := self.term.spec.class_weights, list):
            hits[kept] *= np.array(class_weights)[labels]
        return np.asarray(hits.reshape(len(output), -1).sum(axis=1))

    def _add_one_label(self, logits: Tensor, labels: Array) -> Array:
        """Returns whether each label was predicted."""
        predicted, places = logits.argmax(1).cpu().numpy(), torch.as_tensor(labels, device=logits.device)[:, None]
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
        return np.asarray(predicted == labels)

    def _add_many_labels(self, logits: Array, true: Array) -> None:
        predicted = logits > 0
        self.counts += np.stack([true, predicted, true & predicted]).sum(axis=1)
        self.entries += true.size
        self.sums["perplexity"] += float(np.logaddexp(0, np.where(true, -logits, logits)).sum())
        self.sums["accuracy"] += np.count_nonzero(predicted == true)
        if "auc" in self.metrics:
            self.ranked.append((logits, true))

    def score(self, metric: str) -> float:
        """`f1` and `auc` are means over the classes for which they are defined."""
        if metric in ("f1", "auc"):
            each = self._f1() if metric == "f1" else self._auc()
            return math.nan if np.isnan(each).all() else float(np.nanmean(each))
        mean = self.sums[metric] / self.entries if self.entries else math.nan
        return math.exp(min(mean, 700)) if metric == "perplexity" else float(mean)

    def skill(self) -> float:
        """1 less the cross-entropy's share of that of guessing the classes' frequencies. NaN with a single class."""
        true = self.counts[0]
        rows = self.entries / len(true) if self.multi_label else self.entries
        counts = np.concatenate([true, rows - true]) if self.multi_label else true
        counts = counts[counts > 0]
        entropy = -float(np.sum(counts * np.log(counts / rows)))
        return 1 - self.sums["perplexity"] / entropy if entropy > 0 else math.nan

    def beats_a_constant(self) -> bool:
        """A model that is too sure of itself, or balanced, may have a poor loss and still tell classes apart."""
        if not self.skill() <= _LEAST_SKILL:
            return True
        true, predicted, right = self.counts
        rows = self.entries / len(true) if self.multi_label else self.entries
        by_chance = true * predicted / rows
        spread = math.sqrt(np.sum(by_chance * (1 - true / rows) * (1 - predicted / rows)))
        return bool(np.sum(right - by_chance) > 3 * spread + 1)

    def is_far_off(self) -> bool:
        return self.sums["perplexity"] > _FAR_OFF * math.log(self.term.class_count or 2) * self.entries

    def per_class(self) -> list[ClassScores] | None:
        true, predicted, right = self.counts
        if len(true) > _MOST_CLASSES_LISTED:
            return None
        columns = {
            "precision": _share(right, predicted),
            "recall": _share(right, true),
            "f1": self._f1(),
            "auc": self._auc(),
        }
        names = (not self.multi_label and self.term.spec.classes) or range(len(true))
        if self.multi_label and isinstance(self.term.spec.target, list) and len(self.term.spec.target) == len(true):
            names = list(self.term.spec.target)
        return [
            ClassScores.model_validate(
                {"name": name, "rows": true[at]}
                | {key: None if np.isnan(each[at]) else each[at] for key, each in columns.items()}
            )
            for at, name in enumerate(names)
        ]

    def _f1(self) -> Array:
        true, predicted, right = self.counts
        return _share(2 * right, true + predicted)

    def _auc(self) -> Array:
        if not self.ranked:
            return np.full(self.counts.shape[1], np.nan)
        scores, true = (np.concatenate(part) for part in zip(*self.ranked, strict=True))
        return np.array([_area_under_curve(*each) for each in zip(scores.T, true.T, strict=True)])


def _share(part: Array, whole: Array) -> Array:
    return np.where(whole > 0, part / np.maximum(whole, 1), np.nan)


def _area_under_curve(scores: Array, positive: Array) -> float:
    """The chance that a positive row scores above a negative one, with a tie counted as half."""
    if positive.all() or not positive.any():
        return math.nan
    negatives = np.sort(scores[~positive])
    below = sum(np.searchsorted(negatives, scores[positive], side).sum() for side in ("left", "right"))
    return float(below / (2 * len(negatives) * positive.sum()))
