"""What an operator's schema says, which no public attribute gives."""

from functools import cache
from typing import Any


@cache
def written_arguments(operator: Any) -> tuple[tuple[int, str], ...]:
    """The position and the name of each argument that an operator's schema says it changes."""
    arguments = enumerate(operator._schema.arguments)
    return tuple((at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write)
