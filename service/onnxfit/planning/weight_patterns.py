"""Picks the weights to train, by a spec's patterns."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.ir import Program
from onnxfit.graph.roles import Role
from onnxfit.graph.weights import Weight
from onnxfit.graph.weights.linear_layers import linear_layers
from onnxfit.spec import Lora

_FACTOR = re.compile(r"\.lora_(down|up)(_\d+)?$")  # an earlier job added it as a node


def matching(weights: Mapping[str, Weight], pattern: str, field: str) -> list[str]:
    """List the weights whose name or an alias matches a pattern, and refuse a pattern that matches none.

    An exact name always matches, whatever characters it has. `field` is the spec's field, for the message.
    """
    matches = [
        name
        for name, weight in weights.items()
        if any(alias == pattern or fnmatchcase(alias, pattern) for alias in (name, *weight.aliases))
    ]
    if not matches:
        names = [name for name, weight in weights.items() if not weight.fixed_because]
        raise InvalidSpec(
            f"The pattern {pattern!r} in `{field}` matches no weight's name or alias. The weights are {listed(names)}.",
            "pattern_matches_nothing",
        )
    return matches


def select(weights: Mapping[str, Weight], train: list[str], freeze: list[str]) -> list[str]:
    """List the weights that `train` picks and `freeze` leaves, in the model's order.

    A tensor that was guessed to be a constant trains only if a pattern names it, or matches nothing else.
    """
    chosen: set[str] = set()
    for pattern in train:
        matches = matching(weights, pattern, "train")
        chosen.update([name for name in matches if name == pattern or not weights[name].fixed_because] or matches)
    for pattern in freeze:
        chosen.difference_update(matching(weights, pattern, "freeze"))
    return [name for name in weights if name in chosen]


def pick_matrices(lora: Lora, program: Program, weights: Mapping[str, Weight], freeze: list[str]) -> list[str]:
    """List the matrices that `lora` picks and `freeze` leaves, in the model's order."""
    picked = set() if lora.match else set(_every_linear_layer(program, weights))
    for pattern in lora.match or ():
        matches = matching(weights, pattern, "lora.match")
        matrices = [name for name in matches if _is_matrix(weights[name])]
        if not matrices:
            raise InvalidSpec(f"The pattern {pattern!r} in `lora.match` matches {listed(matches)}, but no matrix.")
        picked.update([name for name in matrices if not _FACTOR.search(name)] or matrices)
    picked.difference_update(name for pattern in freeze for name in matching(weights, pattern, "freeze"))
    return [name for name in weights if name in picked]


def _every_linear_layer(program: Program, weights: Mapping[str, Weight]) -> list[str]:
    matrices = {name: weight for name, weight in weights.items() if _is_matrix(weight) and not _FACTOR.search(name)}
    if layers := linear_layers(program, matrices):
        return layers
    advice = f"To adapt any of {listed(matrices)}, name them in `lora.match`." if matrices else "Leave `lora` out."
    raise InvalidSpec(f"The model has no linear layer for LoRA. {advice}", "pattern_matches_nothing")


def _is_matrix(weight: Weight) -> bool:
    return weight.role is Role.MATRIX and len(weight.stored.shape) > 1 and not weight.fixed_because
