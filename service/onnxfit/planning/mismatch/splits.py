"""Notices features whose values have moved so far that the trees' splits on them no longer divide the rows.

It is a warning and no refusal, since a date or a price may rightly have left the old range.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxfit.errors import listed
from onnxfit.graph.estimators.trees import Ensemble
from onnxfit.graph.ir import TREES
from onnxfit.graph.reference_runner import ReferenceRunFailed
from onnxfit.graph.stored import Array
from onnxfit.planning.examples import Examples
from onnxfit.planning.plan import Plan
from onnxfit.runtime.batches import run_reference
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.schemas.descriptions import Notice

_ROWS, _FEWEST_VALUES, _FEWEST_THRESHOLDS = 1000, 10, 4  # distinct ones. A flag or a category has no units.
_DIVIDING = 0.05  # of a feature's splits, below which they are of no use
_HUDDLED = 0.02  # of the values' range: thresholds within so little of it all divide the rows alike
_MOST_NAMED = 3


@dataclass(frozen=True)
class _Stranded:
    """A feature whose values lie outside the thresholds at which the trees split it."""

    name: str
    values: Array
    thresholds: Array

    def __str__(self) -> str:
        rows, splits = (f"{array.min():.3g} to {array.max():.3g}" for array in (self.values, self.thresholds))
        return f"{self.name} reaches the trees as {rows}, and they split it at {splits}"


def stranded_splits(plan: Plan) -> list[Notice]:
    """Warn of the features that the trained trees' splits no longer divide."""
    trees = [node for node in plan.program.graph.nodes if node.op_type in TREES and node.inputs[1] in plan.trained]
    if not trees:
        return []
    sample = plan.train.new.sample(_ROWS, 0)
    batch = sample.batch(sample.take(sample.rows))
    try:
        runner = reference_runner_for(plan.model, [node.inputs[0] for node in trees])
        given = run_reference(runner, sample.binding, batch.inputs, batch.rows)
    except ReferenceRunFailed:  # the job itself will say where
        return []
    stranded: list[_Stranded] = []
    splits = 0
    for name, values in given.items():
        pairs = [Ensemble.of(node).thresholds() for node in trees if node.inputs[0] == name]
        features, thresholds = (np.concatenate(arrays) for arrays in zip(*pairs, strict=True))
        stranded += _stranded(sample, values.reshape(-1, values.shape[-1])[: batch.rows], features, thresholds)
        splits += len(thresholds)
    if not stranded:
        return []
    stranded.sort(key=lambda feature: -len(feature.thresholds))
    share = sum(len(feature.thresholds) for feature in stranded) / splits
    others = ""
    if len(stranded) > _MOST_NAMED:
        others = f" The same holds for {len(stranded) - _MOST_NAMED} more."
    detail = (
        f"{share:.0%} of the trees' splits no longer divide the rows: "
        f"{'; '.join(map(str, stranded[:_MOST_NAMED]))}.{others} Retraining keeps the splits, so the model cannot tell "
        "such values apart. If their units have changed, send them in the old ones. Otherwise grow new trees."
    )
    return [Notice(code="splits_do_not_divide", detail=detail)]


def _stranded(sample: Examples, table: Array, features: Array, thresholds: Array) -> Iterator[_Stranded]:
    for feature in np.unique(features[features < table.shape[1]]).tolist():
        column = table[:, feature].astype(np.float64)
        values = column[np.isfinite(column)]
        own = thresholds[features == feature]
        own = own[np.isfinite(own)]
        if len(np.unique(values)) < _FEWEST_VALUES or len(np.unique(own)) < _FEWEST_THRESHOLDS:
            continue
        low, high = np.quantile(values, [0.01, 0.99])
        are_huddled = len(np.unique(own)) >= _FEWEST_VALUES and np.ptp(own) < _HUDDLED * (high - low)
        if are_huddled or np.mean((low <= own) & (own <= high)) < _DIVIDING:
            yield _Stranded(_column_behind(sample, column) or f"feature {feature}", values, own)


def _column_behind(sample: Examples, feature: Array) -> str | None:
    """Name the column that a feature comes from: the one that sorts the rows alike, as it does through any scaler."""
    known = np.isfinite(feature)
    for name in (name for names in sample.binding.columns().values() for name in names):
        column = sample.dataset.columns[name]
        if column.dtype.kind in "fiu" and column.size == len(column):
            values = column.take(sample.rows[known], axis=0).reshape(-1).astype(np.float64)
            in_order = values[np.lexsort([values, feature[known]])]  # rounding may have made neighbours equal
            if np.ptp(values) > 0 and (np.diff(in_order) >= 0).all():
                return listed([name])
    return None
