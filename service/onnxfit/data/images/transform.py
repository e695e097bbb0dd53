"""Makes one image file into the pixels that a model takes."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from onnxfit.data.images.files import open_upright
from onnxfit.data.lazy import Array

CHANNEL_COUNTS = {"grey": 1, "rgb": 3, "bgr": 3, "rgba": 4}
_MODES = {"grey": "L", "rgb": "RGB", "bgr": "RGB", "rgba": "RGBA"}
_MOST_RESIZED_PIXELS = 2**26


@dataclass(frozen=True)
class ImageTransform:
    """How to resize, crop, augment and normalise an image.

    It is the spec's `Image`, with every choice made. Sizes are (height, width).
    """

    resize: int | tuple[int, int]
    crop: tuple[int, int]
    interpolation: str
    channels: str
    layout: str
    transparency: str
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    flip: str | None
    random_crop: bool

    @property
    def varies(self) -> bool:
        return self.random_crop or self.flip is not None

    @property
    def shape(self) -> tuple[int, int, int]:
        count = CHANNEL_COUNTS[self.channels]
        return (count, *self.crop) if self.layout == "nchw" else (*self.crop, count)

    def apply(self, content: bytes, dtype: np.dtype[np.generic], rng: np.random.Generator | None) -> Array:
        """Decode and transform one image file. Without an `rng`, there are no flips and the crop is central."""
        image = self._in_mode(open_upright(content))
        image = self._resized_and_cropped(image, rng if self.random_crop else None)
        pixels = np.atleast_3d(np.asarray(image))
        if image.mode == "F":
            pixels = self._grey_in_channels(pixels)
        if rng and self.flip in ("horizontal", "both") and rng.random() < 0.5:
            pixels = pixels[:, ::-1]
        if rng and self.flip in ("vertical", "both") and rng.random() < 0.5:
            pixels = pixels[::-1]
        if self.channels == "bgr":
            pixels = pixels[..., ::-1]
        planes = pixels.transpose(2, 0, 1)
        if dtype.kind == "f":
            planes = planes.astype(dtype, order="C")
            planes *= self.scale
            planes -= np.array(self.mean, dtype)[:, None, None]
            planes /= np.array(self.std, dtype)[:, None, None]
        elif image.mode == "F":
            planes = planes.round().astype(dtype)
        return planes if self.layout == "nchw" else planes.transpose(1, 2, 0)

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

    def _resized_and_cropped(self, image: Image.Image, rng: np.random.Generator | None) -> Image.Image:
        """Resize and then crop, rounding sizes and offsets as torchvision does."""
        if isinstance(self.resize, int):
            height, width = (self.resize * side // min(image.size) for side in (image.height, image.width))
        else:
            height, width = self.resize
        spare = height - self.crop[0], width - self.crop[1]
        if rng:
            top, left = (int(rng.integers(pixels + 1)) for pixels in spare)
        else:
            top, left = (round(pixels / 2) for pixels in spare)
        bottom, right = top + self.crop[0], left + self.crop[1]
        resampling = Image.Resampling[self.interpolation.upper()]
        if height * width <= _MOST_RESIZED_PIXELS:
            return image.resize((width, height), resampling).crop((left, top, right, bottom))
        # A thin strip would grow to gigabytes, so only the part that is kept is resized.
        across, down = image.width / width, image.height / height
        box = left * across, top * down, min(right * across, image.width), min(bottom * down, image.height)
        return image.resize(self.crop[::-1], resampling, box)
