"""Finds columns that are in another order than the one that the model was trained with."""

import json
import math
import re
from collections.abc import Callable
from itertools import combinations, permutations

import numpy as np

from onnxfit.data.lazy import Array
from onnxfit.planning.mismatch.evidence import LEAST_SKILL, NEAR, RARE, Evidence, cheapest_assignment, skills
from onnxfit.planning.mismatch.sample import (
    MOST_SEARCH_WORK,
    SEARCH_ROWS,
    Sample,
    column_statistics,
    share_one_range,
    standardised,
    work_per_row,
)
from onnxfit.planning.mismatch.scalers import FAR_OFF, FITS, ScalerStatistics

_MOST_COLUMNS = 512
_MOST_SEARCHED, _MOST_SHUFFLED = 32, 16  # columns, among which one change of place is looked for, or any order
_NUMBER = re.compile(r"([0-9]{1,18})")


def order_by_statistics(sample: Sample, stored: list[ScalerStatistics], evidence: Evidence | None) -> str | None:
    """Describe the order in which the columns fit the graph's scaler, if they do not as given."""
    if not stored or not _may_be_reordered(sample):
        return None
    mean, deviation = column_statistics(sample.features)
    fits = [_assigned(statistics, mean, deviation) for statistics in stored]
    _, order, statistics = min(fits, key=lambda fit: fit[0])
    before = statistics.distances(mean, deviation)
    after = statistics.distances(mean[order], deviation[order])
    mended = (before > FITS / 2) & (after < FITS) & (after < before / 4)
    # Some columns may have drifted besides, but only where most others were plainly out of place.
    drifted = mended.sum() / 4 if mended.mean() >= 0.4 else 0
    if mended.sum() < 2 or np.count_nonzero(after > FAR_OFF) > drifted or np.mean(after > FITS) > 0.25:
        return None
    # Drift can bring two columns near each other's places, but hardly three so close.
    are_close = max(np.median(after), np.median(after[mended])) < FITS / 5
    far_off = np.count_nonzero(mended & (before > FAR_OFF))
    is_plain = are_close and far_off >= 3
    how = ""
    if evidence:
        (scores,) = sample.scores_for(sample.features[None, :, order])
        given, skill = float(evidence.skill(sample.scores)), float(evidence.skill(scores))
        if given > max(skill, 0):
            return None  # it has been retrained on this order
        # Two columns in new units may pass for each other. With the units undone, the model tells which it is.
        restored = np.stack([standardised(sample.features), standardised(sample.features[:, order])])
        restored = np.where(statistics.known, restored * statistics.deviation + statistics.mean, sample.features)
        in_place, reordered = evidence.skill(sample.scores_for(restored))
        if in_place > max(reordered, LEAST_SKILL):
            return None
        is_plain |= are_close and far_off >= 2 and skill > 0
        is_plain |= evidence.is_real(skill) and 1 - given > 1.2 * (1 - skill) and after.max() < FITS / 2
        if skill > 0:
            how = f" In the order below, {skills(given, skill)}."
    if not is_plain:
        return None
    worst = int((before - after).argmax())
    return (
        f"The columns are in another order than in the model's training. Feature {worst + 1} is "
        f"{sample.names[worst]!r}, with a mean of {mean[worst]:.4g}, but the graph's scaler expects about "
        f"{statistics.mean[worst]:.4g} there, as {sample.names[order[worst]]!r} has. {mended.sum()} columns "
        f"fit it only in other places.{how} {_fix(sample, order)}"
    )


def order_by_skill(evidence: Evidence, stored: list[ScalerStatistics]) -> str | None:
    """Describe an order in which the model does far better, and better than any of so many orders would by chance."""
    sample = evidence.sample
    given = float(evidence.skill(sample.scores))
    if given > 0.5 or not _may_be_reordered(sample) or given > NEAR * evidence.refit_skill:
        return None
    for order, tries in _candidates(evidence):
        features = sample.features[:, order]
        (scores,) = sample.scores_for(features[None])
        skill = float(evidence.skill(scores))
        if not evidence.is_real(skill) or given > skill / 2 or not evidence.most_rows_gain(scores):
            continue
        if stored and _misfit(stored, features) > _misfit(stored, sample.features) + FITS / 2:
            continue
        chance = evidence.chance_on_any_scale(scores, features)
        if not stored and not share_one_range(features):
            # Raw columns of all sizes give a sensible mean only under the weights that were made for them.
            chance = min(chance, evidence.chance(scores, sample.regressors(features), with_offset=True))
        if chance * tries < RARE and not _drift_explains(evidence, scores, order):
            return (
                "The columns are in another order than in the model's training. In the order below, "
                f"{skills(given, skill)}. {_fix(sample, order)}"
            )
    return None


