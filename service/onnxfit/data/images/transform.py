"""Makes one image file into the pixels that a model takes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from onnxfit.data.images.files import open_upright
from onnxfit.data.images.placement import MOST_RESIZED_PIXELS, Geometry, Size
from onnxfit.data.lazy import Array

CHANNEL_COUNTS = {"grey": 1, "rgb": 3, "bgr": 3, "rgba": 4}
OPENCV_LINEAR = "opencv_linear"
_MODES = {"grey": "L", "rgb": "RGB", "bgr": "RGB", "rgba": "RGBA"}
_AXES = {"nchw": (0, 1, 2), "nhwc": (1, 2, 0), "nwhc": (2, 1, 0)}  # of [channels, height, width]
_LUMA = np.array([0.299, 0.587, 0.114])  # the shares of red, green and blue in grey


class Resized(NamedTuple):
    """An image after the slow steps, which are the same in every epoch."""

    image: Image.Image
    original_size: Size


@dataclass(frozen=True)
class ImageTransform(Geometry):
    """How to resize, crop, pad, augment and normalise an image. It is the spec's `Image`, with every choice made."""

    min_width: int | None
    interpolation: str
    pad_colour: tuple[float, ...] | None  # None if nothing is ever padded
    channels: str
    layout: str
    transparency: str
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    brightness: float | None
    contrast: float | None
    saturation: float | None
    hue: float | None

    @property
    def varies(self) -> bool:
        return self.moves or self._recolours

    @property
    def shape(self) -> tuple[int, int, int]:
        sizes = CHANNEL_COUNTS[self.channels], *self.crop
        first, second, third = (sizes[axis] for axis in _AXES[self.layout])
        return first, second, third

    def decode(self, content: bytes) -> Resized:
        """Decode an image file, in the model's channels and at the size that `resize` gives."""
        image = self._in_mode(open_upright(content))
        original_size = image.height, image.width
        height, width = self.resized(original_size)
        if height * width > MOST_RESIZED_PIXELS or (height, width) == original_size:
            return Resized(image, original_size)
        if self.interpolation == OPENCV_LINEAR:
            return Resized(_resize_without_antialiasing(image, height, width), original_size)
        return Resized(image.resize((width, height), self._resampling), original_size)

    def finish(self, resized: Resized, dtype: np.dtype[np.generic], rng: np.random.Generator | None) -> Array:
        """Place a decoded image on the model's input, and normalise it. Without an `rng`, nothing is random."""
        placement = self.place(resized.original_size, rng)
        pixels = np.atleast_3d(placement.visible(resized.image, self._resampling))
        if resized.image.mode == "F":
            pixels = self._grey_in_channels(pixels)
        planes = pixels.transpose(2, 0, 1)
        if rng and self._recolours:
            planes = self._recoloured(planes, rng)
        if self.channels == "bgr":
            planes = planes[::-1]

        canvas = np.empty((len(planes), *self.crop), dtype if dtype.kind == "f" else np.float32)
        if planes.shape != canvas.shape:
            canvas[:] = np.array(self.pad_colour)[:, None, None]
        canvas[:, *placement.on_input] = planes
        if dtype.kind == "f":
            canvas *= self.scale
            canvas -= np.array(self.mean, dtype)[:, None, None]
            canvas /= np.array(self.std, dtype)[:, None, None]
        else:
            canvas = canvas.round().astype(dtype)
        return canvas.transpose(_AXES[self.layout])

    @property
    def _recolours(self) -> bool:
        return bool(self.brightness or self.contrast or self.saturation or self.hue)

    @property
    def _resampling(self) -> Image.Resampling:
        if self.interpolation == OPENCV_LINEAR:
            return Image.Resampling.BILINEAR
        return Image.Resampling[self.interpolation.upper()]

    def _in_mode(self, image: Image.Image) -> Image.Image:
        """Convert to the model's channels, with any transparent parts laid over the background colour."""
        if image.mode == "F":
            return image
        if image.has_transparency_data:
            image = image.convert("RGBA")
            if self.transparency != "ignore" and self.channels != "rgba":
                image = Image.alpha_composite(Image.new("RGBA", image.size, self.transparency), image)
        if image.mode != _MODES[self.channels]:
            image = image.convert(_MODES[self.channels])
        return image

    def _grey_in_channels(self, grey: Array) -> Array:
        """Repeat 16-bit grey, which is held as floats, in each channel. Any alpha channel is opaque."""
        pixels = grey.clip(0, 255).repeat(CHANNEL_COUNTS[self.channels], axis=2)  # some filters overshoot
        pixels[..., 3:] = 255
        return pixels

    def _recoloured(self, planes: Array, rng: np.random.Generator) -> Array:
        """Change brightness, contrast, saturation and hue at random. All are linear, so they take one pass together."""
        ranges = np.array([self.brightness or 0, self.contrast or 0, self.saturation or 0, self.hue or 0])
        changes = rng.uniform(-1, 1, 4) * ranges
        brightness, contrast, saturation = 1 + changes[:3]
        planes = planes.astype(np.float32, order="C")
        colours = planes[:3]  # without alpha
        luma, mixing = np.ones(1), np.ones((1, 1))
        if len(colours) == 3:
            luma = _LUMA
            mixing = _hue_rotation(changes[3]) @ (saturation * np.eye(3) + (1 - saturation) * luma)
        mean_grey = luma @ colours.mean(axis=(1, 2))
        mixed = np.einsum("ij,jhw->ihw", (brightness * contrast * mixing).astype(np.float32), colours)
        mixed += np.float32(brightness * (1 - contrast) * mean_grey)
        mixed.clip(0, 255, out=colours)
        return planes


def in_grey(content: bytes) -> Array:
    """Decode an image file to greys from 0 to 255, on white where it is transparent."""
    image = open_upright(content)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("L"))


def _hue_rotation(turns: float) -> Array:
    """The matrix that turns colours around the axis of greys. A third of a turn takes red to green."""
    cosine, sine = math.cos(math.tau * turns), math.sin(math.tau * turns)
    cross_product = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
    return np.asarray(cosine * np.eye(3) + sine * cross_product + (1 - cosine) / 3)


def _resize_without_antialiasing(image: Image.Image, height: int, width: int) -> Image.Image:
    """Resize as OpenCV's INTER_LINEAR does: from the four nearest pixels, however much the image shrinks."""
    pixels = np.asarray(image)
    resized = pixels
    for axis, length in enumerate((height, width)):
        last = pixels.shape[axis] - 1
        centres = ((np.arange(length) + 0.5) * pixels.shape[axis] / length - 0.5).clip(0, last)
        before = centres.astype(np.intp)
        share = (centres - before).astype(np.float32).reshape(-1, *[1] * (pixels.ndim - axis - 1))
        resized = resized.take(before, axis) * (1 - share) + resized.take(np.minimum(before + 1, last), axis) * share
    if image.mode != "F":
        resized = (resized + 0.5).astype(np.uint8)
    return Image.fromarray(resized)
