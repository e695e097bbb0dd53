"""The spec of how a column of image files becomes a model's input."""

from typing import Annotated, Literal

from pydantic import Field

from onnxfit.spec.base import ColumnSettings, Positive

Side = Annotated[int, Field(ge=1, le=8192, strict=True)]
Size = Annotated[list[Side], Field(min_length=2, max_length=2)]
Offset = Annotated[float, Field(ge=-1e30, le=1e30)]


class Image(ColumnSettings):
    """Decode the column's files: resize, crop, then `(pixel * scale - mean) / std`, with pixels from 0 to 255."""

    kind: Literal["image"]
    """Marks the column as images."""
    preset: Literal["imagenet"] | None = None
    """A set of defaults for the other fields. `imagenet` is torchvision's usual evaluation transform."""
    resize: Side | Size | None = None
    """The size to resize to: the length of the shorter side, or [height, width]. Default: the size of `crop`."""
    crop: Side | Size | None = None
    """The size of the central crop that the model gets: its side, or [height, width]. Default: the model's size."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None = None
    """Pillow's filter for `resize`. Default: `bilinear`."""
    channels: Literal["rgb", "bgr", "grey", "rgba"] | None = None
    """The colour channels, and their order. Default: `grey`, `rgb` or `rgba`, by the model's number of channels; `bgr`
    if its metadata says `Bgr8`."""
    layout: Literal["nchw", "nhwc"] | None = None
    """Whether the channels come first or last. Needed only where the model's shape does not show it."""
    transparency: Literal["white", "black", "ignore"] | None = None
    """The background behind transparent pixels. `ignore` keeps the colours stored in them. Default: `white`."""
    scale: Positive | None = None
    """The factor that pixels, from 0 to 255, are multiplied by. It is never guessed."""
    mean: Offset | Annotated[list[Offset], Field(min_length=1, max_length=4)] | None = None
    """The mean to subtract after `scale`: one number, or one for each channel in the order of `channels`. Default:
    0."""
    std: Positive | Annotated[list[Positive], Field(min_length=1, max_length=4)] | None = None
    """The standard deviation to divide by in the last step, given like `mean`. Default: 1."""
    flip: Literal["horizontal", "vertical", "both"] | None = None
    """The direction in which half of the images are mirrored, in training only."""
    random_crop: bool = False
    """Whether the crop is taken from a random place, in training only."""
