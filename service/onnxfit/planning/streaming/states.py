"""The values of a state: what a row starts from, and what the next ones show about a layout that is tried."""

import math
import re
from collections.abc import Mapping

import numpy as np

from onnxfit.data.binding import named_batch_axis
from onnxfit.data.casts import numpy_dtype
from onnxfit.data.feeds import ConstantFeed
from onnxfit.data.lazy import Array
from onnxfit.data.streams import Chunk
from onnxfit.errors import InvalidSpec
from onnxfit.graph.reference_runner import ReferenceRunner
from onnxfit.schemas.descriptions import TensorInfo

_OF_TIME = re.compile(r"past|seq|len|time|cache|^t$", re.IGNORECASE)  # in the name of a free axis


def may_follow(new: tuple[int, ...], old: tuple[int, ...]) -> bool:
    """Whether a new state has the old one's size. Only an axis that starts empty may grow."""
    if 0 not in old:
        return math.prod(new) == math.prod(old)
    return len(new) == len(old) and all(before in (0, after) for before, after in zip(old, new, strict=True))


def first_state(info: TensorInfo) -> ConstantFeed:
    """Make the zeros that a row starts from. Of the free axes one is the batch, and any other is an empty history."""
    if info.shape is None:
        raise InvalidSpec(
            f"The model declares no shape for the state {info.name!r}. Give its first value in `inputs`, as nested "
            'lists such as {"value": [[0, 0, 0]]}.',
            "shape_mismatch",
        )
    free = [axis for axis, size in enumerate(info.shape) if not isinstance(size, int)]
    batch_axis = named_batch_axis(info.shape)
    if batch_axis is None:
        batch_axis = next((axis for axis in free if not _OF_TIME.search(str(info.shape[axis] or ""))), None)
    shape: list[int | None] = [size if isinstance(size, int) else 0 for size in info.shape]
    if batch_axis is not None:
        shape[batch_axis] = None
    return ConstantFeed(np.zeros((), numpy_dtype(info.dtype)), tuple(shape))


def is_a_batch(
    runner: ReferenceRunner, state: Mapping[str, str], feeds: Mapping[str, Array], name: str, chunk: Chunk
) -> bool:
    """Whether the input `name` takes a batch and not a chunk: each place then has its own state."""
    predictions = runner.names
    runner, state = runner.carrying(state)
    if chunk.size == 1 or not state:
        return False
    # Two calls differ in their first frame. With each place apart, only one slice of each state can tell.
    changed = feeds[name].copy()
    first = np.moveaxis(changed, chunk.axis, 0)[:1]
    first[...] = first == 0
    usual, other = runner.run(feeds), runner.run({**feeds, name: changed})
    for output in state.values():
        differs = usual[output] != other[output]
        axes = [axis for axis, size in enumerate(differs.shape) if size == chunk.size]
        if not any(differs.any() and not np.moveaxis(differs, axis, 0)[1:].any() for axis in axes):
            return False
    # So can a cache of the last frames, but that hands them on to the next call's other places.
    later = [runner.run({**feeds, **{old: each[new] for old, new in state.items()}}) for each in (usual, other)]
    for reading in predictions:
        differs = later[0][reading] != later[1][reading]
        axis = chunk.axis_in(differs.shape)
        if axis is None or not differs.any() or np.moveaxis(differs, axis, 0)[1:].any():
            return False
    return True
