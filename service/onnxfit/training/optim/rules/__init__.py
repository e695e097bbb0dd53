"""The optimizers' update rules, one module for each kind. `base.py` says what a rule must provide.

A kind's module is found by its name in `spec.optimizers.UPDATE_RULE_KINDS`.
"""

from importlib import import_module
from typing import Any

from onnxfit.spec.optimizers import UPDATE_RULE_KINDS, Optimizer
from onnxfit.training.optim.rules.base import RULES_BY_KIND, UpdateRule

for _kind in UPDATE_RULE_KINDS:
    import_module(f"{__name__}.{_kind}")


def rule_for(options: Optimizer) -> UpdateRule[Any]:
    """The update rule for an optimizer of the spec."""
    return RULES_BY_KIND[options.kind](options)
