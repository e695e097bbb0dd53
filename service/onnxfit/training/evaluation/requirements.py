"""Checks a result against the spec's `require`."""

from collections.abc import Iterator, Mapping

from onnxfit.errors import TrainingFailed
from onnxfit.planning.metrics import gain
from onnxfit.spec import Requirement


def check(
    requirements: list[Requirement], before: Mapping[str, float] | None, after: Mapping[str, float], kept_original: bool
) -> None:
    """Fail the job unless it meets all the requirements. A score that is NaN meets none."""
    if kept_original and any(each.min_gain is not None and each.min_gain >= 0 for each in requirements):
        detail = "Nothing beat the uploaded weights, and a gain is required. No model is returned."
        raise TrainingFailed(detail, "requirement_not_met")
    misses: list[str] = []
    for requirement in requirements:
        misses += _misses(requirement, before, after[requirement.metric])
    if misses:
        raise TrainingFailed(f"{' '.join(misses)} No model is returned.", "requirement_not_met")


def _misses(wanted: Requirement, before: Mapping[str, float] | None, after: float) -> Iterator[str]:
    """Yield a sentence for each bound that the score misses. The comparisons are negated so that NaN misses too."""
    name = wanted.metric
    if wanted.min_gain is not None:
        assert before is not None
        gained = gain(name, before[name], after)
        if not gained >= wanted.min_gain:
            change = f"went from {before[name]:.6g} to {after:.6g}"
            yield f"{name!r} {change}: a gain of {gained:.4g}, where {wanted.min_gain:g} is required."
    if wanted.at_least is not None and not after >= wanted.at_least:
        yield f"{name!r} is {after:.6g}, where at least {wanted.at_least:g} is required."
    if wanted.at_most is not None and not after <= wanted.at_most:
        yield f"{name!r} is {after:.6g}, where at most {wanted.at_most:g} is required."
