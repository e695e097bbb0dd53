"""Finds the rule for an operator."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from onnxfit.torch_internals.operators import written_arguments

Rule = Callable[..., Any]
Function = TypeVar("Function", bound=Rule)
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Function], Function]:
    """Register a rule for some operators.

    `add` stands for all overloads, and `max.default` for one. Either also serves the operator's in-place form.
    """

    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


@cache
def rule_for(operator: Any) -> Rule | None:
    namespace, name, overload = str(operator).split(".")
    if namespace not in ("aten", "onnxfit") or any(position for position, _ in written_arguments(operator)):
        return None  # such as a form with `out=`
    functional = name.removesuffix("_")
    candidates = (name, f"{functional}.{overload}", functional)
    return next((RULES[each] for each in candidates if each in RULES), None)
