"""Makes a Python function one of torch's operators, so that a traced step holds one call and not all that it does."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from onnxfit.torch_internals import vmap
from onnxfit.torch_internals.dispatch import in_dispatch_mode

# `torch.library.custom_op` would import torch's compiler at the first call, which takes a second or more.
_LIBRARY = torch.library.Library("onnxfit", "FRAGMENT")


def define_custom_op(name: str, compute: Callable[..., Any], fake: Callable[..., Any], schema: str = "") -> Any:
    """Register `compute` as the custom operator `onnxfit::<name>`, and return that operator.

    `fake` serves tracing: it gives empty tensors with the shapes and strides of the results, none of which may be an
    argument. Without a `schema`, the signature follows from the annotations of `compute`.
    """
    _LIBRARY.define(name + (schema or torch.library.infer_schema(compute, mutates_args=())))
    _LIBRARY.impl(name, compute, "CompositeExplicitAutograd")
    torch.library.register_fake(f"onnxfit::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.onnxfit, name).default


def custom_ops_allowed() -> bool:
    """Whether custom operators may be called here. They have no rule for vmap, and no form in ONNX."""
    return not (vmap.in_transform() or is_exporting())


def is_exporting() -> bool:
    """Whether the caller is being traced for an export to ONNX, which alone uses symbolic sizes."""
    return in_dispatch_mode() and getattr(get_proxy_mode(), "tracing_mode", None) == "symbolic"
