"""Kernels that torch calls itself, but does not offer under a public name."""

import torch
from torch import Tensor

# The kernels behind `fused=True` in `torch.optim`. Its public functions, such as `torch.optim.adam.adam`, sort and
# check the tensors again in each call, which takes longer than a small model's whole update.
fused_sgd = torch._fused_sgd_
fused_adam = torch._fused_adam_
fused_adamw = torch._fused_adamw_
fused_adagrad = torch._fused_adagrad_

# In-place operations on a whole list of tensors. A loop would launch a GPU kernel for each tensor.
foreach_add = torch._foreach_add_
foreach_sub = torch._foreach_sub_
foreach_copy = torch._foreach_copy_


def has_onednn_linear() -> bool:
    """Whether this build of torch has the operator behind `onednn_linear`."""
    return bool(torch.backends.mkldnn.is_available()) and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias` by oneDNN. `F.linear` chooses the library itself, unless the tensors are converted."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
