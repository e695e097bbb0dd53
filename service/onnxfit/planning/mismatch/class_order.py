"""Puts classes that the model does not name in the order that its own outputs support."""

import math
from dataclasses import replace

import numpy as np

from onnxfit.data.feeds import LabelFeed
from onnxfit.data.lazy import Array
from onnxfit.graph.files import OnnxFile
from onnxfit.planning.examples import Examples
from onnxfit.planning.mismatch.evidence import Evidence, cheapest_assignment, log_softmax
from onnxfit.planning.mismatch.sample import Sample, SampleScorer, affordable_rows
from onnxfit.targets.labels import IGNORED
from onnxfit.targets.terms import LossTerm

_GUESSED = "classes_guessed"
_ROWS_SEARCHED = 2**16  # for rows of the rarest classes
_ROWS_FOR_A_CLASS = 3
_MOST_POSITIONS = 256  # of a row that has many labels
_SCORES_AT_ONCE = 2**20


def with_class_order(model: OnnxFile, examples: Examples) -> Examples:
    """Reorder each loss's guessed classes. They stay sorted, with their warning, if the outputs support no order."""
    terms = []
    for term in examples.terms:
        if any(warning.code == _GUESSED for warning in term.warnings):
            with np.errstate(all="ignore"):  # scores that overflow support no order
                order = _supported_order(model, examples, term)
            if order is not None:
                term = _reordered(term, order)
        terms.append(term)
    return replace(examples, terms=terms)


def _reordered(term: LossTerm, order: Array) -> LossTerm:
    assert isinstance(term.target, LabelFeed)
    assert term.spec.classes is not None
    target = replace(term.target, classes=tuple(term.target.classes[at] for at in order))
    warnings = tuple(warning for warning in term.warnings if warning.code != _GUESSED)
    return replace(term.choosing(classes=[term.spec.classes[at] for at in order]), target=target, warnings=warnings)


def _supported_order(model: OnnxFile, examples: Examples, term: LossTerm) -> Array | None:
    """Find, for each output, the position of its class in sorted order."""
    count = term.class_count or 2
    affordable = affordable_rows(model, examples)
    if count * _ROWS_FOR_A_CLASS > 8 * affordable:
        return None
    examples = replace(examples, rows=_rows_of_every_class(examples, term, affordable))
    scorer = SampleScorer(model, examples, term)
    sample = None
    if term.labels_rows:
        sample = Sample(model, examples, scorer)
        scores, labels = sample.scores, sample.truth
    else:
        scores, labels = _at_some_positions(examples, scorer)
    if term.class_axis is None:
        scores, labels = np.hstack([0 * scores, scores]), np.hstack([1 - labels, labels])
    # Only one class may be missing, as it takes the output that is left.
    if not np.isfinite(scores).all() or np.count_nonzero(labels.any(axis=0)) < max(count - 1, 2):
        return None
    probabilities = np.exp(log_softmax(scores))
    # The likeliest order places rare classes best. But where drift has tilted all scores, only covariance still tells.
    likelihood = np.log(probabilities + 1e-4).T @ labels + 2 * np.eye(count)
    covariance = (probabilities - probabilities.mean(axis=0)).T @ labels + 0.5 * np.eye(count)
    for gains in (likelihood, covariance):
        order = cheapest_assignment(-gains)
        if _is_supported(probabilities, labels[:, order], sample):
            return order
    return None


def _is_supported(probabilities: Array, labels: Array, sample: Sample | None) -> bool:
    """Tell whether the outputs follow these labels better than the best of all orders would for an untrained model."""
    rows, count = labels.shape
    log_orders = math.lgamma(count + 1)
    spread = probabilities - probabilities.mean(axis=0)
    variation = ((labels - labels.mean(axis=0)) ** 2).sum()
    correlation = (spread * labels).sum() / np.sqrt((spread**2).sum() * variation)
    if not correlation * math.sqrt(rows * (count - 1)) > math.sqrt(2 * (log_orders + 3)):
        return False  # the noise of so few rows
    skill = 1 - ((probabilities - labels) ** 2).sum() / variation
    if sample is None:
        return bool(skill > 0)
    evidence = Evidence(sample, labels[:, -sample.truth.shape[1] :])
    if skill > max(0.6 * evidence.refit_skill, 0):
        return True
    # Drift spoils a model's probabilities sooner than its ranking.
    chance = evidence.chance_on_any_scale(sample.scores, sample.features)
    return correlation**2 > 0.6 * evidence.refit_skill and np.log(chance) + log_orders < math.log(0.02)


def _rows_of_every_class(examples: Examples, term: LossTerm, count: int) -> Array:
    """Draw `count` rows, and add a few of each class that is rare among them."""
    assert term.target is not None
    rows = np.random.default_rng(0).choice(examples.rows, min(len(examples.rows), _ROWS_SEARCHED), replace=False)
    if not term.labels_rows:
        return rows[:count]
    labels = term.target.take(examples.dataset, rows)
    firsts = [np.flatnonzero(labels == label)[:_ROWS_FOR_A_CLASS] for label in range(term.class_count or 2)]
    return np.asarray(rows[np.union1d(np.arange(min(count, len(rows))), np.concatenate(firsts))])


def _at_some_positions(examples: Examples, scorer: SampleScorer) -> tuple[Array, Array]:
    """Gather scores and one-hot labels from rows that have a label for each token or pixel."""
    term = scorer.term
    random = np.random.default_rng(0)
    examples = replace(examples, terms=[term])
    scores, labels = [], []
    for flat in examples.in_order(max(1, _SCORES_AT_ONCE // math.prod(term.row_shape or ()))):
        batch = examples.batch(flat)
        target = np.asarray(batch.targets[0]).ravel()
        picked = random.permutation(np.flatnonzero(target != IGNORED))[: batch.rows * _MOST_POSITIONS]
        scores.append(scorer.scores(batch.inputs, batch.rows).reshape(len(target), -1)[picked])
        labels.append(target[picked, None])
    outputs = np.arange(term.class_count) if term.class_count else 1
    return np.vstack(scores), (np.vstack(labels) == outputs).astype(np.float64)