def _drift_explains(evidence: Evidence, scores: Array, order: Array) -> bool:
    """Tell whether a new scale for the target or for one column does as much. An order can mimic either by accident."""
    sample = evidence.sample
    count = sample.features.shape[1]
    if count >= 8 and np.array_equal(order, np.arange(count)[::-1]):
        return False  # it moves too many columns to mimic anything
    rival = (evidence.correlation(sample.scores_in_other_units()) ** 2).max()
    return bool(rival > 0.9 * evidence.correlation(scores[:SEARCH_ROWS]) ** 2)


def _misfit(stored: list[ScalerStatistics], features: Array) -> float:
    return min(np.log1p(statistics.misfit(features)).sum() for statistics in stored)


def _may_be_reordered(sample: Sample) -> bool:
    """Tell whether the features are the columns of one table input, whose order a user could have got wrong."""
    if len(sample.feeds) != 1 or not 2 <= sample.features.shape[1] <= _MOST_COLUMNS:
        return False
    (feed,) = sample.feeds.values()
    if len(feed.row_shape) > 1 and len(feed.columns) == 1:
        return False
    # Numbered readings of one kind are in order. If they fit better elsewhere, the image or the signal has moved.
    is_numbered = all(map(_NUMBER.search, sample.names)) and (np.diff(_by_name(sample.names)) == 1).all()
    return not (is_numbered and share_one_range(sample.features))


def _by_name(names: list[str]) -> Array:
    """Order the names as people do, with x2 before x10."""
    keys = [[int(part) if at % 2 else part for at, part in enumerate(_NUMBER.split(name))] for name in names]
    return np.array(sorted(range(len(names)), key=keys.__getitem__))


def _assigned(statistics: ScalerStatistics, mean: Array, deviation: Array) -> tuple[float, Array, ScalerStatistics]:
    """Give each place the column that fits it best. Returns the total cost and the order."""
    costs = np.nan_to_num(np.log1p(statistics.distances(mean[:, None], deviation[:, None])).T, nan=1e3, posinf=1e3)
    costs -= 0.05 * np.eye(len(costs))  # of two columns that are alike, neither moves
    # Under drift some columns fit badly, but no better in another's place.
    movers = (costs.diagonal() > FITS / 4) & (costs.min(axis=0) < costs.diagonal() / 4)
    order = np.arange(len(costs))
    if movers.sum() >= 2:
        order = cheapest_assignment(costs)
    return float(costs[:, order].trace()), order, statistics


def _candidates(evidence: Evidence) -> list[tuple[Array, float]]:
    """List orders to try, the simplest first, each with the number of orders that it was picked from."""
    sample = evidence.sample
    count = sample.features.shape[1]
    given = np.arange(count)
    candidates: list[tuple[Array, float]] = [(given[::-1], 1), (_by_name(sample.names), 1)]
    candidates += [(np.roll(given, 1), 4), (np.roll(given, -1), 4)]
    work = count**3 * SEARCH_ROWS * work_per_row(sample.model, sample.examples)
    if count > _MOST_SEARCHED or work > MOST_SEARCH_WORK:
        return candidates
    swaps = np.tile(given, (math.comb(count, 2), 1))
    for swap, (a, b) in zip(swaps, combinations(given, 2), strict=True):
        swap[[a, b]] = b, a
    features = sample.features[:SEARCH_ROWS].astype(np.float32)

    def best_of(orders: Array, cost: Callable[[Array], Array]) -> Array:
        return np.asarray(orders[cost(sample.scores_for(features[:, orders].transpose(1, 0, 2))).argmin()])

    def descend(order: Array, cost: Callable[[Array], Array]) -> Array:
        for _ in range(count):
            last = order
            order = best_of(np.vstack([order, order[swaps]]), cost)
            if np.array_equal(order, last):
                break
        return order

    moves = np.array([np.insert(np.delete(given, a), b, a) for a, b in permutations(given, 2)])
    candidates.append((best_of(np.vstack([swaps, moves]), evidence.loss), len(swaps) + len(moves)))
    if count <= _MOST_SHUFFLED:
        # Correlation ignores the offset, which every swap upsets. The loss then settles it.
        starts = [given, _by_sensitivity(sample)]
        ends = [descend(start, lambda scores: -evidence.correlation(scores)) for start in starts]
        order = best_of(np.stack([descend(end, evidence.loss) for end in ends]), evidence.loss)
        candidates.append((order, math.factorial(count)))
    return candidates


def _by_sensitivity(sample: Sample) -> Array:
    """Put the widest column where a change matters least, since training makes weights small for large numbers."""
    count = sample.features.shape[1]
    scores = sample.scores_for(np.vstack([np.zeros(count), np.eye(count)])[:, None])[:, 0]
    sensitivity = np.abs(scores[1:] - scores[0]).sum(axis=1)
    return np.asarray(np.argsort(-column_statistics(sample.features)[1])[sensitivity.argsort().argsort()])


def _fix(sample: Sample, order: Array) -> str:
    (name,) = sample.feeds
    inputs = json.dumps({name: [sample.names[at] for at in order]}, ensure_ascii=False)
    return f'Check this order against the first training\'s, and give "inputs": {inputs}.'
