"""Settles how images are prepared, from the spec, the model's metadata, the shape of its input and the images."""

import json
import math
from dataclasses import dataclass

import numpy as np

from onnxfit.data.images.transform import CHANNEL_COUNTS, ImageTransform
from onnxfit.errors import InvalidSpec
from onnxfit.schemas.descriptions import TensorInfo
from onnxfit.spec import Image

_USUAL_CHANNELS = (1, 3, 4)
_IMAGENET_MEAN, _IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_IMAGENET_RESIZE, _IMAGENET_CROP = 256, 224
_PAD_COLOUR = 114.0  # the grey that YOLO's family pads with
_CHANNELS_BY_COUNT = {1: "grey", 2: "grey", 3: "rgb", 4: "rgba"}
_NORMALISATION = ("scale", "mean", "std")
# Fields that mean something only together, so a spec that gives one inherits none of the others.
_INHERITED = (
    _NORMALISATION,
    ("resize", "crop"),
    ("crop_rounding",),
    ("fit",),
    ("min_width",),
    ("pad_position",),
    ("pad_colour",),
    ("interpolation",),
    ("channels",),
    ("layout",),
    ("transparency",),
)


@dataclass(frozen=True)
class ImageInput:
    """What the shape of a model's input says about its images. A field is None where the model leaves it free."""

    layout: str | None = None
    channels: int | None = None
    height: int | None = None
    width: int | None = None
    values: int | None = None  # of an input that takes each image as one flat row


def inherit(given: Image, known: Image | None, is_annotated: bool) -> Image:
    """Fill in what `given` leaves open from what is `known` of the model. Augmentation is never inherited.

    A preset takes the place of all that is known. For images with boxes or masks, it gives only the normalisation.
    """
    if known is None or (given.preset and not is_annotated):
        return given
    unsuitable: list[str] = []
    if given.preset:
        unsuitable += _NORMALISATION
    if given.channels and known.channels and given.channels != known.channels:
        unsuitable += [*_NORMALISATION, "pad_colour"]
    if given.resize and known.fit == "stretch":  # or one number would no longer be the shorter side
        unsuitable.append("fit")
    if given.fit and not known.fit:  # the whole image is to be fitted, so no margin is cropped off
        unsuitable.append("resize")
    known = known.model_copy(update=dict.fromkeys(unsuitable))
    open_groups = (group for group in _INHERITED if all(getattr(given, name) is None for name in group))
    return given.model_copy(update={name: getattr(known, name) for group in open_groups for name in group})


