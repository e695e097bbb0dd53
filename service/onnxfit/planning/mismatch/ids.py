"""Finds an id among the features."""

import re
from collections.abc import Iterator

import numpy as np

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Array, Column
from onnxfit.planning.mismatch.evidence import NEAR, RARE, Evidence
from onnxfit.planning.mismatch.sample import SEARCH_ROWS, Sample, column_statistics
from onnxfit.planning.mismatch.scalers import FAR_OFF, ScalerStatistics

_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|idx|index|key|uuid|no|nr|number|row)|id[\W_].*|unnamed.*)|.*[a-z]I[dD]")
_ROWS_READ, _FEWEST_COUNTED = 1000, 10
_MOST_FEATURES = 128
_LEAST_ID_DEVIATION = 3  # that of ten consecutive numbers


def id_columns(dataset: ColumnDataset) -> list[str]:
    """List a dataset's columns that look like ids, those with an id's name first."""
    ids = [
        name
        for name, column in dataset.columns.items()
        if column.ndim == 1 and column.dtype.kind in "fiuU" and _looks_like_an_id(name, column, dataset.rows)
    ]
    return sorted(ids, key=lambda name: not _ID_NAME.fullmatch(name))


def id_for_a_feature(sample: Sample, stored: list[ScalerStatistics], evidence: Evidence | None) -> str | None:
    """Describe an id that stands where the model was trained with a feature."""
    if not 2 <= sample.features.shape[1] <= _MOST_FEATURES:
        return None
    columns = sample.features[sample.row_numbers.argsort()].T
    rows = sample.examples.dataset.rows
    ids = [at for at, name in enumerate(sample.names) if _looks_like_an_id(name, columns[at], rows)]
    if ids and evidence and evidence.is_real(float(evidence.skill(sample.scores))):
        return None
    for at in ids[:2]:
        why = None
        if stored:
            why = _against_the_scaler(sample, stored, at)
        elif evidence:
            why = _against_the_scores(evidence, at)
        if why:
            return (
                f"The column {sample.names[at]!r} looks like an id, with another whole number in each row, from "
                f"{columns[at].min():.0f} to {columns[at].max():.0f}. {why} Leave it out with `ignore`, and add the "
                "feature that the data then lacks."
            )
    return None


def _looks_like_an_id(name: str, column: Column, rows: int) -> bool:
    """Tell whether a column differs in each row, and either is named like an id or counts the dataset's `rows`."""
    is_named, is_text = bool(_ID_NAME.fullmatch(name)), column.dtype.kind == "U"
    if not is_named and (is_text or rows < _FEWEST_COUNTED):
        return False
    values = column[:_ROWS_READ]
    if not (is_text or np.array_equal(values, values.round())) or len(np.unique(values)) < len(values):
        return False
    return is_named or bool((values[1:] > values[:-1]).all() or np.ptp(values.astype(np.float64)) < 2 * rows)


def _against_the_scaler(sample: Sample, stored: list[ScalerStatistics], at: int) -> str | None:
    """Describe how the graph's scaler shows that the column at `at` is no feature, if it does."""
    mean, deviation = column_statistics(sample.features)

    def misfit_of_others(statistics: ScalerStatistics, order: Array) -> float:
        return float(np.log1p(statistics.distances(mean[order], deviation[order]))[order != at].sum())

    candidates = [(statistics, order) for statistics in stored for order in _places(sample, at)]
    statistics, order = min(candidates, key=lambda candidate: misfit_of_others(*candidate))
    distances = statistics.distances(mean[order], deviation[order])
    place = order.tolist().index(at)
    if np.mean(np.delete(distances, place) > FAR_OFF) > 0.25 or distances[place] < FAR_OFF:
        return None
    displaced = place != at and np.delete(statistics.distances(mean, deviation), at).max() > FAR_OFF
    if not displaced and _may_have_counted(statistics.mean[place], statistics.deviation[place], sample, at):
        return None
    return (
        f"By the graph's scaler, no column fits feature {place + 1} of {len(order)}, which had a mean near "
        f"{statistics.mean[place]:.3g} and a standard deviation near {statistics.deviation[place]:.3g}."
    )


def _may_have_counted(mean: float, deviation: float, sample: Sample, at: int) -> bool:
    """Tell whether a feature with these statistics may have been this id or time, whose new values lie further on."""
    if deviation < _LEAST_ID_DEVIATION:
        return False
    if not _ID_NAME.fullmatch(sample.names[at]):
        return True
    # Numbers that count from 0 have a mean of 1.73 deviations, and those that count from higher up have more.
    return bool(1.3 < mean / deviation < 2.2 or (mean > 2 * deviation and sample.features[:, at].mean() > mean))


def _against_the_scores(evidence: Evidence, at: int) -> str | None:
    """Describe how the model does better without the column at `at`, if it clearly does."""
    sample = evidence.sample
    without = sample.features.copy()
    without[:, at] = 0
    orders = list(_places(sample, at))
    tried = sample.scores_for(np.stack([without[:SEARCH_ROWS, order] for order in orders]))
    best = orders[evidence.correlation(tried).argmax()]
    in_place, scores = sample.scores_for(np.stack([without, without[:, best]]))
    given, repaired = evidence.correlation(np.stack([sample.scores, scores]))
    if given > NEAR * repaired or repaired**2 < evidence.refit_skill / 2:
        return None
    # A model that was trained with an id or a time gives one step of it little weight.
    step = (sample.scores - in_place).std() / sample.features[:, at].std()
    spread = scores.std(axis=0).mean()
    drowns = sample.scores.std(axis=0).mean() > 5 * spread and step > 0.05 * spread
    displaces = evidence.correlation(in_place) < NEAR * repaired
    if not (drowns or displaces):
        return None
    if drowns:
        effect, margin = "drowns", 1
    else:
        effect, margin = "displaces", 5
    # An id's name is evidence too.
    most = RARE * (5 if _ID_NAME.fullmatch(sample.names[at]) else 0.1)
    if evidence.chance_on_any_scale(scores, without) * margin > most:
        return None
    return (
        f"It {effect} the other features: the model's scores correlate with the target by "
        f"{given:.2f} as given, and by {repaired:.2f} without it."
    )


def _places(sample: Sample, at: int) -> Iterator[Array]:
    """Yield the features' order as given, then with the one at `at` moved to each other place in a single input."""
    given = np.arange(sample.features.shape[1])
    yield given
    if len(sample.feeds) == 1:
        yield from (np.insert(np.delete(given, at), place, at) for place in given if place != at)
