"""Finds features that lack a scaling which the model was trained with, or that have one which the graph repeats."""

from collections.abc import Iterator

import numpy as np

from onnxfit.data.lazy import Array
from onnxfit.planning.mismatch.evidence import LEAST_SKILL, RARE, Evidence, likeliest, skills
from onnxfit.planning.mismatch.sample import Sample, column_statistics, share_one_range, standardised
from onnxfit.planning.mismatch.scalers import FAR_OFF, FITS, ScalerStatistics

_FEWEST_PIXELS = 64


def scaler_left_outside(evidence: Evidence) -> str | None:
    """Describe the scaling of the features under which the model does far better, if there is one."""
    sample = evidence.sample
    repairs = []
    given = float(evidence.skill(sample.scores))
    # Pixels that are too large may leave a classifier's answers right, but make its mistakes very confident.
    given_loss, guessing = evidence.loss(np.stack([sample.scores, 0 * sample.scores]))
    is_overconfident = given_loss > guessing and _are_bytes(sample.features)
    if given > 0.5 and not is_overconfident:
        return None
    for fix, features in _scalings(sample.features):
        (scores,) = sample.scores_for(features[None])
        repairs.append((float(evidence.skill(scores)), fix, features, scores))
    if not repairs:
        return None
    skill, fix, features, scores = repairs[likeliest([repair[0] for repair in repairs])]
    loss = evidence.loss(scores)
    if not evidence.is_real(skill) or loss > given_loss:
        return None
    # A factor of 255 also helps with images that are merely dim, but then it overshoots, which the loss shows.
    if _are_pixels(sample.features) and given > 0.05 and loss > given_loss / 2:
        return None
    if given < skill / 2 and evidence.most_rows_gain(scores) and not evidence.other_units_explain(scores):
        how = skills(given, skill)
    elif is_overconfident and given_loss > 10 * loss:
        how = f"the model's loss is {loss:.3g}, against {given_loss:.3g} as given"
    else:
        return None
    if evidence.chance(scores, sample.regressors(features)) > RARE:
        return None
    where = ""
    if sample.examples.is_lazy:
        where = " For image files, that is the `scale` in `preprocess`."
    return (
        f"The model was trained on features that were scaled outside its graph. These run {_range(sample.features)}. "
        f"With {fix}, {how}. Scale the data as for the model's first training.{where}"
    )


def scaled_twice(sample: Sample, stored: list[ScalerStatistics], evidence: Evidence | None) -> str | None:
    """Describe data that is scaled already although the graph's own scaler expects it raw."""
    if not stored:
        return None
    standard = stored[0]
    known = standard.known & (column_statistics(sample.features)[1] > 0)
    if not known.any():
        return None
    features = sample.features[:, known]
    mean, deviation = column_statistics(features)
    is_standard = np.mean((np.abs(mean) < 0.6) & (np.abs(np.log(deviation)) < 0.5)) >= 0.75
    is_min_max = np.nanmin(features) > -0.2 and np.nanmax(features) < 1.2 and _look_min_max_scaled(deviation)
    # Features such as shares lie from 0 to 1 by nature, and then the scaler shows it.
    is_min_max &= not _look_min_max_scaled(standard.deviation[known])
    misfits = min((statistics.misfit(sample.features)[known] for statistics in stored), key=np.median)
    limit = FITS / 2 if evidence else FAR_OFF  # without the scores to confirm it, the misfit must be plainer
    if not (is_standard or is_min_max) or np.mean(misfits > limit) <= 0.5:
        return None
    how = ""
    if evidence:
        restored = [standardised(sample.features) * statistics.deviation + statistics.mean for statistics in stored]
        scores = sample.scores_for(np.where(standard.known, np.stack(restored), sample.features))
        given, skill = float(evidence.skill(sample.scores)), float(evidence.skill(scores).max())
        if skill < LEAST_SKILL or 1 - given < 1.25 * (1 - skill):
            return None
        how = f" With the scaling undone, {skills(given, skill)}."
    worst = misfits.argmax()
    at = np.flatnonzero(known)[worst]
    return (
        f"The features are scaled already, but the graph has a scaler of its own. {sample.names[at]!r} has a mean of "
        f"{mean[worst]:.3g} and a standard deviation of {deviation[worst]:.3g}, where the scaler subtracts "
        f"{standard.mean[at]:.4g} and divides by {standard.deviation[at]:.4g}.{how} Send the features unscaled."
    )


def _scalings(features: Array) -> Iterator[tuple[str, Array]]:
    """Yield each usual scaling that would change most columns by far more than drift does."""
    if np.isnan(features).all():
        return
    if _are_pixels(features) and features.max() <= 1:
        yield "every value multiplied by 255", features * 255
        return
    if are_bytes := _are_bytes(features):
        yield "every value divided by 255", features / 255
        yield "every value as x / 127.5 - 1", features / 127.5 - 1
    mean, deviation = column_statistics(features)
    # Indicators are often left as they are.
    measured = (deviation > 0) & ~np.isin(features, (0, 1)).all(axis=0)
    factors = np.maximum(deviation, 1 / deviation)[measured]
    is_far = (np.abs(mean[measured]) > 2) | (factors > 3)
    # Where every column has a deviation near 1, the data was standardised, and has since moved.
    if not measured.any() or is_far.mean() <= 0.5 or factors.max() < 1.5:
        return
    yield "each column standardised, as (x - mean) / std", standardised(features)
    if not measured[deviation > 0].all():
        yield "each column but those of 0 and 1 standardised", np.where(measured, standardised(features), features)
    if not are_bytes and not _look_min_max_scaled(deviation[measured]):
        lows, highs = np.fmin.reduce(features), np.fmax.reduce(features)
        scaled = (features - lows) / np.where(highs > lows, highs - lows, 1)
        yield "each column scaled from 0 to 1, as (x - min) / (max - min)", scaled


def _look_min_max_scaled(deviations: Array) -> bool:
    return bool(np.mean((deviations > 0.07) & (deviations < 0.7)) >= 0.75)


def _are_pixels(features: Array) -> bool:
    if features.shape[1] < _FEWEST_PIXELS or not features.min() >= 0 or not features.any():
        return False
    return share_one_range(features[:, features.any(axis=0)])


def _are_bytes(features: Array) -> bool:
    return _are_pixels(features) and 127 < features.max() <= 255


def _range(features: Array) -> str:
    return f"from {np.nanmin(features):.4g} to {np.nanmax(features):.4g}"