@dataclass(frozen=True)
class ImageResolver:
    """Resolves the settings of one column of images against the input that it feeds."""

    column: str
    given: Image
    info: TensorInfo
    stored_shape: list[int | None]  # the images' height, width and channels, where they all agree
    takes_bgr: bool  # by the model's metadata
    is_annotated: bool  # whether the images have boxes or masks

    def transform(self) -> ImageTransform:
        """Settle every step of the preprocessing. Raises `InvalidSpec` where the settings and the input disagree."""
        given, taken = self.given, image_input(self.info, self.given.layout)
        crop = self._crop(taken)
        resize = self._resize(crop)
        channels = self._channels(taken, crop)
        if taken.layout is None and (channels != "grey" or self.info.shape is None):
            raise self._contradiction('does not show where the channels go: set `layout` to "nchw" or "nhwc"')
        are_square = self.stored_shape[0] is not None and self.stored_shape[0] == self.stored_shape[1]
        if given.random_crop and (resize == crop or (are_square and (resize, resize) == crop)):
            raise self._refusal(f"`random_crop` needs a `resize` that is larger than the crop, {list(crop)}")
        scale, mean, std = self._normalisation(channels)
        fit = None if isinstance(resize, int) else given.fit or "stretch"
        pad_position = pad_colour = None
        if fit == "letterbox":
            pad_position = given.pad_position or "around"
        if fit in ("letterbox", "line") or given.random_scale or given.random_shift:
            colour = _PAD_COLOUR if given.pad_colour is None else given.pad_colour
            pad_colour = self._for_channels("pad_colour", colour, CHANNEL_COUNTS[channels])
        return ImageTransform(
            resize=resize,
            crop=crop,
            crop_rounding=given.crop_rounding or "nearest",
            fit=fit,
            pad_position=pad_position,
            pad_colour=pad_colour,
            min_width=given.min_width if fit == "line" else None,
            interpolation=given.interpolation or "bilinear",
            channels=channels,
            layout=taken.layout or "nchw",
            transparency=given.transparency or "white",
            scale=scale,
            mean=mean,
            std=std,
            flip=given.flip,
            random_crop=given.random_crop,
            random_scale=(given.random_scale[0], given.random_scale[1]) if given.random_scale else None,
            random_shift=given.random_shift,
            brightness=given.brightness,
            contrast=given.contrast,
            saturation=given.saturation,
            hue=given.hue,
        )

    def dtype(self) -> np.dtype[np.generic]:
        """Choose the type of the decoded pixels."""
        if self.info.dtype == "float64":
            return np.dtype(np.float64)
        if "float" in self.info.dtype:
            return np.dtype(np.float32)
        if self.info.dtype != "uint8":
            fault = f"the input {self.info.name!r} takes {self.info.dtype}, but images come as floats or uint8"
            raise self._refusal(fault, "type_mismatch")
        return np.dtype(np.uint8)

    @property
    def _crops_as_preset(self) -> bool:
        """Whether a preset cuts its margin off. Boxes and masks in that margin would never be learned or scored."""
        return bool(self.given.preset) and not self.is_annotated and not self.given.fit

    def _crop(self, taken: ImageInput) -> tuple[int, int]:
        """Choose the height and the width that the model is given."""
        given, fixed = self.given, (taken.height, taken.width)
        field = "crop"
        if given.crop is None and isinstance(given.resize, list) and not self._crops_as_preset:
            field = "resize"
        if asked := getattr(given, field):
            size = _pair(asked)
            if any(side not in (None, wanted) for side, wanted in zip(fixed, size, strict=True)):
                raise self._contradiction(f"does not take the size that `{field}` gives, {list(size)}")
            return size
        side = None
        if self._crops_as_preset:
            side = _IMAGENET_CROP
        elif isinstance(given.resize, int):
            side = given.resize
        height = taken.height or side or self.stored_shape[0]
        width = taken.width or side or self.stored_shape[1]
        if height is None or width is None:
            raise self._contradiction("leaves the size free, and the images differ: set `resize` to [height, width]")
        return height, width

    def _resize(self, crop: tuple[int, int]) -> int | tuple[int, int]:
        asked = self.given.resize
        if asked is None and self._crops_as_preset:
            return round(max(crop) * _IMAGENET_RESIZE / _IMAGENET_CROP)
        if asked is None:
            return crop
        if any(side < needed for side, needed in zip(_pair(asked), crop, strict=True)):
            raise self._refusal(f"`resize` is {asked}, which is too small for a crop of {list(crop)}", "shape_mismatch")
        if isinstance(asked, int) and not self.given.fit:
            return asked
        return _pair(asked)

    def _channels(self, taken: ImageInput, crop: tuple[int, int]) -> str:
        count = taken.channels or _flat_channels(taken.values, crop)
        if taken.values and not count:
            raise self._contradiction(f"does not fit images of {list(crop)}: set `resize` to [height, width]")
        stored = 1 if self.stored_shape[2] in (1, 2) and not self.given.preset else 3
        usual = _CHANNELS_BY_COUNT[count or stored]
        if usual == "rgb" and self.takes_bgr:
            usual = "bgr"
        channels = self.given.channels or usual
        if count not in (None, CHANNEL_COUNTS[channels]):
            raise self._contradiction(f"does not take the {CHANNEL_COUNTS[channels]} of `channels` {channels}")
        return channels

    def _normalisation(self, channels: str) -> tuple[float, tuple[float, ...], tuple[float, ...]]:
        """Choose the scale, and each channel's mean and standard deviation."""
        given = self.given
        count = CHANNEL_COUNTS[channels]
        is_raw = self.dtype().kind == "u"
        scale, mean, std = given.scale, given.mean, given.std
        if given.preset:
            if count != 3 and (mean is None or std is None):
                raise self._contradiction("does not take the three channels that the preset has means for")
            order = -1 if channels == "bgr" else 1
            scale = scale or 1 / 255
            std = std or _IMAGENET_STD[::order]
            if mean is None:
                mean = _IMAGENET_MEAN[::order]
        if scale is None and not is_raw:
            raise self._unknown_normalisation()
        means = self._for_channels("mean", mean or 0.0, count)
        stds = self._for_channels("std", std or 1.0, count)
        if is_raw and (scale not in (None, 1) or any(means) or set(stds) != {1}):
            fault = (
                f"the input {self.info.name!r} takes raw uint8 pixels, so leave out `preset`, `scale`, `mean`, `std`"
            )
            raise self._refusal(fault, "type_mismatch")
        return scale or 1.0, means, stds

    def _for_channels(self, field: str, given: float | list[float], count: int) -> tuple[float, ...]:
        numbers = tuple(given) if isinstance(given, list) else (given,)
        if len(numbers) not in (1, count):
            raise self._contradiction(f"gets {count} channel(s), but `{field}` has {len(numbers)} numbers")
        return numbers * (count // len(numbers))

    def _unknown_normalisation(self) -> InvalidSpec:
        entry = json.dumps({self.column: {"kind": "image", "preset": "imagenet"}}, ensure_ascii=False)
        return InvalidSpec(
            f"Column {self.column!r} holds images, and the model does not say how its input {self.info.name!r} is "
            f'scaled. For most ImageNet models, write "preprocess": {entry}. For others, replace the preset with '
            f'"scale": {1 / 255:.8f} (pixels from 0 to 1) or "scale": 1 (from 0 to 255), and any "mean" and "std". '
            "Or give the model with its preprocessor_config.json.",
            "preprocess_needed",
        )

    def _contradiction(self, fault: str) -> InvalidSpec:
        return self._refusal(f"the input {self.info.name!r}, of shape {self.info.shape}, {fault}", "shape_mismatch")

    def _refusal(self, fault: str, code: str | None = None) -> InvalidSpec:
        return InvalidSpec(f"In `preprocess` for the column {self.column!r}: {fault}.", code)


def image_input(info: TensorInfo, layout: str | None) -> ImageInput:
    """Read an input's shape as that of images. `layout` is the spec's, and decides only where the shape fits both."""
    if info.shape is None:
        return ImageInput(layout)
    sizes = [size if isinstance(size, int) else None for size in info.shape]
    if len(sizes) == 2:
        return ImageInput(layout, values=sizes[1])
    if len(sizes) == 3:
        lacks_batch = None not in sizes and (sizes[0] in (3, 4) or sizes[2] in _USUAL_CHANNELS)
        if not lacks_batch:
            return ImageInput(layout, 1, *sizes[:0:-1] if layout == "nwhc" else sizes[1:])
        sizes = [1, *sizes]
    readings = []
    if len(sizes) == 4:
        readings = [ImageInput("nchw", sizes[1], sizes[2], sizes[3]), ImageInput("nhwc", sizes[3], sizes[1], sizes[2])]
    if len(sizes) == 4 and layout == "nwhc":
        readings = [ImageInput(layout, sizes[3], sizes[2], sizes[1])]
    likely = [reading for reading in readings if reading.channels in _USUAL_CHANNELS]
    likely = likely or [reading for reading in readings if reading.channels is None]
    if layout is None and len(likely) > 1 and "channel" in str(info.shape[1]).lower():
        layout = "nchw"  # transformers' exports leave all four axes free, but name them
    chosen = [reading for reading in likely if layout in (None, reading.layout)]
    if len(chosen) == 1:
        return chosen[0]
    if not likely:
        fault = "which fits no images of 1, 3 or 4 channels"
    elif chosen:
        fault = 'which does not show where the channels are. In `preprocess`, set `layout` to "nchw" or "nhwc"'
    else:
        fault = f"which is {likely[0].layout}, but `preprocess` sets `layout` to {layout}"
    raise InvalidSpec(f"The input {info.name!r} has the shape {info.shape}, {fault}.", "shape_mismatch")


def _flat_channels(values: int | None, size: tuple[int, int]) -> int | None:
    """How many channels of this size fill a flat row, if a usual number does."""
    return next((count for count in _USUAL_CHANNELS if count * math.prod(size) == values), None)


def _pair(size: int | list[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])
