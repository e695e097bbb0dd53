"""Measures how well scores predict a target, and how often a model with random weights would do as well."""

import math
from functools import cached_property
from itertools import permutations

import numpy as np

from onnxfit.data.lazy import Array
from onnxfit.planning.mismatch.sample import SEARCH_ROWS, Sample, standardised

_RIDGE_PENALTIES = (1e-3, 1e-2, 0.1, 1.0)  # for each row
_MOST_OUTPUTS = 10  # that are weighed as evidence
_MOST_ENUMERATED = 6
_FEW_ROWS, _FEW_FEATURES = 30, 4
LEAST_SKILL = 0.1
NEAR = 0.7  # of a refit's skill
RARE = 3e-3  # a repair must also get the scale and the offset right, which makes an accident rarer still


class Evidence:
    """Measures a model's scores against one target. Scores are [rows, outputs], or a stack of such."""

    def __init__(self, sample: Sample, truth: Array | None = None) -> None:
        self.sample, self.term = sample, sample.term
        self.truth = sample.truth if truth is None else truth

    def skill(self, scores: Array) -> Array:
        """Compute the skill, as R² is: 1 - squared error / that of a constant guess. Classifiers use probabilities."""
        truth = self.truth[: scores.shape[-2]]
        error = ((self.predictions(scores) - truth) ** 2).sum(axis=(-2, -1))
        return np.nan_to_num(1 - error / _variation(truth), nan=-np.inf, posinf=-np.inf, neginf=-np.inf)

    def loss(self, scores: Array) -> Array:
        """Compute the mean squared error or cross-entropy. Unlike skill, it tells apart answers that are all wrong."""
        truth = self.truth[: scores.shape[-2]]
        if self.term.class_axis is not None:
            losses = -truth * log_softmax(scores)
        elif self.term.classifies:
            losses = np.logaddexp(0, scores) - truth * scores
        else:
            losses = (scores - truth) ** 2
        return np.nan_to_num(losses.sum(axis=-1).mean(axis=-1), nan=np.inf, posinf=np.inf)

    def predictions(self, scores: Array) -> Array:
        """Turn a classifier's logits into probabilities."""
        if self.term.class_axis is not None:
            return np.exp(log_softmax(scores))
        if self.term.classifies:
            return 0.5 + 0.5 * np.tanh(scores / 2)  # a sigmoid that cannot overflow
        return scores

    def correlation(self, scores: Array) -> Array:
        """Correlate scores with the target. Its square is their skill after the best change of scale and offset."""
        truth = self.truth[: scores.shape[-2]]
        product = (_centred(scores) * _centred(truth)).sum(axis=(-2, -1))
        return np.nan_to_num(product / np.sqrt(_variation(scores) * _variation(truth)), posinf=0, neginf=0)

    @cached_property
    def _refit(self) -> tuple[float, Array]:
        return _ridge(self.sample.regressors(self.sample.features), self.truth)

    @property
    def refit_skill(self) -> float:
        """The skill of a linear model that is fitted anew, which no order or scale of the features affects."""
        return self._refit[0]

    def most_rows_gain(self, scores: Array) -> bool:
        """Tell whether the gain over the scores as given is more than that on a few outliers."""
        given = ((self.predictions(self.sample.scores) - self.truth) ** 2).sum(axis=1)
        repaired = ((self.predictions(scores) - self.truth) ** 2).sum(axis=1)
        gains = np.sort(np.nan_to_num(given - repaired))
        rest = gains[: -max(2, len(gains) // 20)]
        return bool(rest.sum() > 0.05 * _variation(self.truth))

    def other_units_explain(self, scores: Array) -> bool:
        """Tell whether a new scale for one column does about as much as the repair that gave these scores."""
        return bool(self.skill(self.sample.scores_in_other_units()).max() > 0.9 * self.skill(scores[:SEARCH_ROWS]))

    def is_real(self, skill: float) -> bool:
        """Tell whether a model with this skill knows the task about as well as a linear refit."""
        return skill >= LEAST_SKILL and skill >= NEAR * self.refit_skill

    def chance(self, scores: Array, regressors: Array, with_offset: bool = False) -> float:
        """Estimate how often a linear model with random weights on `regressors` comes as close to the refit.

        Few or strongly correlated features leave few directions, so an untrained model often points the right way.
        Unless `with_offset`, a right mean counts for nothing.
        """
        is_softmax = self.term.class_axis is not None
        # However few the features, random weights do not put the borders between three classes in the right places.
        has_three_classes = is_softmax and np.count_nonzero(self.truth.mean(axis=0) > 0.1) >= 3
        tells_classes_apart = has_three_classes and self.skill(scores) > 0.75
        truth = self._refit[1]
        if self.term.classifies and is_softmax:
            truth = truth - truth.mean(axis=1, keepdims=True)
        elif self.term.classifies:
            truth = truth - 0.5
        if with_offset:
            regressors = np.hstack([regressors, np.ones((len(regressors), 1))])
        else:
            regressors, scores, truth = _centred(regressors), _centred(scores), _centred(truth)
        if not (np.isfinite(scores).all() and regressors.any()):
            return 1.0
        variances, basis = _principal_axes(regressors)
        outputs = np.argsort(-truth.var(axis=0), kind="stable")[:_MOST_OUTPUTS]
        surprises = [_surprise(variances, basis.T @ scores[:, at], basis.T @ truth[:, at]) for at in outputs]
        # A softmax's last score follows from the others, and the outputs of one model may all follow one feature.
        independent = max(1, len(outputs) - 1) if is_softmax else 1
        surprise = independent * float(np.mean(surprises))
        # Fisher's method for several p-values.
        p_value = math.exp(-surprise) * sum(surprise**power / math.factorial(power) for power in range(independent))
        if len(scores) < _FEW_ROWS or (len(variances) < _FEW_FEATURES and not with_offset):
            p_value *= 10  # a margin, as a right scale and offset are then an easy accident too
        if tells_classes_apart:
            return min(p_value, RARE / 8)
        return p_value

    def chance_on_any_scale(self, scores: Array, features: Array, with_offset: bool = False) -> float:
        """Estimate `chance` for a model that may or may not standardise its features."""
        regressors = self.sample.regressors(features)
        return max(self.chance(scores, table, with_offset) for table in (regressors, standardised(regressors)))


def _ridge(regressors: Array, truth: Array) -> tuple[float, Array]:
    """Fit a ridge regression at its best penalty. Returns its leave-one-out skill, and its fitted values."""
    regressors, rows = standardised(regressors), len(truth)
    if not regressors.any():
        return 0.0, truth
    variances, basis = _principal_axes(regressors)
    fits = []
    for penalty in _RIDGE_PENALTIES:
        shrunk = basis * (variances / (variances + penalty * rows))
        leverage = (shrunk * basis).sum(axis=1, keepdims=True) + 1 / rows
        fitted = truth.mean(axis=0) + shrunk @ (basis.T @ _centred(truth))
        error = (((truth - fitted) / (1 - leverage)) ** 2).sum()
        fits.append((float(1 - error / _variation(truth)), fitted))
    return max(fits, key=lambda fit: fit[0])


def log_softmax(scores: Array) -> Array:
    shifted = scores - scores.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def cheapest_assignment(costs: Array) -> Array:
    """Give each row of a square matrix a column of its own, at the least total cost."""
    places = np.arange(len(costs))
    if len(costs) <= _MOST_ENUMERATED:
        orders = np.array(list(permutations(places)))
        return np.asarray(orders[costs[places, orders].sum(axis=1).argmin()])
    # Its import takes half a second, which is far more than a small job's whole check.
    from scipy.optimize import linear_sum_assignment

    return np.asarray(linear_sum_assignment(costs)[1])


def likeliest(repaired_skills: list[float]) -> int:
    """Pick, from the skills under several repairs, the first that is about as high as any. Usual repairs come first."""
    best = max(repaired_skills)
    return next(at for at, skill in enumerate(repaired_skills) if skill >= min(best, 0.9 * best))


def skills(given: float, repaired: float) -> str:
    """Word the evidence for a repair."""
    return f"the model's skill is {repaired:.2g}, against {given:.3g} as given (1 is perfect, 0 a constant guess)"


def _principal_axes(regressors: Array) -> tuple[Array, Array]:
    """Find orthonormal vectors over the rows that span the columns, and the sum of squares along each."""
    if regressors.shape[1] > len(regressors):
        variances, basis = np.linalg.eigh(regressors @ regressors.T)
    else:
        basis, lengths, _ = np.linalg.svd(regressors, full_matrices=False)
        variances = lengths**2
    kept = variances > 1e-12 * variances.max()
    return variances[kept], basis[:, kept]


def _surprise(variances: Array, actual: Array, wanted: Array) -> float:
    """Bound -log P(a normal vector with these variances lies at most as far in angle from `wanted` as `actual`)."""
    cosine = actual @ wanted / (np.linalg.norm(actual) * np.linalg.norm(wanted))
    if not cosine > 0:
        return 0.0
    # That event is a quadratic form with one positive eigenvalue being positive. Craig's formula bounds it.
    variances = variances / variances.max()
    direction = np.sqrt(variances) * wanted / np.linalg.norm(wanted)
    form = np.outer(direction, direction) - min(cosine**2, 1 - 1e-6) * np.diag(variances)
    *negative, positive = np.linalg.eigvalsh(form)
    return math.log(2) + float(np.log1p(np.abs(negative) / max(positive, 1e-18)).sum()) / 2


def _centred(values: Array) -> Array:
    return values - values.mean(axis=-2, keepdims=True)


def _variation(values: Array) -> Array:
    return np.asarray((_centred(values) ** 2).sum(axis=(-2, -1)))
