"""Finds windows whose steps or columns are in another order than the one that the model was trained with."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations, product

import numpy as np

from onnxfit.data.lazy import Array
from onnxfit.data.windows.columns import WindowColumn
from onnxfit.planning.mismatch.evidence import LEAST_SKILL, Evidence, skills
from onnxfit.planning.mismatch.sample import MOST_SEARCH_WORK, Sample, work_per_row

_MOST_SHUFFLED = 4  # columns, of which every order is tried
# Neighbouring steps are alike, so a wrong order may keep much skill, and an untrained model may have some. The right
# order is known by coming close to a refit. These are shares of the squared error.
_OF_THE_GIVEN, _OF_THE_GAP, _OF_THE_REFIT = 0.8, 0.2, 4
_OF_THE_REFITS_SKILL = 0.9
_ALWAYS_FITTED = ("TreeEnsemble", "Linear", "SVM", "Scaler")  # no library exports these untrained


def order_in_a_window(evidence: Evidence) -> str | None:
    """Describe the order of an input's steps or columns in which the model does far better, if there is one."""
    sample = evidence.sample
    given = float(evidence.skill(sample.scores))
    if _is_close_to_a_refit(evidence, given):
        return None
    orders = list(_other_orders(sample))
    if not orders or len(orders) * sample.rows * work_per_row(sample.model, sample.examples) > MOST_SEARCH_WORK:
        return None
    found = np.stack([_scores_with(sample, name, column) for name, column in orders])
    best = int(evidence.skill(found).argmax())
    skill, (name, column) = float(evidence.skill(found[best])), orders[best]
    if not (_is_repaired(evidence, given, skill) or _follows_far_better(evidence, found[best])):
        return None
    return (
        f"The input {name!r} gets a window's numbers in another order than in the model's training. In the order "
        f"below, {skills(given, skill)}. Check it against the first training's, and give {_fix(sample, name, column)}."
    )


def _is_close_to_a_refit(evidence: Evidence, skill: float) -> bool:
    return _OF_THE_GIVEN * (1 - skill) < 1 - evidence.refit_skill and evidence.is_real(skill)


def _is_repaired(evidence: Evidence, given: float, skill: float) -> bool:
    error, given_error, refit_error = 1 - skill, 1 - given, 1 - evidence.refit_skill
    closes_the_gap = error - refit_error < _OF_THE_GAP * (given_error - refit_error)
    is_small = error < min(_OF_THE_GIVEN * given_error, _OF_THE_REFIT * refit_error)
    is_skilled = skill >= max(LEAST_SKILL, _OF_THE_REFITS_SKILL * evidence.refit_skill)
    return is_skilled and closes_the_gap and is_small


def _follows_far_better(evidence: Evidence, scores: Array) -> bool:
    """Judge a model that must have been fitted, whatever drift has done to the level of its outputs."""
    sample = evidence.sample
    if not any(node.op_type.startswith(_ALWAYS_FITTED) for node in sample.model.program.graph.walk()):
        return False
    given, repaired = (float(evidence.correlation(each).clip(0)) ** 2 for each in (sample.scores, scores))
    return evidence.is_real(repaired) and 1 - repaired < (1 - given) / 2


def _windowed(sample: Sample) -> dict[str, WindowColumn]:
    """The column behind each input of floats."""
    columns = {name: sample.examples.dataset.columns[feed.columns[0]] for name, feed in sample.feeds.items()}
    return {name: column for name, column in columns.items() if isinstance(column, WindowColumn)}


def _other_orders(sample: Sample) -> Iterator[tuple[str, WindowColumn]]:
    """Yield each input with each of the usual orders, the simplest first."""
    for name, given in _windowed(sample).items():
        layouts = [given]
        if len(given.row_shape) == 1 and len(given.offsets) > 1 and given.offsets.max() < 0:
            by_column = (False, True) if len(given.names) > 1 else (given.features_first,)
            layouts = [given.in_order(*order) for order in product((False, True), by_column)]
        for names, layout in product(_column_orders(given.names), layouts):
            yield name, replace(layout, names=names)


def _column_orders(names: list[str]) -> list[list[str]]:
    if len(names) <= _MOST_SHUFFLED:
        return [list(order) for order in permutations(names)]
    orders = [names, names[::-1], sorted(names)]
    for name in names:  # as when the target was put first or last
        others = [other for other in names if other != name]
        orders += [[name, *others], [*others, name]]
    return orders


def _scores_with(sample: Sample, name: str, column: WindowColumn) -> Array:
    """Run the model with this column in the input `name`."""
    columns = _windowed(sample) | {name: column}
    features = np.hstack([each.take(sample.row_numbers).reshape(sample.rows, -1) for each in columns.values()])
    return np.asarray(sample.scores_for(features[None])[0])


def _fix(sample: Sample, name: str, column: WindowColumn) -> str:
    """Word the fields of the spec that give an input this column."""
    given, window, fixes = _windowed(sample)[name], {}, []
    if column.offsets[0] != given.offsets[0]:
        window["newest_first"] = bool(column.offsets[0] > given.offsets[0])
    if column.features_first != given.features_first:
        window["by_column"] = column.features_first
    if window:
        fixes.append(f"{json.dumps(window)[1:-1]} in `window`")
    if column.names != given.names:
        fixes.append(f'"inputs": {json.dumps({name: column.names}, ensure_ascii=False)}')
    return ", and ".join(fixes)
