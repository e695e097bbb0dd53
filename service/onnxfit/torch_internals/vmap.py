"""A look inside `torch.func.vmap`, which offers no public way to detect it, or to step out of it cheaply."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import VmapInterpreter, retrieve_current_functorch_interpreter

_FUNCTORCH: Any = torch._C._functorch

# Whether the caller runs under `vmap`, or under another transform of `torch.func`.
in_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active

# Whether any such transform has wrapped a tensor, and whether `vmap` has.
is_wrapped: Callable[[Tensor], bool] = _FUNCTORCH.is_functorch_wrapped_tensor
is_batched: Callable[[Tensor], bool] = _FUNCTORCH.is_batchedtensor

# From a tensor and a vmap's level: the whole tensor behind it, and the axis that this vmap maps over, if any.
unwrap: Callable[[Tensor, int], tuple[Tensor, int | None]] = _FUNCTORCH._unwrap_batched

# The reverse, from a whole tensor, the axis to map over and the level.
wrap: Callable[[Tensor, int, int], Tensor] = _FUNCTORCH._add_batch_dim


def innermost() -> tuple[int, int, Callable[[], AbstractContextManager[Any]]]:
    """The innermost vmap's level, the size of its mapped axis, and a context manager that runs code outside it."""
    interpreter = retrieve_current_functorch_interpreter()
    assert isinstance(interpreter, VmapInterpreter), "The innermost transform must be vmap."
    return interpreter.level(), interpreter.batch_size(), interpreter.lower
