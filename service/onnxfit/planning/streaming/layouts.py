"""The ways in which a row that is a whole sequence could be laid out for a graph's inputs. Shapes alone decide here."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from onnxfit.data.binding import Shape, named_batch_axis, reshaped
from onnxfit.data.feeds import ColumnFeed
from onnxfit.data.streams import Chunk


class Layout(NamedTuple):
    """How one input takes a single row."""

    feed: ColumnFeed
    batch_axis: int | None = None  # in a call, if the graph leaves it free
    steps: int | None = None  # if it takes the row in several calls
    chunk: Chunk | None = None


def at_once(feed: ColumnFeed, declared: Shape | None, time_first: bool = False) -> Layout | None:
    """Fit a whole row into one call. With `time_first`, the graph's first axis is not for a batch."""
    for shape, batch_axis in _for_one_row(declared, feed.row_shape):
        if time_first and batch_axis == 0:
            continue
        if (fitted := reshaped(feed.row_shape, shape)) is not None:
            return Layout(replace(feed, row_shape=fitted), batch_axis)
    return None


def by_step(feed: ColumnFeed, declared: Shape | None) -> Layout | None:
    """Fit a row whose first axis has an entry for each call."""
    if not feed.row_shape:
        return None
    count, *frame = feed.row_shape
    if not (one := at_once(replace(feed, row_shape=tuple(frame)), declared)):
        return None
    return Layout(replace(feed, row_shape=(count, *one.feed.row_shape)), one.batch_axis, count)


def by_chunk(feed: ColumnFeed, declared: Shape | None) -> Layout | None:
    """Fit a row that is too long on one axis. The columns of a table are features, and never time."""
    if len(feed.columns) > 1:
        return None
    for shape, batch_axis in _for_one_row(declared, feed.row_shape):
        # An axis of 1 is a chunk of a single step, unless another axis fits.
        for axis in sorted(range(len(shape)), key=lambda axis: (shape[axis] == 1, -axis)):
            size = shape[axis]
            fitted = reshaped(feed.row_shape, [*shape[:axis], None, *shape[axis + 1 :]])
            if not isinstance(size, int) or axis == batch_axis or not fitted:
                continue
            # Only a row of frames is known to have time first. In any other, a misfit is more likely a mistake.
            has_frames = math.prod(fitted[:axis]) == 1 and math.prod(fitted[axis + 1 :]) > 1
            if has_frames or fitted[axis] % size == 0:
                steps = math.ceil(fitted[axis] / size)
                return Layout(replace(feed, row_shape=fitted), batch_axis, steps, Chunk(size, axis, len(shape)))
    return None


def layouts_to_try(
    feeds: Mapping[str, ColumnFeed], declared: Mapping[str, Shape | None]
) -> Iterator[dict[str, Layout]]:
    """Yield each layout of all inputs that their shapes allow: in one call with time first, and then in several.

    Each feed has its columns' own `row_shape`.
    """
    whole = {name: at_once(feed, declared[name]) for name, feed in feeds.items()}
    yield from _if_complete(
        {name: at_once(feed, declared[name], time_first=True) or whole[name] for name, feed in feeds.items()}
    )
    # A frame that has to be folded into several axes is less likely than a row in one piece.
    is_folded = any(
        _long_axes(by_step(feed, declared[name])) > _long_axes(Layout(feed)) for name, feed in feeds.items()
    )
    for split in (by_chunk, by_step) if is_folded else (by_step, by_chunk):
        parts = {name: split(feed, declared[name]) for name, feed in feeds.items()}
        # The rows of the largest input say how many steps there are. One that has no entry for each stays whole.
        largest = parts[max(feeds, key=lambda name: (bool(parts[name]), math.prod(feeds[name].row_shape)))]
        if largest:
            yield from _if_complete(
                {name: part if part and part.steps == largest.steps else whole[name] for name, part in parts.items()}
            )


def _long_axes(layout: Layout | None) -> int:
    return sum(size > 1 for size in layout.feed.row_shape) if layout else 0


def _if_complete(layouts: Mapping[str, Layout | None]) -> Iterator[dict[str, Layout]]:
    found = {name: layout for name, layout in layouts.items() if layout}
    if len(found) == len(layouts):
        yield found


def _for_one_row(declared: Shape | None, row: tuple[int, ...]) -> Iterator[tuple[Shape, int | None]]:
    """Yield the shapes that an input could have for a single row, each with the free axis that is then the batch."""
    if declared is None:
        yield (1, *row), 0
        yield row, None
        return
    free = [axis for axis, size in enumerate(declared) if not isinstance(size, int)]
    for axis in sorted(free, key=lambda axis: axis != named_batch_axis(declared)):
        yield [*declared[:axis], 1, *declared[axis + 1 :]], axis
    yield declared, None
    if len(free) > 1:  # as for [batch, time, features], given one frame
        yield [size if isinstance(size, int) else 1 for size in declared], named_batch_axis(declared)
