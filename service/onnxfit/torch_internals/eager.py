"""Two of torch's public calls, without the seconds that they take to import the compiler, which they do not use."""

from collections.abc import Sequence
from inspect import unwrap

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward


class LBFGS(torch.optim.LBFGS):
    """`torch.optim.LBFGS`, whose methods would import `torch._dynamo` only to hide from it."""

    add_param_group = unwrap(torch.optim.LBFGS.add_param_group)
    zero_grad = unwrap(torch.optim.LBFGS.zero_grad)


def carry_back(outputs: Sequence[Tensor], gradients: Sequence[Tensor], leaf: Tensor) -> Tensor:
    """The gradient for `leaf`, given those for `outputs`. `torch.autograd.grad` imports sympy to compare shapes."""
    (gradient,) = _engine_run_backward(
        tuple(outputs),
        grad_tensors=tuple(gradients),
        keep_graph=False,
        create_graph=False,
        inputs=(leaf,),
        allow_unreachable=False,
        accumulate_grad=False,
    )
    return gradient
