"""Operators along an axis: the Reduce operators, running sums and products, and the largest or smallest elements.

The axes of Reduce were an attribute at first, and later became an input. Of equal elements, the first wins unless
stated.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from onnxfit.runtime.ops.common import from_front
from onnxfit.runtime.registry import Ints, Number, operator
from onnxfit.runtime.values import widened

Reduction = Callable[[Tensor, list[int], bool], Tensor]  # takes at least one axis, and none that is negative


def _reduction(name: str, *, axes_input_since: int = 18) -> Callable[[Reduction], Reduction]:
    def add(reduction: Reduction) -> Reduction:
        @operator(name)
        def with_attribute(x: Tensor, *, axes: list[int] | None = None, keepdims: int = 1) -> Tensor:
            return _reduce(reduction, x, axes or list(range(x.dim())), keepdims)

        @operator(name, since=axes_input_since)
        def with_input(
            x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
        ) -> Tensor:
            by_default = [] if noop_with_empty_axes else list(range(x.dim()))
            return _reduce(reduction, x, axes or by_default, keepdims)

        return reduction

    return add


def _reduce(reduction: Reduction, x: Tensor, axes: list[int], keepdims: int) -> Tensor:
    if not axes:
        # Each element is reduced alone: ReduceSumSquare still squares it. To torch, no axes would mean all of them.
        return reduction(x.unsqueeze(0), [0], False)
    return reduction(x, sorted({from_front(axis, x.dim()) for axis in axes}), bool(keepdims))


@_reduction("ReduceSum", axes_input_since=13)
def _sum(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return x.sum(axes, keep, dtype=None if x.is_floating_point() else x.dtype)


@_reduction("ReduceMean")
def _mean(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes, keep)
    count = math.prod(x.shape[axis] for axis in axes)
    return x.sum(axes, keep).div(max(count, 1), rounding_mode="trunc").to(x.dtype)


@_reduction("ReduceProd")
def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    result = widened(x)
    for axis in reversed(axes):
        result = result.prod(axis, keep)
    return result.to(x.dtype)


@_reduction("ReduceMax")
def _largest(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if x.numel():
        return x.amax(axes, keep)
    return torch.full_like(_sum(x, axes, keep), _limits(x.dtype)[0])


@_reduction("ReduceMin")
def _smallest(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if x.numel():
        return x.amin(axes, keep)
    return torch.full_like(_sum(x, axes, keep), _limits(x.dtype)[1])


@_reduction("ReduceSumSquare")
def _sum_of_squares(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return _sum(x * x, axes, keep)


@_reduction("ReduceL1")
def _l1_norm(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return _sum(x.abs(), axes, keep)


@_reduction("ReduceL2")
def _l2_norm(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    """Unlike the root of a sum of squares, torch's norm has a finite gradient at zero."""
    return torch.linalg.vector_norm(_real(x), 2, axes, keep).to(x.dtype)


@_reduction("ReduceLogSum")
def _log_of_sum(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return _real(x).sum(axes, keep).log().to(x.dtype)


@_reduction("ReduceLogSumExp")
def _log_of_sum_of_exponentials(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return _real(x).logsumexp(axes, keep).to(x.dtype)


def _real(x: Tensor) -> Tensor:
    return widened(x) if x.is_floating_point() else x.double()


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    if dtype.is_floating_point:
        return -math.inf, math.inf
    if dtype == torch.bool:
        return False, True
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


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


def _register_search(name: str, search: Callable[[Tensor, int, bool], Tensor]) -> None:
    @operator(name)
    def position(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - search(x.flip(axis), axis, bool(keepdims))
        return search(x, axis, bool(keepdims))


_register_search("ArgMax", torch.argmax)
_register_search("ArgMin", torch.argmin)


@operator("TopK", since=10)
def top_k(x: Tensor, k: Number, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    """`torch.topk` breaks ties in no set order, so this sorts. Sorted results also serve where any order will do."""
    order = x.detach().argsort(dim=axis, descending=bool(largest), stable=True)
    positions = order.narrow(axis, 0, k).contiguous()
    return x.gather(axis, positions), positions


@operator("TopK")
def top_k_by_attribute(x: Tensor, *, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    return top_k(x, k, axis=axis)
