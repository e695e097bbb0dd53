"""Describes a group of nodes by the expression that it computes.

A pattern is known by its identity: where one object stands twice in an expression, it must be the same value twice.
"""

from dataclasses import dataclass


class Pattern:
    """Matches any value from outside the group."""


@dataclass(eq=False)
class ConstantPattern(Pattern):
    """Matches a value that no batch or weight touches. With a `number`, the group fuses only if the value equals it."""

    number: float | None = None


class Op(Pattern):
    """Matches the first result of a default-domain node.

    Inputs after the given ones, such as axes, must be constants.
    """

    def __init__(self, op_type: str, *inputs: Pattern) -> None:
        self.op_type, self.inputs = op_type, inputs


class OneOf(Pattern):
    """Matches any of several patterns. The earlier ones are tried first."""

    def __init__(self, *choices: Pattern) -> None:
        self.choices = choices


def add(a: Pattern, b: Pattern) -> Op:
    return Op("Add", a, b)


def mul(a: Pattern, b: Pattern) -> Op:
    return Op("Mul", a, b)
