"""Lets an operator see all the rows of a batch at once, even while `torch.func.vmap` maps over groups of them.

A model with its batch size baked in runs under vmap. There, batch statistics would be taken group by group, and the
fused kernels that have no batching rule would run in a loop, or not at all.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from onnxfit.torch_internals import vmap

Results = TypeVar("Results", bound=Tensor | tuple[Tensor | None, ...])
Axes = Sequence[int | None]


def on_all_rows(
    function: Callable[..., Results],
    arguments: Sequence[Tensor | None],
    batch_axes: Axes,
    output_axes: int | Axes,
) -> Results:
    """Call `function(*arguments)`. Under vmap it is called once, outside the map, on the rows of all groups together.

    `batch_axes` has each argument's batch axis, or None for a weight. `output_axes` is the batch axis of the one
    result, or has an entry for each of a tuple of results, with None for one that all rows share. `function` must not
    capture a tensor that may be mapped. If a weight is mapped, the groups cannot share a call, and vmap runs as usual.
    """
    mapped_axes = [axis for argument, axis in zip(arguments, batch_axes, strict=True) if is_mapped(argument)]
    if not mapped_axes or None in mapped_axes:
        return function(*arguments)

    # An `autograd.Function` with a vmap rule is the public way to do this, but costs far more for each call.
    level, groups, outside_the_map = vmap.innermost()
    unmapped = [(None, None) if each is None else vmap.unwrap(each, level) for each in arguments]
    with outside_the_map():
        if all(group_axis is None for _, group_axis in unmapped):  # only a vmap further out maps them
            return on_all_rows(function, arguments, batch_axes, output_axes)
        folded = [_fold(each, at, axis, groups) for (each, at), axis in zip(unmapped, batch_axes, strict=True)]
        results: Any = on_all_rows(function, folded, batch_axes, output_axes)  # there may be a further vmap outside
        if isinstance(output_axes, int):
            return _unfold(results, output_axes, groups, level)
        unfolded: Any = tuple(_unfold(*each, groups, level) for each in zip(results, output_axes, strict=True))
        return unfolded


def is_mapped(argument: Tensor | None) -> bool:
    """Whether vmap maps over it. `requires_grad` is always False on such a tensor, even if it has a gradient."""
    return argument is not None and vmap.is_batched(argument)


def _fold(argument: Tensor | None, group_axis: int | None, batch_axis: int | None, groups: int) -> Tensor | None:
    """Merge the axis of groups into the batch axis. An argument that all groups share is repeated for each."""
    if argument is None or batch_axis is None:
        return argument
    if group_axis is None:
        argument, group_axis = argument.expand(groups, *argument.shape), 0
    batch_axis %= argument.ndim - 1
    return argument.movedim(group_axis, batch_axis).flatten(batch_axis, batch_axis + 1)


def _unfold(result: Tensor | None, batch_axis: int | None, groups: int, level: int) -> Any:
    """Split a result's batch axis into groups again, and hand it back to the vmap at `level`."""
    if result is None or batch_axis is None:
        return result
    batch_axis %= result.ndim
    by_group = result.unflatten(batch_axis, (groups, result.shape[batch_axis] // groups))
    return vmap.wrap(by_group, batch_axis, level)
