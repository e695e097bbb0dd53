"""Operators that find the largest or smallest elements. Of equal elements, the first wins unless stated."""

from collections.abc import Callable

import torch
from torch import Tensor

from onnxfit.runtime.registry import Number, operator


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
