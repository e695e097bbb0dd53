"""The spec of how a column of image files becomes a model's input."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from onnxfit.spec.base import ColumnSettings, Positive

Side = Annotated[int, Field(ge=1, le=8192, strict=True)]
Size = Annotated[list[Side], Field(min_length=2, max_length=2)]
Offset = Annotated[float, Field(ge=-1e30, le=1e30)]
Level = Annotated[float, Field(ge=0, le=255)]
Factor = Annotated[float, Field(ge=0.05, le=8)]
Change = Annotated[float, Field(ge=0, le=1)]
HalfChange = Annotated[float, Field(ge=0, le=0.5)]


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
    crop_rounding: Literal["nearest", "down"] | None = None
    """How the central crop's place is rounded: as in torchvision, or `down` as in transformers. Default: `nearest`."""
    fit: Literal["stretch", "letterbox", "line"] | None = None
    """How an image gets the size of `resize`: `stretch` changes its proportions, and `letterbox` keeps them and pads
    the rest. With either, one number in `resize` is the side of a square. `line` is for [lines of text](ctc.md): it
    scales to the height, pads on the right, and narrows only a line that is too wide. Default: `stretch`, for [height,
    width]; `line` for the loss `ctc`."""
    min_width: Side | None = None
    """For `line` on an input of any width: the width that callers pad a shorter line to. Default: 320 for PaddleOCR's
    models, and otherwise none."""
    pad_position: Literal["around", "bottom_right"] | None = None
    """Where a letterbox's padding goes. Default: `around`, which centres the image."""
    pad_colour: Level | Annotated[list[Level], Field(min_length=1, max_length=4)] | None = None
    """The colour of any padding, from 0 to 255: one number, or one for each channel in the order of `channels`.
    Default: 114, or for `line` the images' own background."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "opencv_linear"] | None = None
    """The filter for `resize`: one of Pillow's, or OpenCV's INTER_LINEAR, which does not antialias. Default:
    `bilinear`."""
    channels: Literal["rgb", "bgr", "grey", "rgba"] | None = None
    """The colour channels, and their order. Default: `grey`, `rgb` or `rgba`, by the model's number of channels; `bgr`
    if its metadata says `Bgr8`."""
    layout: Literal["nchw", "nhwc", "nwhc"] | None = None
    """Whether the channels come first or last. `nwhc` also puts the width before the height. Needed only where the
    model's shape does not show it."""
    transparency: Literal["white", "black", "ignore"] | None = None
    """The background behind transparent pixels. `ignore` keeps the colours stored in them. Default: `white`."""
    scale: Positive | None = None
    """The factor that pixels, from 0 to 255, are multiplied by. It is never guessed. Default: the model's own, if
    it has one."""
    mean: Offset | Annotated[list[Offset], Field(min_length=1, max_length=4)] | None = None
    """The mean to subtract after `scale`: one number, or one for each channel in the order of `channels`. Default:
    0."""
    std: Positive | Annotated[list[Positive], Field(min_length=1, max_length=4)] | None = None
    """The standard deviation to divide by in the last step, given like `mean`. Default: 1."""
    flip: Literal["horizontal", "vertical", "both"] | None = None
    """The direction in which half of the images are mirrored, in training only."""
    random_crop: bool = False
    """Whether the crop is taken from a random place, in training only."""
    random_scale: Annotated[list[Factor], Field(min_length=2, max_length=2)] | None = None
    """The least and the greatest factor by which an image is scaled at random, such as [0.5, 1.5], in training only."""
    random_shift: HalfChange | None = None
    """How far an image is shifted at most along each axis, as a fraction of the input's side, in training only."""
    brightness: Change | None = None
    """How much brightness changes at most, in training only. With 0.2, it is multiplied by 0.8 to 1.2."""
    contrast: Change | None = None
    """How much contrast changes at most, given like `brightness`."""
    saturation: Change | None = None
    """How much saturation changes at most, given like `brightness`."""
    hue: HalfChange | None = None
    """How far hues turn at most, as a fraction of the colour wheel, in training only."""

    @model_validator(mode="after")
    def _scales_are_in_order(self) -> Self:
        if self.random_scale and self.random_scale[0] > self.random_scale[1]:
            raise ValueError("`random_scale` takes the least factor first")
        return self
