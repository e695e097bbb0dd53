"""Reads from a model's input what images it takes: their layout, channels and size."""

import math
from dataclasses import dataclass

from onnxfit.errors import InvalidSpec
from onnxfit.records import TensorInfo

_USUAL_CHANNELS = (1, 3, 4)


@dataclass(frozen=True)
class ImageInput:
    """None is what the model leaves free."""

    layout: str | None = None
    channels: int | None = None
    height: int | None = None
    width: int | None = None
    values: int | None = None  # of an input that takes each image as one flat row


def image_input(info: TensorInfo, layout: str | None) -> ImageInput:
    """`layout` is the spec's, and decides only where the shape fits both."""
    if info.shape is None:
        return ImageInput(layout)
    sizes = [size if isinstance(size, int) else None for size in info.shape]
    if len(sizes) == 2:
        return ImageInput(layout, values=sizes[1])
    if len(sizes) == 3:
        lacks_batch = None not in sizes and (sizes[0] in (3, 4) or sizes[2] in _USUAL_CHANNELS)
        if not lacks_batch:
            return ImageInput(layout, 1, sizes[1], sizes[2])
        sizes = [1, *sizes]
    readings = []
    if len(sizes) == 4:
        readings = [ImageInput("nchw", sizes[1], sizes[2], sizes[3]), ImageInput("nhwc", sizes[3], sizes[1], sizes[2])]
    likely = [each for each in readings if each.channels in _USUAL_CHANNELS]
    likely = likely or [each for each in readings if each.channels is None]
    chosen = [each for each in likely if layout in (None, each.layout)]
    if len(chosen) == 1:
        return chosen[0]
    if not likely:
        fault = "which fits no images of 1, 3 or 4 channels"
    elif chosen:
        fault = 'which does not show where the channels are. In `preprocess`, set `layout` to "nchw" or "nhwc"'
    else:
        fault = f"which is {likely[0].layout}, but `preprocess` sets `layout` to {layout}"
    raise InvalidSpec(f"The input {info.name!r} has the shape {info.shape}, {fault}.", "shape_mismatch")


def flat_channels(values: int | None, size: tuple[int, int]) -> int | None:
    """How many channels of this size fill a flat row, if a usual number does."""
    return next((count for count in _USUAL_CHANNELS if count * math.prod(size) == values), None)
