"""Operators along an axis: the Reduce operators, running sums and products, and the largest or smallest elements."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from onnxfit.runtime.ops.common import normalise_axis
from onnxfit.runtime.registry import Ints, Number, operator
from onnxfit.runtime.values import widened

Reduction = Callable[[Tensor, list[int], bool], Tensor]  # takes at least one axis, and none that is negative


def _reduction(name: str, *, axes_input_since: int = 18) -> Callable[[Reduction], Reduction]:
    """Register a Reduce operator in both its forms: with the axes as an attribute, and in later opsets as an input."""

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
    return reduction(x, sorted({normalise_axis(axis, x.dim()) for axis in axes}), bool(keepdims))


@_reduction("ReduceSum", axes_input_since=13)
def _sum(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    return x.sum(axes, keepdim, dtype=None if x.is_floating_point() else x.dtype)


@_reduction("ReduceMean")
def _mean(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes, keepdim)
    count = math.prod(x.shape[axis] for axis in axes)
    return x.sum(axes, keepdim).div(max(count, 1), rounding_mode="trunc").to(x.dtype)


@_reduction("ReduceProd")
def _product(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    result = widened(x)
    for axis in reversed(axes):
        result = result.prod(axis, keepdim)
    return result.to(x.dtype)


@_reduction("ReduceMax")
def _largest(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    if x.numel():
        return x.amax(axes, keepdim)
    return torch.full_like(_sum(x, axes, keepdim), _limits(x.dtype)[0])


@_reduction("ReduceMin")
def _smallest(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    if x.numel():
        return x.amin(axes, keepdim)
    return torch.full_like(_sum(x, axes, keepdim), _limits(x.dtype)[1])


@_reduction("ReduceSumSquare")
def _sum_of_squares(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    return _sum(x * x, axes, keepdim)


@_reduction("ReduceL1")
def _l1_norm(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    return _sum(x.abs(), axes, keepdim)


@_reduction("ReduceL2")
def _l2_norm(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    """Use torch's norm, which has a finite gradient at zero, unlike the root of a sum of squares."""
    return torch.linalg.vector_norm(_as_float(x), 2, axes, keepdim).to(x.dtype)


@_reduction("ReduceLogSum")
def _log_of_sum(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    return _as_float(x).sum(axes, keepdim).log().to(x.dtype)


@_reduction("ReduceLogSumExp")
def _log_of_sum_of_exponentials(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    return _as_float(x).logsumexp(axes, keepdim).to(x.dtype)


def _as_float(x: Tensor) -> Tensor:
    return widened(x) if x.is_floating_point() else x.double()


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    """Return the lowest and highest values of a type, which are the maximum and minimum of an empty tensor."""
    if dtype.is_floating_point:
        return -math.inf, math.inf
    if dtype == torch.bool:
        return False, True
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def _register_cumulative(name: str, since: int, accumulate: Callable[[Tensor, int], Tensor], neutral: int) -> None:
    """Register CumSum or CumProd. `neutral` is the first element of an exclusive result."""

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


_register_cumulative("CumSum", 11, torch.cumsum, neutral=0)
_register_cumulative("CumProd", 26, torch.cumprod, neutral=1)


@operator("LogCumSumExp", since=29)
def running_log_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return widened(x).logcumsumexp(axis).to(x.dtype)


def _register_arg_extreme(name: str, search: Callable[[Tensor, int, bool], Tensor]) -> None:
    """Register ArgMax or ArgMin. Of equal elements the first wins, unless `select_last_index` is set."""

    @operator(name)
    def position(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - search(x.flip(axis), axis, bool(keepdims))
        return search(x, axis, bool(keepdims))


_register_arg_extreme("ArgMax", torch.argmax)
_register_arg_extreme("ArgMin", torch.argmin)


@operator("TopK", since=10)
def top_k(x: Tensor, k: Number, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    """Pick the `k` largest or smallest elements. Of equal elements, the first wins.

    `torch.topk` breaks ties in no set order, so this sorts. Sorted results also serve where any order will do.
    """
    order = x.detach().argsort(dim=axis, descending=bool(largest), stable=True)
    positions = order.narrow(axis, 0, k).contiguous()
    return x.gather(axis, positions), positions


@operator("TopK")
def top_k_by_attribute(x: Tensor, *, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    return top_k(x, k, axis=axis)
