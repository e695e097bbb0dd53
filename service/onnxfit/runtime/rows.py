"""Lets an operator see all the rows of a batch at once, even while `torch.func.vmap` maps over groups of them.

A model with its batch size baked in runs under vmap. There, batch statistics would be taken group by group, and the
fused kernels that have no batching rule would run in a loop, or not at all.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Results = TypeVar("Results", bound=Tensor | tuple[Tensor | None, ...])
Axes = Sequence[int | None]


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

    def on_groups(groups: int, group_axes: Axes, unmapped: Sequence[Tensor | None]) -> tuple[Any, Any]:
        folded = [_fold(*each, groups) for each in zip(unmapped, group_axes, batch_axes, strict=True)]
        results: Any = on_all_rows(function, folded, batch_axes, output_axes)  # there may be a further vmap outside
        if isinstance(output_axes, int):
            return _unfold(results, output_axes, groups)
        unfolded = [_unfold(result, axis, groups) for result, axis in zip(results, output_axes, strict=True)]
        return tuple(result for result, _ in unfolded), tuple(axis for _, axis in unfolded)

    return _OutsideTheMap.apply(on_groups, *arguments)


class _OutsideTheMap(torch.autograd.Function):
    """Only its vmap rule ever runs. Autograd records what the rule computes, so there is no backward to write."""

    @staticmethod
    def forward(*_: Any) -> Any:
        raise RuntimeError("Groups of rows can only be joined directly under vmap.")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """torch.func requires this method, though there is nothing to save."""

    @staticmethod
    def vmap(info: Any, in_dims: Axes, *arguments: Any) -> tuple[Any, Any]:
        on_groups, *unmapped = arguments
        return on_groups(info.batch_size, in_dims[1:], unmapped)


def is_mapped(argument: Tensor | None) -> bool:
    """Whether vmap maps over it. Such a tensor never admits to `requires_grad`."""
    return argument is not None and torch._C._functorch.is_batchedtensor(argument)


def _fold(argument: Tensor | None, group_axis: int | None, batch_axis: int | None, groups: int) -> Tensor | None:
    if argument is None or batch_axis is None:
        return argument
    if group_axis is None:
        argument, group_axis = argument.expand(groups, *argument.shape), 0
    batch_axis %= argument.ndim - 1
    return argument.movedim(group_axis, batch_axis).flatten(batch_axis, batch_axis + 1)


def _unfold(result: Tensor | None, batch_axis: int | None, groups: int) -> tuple[Tensor | None, int | None]:
    """The result with an axis for the groups, and which axis that is."""
    if result is None or batch_axis is None:
        return result, None
    batch_axis %= result.ndim
    return result.unflatten(batch_axis, (groups, result.shape[batch_axis] // groups)), batch_axis
