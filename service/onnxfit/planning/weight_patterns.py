"""Picks the weights to train, by a spec's patterns."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.weights import Weight


def matching(weights: Mapping[str, Weight], pattern: str, field: str) -> list[str]:
    """The weights whose name or an alias fits. An exact name always fits, whatever characters it has."""
    found = [
        name
        for name, weight in weights.items()
        if any(each == pattern or fnmatchcase(each, pattern) for each in (name, *weight.aliases))
    ]
    if not found:
        names = [name for name, weight in weights.items() if not weight.fixed_because]
        raise InvalidSpec(
            f"The pattern {pattern!r} in `{field}` matches no weight's name or alias. The weights are {listed(names)}.",
            "pattern_matches_nothing",
        )
    return found


def select(weights: Mapping[str, Weight], train: list[str], freeze: list[str]) -> list[str]:
    """A tensor that was guessed to be a constant trains if a pattern names it, or matches nothing else."""
    chosen: set[str] = set()
    for pattern in train:
        found = matching(weights, pattern, "train")
        chosen.update([name for name in found if name == pattern or not weights[name].fixed_because] or found)
    for pattern in freeze:
        chosen.difference_update(matching(weights, pattern, "freeze"))
    return [name for name in weights if name in chosen]
