"""Makes a Python function one of torch's operators, so that a traced step holds one call and not all that it does."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

# `torch.library.custom_op` would import torch's compiler at the first call, which takes a second or more.
_LIBRARY = torch.library.Library("onnxfit", "FRAGMENT")


def whole_kernel(name: str, compute: Callable[..., Any], outline: Callable[..., Any], schema: str = "") -> Any:
    """`outline` gives empty tensors with the shapes and strides of the results, none of which may be an argument.

    Without a `schema`, that follows from the annotations of `compute`.
    """
    _LIBRARY.define(name + (schema or torch.library.infer_schema(compute, mutates_args=())))
    _LIBRARY.impl(name, compute, "CompositeExplicitAutograd")
    torch.library.register_fake(f"onnxfit::{name}", outline, lib=_LIBRARY)
    return getattr(torch.ops.onnxfit, name).default


def whole_kernels_allowed() -> bool:
    """They have no rule for vmap, and no form in ONNX."""
    return not (torch._C._are_functorch_transforms_active() or is_exporting())


def is_exporting() -> bool:
    """Only the export to ONNX traces with symbolic sizes."""
    return is_in_torch_dispatch_mode() and getattr(get_proxy_mode(), "tracing_mode", None) == "symbolic"
