"""How a streaming model goes along a row: in several calls, each of which hands its state to the next."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Join = Callable[[list[Any], int], Any]  # `np.concatenate`, or `torch.cat` for tensors


class Chunk(NamedTuple):
    """The part of a row's axis of time that one call takes. `axis` and `rank` are those of the graph's input."""

    size: int
    axis: int
    rank: int

    def split(self, row: Any, join: Join) -> Any:
        """Cut a row, as an array or a tensor, into `[steps, *shape in a call]`. Its last frame fills the last chunk."""
        length = row.shape[self.axis]
        if lacking := -length % self.size:
            last = row[(*[slice(None)] * self.axis, slice(-1, None))]
            row = join([row, *[last] * lacking], self.axis)
        by_chunk = row.reshape(*row.shape[: self.axis], -1, self.size, *row.shape[self.axis + 1 :])
        for axis in range(self.axis, 0, -1):
            by_chunk = by_chunk.swapaxes(axis, axis - 1)
        return by_chunk

    def axis_in(self, shape: tuple[int, ...]) -> int | None:
        """Find the axis of time in one call's result. None if the result stands for the whole chunk."""
        is_laid_out_alike = len(shape) == self.rank
        if is_laid_out_alike and shape[self.axis] == self.size:
            return self.axis
        if self.size in shape:
            return shape.index(self.size)
        if is_laid_out_alike and self.rank > 2 and self.size % shape[self.axis] == 0:  # a layer has a stride
            return self.axis
        return None


@dataclass(frozen=True)
class Steps:
    """The graph takes one frame or chunk in each call.

    A row of a `stepped` input is `[steps, *shape in a call]`, or else one piece that is cut into chunks. A result has
    one axis more than in a call: the steps, or an axis of 1 if the calls' results are joined or only the last is kept.
    """

    state: Mapping[str, str]  # for each state input, the output that feeds it
    unroll: int
    stepped: Mapping[str, Chunk | None]  # the other inputs are the same at every step
    count: int  # in the longest row
    batch_axes: Mapping[str, int] | None = None  # by input, if one call can take a step of many rows
    keeps_only_the_last: bool = False  # for a target that stands for a whole row

    def by_step(self, row: Mapping[str, Any], join: Join = np.concatenate) -> dict[str, Any]:
        """Give one row's stepped inputs, which are arrays or tensors, a first axis for the steps."""
        stepped = {name: chunk for name, chunk in self.stepped.items() if name in row}
        return {name: chunk.split(row[name], join) if chunk else row[name] for name, chunk in stepped.items()}

    def result_of(self, row: Mapping[str, Any], by_step: Any) -> Any:
        """Make a row's result from those of its steps. If the row came in one piece, they are joined again."""
        name, chunk = next(iter(self.stepped.items()))
        axis = chunk.axis_in(by_step.shape[1:]) if chunk and name in row else None
        if chunk is None or axis is None:
            return by_step[-1:] if self.keeps_only_the_last else by_step
        shape = by_step.shape[1:]
        for earlier in range(axis):
            by_step = by_step.swapaxes(earlier, earlier + 1)
        joined = by_step.reshape(1, *shape[:axis], -1, *shape[axis + 1 :])
        end = -(-row[name].shape[chunk.axis] * shape[axis] // chunk.size)  # without what filled the last chunk
        start = end - 1 if self.keeps_only_the_last else 0
        return joined[(*[slice(None)] * (1 + axis), slice(start, end))]


@dataclass(frozen=True)
class Segments:
    """The graph takes a whole row at once. Training gives it `unroll` steps at a time, to stop gradients there."""

    state: Mapping[str, str]
    unroll: int
    input_axes: Mapping[str, int]  # the axis of time, for each input that has one
    output_axes: Mapping[str, int | None]  # None for a result that the last segment gives


Stream = Steps | Segments
