"""Facts about operators and their gradients, which no public attribute gives."""

from functools import cache
from typing import Any


@cache
def written_arguments(operator: Any) -> tuple[tuple[int, str], ...]:
    """The position and the name of each argument that an operator's schema says it changes."""
    arguments = enumerate(operator._schema.arguments)
    return tuple((at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write)


def is_written_in(backward_node: Any, packages: tuple[str, ...]) -> bool:
    """Whether the `autograd.Function` that made this node of a backward pass comes from one of these packages."""
    return bool(backward_node._forward_cls.__module__.startswith(packages))
