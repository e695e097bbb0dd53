"""Notices a classifier that was trained with balanced class weights, and trains it so again.

Such a model scores the classes as if all were equally common. The plain loss would undo that, and with it the model's
recall of the rare ones.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnxfit.graph.files import OnnxFile
from onnxfit.graph.reference_runner import ReferenceRunFailed
from onnxfit.graph.stored import Array
from onnxfit.planning.classes.weighting import class_counts
from onnxfit.planning.cost import Cost
from onnxfit.planning.examples import Examples
from onnxfit.runtime.batches import run_reference
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.targets.labels import IGNORED
from onnxfit.targets.terms import LossTerm

_UNEVEN = 2  # the commonest class over the rarest, below which weights would change little
_FEWEST_ROWS, _MOST_ROWS, _SECONDS = 128, 4096, 5.0
_SKILL = 2  # standard errors by which the model must beat guessing
_EVIDENCE = 2  # the logarithm of how much likelier the labels must be if the model was balanced


def with_the_models_balance(train: Examples, model: OnnxFile, cost: Callable[[], Cost]) -> Examples:
    """Set `class_weights` to `balanced` for each loss whose scores show that the model was trained so."""
    terms = list(train.terms)
    for place, term in enumerate(terms):
        if not term.labels_rows or term.soft_labels or term.spec.class_weights is not None or train.weights:
            continue
        counts = class_counts(term, train)
        if np.count_nonzero(counts) < 2 or counts.max() < _UNEVEN * counts[counts > 0].min():
            continue
        sample = train.sample(int(np.clip(_SECONDS / cost().per_row, _FEWEST_ROWS, _MOST_ROWS)), 0)
        try:
            scores = _log_probabilities(term, sample, model)
        except ReferenceRunFailed:  # the job itself will say where
            continue
        if _was_balanced(scores, sample.labels(term), counts):
            terms[place] = term.choosing(class_weights="balanced")
    return replace(train, terms=terms)


def _log_probabilities(term: LossTerm, sample: Examples, model: OnnxFile) -> Array:
    """Compute the model's log-probability of each class for each row, up to a constant for the row."""
    runner = reference_runner_for(model, [term.reading])
    parts = []
    for arrays in sample.in_order(_FEWEST_ROWS):
        batch = sample.batch(arrays)
        outputs = run_reference(runner, sample.binding, batch.inputs, batch.rows)[term.reading.name]
        parts.append(np.reshape(outputs, (-1, term.class_count or 1))[: batch.rows])
    scores = np.concatenate(parts).astype(np.float64)
    if term.class_count and term.holds in ("logits", "log_probabilities"):
        return scores
    if term.holds == "logits":  # a sigmoid's single logit is that of class 1 against a 0 for class 0
        return np.hstack([np.zeros_like(scores), scores])
    probabilities = np.exp(scores) if term.holds == "log_probabilities" else scores
    if not term.class_count:
        probabilities = np.hstack([1 - probabilities, probabilities])
    return np.log(probabilities.clip(1e-12))


def _was_balanced(scores: Array, labels: Array, counts: Array) -> bool:
    """Whether the model knows the task, and its scores fit the labels better once the classes' shares are added."""
    scores, labels = scores[labels != IGNORED], labels[labels != IGNORED]
    present = np.unique(labels)
    if len(present) < 2:
        return False
    scores, labels = scores[:, present], np.searchsorted(present, labels)

    rows = np.bincount(labels)
    recall = np.mean(np.bincount(labels, scores.argmax(axis=1) == labels) / rows)
    chance = 1 / len(rows)
    error_of_guessing = np.sqrt(chance * (1 - chance) * np.sum(1 / rows)) / len(rows)

    def likelihoods(logits: Array) -> Array:
        return np.asarray(logits[np.arange(len(labels)), labels] - np.logaddexp.reduce(logits, axis=1))

    as_it_is = likelihoods(scores)
    beats_even_odds = np.mean(np.bincount(labels, as_it_is) / rows) > np.log(chance)
    knows_the_task = beats_even_odds and recall - chance > _SKILL * error_of_guessing
    return bool(knows_the_task and np.sum(likelihoods(scores + np.log(counts[present])) - as_it_is) > _EVIDENCE)
