"""Operators whose CPU kernels beat the loops that Inductor would write. Under names of ours, it leaves them alone."""

from typing import Any

import torch

_LIBRARY = torch.library.Library("onnxfit", "FRAGMENT")


def _alias_of(operator: Any) -> Any:
    schema = str(operator._schema).removeprefix("aten::")
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, operator, "CPU")
    torch.library.register_fake(f"onnxfit::{name}", lambda *args, **kwargs: operator(*args, **kwargs), lib=_LIBRARY)
    return getattr(torch.ops.onnxfit, name).default


_OPERATORS = (torch.ops.aten.max_pool2d_with_indices.default, torch.ops.aten.max_pool2d_with_indices_backward.default)
ALIASES = {operator: _alias_of(operator) for operator in _OPERATORS}
