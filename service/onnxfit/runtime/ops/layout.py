"""Operators that move, join, cut or repeat a tensor's elements."""

import torch
from torch import Tensor

from onnxfit.runtime.ops.common import along, normalise_axis
from onnxfit.runtime.registry import Ints, Number, operator
from onnxfit.runtime.rows import is_mapped, on_all_rows
from onnxfit.runtime.values import Unsupported


@operator("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.dim()))))


@operator("Concat", since=4)
def concat(*parts: Tensor, axis: int) -> Tensor:
    if _is_along_channels(parts[0], axis) and all(part.ndim == 4 for part in parts):
        return on_all_rows(lambda *images: torch.cat(images, 1), parts, [0] * len(parts), 0)
    return torch.cat(parts, axis)


def _is_along_channels(x: Tensor, axis: int) -> bool:
    """Whether images are joined or split by channel. Under vmap, that would lose their channels-last order."""
    return x.ndim == 4 and axis == 1 and is_mapped(x)


@operator("Split", since=13)
def split_by_input(
    x: Tensor, sizes: Ints | None = None, *, n_outputs: int, axis: int = 0, num_outputs: int | None = None
) -> tuple[Tensor, ...]:
    if not sizes:
        length = x.shape[axis]
        count = num_outputs or n_outputs
        if num_outputs is None and length % count:
            raise ValueError(f"cannot split {length} elements into {count} equal parts")
        part_size = -(-length // count)
        sizes = [max(0, min(part_size, length - part * part_size)) for part in range(count)]
    if _is_along_channels(x, axis):
        return on_all_rows(lambda images: tuple(images.split_with_sizes(sizes, 1)), [x], [0], [0] * len(sizes))
    return tuple(x.split_with_sizes(sizes, axis))


@operator("Split", since=2)
def split_by_attribute(
    x: Tensor, *, n_outputs: int, axis: int = 0, split: list[int] | None = None
) -> tuple[Tensor, ...]:
    return split_by_input(x, split, n_outputs=n_outputs, axis=axis)


@operator("Slice", since=10)
def slice_by_inputs(x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    bounds = zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True)
    for axis, start, end, step in bounds:
        x = _slice_axis(x, normalise_axis(axis, x.dim()), start, end, step)
    return x


@operator("Slice")
def slice_by_attributes(x: Tensor, *, starts: list[int], ends: list[int], axes: list[int] | None = None) -> Tensor:
    return slice_by_inputs(x, starts, ends, axes)


def _slice_axis(x: Tensor, axis: int, start: int, end: int, step: int) -> Tensor:
    size = x.shape[axis]
    if step < 0:
        start = max(start, -size)  # ONNX clamps to the first element, where Python would select nothing
    chosen = range(size)[start:end:step]
    if not chosen:
        return x.narrow(axis, 0, 0)
    if len(chosen) == 1:
        return x.narrow(axis, chosen[0], 1)
    # torch has no negative steps, so the same elements are taken in ascending order and then flipped.
    first, last = sorted((chosen[0], chosen[-1]))
    ascending = x[(slice(None),) * axis + (slice(first, last + 1, abs(step)),)]
    return ascending if step > 0 else ascending.flip(axis)


@operator("Tile", since=6)
def tile(x: Tensor, repeats: Ints) -> Tensor:
    if len(repeats) != x.dim():
        raise ValueError(f"{len(repeats)} repeats were given for a tensor of rank {x.dim()}")
    return x.repeat(repeats)


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if _blocks_come_first(mode):
        blocks = x.reshape(batch, blocksize, blocksize, depth, height, width).permute(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, blocksize, blocksize, height, width).permute(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    order = (0, 3, 5, 1, 2, 4) if _blocks_come_first(mode) else (0, 1, 3, 5, 2, 4)
    return blocks.permute(order).reshape(batch, channels * blocksize**2, rows, columns)


def _blocks_come_first(mode: str) -> bool:
    """Whether the channel axis is ordered by the place in a block and then by depth, or the other way round."""
    if mode not in ("DCR", "CRD"):
        raise Unsupported(f"the mode {mode!r}")
    return mode == "DCR"


@operator("Trilu", since=14)
def triangle(x: Tensor, diagonal: Number = None, *, upper: int = 1) -> Tensor:
    return x.triu(diagonal or 0) if upper else x.tril(diagonal or 0)


@operator("ReverseSequence", since=10)
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    times = along(torch.arange(x.shape[time_axis], device=x.device), time_axis, x.dim())
    lengths = along(lengths, batch_axis, x.dim())
    sources = torch.where(times < lengths, lengths - 1 - times, times)
    return x.gather(time_axis, sources.expand(x.shape))
