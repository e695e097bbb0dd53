"""A sample of rows, and the model's scores for them, as given or with their features changed."""

import math
from functools import cached_property

import numpy as np

from onnxfit.data.feeds import ColumnFeed
from onnxfit.data.lazy import Array
from onnxfit.errors import InvalidInput
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.reference_runner import ReferenceRunFailed, ReferenceRunner
from onnxfit.graph.stored import is_float
from onnxfit.planning.examples import Examples
from onnxfit.runtime.batches import run_reference
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.targets.terms import LossTerm

_FEWEST_ROWS, _MOST_ROWS = 32, 512
_MOST_NUMBERS = 2**17  # in a sample's inputs
_MOST_WORK = 2**28  # multiplications, for one pass over a sample
_MOST_WORK_FOR_A_ROW, _LARGEST_ROW = 2**34, 2**19  # beyond these, the model is not run at all
SEARCH_ROWS, MOST_SEARCH_WORK = 96, 2**31  # for trying many variants of the features
_UNITS = np.array([0, 1e-3, 1e-2, 0.1, 0.4, 2.5, 10, 100])[:, None, None]
_MOST_RESCALED = 128  # columns
_WORK_OF_A_CALL = 2**18
_MOST_CATEGORIES = 64
_LEAST_PROBABILITY = 1e-30
_LARGEST_NUMBER = 1e60  # so that sums of squares stay finite


def work_per_row(model: OnnxFile, examples: Examples) -> float:
    """Estimate the multiplications for one row from sizes alone, so that a verdict never depends on timing."""
    weights = sum(math.prod(stored.shape) for stored in model.program.stored.values())
    calls = 1 / examples.binding.fixed_rows if examples.binding.fixed_rows else 0
    # Convolutions and attention use each weight at many positions.
    return (1 + weights) * math.sqrt(_row_size(examples)) + calls * _WORK_OF_A_CALL


def affordable_rows(model: OnnxFile, examples: Examples) -> int:
    """Choose how many rows a sample may have. 0 if even the fewest that could show anything are too costly."""
    work, size = work_per_row(model, examples), _row_size(examples)
    if work > _MOST_WORK_FOR_A_ROW or size > _LARGEST_ROW:
        return 0
    return max(int(min(_MOST_WORK / work, _MOST_NUMBERS / size, _MOST_ROWS)), _FEWEST_ROWS)


def _row_size(examples: Examples) -> int:
    feeds = examples.binding.rows.values()
    return max(1, sum(math.prod(feed.row_shape) for feed in feeds if isinstance(feed, ColumnFeed)))


class SampleScorer:
    """Runs the model in onnxruntime for one loss, and gives its scores and its target with the classes last."""

    def __init__(self, model: OnnxFile, examples: Examples, term: LossTerm) -> None:
        self.model, self.binding, self.term = model, examples.binding, term
        self.work_per_row = work_per_row(model, examples)

    @cached_property
    def _runner(self) -> ReferenceRunner:
        return reference_runner_for(self.model, [self.term.reading])

    def scores(self, inputs: dict[str, Array], rows: int) -> Array:
        """Compute values or logits, as [rows, positions and classes]. They are NaN where the model fails."""
        # A large model's activations for all rows at once might not fit in memory.
        step = max(int(_MOST_WORK / self.work_per_row), self.binding.fixed_rows or 8)
        parts = []
        for start in range(0, rows, step):
            part = {name: values[start : start + step] for name, values in inputs.items()}
            parts.append(self._run(part, min(step, rows - start)))
        term = self.term
        scores = np.concatenate(parts)
        if term.classifies and term.holds != "logits":
            scores = _logits(scores, term)
        if term.class_axis is not None:
            scores = np.moveaxis(scores, term.class_axis + 1, -1)
            scores = scores - scores.mean(axis=-1, keepdims=True)
        return scores.reshape(rows, -1)

    def _run(self, inputs: dict[str, Array], rows: int) -> Array:
        shape = self.term.row_shape or ()
        try:
            outputs = run_reference(self._runner, self.binding, inputs, rows)[self.term.reading.name]
            return np.asarray(outputs, np.float64).reshape(-1, *shape)[:rows]
        except (ReferenceRunFailed, InvalidInput, ValueError):  # changed features may break a lookup, a loop or a shape
            return np.full((rows, *shape), np.nan)


def _logits(outputs: Array, term: LossTerm) -> Array:
    """Turn probabilities, or their logarithms, into finite logits.

    A loss's own `logits` clamps at the limits of the output's type. These bounds are fixed, and also hold for
    log-probabilities of -inf, since the checks take sums of squares of the result.
    """
    logarithms = outputs
    if term.holds != "log_probabilities":
        logarithms = np.log(outputs.clip(0))
    logarithms = np.where(np.isneginf(logarithms), math.log(_LEAST_PROBABILITY), logarithms)
    if term.class_axis is not None:
        return logarithms
    return logarithms - np.log((1 - np.exp(logarithms)).clip(1e-7))


