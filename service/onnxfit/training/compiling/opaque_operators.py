"""Operators whose CPU kernels beat the loops that Inductor would write. Under names of ours, it leaves them alone."""

from typing import Any

import torch

from onnxfit.runtime.kernels.custom_ops import define_custom_op
from onnxfit.torch_internals.dispatch import schema_of


def _alias_of(operator: Any) -> Any:
    """Define `onnxfit::<name>`, which has the operator's signature and calls it."""
    name, bracket, rest = schema_of(operator).removeprefix("aten::").partition("(")
    return define_custom_op(name, operator, lambda *args, **kwargs: operator(*args, **kwargs), bracket + rest)


_OPERATORS = (torch.ops.aten.max_pool2d_with_indices.default, torch.ops.aten.max_pool2d_with_indices_backward.default)
ALIASES = {operator: _alias_of(operator) for operator in _OPERATORS}
