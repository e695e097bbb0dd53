"""Finds a target that is logged or standardised on one side only: in the model's training, or in the data."""

from collections.abc import Iterator

import numpy as np

from onnxfit.data.lazy import Array
from onnxfit.planning.mismatch.evidence import RARE, Evidence, likeliest, skills
from onnxfit.planning.mismatch.sample import standardised
from onnxfit.planning.mismatch.scalers import FITS, ScalerStatistics

_FAR = 5  # times the spread. Less than this is drift.
_VERY_FAR = 16
_DRIFT = 0.4  # how far a target may have grown or shrunk besides, as a logarithm


def transformed_target(evidence: Evidence, stored: list[ScalerStatistics]) -> str | None:
    """Describe the transform under which the model predicts the target, if there is one."""
    if evidence.term.classifies:
        return None
    sample, name = evidence.sample, evidence.term.spec.target
    scores, truth = sample.scores, sample.truth
    given = float(evidence.skill(scores))
    if given > 0:
        return None
    repairs = []
    for cause, fix, repaired in _repairs(evidence, stored):
        after = Evidence(sample, repaired)
        repairs.append((float(after.skill(scores)), cause, fix, after))
    if not repairs:
        return None
    skill, cause, fix, after = repairs[likeliest([repair[0] for repair in repairs])]
    if not after.is_real(skill):
        return None
    if np.allclose(after.truth.mean(), scores.mean()):
        # This scale and offset were fitted to the model's outputs, so only their direction is evidence.
        chance = 2 * after.chance_on_any_scale(scores, sample.features)
    else:
        chance = after.chance_on_any_scale(scores, sample.features, with_offset=True)
    if chance > RARE:
        return None
    return (
        f"{cause} The target {name!r} has {_figures(truth)}, and the model's outputs have {_figures(scores)}. With "
        f"{fix}, {skills(given, skill)}. Put that in the data."
    )


def _repairs(evidence: Evidence, stored: list[ScalerStatistics]) -> Iterator[tuple[str, str, Array]]:
    """Yield each transform that the scales allow: the cause, its name, and the target after it."""
    scores, truth = evidence.sample.scores, evidence.truth
    if truth.min() >= 0 and truth.std() > scores.std():
        cause = "The model predicts the logarithm of the target."
        for fix, logged in (("log", np.log(truth)), ("log10", np.log10(truth)), ("log1p", np.log1p(truth))):
            if _is_no_linear_drift(evidence, logged):
                yield cause, f"{fix}(target)", logged + _allowed(np.mean(scores - logged), truth)
    if 0.5 < truth.mean() < 30 and scores.std() > truth.std():
        cause = "The target is a logarithm, but the model predicts the value itself."
        powers = {"exp(target)": np.exp(truth), "10^target": 10**truth, "expm1(target)": np.expm1(truth)}
        for fix, raised in powers.items():
            if _is_no_linear_drift(evidence, raised):
                yield cause, fix, raised * np.exp(_allowed(np.log(scores.mean() / raised.mean()), raised))
    if _is_far_from_standard(truth):
        cause = "The model predicts a standardised target."
        yield cause, "(target - mean) / std, by the figures of its first training", standardised(truth)
    if abs(truth.mean()) < 0.3 and 0.7 < truth.std() < 1.4 and _predicts_other_units(evidence, stored):
        centred = standardised(truth)
        correlation = np.mean(standardised(scores) * centred, axis=0).clip(0.1)
        cause = "The target is standardised, but the model predicts it in its own units."
        yield cause, "the target in those units", scores.mean(axis=0) + centred * scores.std(axis=0) / correlation


def _allowed(drift: float, raw: Array) -> float:
    """Give the part of a drift to forgive, so that a target that has also grown is still recognised."""
    # Small values could be matched to their logarithms by that freedom alone.
    if abs(drift) < _DRIFT and raw.mean() > _VERY_FAR:
        return 0.9 * drift
    return 0


def _is_no_linear_drift(evidence: Evidence, transformed: Array) -> bool:
    """Tell whether a transform does what a modest factor and an offset cannot. Near 1, a logarithm only shifts."""
    factor = max(evidence.truth.std() / transformed.std(), transformed.std() / evidence.truth.std())
    if not _FAR < factor < np.inf or max(evidence.truth.mean(), transformed.mean()) < _FAR:
        return False
    scores = evidence.sample.scores
    straight = evidence.correlation(scores)
    curved = Evidence(evidence.sample, transformed).correlation(scores)
    return bool(factor > _VERY_FAR or 1 - curved**2 < 1.05 * (1 - straight**2))


def _predicts_other_units(evidence: Evidence, stored: list[ScalerStatistics]) -> bool:
    """Tell whether the outputs are far from standard, and not just because the features have drifted."""
    sample = evidence.sample
    # Untrained models have small outputs, and on images or signals they follow the overall level as a target may.
    if np.abs(sample.scores).max() < 1 or any(len(feed.row_shape) > 1 for feed in sample.feeds.values()):
        return False
    if not stored:
        return _is_far_from_standard(sample.scores) and evidence.skill(sample.scores_in_other_units()).max() < 0
    features_fit = min(statistics.misfit(sample.features).max() for statistics in stored) < FITS
    return bool(features_fit) and (_is_far_from_standard(sample.scores) or abs(sample.scores.mean()) > 5)


def _is_far_from_standard(values: Array) -> bool:
    mean, deviation = abs(values.mean()), values.std(axis=0).mean()
    if mean >= 5 and np.array_equal(values, values.round()):
        return True  # ratings or counts, which no shift of a standardised target gives
    # Where the mean is near 0 as it is, a factor such as 10 is more likely a change of units.
    far = _FAR if mean > deviation / 2 else _VERY_FAR
    return not 1 / _VERY_FAR < deviation < far


def _figures(values: Array) -> str:
    return f"a mean of {values.mean():.3g} and a standard deviation of {values.std():.3g}"