class Sample:
    """Some rows of a dataset. Its features are the numbers of all float inputs, side by side."""

    def __init__(self, model: OnnxFile, examples: Examples, scorer: SampleScorer | None) -> None:
        self.model, self.examples, self.scorer = model, examples, scorer
        flat = examples.take(examples.rows)
        counted = examples.counting(flat)
        self._batch = examples.batch([values[counted] for values in flat])
        self.rows = self._batch.rows
        self.row_numbers = examples.rows[counted]
        self.feeds = {
            name: feed
            for name, feed in examples.binding.rows.items()
            if isinstance(feed, ColumnFeed) and is_float(feed.dtype)
        }
        features = self._side_by_side([self._batch.inputs[name] for name in self.feeds])
        self.features = features.clip(-_LARGEST_NUMBER, _LARGEST_NUMBER)

    @cached_property
    def names(self) -> list[str]:
        """How `inputs` would name each feature."""
        names = []
        for feed in self.feeds.values():
            for column in feed.columns:
                width = math.prod(self.examples.dataset.columns[column].shape[1:])
                if width == 1:
                    names.append(column)
                else:
                    names += [f"{column}[{at}]" for at in range(width)]
        return names

    @property
    def term(self) -> LossTerm:
        assert self.scorer is not None
        return self.scorer.term

    @cached_property
    def truth(self) -> Array:
        """The target as [rows, outputs]. Labels are one-hot."""
        term = self.term
        (target,) = (
            values for own, values in zip(self.examples.terms, self._batch.targets, strict=True) if own is term
        )
        assert target is not None
        if term.class_count and not term.soft_labels:
            target = target.reshape(-1, 1) == np.arange(term.class_count)
        return target.reshape(self.rows, -1).astype(np.float64).clip(-_LARGEST_NUMBER, _LARGEST_NUMBER)

    @cached_property
    def scores(self) -> Array:
        """The model's scores for the rows as they are given."""
        assert self.scorer is not None
        return self.scorer.scores(self._batch.inputs, self.rows)

    def scores_for(self, variants: Array) -> Array:
        """Score other features, of the shape [variants, rows, features], in one call. The rows are the first ones."""
        assert self.scorer is not None
        count, rows = variants.shape[:2]
        inputs = {
            name: np.concatenate([values[:rows]] * count)
            for name, values in self._batch.inputs.items()
            if name not in self.feeds
        }
        start = 0
        for name, feed in self.feeds.items():
            end = start + math.prod(feed.row_shape)
            inputs[name] = variants[..., start:end].reshape(-1, *feed.row_shape).astype(feed.dtype, copy=False)
            start = end
        return self.scorer.scores(inputs, count * rows).reshape(count, rows, -1)

    def scores_in_other_units(self) -> Array:
        """Score the first rows with each column in turn multiplied by each of a few factors: the simplest drift."""
        features, count = self.features[:SEARCH_ROWS], self.features.shape[1]
        scores = [self.scores[None, :SEARCH_ROWS]]
        work = count * len(_UNITS) * len(features) * work_per_row(self.model, self.examples)
        if count <= _MOST_RESCALED and work <= MOST_SEARCH_WORK:
            for at in range(count):
                scores.append(self.scores_for(features * np.where(np.arange(count) == at, _UNITS, 1)))
        return np.concatenate(scores)

    def regressors(self, features: Array) -> Array:
        """Gather what a linear model could use: these features without gaps, integers, and text as one-hot columns."""
        gaps = np.isnan(features)
        if gaps.any():
            features = np.where(gaps, column_statistics(features)[0], features)
        parts = [features]
        for name, values in self._batch.inputs.items():
            if values.dtype.kind in "biu":
                parts.append(values)
            elif name not in self.feeds and values.size == self.rows:
                categories, codes = np.unique(values.astype(str), return_inverse=True)
                if len(categories) <= _MOST_CATEGORIES:
                    parts.append(np.eye(len(categories))[codes])
        return self._side_by_side(parts)

    def _side_by_side(self, parts: list[Array]) -> Array:
        flat = [part.reshape(self.rows, math.prod(part.shape[1:])) for part in parts]
        return np.hstack([np.empty((self.rows, 0)), *flat], dtype=np.float64, casting="unsafe")


def column_statistics(values: Array) -> tuple[Array, Array]:
    """Compute each column's mean and standard deviation, leaving out its gaps."""
    present = ~np.isnan(values)
    counts = present.sum(axis=0).clip(1)
    mean = values.sum(axis=0, where=present) / counts
    return mean, np.sqrt(((values - mean) ** 2).sum(axis=0, where=present) / counts)


def standardised(values: Array) -> Array:
    """Give each column a mean of 0 and a standard deviation of 1. A constant one becomes 0."""
    mean, deviation = column_statistics(values)
    varies = deviation > 1e-7 * np.abs(mean)
    return (values - mean) / np.where(varies, deviation, np.inf)


def share_one_range(features: Array) -> bool:
    """Tell whether the columns look like readings of one kind, such as pixels."""
    largest = np.abs(np.nan_to_num(features)).max(axis=0)
    return bool(np.median(largest) >= 0.5 * np.quantile(largest, 0.95, method="nearest"))
