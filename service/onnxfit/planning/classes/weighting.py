"""How much rows and classes count in a loss."""

from dataclasses import replace

import numpy as np

from onnxfit.data.casts import check_cast, refuse_first
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.feeds import ColumnFeed
from onnxfit.data.lazy import Array
from onnxfit.errors import InvalidSpec, listed
from onnxfit.planning.examples import Examples
from onnxfit.schemas.descriptions import Notice
from onnxfit.targets.labels import IGNORED
from onnxfit.targets.terms import LossTerm

_IMBALANCE = 10


def sample_weights(column: str | None, dataset: ColumnDataset, terms: list[LossTerm]) -> ColumnFeed | None:
    """Check the `sample_weight` column, and make its feed."""
    if column is None:
        return None
    values, dtype = dataset.columns[column], np.dtype(np.float64)
    if values.size != len(values):
        raise InvalidSpec(f"`sample_weight` needs one number for each row, but {column!r} has {values[0].size}.")
    check_cast(column, values, np.dtype(np.float32), "`sample_weight`")
    refuse_first(column, values, lambda block: block < 0, "is negative, so it is no sample weight", "bad_weight")
    if whole := [term.name for term in terms if term.is_one_number]:
        raise InvalidSpec(f"`sample_weight` needs a loss for each row, but {listed(whole)} is one number for a batch.")
    return ColumnFeed((column,), dtype, ())


def with_class_weights(examples: Examples) -> Examples:
    """Turn each loss's class weights into a list in the order of its output. `balanced` goes by these rows."""
    terms = []
    for term in examples.terms:
        if term.spec.class_weights is not None:
            term = term.choosing(class_weights=_class_weights(term, examples))
        terms.append(term)
    return replace(examples, terms=terms)


def check_some_row_counts(examples: Examples, which: str) -> None:
    """Refuse rows of which none counts in a loss. `which` names them in the message."""
    if not any(examples.counting(batch).any() for batch in examples.in_order(64)):
        raise InvalidSpec(
            f"None of the {which} rows counts in the loss: each has a weight of 0, or only ignored labels."
        )


def imbalance(examples: Examples) -> list[Notice]:
    """Warn of each unweighted loss whose commonest class far outnumbers its rarest."""
    warnings = []
    for term in examples.terms:
        if term.labels_rows and term.spec.class_weights is None and examples.weights is None:
            counts = class_counts(term, examples)
            rarest, most = counts[counts > 0].min(), counts.max()
            if most >= _IMBALANCE * rarest:
                detail = (
                    f"In {term.spec.target!r}, the commonest class has {most} rows and the rarest {rarest}. Judge the "
                    'result by `f1` or `auc`, and consider the loss\'s "class_weights": "balanced".'
                )
                warnings.append(Notice(code="classes_imbalanced", detail=detail))
    return warnings


def class_counts(term: LossTerm, examples: Examples) -> Array:
    """How many of the labels in these rows are of each class."""
    counts = np.zeros(term.class_count or 2, np.int64)
    for targets in examples.targets(term):
        labels = term.labels(targets)
        counts += np.bincount(labels[labels != IGNORED], minlength=len(counts))
    return counts


def _class_weights(term: LossTerm, examples: Examples) -> list[float]:
    given, count = term.spec.class_weights, term.class_count or 2
    if given == "balanced":
        counts = class_counts(term, examples)
        return np.where(counts > 0, counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1)), 1.0).tolist()
    if isinstance(given, dict):
        names = [str(name) for name in term.spec.classes or range(count)]
        if unknown := given.keys() - set(names):
            raise InvalidSpec(f"`class_weights` names {listed(sorted(unknown))}, but the classes are {listed(names)}.")
        return [given.get(name, 1.0) for name in names]
    assert given is not None
    if len(given) != count:
        raise InvalidSpec(f"`class_weights` has {len(given)} entries, but the output has {count} classes.")
    return given
