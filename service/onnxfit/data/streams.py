"""How a streaming model goes along a row: in several calls, each of which hands its state to the next."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


class Chunk(NamedTuple):
    """The part of a row's axis of time that one call takes. `axis` and `rank` are those of the graph's input."""

    size: int
    axis: int
    rank: int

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

    A row of a `stepped` input has the shape `[steps, *shape in a call]`. A result has one axis more than in a call:
    the steps, or an axis of 1 if the calls' results are joined, or only the last is kept.
    """

    state: Mapping[str, str]  # for each state input, the output that feeds it
    unroll: int
    stepped: tuple[str, ...]  # the other inputs are the same at every step
    count: int  # in the longest row
    chunk: Chunk | None = None  # if rows came in one piece, so that the results are joined again
    batch_axes: Mapping[str, int] | None = None  # by input, if one call can take a step of many rows
    keeps_only_the_last: bool = False  # for a target that stands for a whole row


@dataclass(frozen=True)
class Segments:
    """The graph takes a whole row at once. Training gives it `unroll` steps at a time, to stop gradients there."""

    state: Mapping[str, str]
    unroll: int
    input_axes: Mapping[str, int]  # the axis of time, for each input that has one
    output_axes: Mapping[str, int | None]  # None for a result that the last segment gives


Stream = Steps | Segments
