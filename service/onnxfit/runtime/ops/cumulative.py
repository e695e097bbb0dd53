"""Running sums and products."""

from collections.abc import Callable

import torch
from torch import Tensor

from onnxfit.runtime.registry import Number, operator
from onnxfit.runtime.values import widened


def _register_running(name: str, since: int, accumulate: Callable[[Tensor, int], Tensor], neutral: int) -> None:
    @operator(name, since=since)
    def running(x: Tensor, axis: Number, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        if not x.numel():
            return x
        terms = x.flip(axis) if reverse else x
        if exclusive:
            first = torch.full_like(terms.narrow(axis, 0, 1), neutral)
            terms = torch.cat([first, terms.narrow(axis, 0, x.shape[axis] - 1)], axis)
        result = accumulate(widened(terms), axis).to(x.dtype)
        return result.flip(axis) if reverse else result


_register_running("CumSum", 11, torch.cumsum, neutral=0)
_register_running("CumProd", 26, torch.cumprod, neutral=1)


@operator("LogCumSumExp", since=29)
def running_log_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return widened(x).logcumsumexp(axis).to(x.dtype)
