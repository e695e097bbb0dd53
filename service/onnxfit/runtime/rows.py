"""Lets an operator see all the rows of a batch at once, even while `torch.func.vmap` maps over groups of them.

A model with its batch size baked in runs under vmap. There, batch statistics would be taken group by group, and the
fused kernels that have no batching rule would run in a loop, or not at all.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import VmapInterpreter, retrieve_current_functorch_interpreter

Results = TypeVar("Results", bound=Tensor | tuple[Tensor | None, ...])
Axes = Sequence[int | None]
_FUNCTORCH: Any = torch._C._functorch


def on_all_rows(
    function: Callable[..., Results],
    arguments: Sequence[Tensor | None],
    batch_axes: Axes,
    output_axes: int | Axes,
) -> Results:
    """`function(*arguments)`. Under vmap it is called once, outside the map, on the rows of all groups together.

    `batch_axes` has each argument's batch axis, or None for a weight. `output_axes` is the batch axis of the one
    result, or has an entry for each of a tuple of results, with None for one that all rows share. `function` must not
    capture a tensor that may be mapped. If a weight is mapped, the groups cannot share a call, and vmap runs as usual.
    """
    mapped_axes = [axis for argument, axis in zip(arguments, batch_axes, strict=True) if is_mapped(argument)]
    if not mapped_axes or None in mapped_axes:
        return function(*arguments)

    # An `autograd.Function` with a vmap rule is the public way to do this, but costs far more for each call.
    innermost = retrieve_current_functorch_interpreter()
    assert isinstance(innermost, VmapInterpreter), "Groups of rows can only be joined directly under vmap."
    level, groups = innermost.level(), innermost.batch_size()
    unmapped = [(None, None) if each is None else _FUNCTORCH._unwrap_batched(each, level) for each in arguments]
    with innermost.lower():
        if all(group_axis is None for _, group_axis in unmapped):  # only a vmap further out maps them
            return on_all_rows(function, arguments, batch_axes, output_axes)
        folded = [_fold(each, at, axis, groups) for (each, at), axis in zip(unmapped, batch_axes, strict=True)]
        results: Any = on_all_rows(function, folded, batch_axes, output_axes)  # there may be a further vmap outside
        if isinstance(output_axes, int):
            return _unfold(results, output_axes, groups, level)
        unfolded: Any = tuple(_unfold(*each, groups, level) for each in zip(results, output_axes, strict=True))
        return unfolded


def is_mapped(argument: Tensor | None) -> bool:
    """Whether vmap maps over it. Such a tensor never admits to `requires_grad`."""
    return argument is not None and _FUNCTORCH.is_batchedtensor(argument)


def _fold(argument: Tensor | None, group_axis: int | None, batch_axis: int | None, groups: int) -> Tensor | None:
    if argument is None or batch_axis is None:
        return argument
    if group_axis is None:
        argument, group_axis = argument.expand(groups, *argument.shape), 0
    batch_axis %= argument.ndim - 1
    return argument.movedim(group_axis, batch_axis).flatten(batch_axis, batch_axis + 1)


def _unfold(result: Tensor | None, batch_axis: int | None, groups: int, level: int) -> Any:
    """The result as the vmap at `level` sees it: the rows of one group."""
    if result is None or batch_axis is None:
        return result
    batch_axis %= result.ndim
    by_group = result.unflatten(batch_axis, (groups, result.shape[batch_axis] // groups))
    return _FUNCTORCH._add_batch_dim(by_group, batch_axis, level)
